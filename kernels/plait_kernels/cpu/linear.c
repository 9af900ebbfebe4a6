// Projections, norms and embeddings.
//
// A weight is packed in panels of 16 outputs; a "line" is a panel's 16 weights for one input. In bf16 a 32-bit word
// holds output j in its low half and j + 8 in its high half: widening is one shift and one mask. A gated panel holds
// 8 gate outputs and their 8 partners. The lines are dealt in turn to 4 streams, [stream][panel][input / 4][16],
// because a core reads several streams faster than one.
//
// Every output is summed in input order, so it is the same in any batch.
#include "panels.h"
#include "wide.h"

#define PREFETCH_BYTES 768
#define BLOCK_BYTES (192 << 10)  // of inputs, which stay in L2 while the panels pass

INLINE int64_t line_bytes(int bf16) { return PANEL * (bf16 ? 2 : 4); }
INLINE int64_t panel_bytes(const Matrix *m) { return CEIL_DIV(m->inputs, STREAMS) * line_bytes(m->bf16); }  // a stream

// A tile is two vectors wide: the halves of one panel, or with AVX-512 a panel and the one that is `next` bytes on.
#ifdef __AVX512F__
#include <immintrin.h>
#define TILE_PANELS 2
#define TILE_ROWS 8

INLINE wide load_weights(const int bf16, const char *line, int64_t next, int which) {
    if (!bf16) return load_wide((const float *)(line + which * next));
    uwide twice = (uwide)_mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)(line + which * next)));
    return (wide)(twice << (uwide){16, 16, 16, 16, 16, 16, 16, 16} & 0xffff0000u);
}
#else
#define TILE_PANELS 1
#define TILE_ROWS 6  // 12 sums, 2 weights, 1 input and one more fill AVX2's 16 registers

INLINE wide load_weights(const int bf16, const char *line, int64_t next, int which) {
    if (!bf16) return load(line + which * sizeof(vec));
    return (wide)(which ? (uwide)load(line) & 0xffff0000u : (uwide)load(line) << 16);
}
#endif

typedef struct {
    int64_t first_panel, panels;
    const char *weights;
    int64_t next;       // 0 if the last panel has no partner: it is then multiplied twice
    const char *ahead;  // is prefetched meanwhile, in each stream,
    int64_t pace;       // at this many bytes for each line
} Band;

INLINE void add_line(const int count, const int bf16, const char *line, int64_t next, const float **x, int64_t k,
                     wide *left, wide *right) {
    wide w_left = load_weights(bf16, line, next, 0), w_right = load_weights(bf16, line, next, 1);
    UNROLL for (int r = 0; r < count; r++) {
        left[r] += x[r][k] * w_left;
        right[r] += x[r][k] * w_right;
    }
}

// `count` rows times one band.
INLINE void tile(const int count, const int bf16, const Matrix *m, const Rows *rows, int64_t first, Band band) {
    const float *x[TILE_ROWS];
    wide left[TILE_ROWS], right[TILE_ROWS];
    UNROLL for (int r = 0; r < count; r++) {
        x[r] = rows->x + (rows->gather ? rows->gather[first + r] : first + r) * m->inputs;
        left[r] = right[r] = (wide){0};
    }
    int64_t k = 0, stream = m->stream_bytes;
    for (; k + STREAMS <= m->inputs; k += STREAMS, band.weights += line_bytes(bf16), band.ahead += band.pace)
        _Pragma("GCC unroll 1") for (int s = 0; s < STREAMS; s++) {  // unrolled, it spills registers
            UNROLL for (int at = 0; at < TILE_PANELS * line_bytes(bf16); at += 64)
                __builtin_prefetch(band.ahead + s * stream + at);
            add_line(count, bf16, band.weights + s * stream, band.next, x, k + s, left, right);
        }
    for (; k < m->inputs; k++, band.weights += stream) add_line(count, bf16, band.weights, band.next, x, k, left, right);
    union { wide vectors[TILE_ROWS][2]; vec panels[TILE_ROWS][TILE_PANELS][2]; } sums;
    UNROLL for (int r = 0; r < count; r++) sums.vectors[r][0] = left[r], sums.vectors[r][1] = right[r];
    _Pragma("GCC unroll 1") for (int r = 0; r < count; r++)
        for (int64_t j = 0; j < band.panels; j++) finish(m, rows, first + r, band.first_panel + j, sums.panels[r][j]);
}

INLINE void multiply_band(const int bf16, const Matrix *m, const Rows *rows, Block block, int64_t first_panel) {
    int64_t bytes = panel_bytes(m), tiles = CEIL_DIV(block.count, TILE_ROWS);
    Band band = {first_panel, MIN(TILE_PANELS, panel_count(m) - first_panel)};
    band.weights = m->data + (block.matrix * panel_count(m) + first_panel) * bytes;
    band.next = (band.panels - 1) * bytes;
    // One tile streams its panel. Several, or a wider one, fetch the next band, so that memory never idles.
    band.ahead = band.weights + (tiles == 1 && TILE_PANELS == 1 ? PREFETCH_BYTES : TILE_PANELS * bytes);
    band.pace = CEIL_DIV(TILE_PANELS * line_bytes(bf16), tiles);
    for (int64_t done = 0; tiles > 0; tiles--, band.ahead += band.pace * (m->inputs / STREAMS)) {
        int64_t count = CEIL_DIV(block.count - done, tiles), first = block.first + done;
        switch (count) {
#define TILE(n) case n: if (n <= TILE_ROWS) tile(MIN(n, TILE_ROWS), bf16, m, rows, first, band); break;
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)
        }
        done += count;
    }
}

typedef struct { const Matrix *matrix; Rows rows; const Block *blocks; int64_t bands; } Projection;

static void project_band(const void *context, int64_t task) {
    const Projection *p = context;
    Block block = p->blocks[task / p->bands];
    if (p->matrix->bf16) multiply_band(1, p->matrix, &p->rows, block, task % p->bands * TILE_PANELS);
    else multiply_band(0, p->matrix, &p->rows, block, task % p->bands * TILE_PANELS);
}

void project(const Matrix *m, Rows rows, const Block *runs, int64_t run_count) {
    int64_t most = MAX(BLOCK_BYTES / (m->inputs * 4 * TILE_ROWS), 4) * TILE_ROWS, count = 0;
    for (int64_t i = 0; i < run_count; i++) count += CEIL_DIV(runs[i].count, most);
    Block blocks[count + 1], *next = blocks;
    for (const Block *run = runs; run < runs + run_count; run++)
        for (int64_t done = 0, left = CEIL_DIV(run->count, most); left > 0; left--, done += next++->count) {
            int64_t whole_tiles = CEIL_DIV(run->count - done, left * TILE_ROWS) * TILE_ROWS;
            *next = (Block){run->matrix, run->first + done, MIN(whole_tiles, run->count - done)};
        }
    int64_t bands = CEIL_DIV(panel_count(m), TILE_PANELS);
    if (m->kind != FLOATS) project_quantized(m, rows, blocks, count);
    else parallel_for(count * bands, project_band, &(Projection){m, rows, blocks, bands});
}

void normalize(const float *x, const Norm *norm, int64_t width, float *y) {
    int64_t size = width / norm->groups;
    for (int64_t at = 0; at < width; at += size) {
        vec sum = {0};
        if (norm->centered) for (int64_t i = 0; i < size; i += LANES) sum += load_some(x + at + i, size - i);
        float mean = sum_lanes(sum) / size;
        for (int64_t i = at; i < at + size; i++) y[i] = x[i] - mean;
        float scale = 1 / sqrtf(dot(y + at, y + at, size) / size + (float)norm->eps);
        for (int64_t i = at; i < at + size; i++) y[i] = y[i] * scale * norm->weight[i];
    }
}

typedef struct { const float *x; const Norm *norm; int64_t width; float *y; } Normalization;

static void normalize_token(const void *context, int64_t t) {
    const Normalization *n = context;
    normalize(n->x + t * n->width, n->norm, n->width, n->y + t * n->width);
}

void plait_norm(const float *x, const Norm *norm, int64_t tokens, int64_t width, float *y) {
    parallel_for(tokens, normalize_token, &(Normalization){x, norm, width, y});
}

void plait_linear(const float *x, const Matrix *m, const Norm *norm, const float *residual, double scale,
                  int64_t tokens, float *y) {
    float *normed = norm ? scratch(tokens * m->inputs * sizeof(float)) : NULL;
    if (norm) plait_norm(x, norm, tokens, m->inputs, normed);
    project(m, (Rows){norm ? normed : x, NULL, residual, scale, y}, &(Block){0, 0, tokens}, 1);
    free(normed);
}

void plait_embed(const int32_t *tokens, const Matrix *m, int64_t first_token, double scale, int64_t count, float *y) {
    for (int64_t t = 0; t < count; t++) {
        int64_t index = tokens[t] - first_token, column = index % PANEL;
        float *row = y + t * m->inputs;
        if (index < 0 || index >= m->outputs) {
            memset(row, 0, m->inputs * sizeof(float));
            continue;
        }
        if (m->kind != FLOATS) {
            read_quantized_row(m, index, scale, row);
            continue;
        }
        const char *panel = m->data + index / PANEL * panel_bytes(m);
        for (int64_t k = 0; k < m->inputs; k++) {
            const char *line = panel + k % STREAMS * m->stream_bytes + k / STREAMS * line_bytes(m->bf16);
            union { uint32_t bits; float value; } word = {((const uint32_t *)line)[m->bf16 ? column % LANES : column]};
            if (m->bf16) word.bits = column < LANES ? word.bits << 16 : word.bits & 0xffff0000u;
            row[k] = word.value * (float)scale;
        }
    }
}
