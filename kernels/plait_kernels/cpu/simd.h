// Vectors of 8 floats in the vector extensions of GCC and Clang, which lower them to AVX2 or NEON.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LANES 8
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(32)));
typedef int32_t ivec __attribute__((vector_size(32)));
typedef uint32_t uvec __attribute__((vector_size(32)));
typedef vec unaligned_vec __attribute__((aligned(4), may_alias));

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }
INLINE ivec lane_numbers(void) { return (ivec){0, 1, 2, 3, 4, 5, 6, 7}; }
INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec v) { *(unaligned_vec *)to = v; }
INLINE vec where(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec vmax(vec a, vec b) { return where(a > b, a, b); }

// For the end of an array: at most `count` lanes are touched, and the others read as zero.
INLINE vec load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec v = {0};
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE ivec load_some_ints(const int32_t *from, int64_t count) {
    if (count >= LANES) return (ivec)load(from);
    ivec v = {0};
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float *to, vec v, int64_t count) {
    if (count >= LANES) store(to, v);
    else for (int i = 0; i < count; i++) to[i] = v[i];
}

INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE int any_lane(ivec mask) {
    typedef int64_t pairs __attribute__((vector_size(32)));
    pairs p = (pairs)mask;
    return ((p[0] | p[2]) | (p[1] | p[3])) != 0;
}

INLINE float max_lanes(vec v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++) most = MAX(v[i], most);
    return most;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about one ulp. It is 0 below -87 and saturates above 88.
INLINE vec vexp(vec x) {
    ivec tiny = x < -87.0f;
    x = where(x > 88.0f, splat(88.0f), x);
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    vec series = splat(1.0f / 5040) * r + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    series = (series * r + 1.0f) * r + 1.0f;
    return where(tiny, splat(0), (vec)(((uvec)shifted + 127) << 23) * series);
}

// For positive normal x = 2^n m with m within a factor sqrt(2) of 1: log(m) = 2 atanh((m - 1) / (m + 1)), to a few ulp.
INLINE vec vlog(vec x) {
    ivec n = ((ivec)x - 0x3f3504f3) >> 23;  // the bits of sqrt(1 / 2)
    vec m = (vec)((uvec)x - ((uvec)n << 23)), r = (m - 1) / (m + 1), s = r * r;
    vec series = (((s * (2.0f / 9) + 2.0f / 7) * s + 2.0f / 5) * s + 2.0f / 3) * s + 2;
    return __builtin_convertvector(n, vec) * 0.693147181f + r * series;
}

INLINE vec silu(vec x) { return x / (1.0f + vexp(-x)); }

INLINE float dot(const float *a, const float *b, int64_t count) {
    vec sum = {0};
    for (int64_t i = 0; i < count; i += LANES) sum += load_some(a + i, count - i) * load_some(b + i, count - i);
    return sum_lanes(sum);
}

// Working memory, aligned to a cache line. The caller frees it.
static inline void *scratch(size_t bytes) {
    void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
    if (!memory) {
        fprintf(stderr, "out of memory: a kernel could not allocate %zu bytes\n", bytes);
        abort();
    }
    return memory;
}
