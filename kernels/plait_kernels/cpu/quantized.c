// Projections by weights of 8 or 4 bits, which have a scale for each group of inputs.
//
// Inputs are rounded to 16 bits, with a scale for each span of up to 32. That loses next to nothing, and a core
// multiplies twice as many such integers as floats. A span's products are summed exactly, and the spans in their order,
// so a result is the same in any batch and with any of the instructions in dots.h.
//
// A "band" is the one or two panels that a tile covers. A line holds 4 stored bytes of each of its outputs, which are
// 4 or 8 inputs, and the weights are [band][line][output]. Scales and zeros keep their stored type, as
// [band][group][output].
#include "dots.h"
#include "panels.h"

#define SPAN 32
#define LINE_BYTES (4 * TILE_WIDTH)
#define VECTORS (TILE_WIDTH / WIDTH)  // in a line
#define BAND_PANELS (TILE_WIDTH / PANEL)
#define AHEAD_BYTES 8192  // a prefetch this far ahead covers the memory's latency
#define NEXT_MATRIX_BYTES (2 << 20)  // that idle threads fetch; more gained nothing

typedef struct { Step steps[SPAN / DEPTH]; float scale, negated_sum; } Span;  // of one row's inputs
typedef struct { floats scales[VECTORS], zeros[VECTORS]; } Group;             // of one band, widened

typedef struct {
    const Matrix *matrix;
    Rows rows;
    const Block *blocks;
    int64_t bands, groups, spans, span_size;
    int64_t most_tiles;  // in a block
    Span *inputs;        // [tile][span][row of the tile]
} Projection;

typedef struct {
    const bytes *lines;
    const Group *groups;
    const char *ahead;  // is prefetched meanwhile,
    int64_t pace;       // at this many bytes for each line
} Band;

static const int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

int64_t plait_band_panels(void) { return BAND_PANELS; }

INLINE int64_t scale_bytes(ScaleType type) { return type == FP32 ? 4 : type == BF16 || type == FP16 ? 2 : 1; }
INLINE int line_inputs(Kind kind) { return kind == INT8 ? 4 : 8; }
INLINE int64_t line_count(const Matrix *m) { return CEIL_DIV(m->inputs, SPAN) * SPAN / line_inputs(m->kind); }

// The levels of a line's inputs step, step + steps, and so on. Those of int4 still include their zero.
INLINE bytes levels_of(const Kind kind, bytes line, int step) {
    if (kind == INT8) return signed_byte(line, step);
    if (kind == INT4) return nibble(line, step);
    return signed_byte(look_up(DOUBLED_E2M1, (bytes)((uwords)line >> step % 2 * 4) & 15), step / 2);
}

INLINE floats load_scales(const ScaleType type, const char *from) {
    if (type == BF16) return (floats)(load_words(from) << 16);
    if (type == FP16) return load_fp16(from);
    if (type == FP32) return *(const floats *)from;
    uints bits = load_bytes(from);
    if (type == E4M3) return widen_float(bits, 4, 3, 0x7f);
    return (floats)(bits << 23 | ((uints)((bits == 0) | (bits == 255)) & 1 << 22));  // 2^-127 and NaN have a fraction
}

// Meanwhile the next band's are prefetched.
INLINE void widen_scales(const ScaleType type, const Matrix *m, int64_t band, int64_t count, Group *groups) {
    const int64_t size = scale_bytes(type), band_bytes = count * TILE_WIDTH * size;
    const char *from = m->scales + band * band_bytes;
    const floats *row_scales = (const floats *)m->row_scales;
    for (Group *group = groups; group < groups + count; group++)
        UNROLL for (int v = 0; v < VECTORS; v++, from += WIDTH * size) {
            if (v * WIDTH * size % 64 == 0) __builtin_prefetch(from + band_bytes);
            floats scales = load_scales(type, from);
            if (type == E4M3) scales *= row_scales[band * VECTORS + v];
            group->scales[v] = type == E4M3 || type == E8M0 ? scales / 2 : scales;  // their levels are doubled
        }
}

INLINE void widen_zeros(const uint8_t *zeros, int64_t band, int64_t count, Group *groups) {
    for (int64_t g = 0, at = band * count * TILE_WIDTH; g < count; g++, at += TILE_WIDTH) {
        if (zeros) __builtin_prefetch(zeros + at + count * TILE_WIDTH);
        UNROLL for (int v = 0; v < VECTORS; v++)
            groups[g].zeros[v] = __builtin_convertvector(zeros ? (ints)load_bytes(zeros + at + v * WIDTH) : (ints){0} + 8, floats);
    }
}

// `band` counts through the whole stack.
static void widen_groups(const Matrix *m, int64_t band, int64_t count, Group *groups) {
    switch (m->scale_type) {
#define WIDEN(type) case type: widen_scales(type, m, band, count, groups); break;
        WIDEN(BF16) WIDEN(FP16) WIDEN(FP32) WIDEN(E4M3) WIDEN(E8M0)
    }
    if (m->kind == INT4) widen_zeros(m->zeros, band, count, groups);
}

// Round the inputs, and put them in the order in which `levels_of` yields their weights.
INLINE void round_span(const int per_line, const float *restrict x, Span *restrict span) {
    typedef union { float value; int32_t bits; } Number;
    Number most = {1e-30f};
    _Pragma("GCC unroll 1") for (int k = 0; k < SPAN; k++) {  // as integers, NaN is the largest
        int32_t size = ((const int32_t __attribute__((may_alias)) *)x)[k] & INT32_MAX;
        most.bits = MAX(size, most.bits);
    }
    span->scale = isfinite(most.value) ? most.value / INT16_MAX : NAN;
    const float inverse = 1 / span->scale, rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    int16_t rounded[SPAN];
    int32_t sum = 0;
    _Pragma("GCC unroll 1") for (int k = 0; k < SPAN; k++) sum += rounded[k] = (Number){x[k] * inverse + rounder}.bits;
    span->negated_sum = -sum;
    const int steps = per_line / DEPTH;
    for (int line = 0; line < SPAN / per_line; line++)
        UNROLL for (int k = 0; k < per_line; k++)
            set_input(span->steps + line * steps + k % steps, k / steps, rounded[line * per_line + k]);
}

// A block's rows are shared out evenly. A tile after the last has no rows.
INLINE Block tile_of(Block block, int32_t index) {
    int32_t tiles = CEIL_DIV(block.count, TILE_HEIGHT), height = CEIL_DIV(block.count, tiles);
    return (Block){block.matrix, block.first + index * height, MIN(block.count - index * height, height)};
}

static void round_tile(const void *context, int64_t task) {
    const Projection *p = context;
    Block tile = tile_of(p->blocks[task / p->most_tiles], task % p->most_tiles);
    int64_t width = p->matrix->inputs;
    for (int64_t r = 0; r < tile.count; r++) {
        const float *row = p->rows.x + (p->rows.gather ? p->rows.gather[tile.first + r] : tile.first + r) * width;
        Span *span = p->inputs + tile.first * p->spans + r;
        for (int64_t k = 0; k < width; k += p->span_size, span += tile.count) {
            const float *x = row + k;
            float padded[SPAN];
            int64_t count = MIN(width - k, p->span_size);
            if (count < SPAN) x = memcpy(memset(padded, 0, sizeof padded), x, count * sizeof(float));
            if (p->matrix->kind == INT8) round_span(4, x, span);
            else round_span(8, x, span);
        }
    }
}

// `count` rows times one band.
INLINE void multiply_rows(const Kind kind, const int count, const Projection *p, const Span *x, Band band,
                          floats results[][VECTORS]) {
    const int steps = line_inputs(kind) / DEPTH, span_steps = p->span_size / DEPTH;
    const int spans_to_groups = __builtin_ctz(p->matrix->group) - __builtin_ctz(p->span_size);  // a shift
    floats outputs[TILE_HEIGHT][VECTORS] = {0};
    for (int64_t span = 0; span < p->spans; span++, x += count) {
        Sums sums[TILE_HEIGHT][VECTORS] = {0};
        int64_t done = 0;
        _Pragma("GCC unroll 1") do {
            UNROLL for (int at = 0; at < LINE_BYTES; at += 64) __builtin_prefetch(band.ahead + at);
            UNROLL for (int step = 0; step < steps; step++) {
                bytes levels[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) levels[v] = levels_of(kind, band.lines[v], step);
                UNROLL for (int r = 0; r < count; r++)
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        sums[r][v] = add_step(sums[r][v], levels[v], x[r].steps + done + step);
            }
            band.lines += VECTORS, band.ahead += band.pace;
        } while ((done += steps) < span_steps);
        const Group *group = band.groups + (span >> spans_to_groups);
        UNROLL for (int r = 0; r < count; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                floats sum = __builtin_convertvector(total(sums[r][v]), floats);
                if (kind == INT4) sum += group->zeros[v] * x[r].negated_sum;  // exact: all are integers below 2^24
                outputs[r][v] = multiply_add(sum, group->scales[v] * x[r].scale, outputs[r][v]);
            }
    }
    UNROLL for (int r = 0; r < count; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) results[r][v] = outputs[r][v];
}

INLINE void multiply_tile(const Kind kind, int count, const Projection *p, const Span *x, Band band,
                          floats results[][VECTORS]) {
    switch (count) {
#define TILE(n) case n: if (n <= TILE_HEIGHT) multiply_rows(kind, MIN(n, TILE_HEIGHT), p, x, band, results); break;
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)
    }
}

static void project_band(const void *context, int64_t task) {
    const Projection *p = context;
    const Matrix *m = p->matrix;
    Block block = p->blocks[task / p->bands];
    int64_t index = block.matrix * p->bands + task % p->bands, first_panel = task % p->bands * BAND_PANELS;
    int64_t tiles = CEIL_DIV(block.count, TILE_HEIGHT), lines = line_count(m);
    Group groups[p->groups];
    widen_groups(m, index, p->groups, groups);
    // One tile streams its band. Several share out the fetch of the next band, so that memory never idles.
    const char *weights = m->data + index * lines * LINE_BYTES;
    const char *ahead = weights + (tiles == 1 ? AHEAD_BYTES : lines * LINE_BYTES);
    Band band = {(const bytes *)weights, groups, ahead, CEIL_DIV(LINE_BYTES, tiles)};
    for (int64_t i = 0; i < tiles; i++, band.ahead += band.pace * lines) {
        Block tile = tile_of(block, i);
        const Span *x = p->inputs + tile.first * p->spans;
        union { floats wide[TILE_HEIGHT][VECTORS]; vec panels[TILE_HEIGHT][BAND_PANELS][2]; } results;
        if (m->kind == INT8) multiply_tile(INT8, tile.count, p, x, band, results.wide);
        else if (m->kind == INT4) multiply_tile(INT4, tile.count, p, x, band, results.wide);
        else multiply_tile(NVFP4, tile.count, p, x, band, results.wide);  // MXFP4 differs only in its scales
        for (int64_t r = 0, panels = MIN(BAND_PANELS, panel_count(m) - first_panel); r < tile.count; r++)
            for (int64_t j = 0; j < panels; j++)
                finish(m, &p->rows, tile.first + r, first_panel + j, results.panels[r][j]);
    }
}

void project_quantized(const Matrix *m, Rows rows, const Block *blocks, int64_t count) {
    Projection p = {m, rows, blocks, CEIL_DIV(panel_count(m), BAND_PANELS), CEIL_DIV(m->inputs, m->group)};
    p.span_size = MIN(m->group, SPAN);
    p.spans = CEIL_DIV(m->inputs, p.span_size);
    for (int64_t i = 0; i < count; i++) p.most_tiles = MAX(CEIL_DIV(blocks[i].count, TILE_HEIGHT), p.most_tiles);
    int64_t total = count ? blocks[count - 1].first + blocks[count - 1].count : 0;
    p.inputs = scratch(total * p.spans * sizeof(Span));
    parallel_for(count * p.most_tiles, round_tile, &p);
    // Matrices lie in the order of their use, so the next one can be read while Python is on its way to it.
    fetch_when_idle(m->scales + p.bands * p.groups * TILE_WIDTH * scale_bytes(m->scale_type), NEXT_MATRIX_BYTES);
    parallel_for(count * p.bands, project_band, &p);
    free(p.inputs);
}

void read_quantized_row(const Matrix *m, int64_t output, float scale, float *row) {
    int64_t band = output / TILE_WIDTH, column = output % TILE_WIDTH, v = column / WIDTH, lane = column % WIDTH;
    int64_t count = CEIL_DIV(m->inputs, m->group);
    Group groups[count];
    widen_groups(m, band, count, groups);
    const char *weights = m->data + band * line_count(m) * LINE_BYTES + 4 * column;
    for (int64_t g = 0, k = 0; g < count; g++)
        for (int64_t end = MIN(k + m->group, m->inputs); k < end; k++) {
            int64_t byte = m->kind == INT8 ? k : k / 2;
            int8_t stored = weights[byte / 4 * LINE_BYTES + byte % 4];
            int bits = stored >> k % 2 * 4 & 15;
            float level = m->kind == INT8 ? stored : m->kind == INT4 ? bits - groups[g].zeros[v][lane] : DOUBLED_E2M1[bits];
            row[k] = level * groups[g].scales[v][lane] * scale;
        }
}
