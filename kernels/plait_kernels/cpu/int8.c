// Projections by int8 weights that have a scale for each group of 32 inputs.
//
// Inputs are rounded to 16 bits, with a scale for each group too. That loses next to nothing, and a core multiplies
// twice as many such integers as floats. A line is a panel's weights for two inputs, as 16 words: word 2j + i has
// input i's weight for output j in its low byte, and for output j + 8 in its high byte. Lines are dealt to streams as
// in linear.c. The scales are bf16, [panel][group][16], paired as bf16 weights are.
#include "panels.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define GROUP 32
#define LINE_BYTES 32
#define GROUP_BYTES (GROUP / 2 / STREAMS * LINE_BYTES)  // in a stream

typedef int16_t words __attribute__((vector_size(32)));
typedef uint16_t unsigned_words __attribute__((vector_size(32)));
typedef struct { int32_t pairs[GROUP / 2]; float scale; } Group;  // of one row's inputs

typedef struct { const Matrix *matrix; Rows rows; const Block *blocks; Group *inputs; int64_t groups; } Projection;

// Each 32-bit lane holds two integers. The result has the sum of their two products.
INLINE ivec multiply_pairs(ivec a, ivec b) {
#ifdef __AVX2__
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

static void round_row(const void *context, int64_t row) {
    const Projection *p = context;
    int64_t left = p->matrix->inputs;
    const float *x = p->rows.x + (p->rows.gather ? p->rows.gather[row] : row) * left;
    for (Group *group = p->inputs + row * p->groups; left > 0; group++, x += GROUP, left -= GROUP) {
        vec parts[GROUP / LANES], most = splat(1e-30f), poison = {0};
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            parts[i] = load_some(x + i * LANES, left - i * LANES);
            most = vmax(vmax(parts[i], -parts[i]), most), poison += parts[i] * 0;  // NaN, unless all are finite
        }
        group->scale = max_lanes(most) / INT16_MAX + sum_lanes(poison);
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            typedef int16_t narrow __attribute__((vector_size(16)));
            // Adding this leaves the nearest integer in the low bits.
            narrow rounded = __builtin_convertvector((ivec)(parts[i] * (1 / group->scale) + 0x1.8p23f), narrow);
            memcpy(group->pairs + i * LANES / 2, &rounded, sizeof rounded);
        }
    }
}

// `count` rows times one panel. Meanwhile each stream is prefetched from `ahead`, `pace` bytes for each line.
INLINE void tile(const int count, const Projection *p, int64_t first, int64_t panel, const char *weights,
                 const char *scales, const char *ahead, int64_t pace) {
    int64_t stream = p->matrix->stream_bytes;
    const Group *x[TILE_ROWS];
    vec sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < count; r++) x[r] = p->inputs + (first + r) * p->groups, sums[r][0] = sums[r][1] = splat(0);
    for (int64_t g = 0; g < p->groups; g++, scales += LINE_BYTES) {
        ivec low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
        __builtin_prefetch(scales + PREFETCH_BYTES);
        _Pragma("GCC unroll 1") for (int k = 0; k < GROUP / 2; k += STREAMS, weights += LINE_BYTES, ahead += pace)
            _Pragma("GCC unroll 1") for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(ahead + s * stream);
                words line = (words)load(weights + s * stream);
                ivec w_low = (ivec)((words)((unsigned_words)line << 8) >> 8), w_high = (ivec)(line >> 8);
                UNROLL for (int r = 0; r < count; r++) {
                    ivec pair = (ivec){0} + x[r][g].pairs[k + s];
                    low[r] += multiply_pairs(w_low, pair);
                    high[r] += multiply_pairs(w_high, pair);
                }
            }
        uvec both = (uvec)load(scales);
        UNROLL for (int r = 0; r < count; r++) {
            sums[r][0] += __builtin_convertvector(low[r], vec) * ((vec)(both << 16) * x[r][g].scale);
            sums[r][1] += __builtin_convertvector(high[r], vec) * ((vec)(both & 0xffff0000u) * x[r][g].scale);
        }
    }
    finish(p->matrix, &p->rows, first, count, panel, sums);
}

static void project_panel(const void *context, int64_t task) {
    const Projection *p = context;
    int64_t panels = panel_count(p->matrix), panel = task % panels, bytes = p->groups * GROUP_BYTES;
    Block block = p->blocks[task / panels];
    int64_t index = block.matrix * panels + panel, tiles = CEIL_DIV(block.count, TILE_ROWS);
    const char *weights = p->matrix->data + index * bytes, *scales = p->matrix->scales + index * p->groups * LINE_BYTES;
    const char *ahead = weights + (tiles == 1 ? PREFETCH_BYTES : bytes);
    int64_t pace = CEIL_DIV(LINE_BYTES, tiles);
    for (int64_t done = 0; tiles > 0; tiles--, ahead += pace * (bytes / LINE_BYTES)) {
        int64_t count = CEIL_DIV(block.count - done, tiles), first = block.first + done;
        switch (count) {
#define TILE(n) case n: tile(n, p, first, panel, weights, scales, ahead, pace); break;
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
        }
        done += count;
    }
}

void project_int8(const Matrix *m, Rows rows, const Block *blocks, int64_t count) {
    int64_t total = count ? blocks[count - 1].first + blocks[count - 1].count : 0, groups = CEIL_DIV(m->inputs, GROUP);
    Projection projection = {m, rows, blocks, scratch(total * groups * sizeof(Group)), groups};
    parallel_for(total, round_row, &projection);
    parallel_for(count * panel_count(m), project_panel, &projection);
    free(projection.inputs);
}

void read_row_int8(const Matrix *m, int64_t output, float scale, float *row) {
    int64_t groups = CEIL_DIV(m->inputs, GROUP), first = output / PANEL * groups, j = output % LANES;
    int high = output % PANEL >= LANES;
    for (int64_t k = 0; k < m->inputs; k++) {
        const char *line = m->data + first * GROUP_BYTES + k / 2 % STREAMS * m->stream_bytes + k / 2 / STREAMS * LINE_BYTES;
        uint32_t both = ((const uint32_t *)(m->scales + (first + k / GROUP) * LINE_BYTES))[j];
        union { uint32_t bits; float value; } group = {high ? both & 0xffff0000u : both << 16};
        row[k] = (int8_t)line[4 * j + k % 2 * 2 + high] * group.value * scale;
    }
}
