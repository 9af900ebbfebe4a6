// Rounds an output head to int8 for screening.c, and bounds how far each token's two logits can be apart.
#include "operands.h"

#define GROUP 32

// For a row w and its rounding q: the most by which the kernels' products with x differ, over |x|.
//
// With Euclidean lengths, n inputs and u = 2^-24, the Cauchy-Schwarz inequality bounds each cause:
// - The weights' rounding gives |w - q|.
// - The int8 kernel moves an input by at most 0.51 / 32767 of the largest of its 32. That gives less than 2^-13 |q|.
// - A scaled fp32 sum, in any order, gives (n + 1) u |w| in the float kernel and (n / 32 + 5) u |q| in the int8 one.
//   Taking the lengths and the margin in fp32 costs (n + 10) u |w - q|. With the terms in u^2, these three stay below
//   3 (n + 8) u (|w| + |w - q|).
// - Underflow gives less than 2^-50, as screening.c takes no tiny x.
static float error_bound(float length, float rounding, int64_t n) {
    float arithmetic = 0x1p-13f + 3 * (n + 8) * 0x1p-24f;
    return rounding + arithmetic * (length + rounding) + 0x1p-50f;
}

// Leaves in `w` what the rounding has missed, and returns the bits of the bf16 scale.
static uint16_t round_group(float *w, int8_t *values) {
    vec most = splat(1e-30f);
    for (int i = 0; i < GROUP; i += LANES) most = vmax(vmax(load(w + i), -load(w + i)), most);
    union { float value; uint32_t bits; } scale = {max_lanes(most) / INT8_MAX};
    scale.bits = (scale.bits + 0xffff) & 0xffff0000u;  // upwards, so that every level fits
    for (int i = 0; i < GROUP; i += LANES) {
        typedef int8_t narrow __attribute__((vector_size(LANES)));
        const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
        vec shifted = load(w + i) / scale.value + rounder;
        narrow levels = __builtin_convertvector((ivec)shifted, narrow);
        memcpy(values + i, &levels, sizeof levels);
        store(w + i, load(w + i) - (shifted - rounder) * scale.value);
    }
    return scale.bits >> 16;
}

typedef struct {
    const Matrix *head;
    int8_t *values;    // [outputs][groups][GROUP]
    uint16_t *scales;  // [outputs][groups]
    float *errors;
} Job;

static void round_token(const void *context, int64_t token) {
    const Job *job = context;
    int64_t n = job->head->inputs, groups = CEIL_DIV(n, GROUP), first = token * groups;
    float w[groups * GROUP];
    memset(w, 0, sizeof w);
    plait_embed(&(int32_t){token}, job->head, 0, 1, 1, w);
    float length = sqrtf(dot(w, w, n));
    for (int64_t g = 0; g < groups; g++)
        job->scales[first + g] = round_group(w + g * GROUP, job->values + (first + g) * GROUP);
    job->errors[token] = error_bound(length, sqrtf(dot(w, w, n)), n);
}

void plait_round_head(const Matrix *head, int8_t *values, uint16_t *scales, float *errors) {
    parallel_for(head->outputs, round_token, &(Job){head, values, scales, errors});
}
