// The uniform numbers behind the sampler's noise. reference/sampling.py defines them.
#pragma once
#include "operands.h"

#define MIX(x) (x ^= x >> 16, x *= 0x7feb352du, x ^= x >> 15, x *= 0x846ca68bu, x ^= x >> 16)

INLINE uint32_t mix(uint32_t x) { return MIX(x); }
INLINE uvec vmix(uvec x) { return MIX(x); }

#define MAX_UNIFORM (1 - 0x1p-24f)

typedef struct { uint32_t first, second; } NoiseKey;

INLINE NoiseKey noise_key(const Sampling *sampling, int64_t row) {
    uint32_t low = sampling->seed_low[row], high = sampling->seed_high[row], position = sampling->positions[row];
    return (NoiseKey){mix(low + mix(high + mix(position + 0x1e3779b9u))),
                      mix(high + mix(low + mix(position + 0x3c6ef372u)))};
}

// The noise is -log(-log1p(-MIN(uniform, MAX_UNIFORM))).
INLINE vec uniform_of(NoiseKey key, uvec tokens) {
    return (__builtin_convertvector(vmix(vmix(tokens + key.first) ^ key.second), vec) + 0.5f) * 0x1p-32f;
}

// The noise is at most -log(uniform), which spares nearly all tokens the logarithms. The slack covers rounding.
INLINE ivec cannot_beat(vec uniform, vec scaled_logits, float score) {
    return uniform > vexp(scaled_logits - (score - 0.01f - fabsf(score) * 0x1p-21f));
}

// In sampling.c: the best noisy score among the logits that reach the cutoff, and its token.
void draw_token(const float *logits, int64_t count, const Sampling *sampling, int64_t row, int64_t first_token,
                float cutoff, float *score, int32_t *token);
