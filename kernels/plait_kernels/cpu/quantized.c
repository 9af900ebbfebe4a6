// Projections by weights of 8 or 4 bits, which have a scale for each group of inputs.
//
// Inputs are rounded to 16 bits, with a scale for each span of up to 32. That loses next to nothing, and a core
// multiplies twice as many such integers as floats. A span's products are summed exactly, and the spans in their order,
// so a result is the same in any batch and with any of the instructions in dots.h.
//
// A line holds 4 stored bytes of each of a panel's 16 outputs, which are 4 or 8 inputs. Lines are dealt to streams as
// in linear.c. Scales and zeros keep their stored type, as [panel][group][16].
#include "dots.h"
#include "panels.h"

#define SPAN 32
#define LINE_BYTES (4 * PANEL)
#define VECTORS (PANEL / WIDTH)  // in a line
#define UNROLL_ROWS _Pragma("GCC unroll 12")

typedef struct { Step steps[SPAN / DEPTH]; float scale, negated_sum; } Span;  // of one row's inputs
typedef struct { floats scales[VECTORS], zeros[VECTORS]; } Group;             // of one panel, widened

typedef struct {
    const Matrix *matrix;
    Rows rows;
    const Block *blocks;
    int64_t panels, groups, spans, span_size;
    int64_t most_tiles;  // in a block
    Span *inputs;        // [tile][span][row of the tile]
} Projection;

static const int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE int line_inputs(Kind kind) { return kind == INT8 ? 4 : 8; }
INLINE int64_t scale_bytes(const Matrix *m) { return m->scale_type == FP32 ? 4 : m->scale_type <= FP16 ? 2 : 1; }
INLINE int64_t line_offset(const Matrix *m, uint64_t line) {
    return line % STREAMS * m->stream_bytes + line / STREAMS * LINE_BYTES;
}
INLINE int64_t panel_bytes(const Matrix *m) {  // in a stream
    return CEIL_DIV(m->inputs, SPAN) * (SPAN / STREAMS / line_inputs(m->kind)) * LINE_BYTES;
}

// The levels of a line's inputs step, step + steps, and so on. Those of int4 still include their zero.
INLINE bytes levels_of(const Kind kind, bytes line, int step) {
    if (kind == INT8) return signed_byte(line, step);
    if (kind == INT4) return nibble(line, step);
    return signed_byte(look_up(DOUBLED_E2M1, (bytes)((uwords)line >> step % 2 * 4) & 15), step / 2);
}

INLINE floats load_scales(ScaleType type, const char *from) {
    if (type == BF16) return (floats)(load_words(from) << 16);
    if (type == FP16) return load_fp16(from);
    if (type == FP32) return *(const floats *)from;
    uints bits = load_bytes(from);
    if (type == E4M3) return widen_float(bits, 4, 3, 0x7f);
    return (floats)(bits << 23 | ((uints)((bits == 0) | (bits == 255)) & 1 << 22));  // 2^-127 and NaN have a fraction
}

// `panel` counts through the whole stack.
static void widen_groups(const Matrix *m, int64_t panel, int64_t count, Group *groups) {
    int64_t size = scale_bytes(m), at = panel * count * PANEL;
    for (Group *group = groups; group < groups + count; group++)
        for (int v = 0; v < VECTORS; v++, at += WIDTH) {
            __builtin_prefetch(m->scales + (at + count * PANEL) * size);
            floats scales = load_scales(m->scale_type, m->scales + at * size);
            if (m->kind == NVFP4) scales *= ((const floats *)m->row_scales)[panel * VECTORS + v];
            group->scales[v] = m->kind == NVFP4 || m->kind == MXFP4 ? scales / 2 : scales;
            if (m->zeros) __builtin_prefetch(m->zeros + at + count * PANEL);
            group->zeros[v] = m->zeros ? __builtin_convertvector((ints)load_bytes(m->zeros + at), floats) : (floats){0} + 8;
        }
}

// Round `count` inputs, and put them in the order in which `levels_of` yields their weights.
INLINE void round_span(const int per_line, const float *x, int64_t count, Span *span) {
    vec parts[SPAN / LANES], most = splat(1e-30f), poison = {0}, sum = {0};
    UNROLL for (int i = 0; i < SPAN / LANES; i++) {
        parts[i] = load_some(x + i * LANES, count - i * LANES);
        most = vmax(vmax(parts[i], -parts[i]), most), poison += parts[i] * 0;  // NaN, unless all are finite
    }
    span->scale = max_lanes(most) / INT16_MAX + sum_lanes(poison);
    UNROLL for (int i = 0; i < SPAN / LANES; i++) {
        const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
        vec shifted = parts[i] * (1 / span->scale) + rounder;
        sum += shifted - rounder;
        const int steps = per_line / DEPTH;
        UNROLL for (int k = 0; k < LANES; k++) {
            Step *step = span->steps + (i * LANES + k) / per_line * steps + k % steps;
            set_input(step, k % per_line / steps, ((ivec)shifted)[k]);
        }
    }
    span->negated_sum = -sum_lanes(sum);
}

static void round_tile(const void *context, int64_t task) {
    const Projection *p = context;
    Block block = p->blocks[task / p->most_tiles];
    int64_t done = task % p->most_tiles * TILE_HEIGHT, first = block.first + done, width = p->matrix->inputs;
    for (int64_t r = 0, count = MIN(block.count - done, TILE_HEIGHT); r < count; r++) {
        const float *x = p->rows.x + (p->rows.gather ? p->rows.gather[first + r] : first + r) * width;
        Span *span = p->inputs + first * p->spans + r;
        for (int64_t k = 0; k < width; k += p->span_size, span += count)
            if (p->matrix->kind == INT8) round_span(4, x + k, MIN(width - k, p->span_size), span);
            else round_span(8, x + k, MIN(width - k, p->span_size), span);
    }
}

typedef struct {
    const char *weights;
    const Group *groups;
    const char *ahead;  // each stream is prefetched from here on,
    int64_t pace;       // this many bytes for each of its lines
} Panel;

// `count` rows times one panel.
INLINE void tile(const Kind kind, const int count, const Projection *p, const Span *x, Panel panel,
                 floats results[][VECTORS]) {
    const int steps = line_inputs(kind) / DEPTH;
    const uint64_t stream = p->matrix->stream_bytes, span_lines = p->span_size / line_inputs(kind);
    const int spans_to_groups = __builtin_ctzll(p->matrix->group / p->span_size);  // a shift
    floats outputs[TILE_HEIGHT][VECTORS] = {0};
    for (uint64_t span = 0, line = 0; span < p->spans; span++, x += count) {
        Sums sums[TILE_HEIGHT][VECTORS] = {0};
        _Pragma("GCC unroll 1") for (uint64_t i = 0; i < span_lines; i++, line++) {
            __builtin_prefetch(panel.ahead + line % STREAMS * stream + line / STREAMS * panel.pace);
            const bytes *stored = (const bytes *)(panel.weights + line % STREAMS * stream + line / STREAMS * LINE_BYTES);
            UNROLL for (int step = 0; step < steps; step++) {
                bytes levels[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) levels[v] = levels_of(kind, stored[v], step);
                UNROLL_ROWS for (int r = 0; r < count; r++)
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        sums[r][v] = add_step(sums[r][v], levels[v], x[r].steps + i * steps + step);
            }
        }
        const Group *group = panel.groups + (span >> spans_to_groups);
        UNROLL_ROWS for (int r = 0; r < count; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                floats sum = __builtin_convertvector(total(sums[r][v]), floats);
                if (kind == INT4) sum += group->zeros[v] * x[r].negated_sum;  // exact: all are integers below 2^24
                outputs[r][v] = multiply_add(sum, group->scales[v] * x[r].scale, outputs[r][v]);
            }
    }
    UNROLL_ROWS for (int r = 0; r < count; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) results[r][v] = outputs[r][v];
}

INLINE void tile_of_kind(const Kind kind, int count, const Projection *p, const Span *x, Panel panel,
                         floats results[][VECTORS]) {
    switch (count) {
#define TILE(n) case n: if (n <= TILE_HEIGHT) tile(kind, MIN(n, TILE_HEIGHT), p, x, panel, results); break;
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
    }
}

static void project_panel(const void *context, int64_t task) {
    const Projection *p = context;
    const Matrix *m = p->matrix;
    Block block = p->blocks[task / p->panels];
    int64_t index = block.matrix * p->panels + task % p->panels, tiles = CEIL_DIV(block.count, TILE_HEIGHT);
    Group groups[p->groups];
    widen_groups(m, index, p->groups, groups);
    // One tile streams its panel. Several share out the fetch of the next panel, so that memory never idles.
    const char *weights = m->data + index * panel_bytes(m);
    Panel panel = {weights, groups, weights + (tiles == 1 ? PREFETCH_BYTES : panel_bytes(m)), CEIL_DIV(LINE_BYTES, tiles)};
    for (int64_t first = block.first, end = first + block.count; first < end; first += TILE_HEIGHT) {
        int count = MIN(end - first, TILE_HEIGHT);
        const Span *x = p->inputs + first * p->spans;
        union { floats wide[TILE_HEIGHT][VECTORS]; vec halves[TILE_HEIGHT][2]; } results;
        if (m->kind == INT8) tile_of_kind(INT8, count, p, x, panel, results.wide);
        else if (m->kind == INT4) tile_of_kind(INT4, count, p, x, panel, results.wide);
        else tile_of_kind(NVFP4, count, p, x, panel, results.wide);  // MXFP4 differs only in its scales
        finish(m, &p->rows, first, count, task % p->panels, results.halves);
        panel.ahead += panel.pace * (panel_bytes(m) / LINE_BYTES);
    }
}

void project_quantized(const Matrix *m, Rows rows, const Block *blocks, int64_t count) {
    Projection p = {m, rows, blocks, panel_count(m), CEIL_DIV(m->inputs, m->group), .span_size = MIN(m->group, SPAN)};
    p.spans = CEIL_DIV(m->inputs, p.span_size);
    for (int64_t i = 0; i < count; i++) p.most_tiles = MAX(CEIL_DIV(blocks[i].count, TILE_HEIGHT), p.most_tiles);
    int64_t total = count ? blocks[count - 1].first + blocks[count - 1].count : 0;
    p.inputs = scratch(total * p.spans * sizeof(Span));
    parallel_for(count * p.most_tiles, round_tile, &p);
    parallel_for(count * p.panels, project_panel, &p);
    free(p.inputs);
}

void read_quantized_row(const Matrix *m, int64_t output, float scale, float *row) {
    int64_t panel = output / PANEL, column = output % PANEL, count = CEIL_DIV(m->inputs, m->group);
    Group groups[count];
    widen_groups(m, panel, count, groups);
    const char *weights = m->data + panel * panel_bytes(m) + 4 * column;
    for (int64_t g = 0, k = 0; g < count; g++) {
        float size = groups[g].scales[column / WIDTH][column % WIDTH], zero = groups[g].zeros[column / WIDTH][column % WIDTH];
        for (int64_t end = MIN(k + m->group, m->inputs); k < end; k++) {
            uint64_t at = m->kind == INT8 ? k : k / 2;
            int8_t stored = weights[line_offset(m, at / 4) + at % 4];
            int bits = stored >> k % 2 * 4 & 15;
            row[k] = (m->kind == INT8 ? stored : m->kind == INT4 ? bits - zero : DOUBLED_E2M1[bits]) * size * scale;
        }
    }
}
