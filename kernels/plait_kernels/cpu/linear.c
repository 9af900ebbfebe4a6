// Projections, norms and embeddings.
//
// A weight is packed in panels of 16 outputs; a "line" is a panel's 16 weights for one input. In bf16 a 32-bit word
// holds output j in its low half and j + 8 in its high half: widening is one shift and one mask. A gated panel holds
// 8 gate outputs and their 8 partners. The lines are dealt in turn to 4 streams, [stream][panel][input / 4][16],
// because a core reads several streams faster than one.
//
// Every output is summed in input order, so it is the same in any batch.
#include "panels.h"

#define BLOCK_BYTES (192 << 10)  // of inputs, which stay in L2 while the panels pass

INLINE int64_t line_bytes(int bf16) { return PANEL * (bf16 ? 2 : 4); }
INLINE int64_t panel_bytes(const Matrix *m) { return CEIL_DIV(m->inputs, STREAMS) * line_bytes(m->bf16); }  // a stream

INLINE void add_line(const int count, const int bf16, const char *line, const float **x, int64_t k, vec *low,
                     vec *high) {
    vec words = load(line);
    vec w_low = bf16 ? (vec)((uvec)words << 16) : words;
    vec w_high = bf16 ? (vec)((uvec)words & 0xffff0000u) : load(line + sizeof(vec));
    UNROLL for (int r = 0; r < count; r++) {
        low[r] += x[r][k] * w_low;
        high[r] += x[r][k] * w_high;
    }
}

// `count` rows times one panel. Meanwhile each stream is prefetched from `ahead`, `pace` bytes for each line.
INLINE void tile(const int count, const int bf16, const Matrix *m, const Rows *rows, int64_t first, int64_t panel,
                 const char *weights, const char *ahead, int64_t pace) {
    const float *x[TILE_ROWS];
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int r = 0; r < count; r++) {
        x[r] = rows->x + (rows->gather ? rows->gather[first + r] : first + r) * m->inputs;
        low[r] = high[r] = splat(0);
    }
    int64_t k = 0, stream = m->stream_bytes;
    for (; k + STREAMS <= m->inputs; k += STREAMS, weights += line_bytes(bf16), ahead += pace)
        _Pragma("GCC unroll 1") for (int s = 0; s < STREAMS; s++) {  // unrolled, it spills registers
            __builtin_prefetch(ahead + s * stream);
            add_line(count, bf16, weights + s * stream, x, k + s, low, high);
        }
    for (; k < m->inputs; k++, weights += stream) add_line(count, bf16, weights, x, k, low, high);
    vec sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < count; r++) sums[r][0] = low[r], sums[r][1] = high[r];
    finish(m, rows, first, count, panel, sums);
}

INLINE void multiply_panel(const int bf16, const Matrix *m, const Rows *rows, Block block, int64_t panel) {
    int64_t bytes = panel_bytes(m), tiles = CEIL_DIV(block.count, TILE_ROWS);
    const char *weights = m->data + (block.matrix * panel_count(m) + panel) * bytes;
    // One tile streams its panel. Several share out the fetch of the next panel, so that memory never idles.
    const char *ahead = weights + (tiles == 1 ? PREFETCH_BYTES : bytes);
    int64_t pace = CEIL_DIV(line_bytes(bf16), tiles);
    for (int64_t done = 0; tiles > 0; tiles--, ahead += pace * (m->inputs / STREAMS)) {
        int64_t count = CEIL_DIV(block.count - done, tiles), first = block.first + done;
        switch (count) {
#define TILE(n) case n: tile(n, bf16, m, rows, first, panel, weights, ahead, pace); break;
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
        }
        done += count;
    }
}

typedef struct { const Matrix *matrix; Rows rows; const Block *blocks; } Projection;

static void project_panel(const void *context, int64_t task) {
    const Projection *p = context;
    int64_t panels = panel_count(p->matrix);
    if (p->matrix->bf16) multiply_panel(1, p->matrix, &p->rows, p->blocks[task / panels], task % panels);
    else multiply_panel(0, p->matrix, &p->rows, p->blocks[task / panels], task % panels);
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
    if (m->kind != FLOATS) project_quantized(m, rows, blocks, count);
    else parallel_for(count * panel_count(m), project_panel, &(Projection){m, rows, blocks});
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
