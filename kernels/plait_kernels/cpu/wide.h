// The host's widest vector of floats: 16 with AVX-512, and otherwise simd.h's 8. A lane's result is the same in both.
#pragma once
#include "simd.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define WIDE_LANES 16
#else
#define WIDE_LANES LANES
#endif

typedef float wide __attribute__((vector_size(4 * WIDE_LANES)));
typedef int32_t iwide __attribute__((vector_size(4 * WIDE_LANES)));
typedef uint32_t uwide __attribute__((vector_size(4 * WIDE_LANES)));
typedef wide unaligned_wide __attribute__((aligned(4), may_alias));

INLINE wide load_wide(const float *from) { return *(const unaligned_wide *)from; }
INLINE void store_wide(float *to, wide v) { *(unaligned_wide *)to = v; }

// Otherwise GCC loads a vector again for each product that uses it, and the loads become the limit.
INLINE wide in_register(wide v) {
#ifdef __AVX__
    __asm__("" : "+v"(v));
#endif
    return v;
}

// At most `count` lanes are touched, and the others read as zero.
INLINE wide load_some_wide(const float *from, int64_t count) {
    if (count >= WIDE_LANES) return load_wide(from);
    wide v = {0};
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

// a > b ? a : b
INLINE wide max_wide(wide a, wide b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX__)
    return _mm256_max_ps(a, b);
#else
    return vmax(a, b);
#endif
}

INLINE int any_above(wide v, float x) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(v, _mm512_set1_ps(x), _CMP_GT_OQ) != 0;
#else
    return any_lane(v > x);
#endif
}

// simd.h's `vexp`, bit for bit, for x <= 0.
INLINE wide exp_wide(wide x) {
    const float rounder = 0x1.8p23f;
    wide shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    wide r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    wide series = 1.0f / 5040 * r + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    series = (series * r + 1.0f) * r + 1.0f;
    return (wide)(~(x < -87.0f) & (iwide)((wide)(((uwide)shifted + 127) << 23) * series));
}
