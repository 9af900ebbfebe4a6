// KV pages in each format: how a head's vector is stored, and how a page is widened to floats.
//
// A page holds keys as [kv_head][head_dim][16], like a weight panel, and values as [kv_head][16][head_dim].
// The scales of int8 are [kv_head][16].
#pragma once
#include "operands.h"
#include "wide.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

// The keys or the values of a layer.
typedef struct {
    char *entries;
    float *scales;
    PageFormat format;
    int64_t dim, transposed;
} Pool;

INLINE Pool keys_of(const KVCache *cache, PageFormat format, int64_t dim) {
    return (Pool){cache->keys, cache->key_scales, format, dim, .transposed = 1};
}

INLINE Pool values_of(const KVCache *cache, PageFormat format, int64_t dim) {
    return (Pool){cache->values, cache->value_scales, format, dim, .transposed = 0};
}

INLINE int64_t entry_bytes(PageFormat format) {
    return format == PAGES_FLOAT32 ? 4 : format == PAGES_FLOAT16 || format == PAGES_BFLOAT16 ? 2 : 1;
}

// A sheet is one KV head's part of a page. Its number is page * kv_heads + kv_head.
INLINE char *sheet_at(const Pool *pool, int64_t sheet) {
    return pool->entries + sheet * PAGE_SIZE * pool->dim * entry_bytes(pool->format);
}

// Where in its sheet a token has its dimension i.
INLINE int64_t index_in_sheet(const Pool *pool, int64_t token, int64_t i) {
    return pool->transposed ? i * PAGE_SIZE + token : token * pool->dim + i;
}

// The bits of the nearest narrow float, and of the even one in a tie. `most` is the largest that is finite.
INLINE uint32_t narrow_float(float x, int exponent_bits, int fraction_bits, float most) {
    typedef union { float number; uint32_t bits; } Float;
    uint32_t sign_bit = 1u << (exponent_bits + fraction_bits), sign = signbit(x) ? sign_bit : 0;
    if (isnan(x)) return sign_bit - 1;
    int cut = 23 - fraction_bits, less_bias = 128 - (1 << (exponent_bits - 1));
    Float size = {MIN(fabsf(x), most)}, least_normal = {.bits = (less_bias + 1u) << 23};
    if (size.number < least_normal.number)
        return sign | (uint32_t)rintf(size.number / least_normal.number * (1 << fraction_bits));
    uint32_t rounded = (size.bits + (1u << (cut - 1)) - 1 + (size.bits >> cut & 1)) >> cut;
    return sign | (rounded - (less_bias << fraction_bits));
}

INLINE void store_vector(const Pool *pool, int64_t sheet, int64_t token, const float *x) {
    void *to = sheet_at(pool, sheet);
    float scale = 0;
    if (pool->format == PAGES_INT8) {
        for (int64_t i = 0; i < pool->dim; i++) scale = MAX(scale, fabsf(x[i]));
        scale = MAX(1e-30f, scale * (1.0f / 127));
        pool->scales[sheet * PAGE_SIZE + token] = scale;
    }
    for (int64_t i = 0; i < pool->dim; i++) {
        int64_t at = index_in_sheet(pool, token, i);
        switch (pool->format) {
        case PAGES_FLOAT32: ((float *)to)[at] = x[i]; break;
        case PAGES_FLOAT16: ((uint16_t *)to)[at] = narrow_float(x[i], 5, 10, 65504); break;
        case PAGES_BFLOAT16: ((uint16_t *)to)[at] = narrow_float(x[i], 8, 7, 0x1.fep127f); break;
        case PAGES_E4M3: ((uint8_t *)to)[at] = narrow_float(x[i], 4, 3, 448); break;
        case PAGES_E5M2: ((uint8_t *)to)[at] = narrow_float(x[i], 5, 2, 57344); break;
        case PAGES_INT8: ((int8_t *)to)[at] = lrintf(x[i] / scale); break;
        }
    }
}

// GCC 12 turns the portable form of these conversions into many instructions.
typedef int16_t shorts __attribute__((vector_size(2 * WIDE_LANES)));
typedef uint16_t ushorts __attribute__((vector_size(2 * WIDE_LANES)));

INLINE shorts load_shorts(const char *from) {
    shorts v;
    memcpy(&v, from, sizeof v);
    return v;
}

#if defined(__AVX512F__) && defined(__F16C__)
INLINE shorts bytes_to_shorts(const char *from) { return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)from)); }
INLINE iwide bytes_to_ints(const char *from) { return (iwide)_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)from)); }
INLINE iwide shorts_to_ints(shorts v) { return (iwide)_mm512_cvtepi16_epi32((__m256i)v); }
INLINE wide halves_to_floats(shorts v) { return (wide)_mm512_cvtph_ps((__m256i)v); }
#elif defined(__AVX2__) && defined(__F16C__)
INLINE shorts bytes_to_shorts(const char *from) { return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((void *)from)); }
INLINE iwide bytes_to_ints(const char *from) { return (iwide)_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)from)); }
INLINE iwide shorts_to_ints(shorts v) { return (iwide)_mm256_cvtepi16_epi32((__m128i)v); }
INLINE wide halves_to_floats(shorts v) { return (wide)_mm256_cvtph_ps((__m128i)v); }
#elif defined(__aarch64__)
typedef union { iwide ints; wide floats; int32x4_t int_parts[2]; float32x4_t float_parts[2]; } TwoRegisters;

INLINE shorts bytes_to_shorts(const char *from) { return (shorts)vmovl_s8(vld1_s8((const int8_t *)from)); }

INLINE iwide shorts_to_ints(shorts v) {
    return (TwoRegisters){.int_parts = {vmovl_s16(vget_low_s16((int16x8_t)v)), vmovl_high_s16((int16x8_t)v)}}.ints;
}

INLINE iwide bytes_to_ints(const char *from) { return shorts_to_ints(bytes_to_shorts(from)); }

INLINE wide halves_to_floats(shorts v) {
    float16x8_t halves = (float16x8_t)v;
    return (TwoRegisters){.float_parts = {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)}}.floats;
}
#else
INLINE shorts bytes_to_shorts(const char *from) {
    int8_t __attribute__((vector_size(WIDE_LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, shorts);
}

INLINE iwide shorts_to_ints(shorts v) { return __builtin_convertvector(v, iwide); }
INLINE iwide bytes_to_ints(const char *from) { return shorts_to_ints(bytes_to_shorts(from)); }
INLINE wide halves_to_floats(shorts v) { return (wide)((uwide)shorts_to_ints(v) << 13 & 0x8fffffff) * 0x1p112f; }
#endif

INLINE wide load_entries(const char *from, PageFormat format) {
    switch (format) {
    case PAGES_FLOAT16: return halves_to_floats(load_shorts(from));
    case PAGES_BFLOAT16: return (wide)((uwide)shorts_to_ints(load_shorts(from)) << 16);
    // E5M2 is the upper byte of a float16. E4M3 is the 7 bits after the top two of the float16 of x / 256.
    case PAGES_E5M2: return halves_to_floats((shorts)((ushorts)bytes_to_shorts(from) << 8));
    case PAGES_E4M3: return halves_to_floats((shorts)((ushorts)bytes_to_shorts(from) << 7 & 0xbfff)) * 256.0f;
    default: return __builtin_convertvector(bytes_to_ints(from), wide);
    }
}

INLINE void widen_floats(const char *from, PageFormat format, int64_t count, float *to) {
    UNROLL for (int64_t i = 0; i < count; i += WIDE_LANES)
        store_wide(to + i, load_entries(from + i * entry_bytes(format), format));
}

INLINE void widen_int8_keys(const char *from, const float *scales, int64_t dim, float *to) {
    for (int token = 0; token < PAGE_SIZE; token += WIDE_LANES) {
        wide scale = load_wide(scales + token);
        UNROLL for (int64_t i = token; i < PAGE_SIZE * dim; i += PAGE_SIZE)
            store_wide(to + i, load_entries(from + i, PAGES_INT8) * scale);
    }
}

INLINE void widen_int8_values(const char *from, const float *scales, int64_t dim, float *to) {
    int64_t whole = dim / WIDE_LANES * WIDE_LANES;
    for (int token = 0; token < PAGE_SIZE; token++, from += dim, to += dim) {
        float scale = scales[token];
        for (int64_t i = 0; i < whole; i += WIDE_LANES) store_wide(to + i, load_entries(from + i, PAGES_INT8) * scale);
        for (int64_t i = whole; i < dim; i++) to[i] = (int8_t)from[i] * scale;
    }
}

// A sheet as floats: itself if it holds them, and otherwise a copy in `room`.
static inline const float *read_sheet(const Pool *pool, int64_t sheet, float *room) {
    const char *from = sheet_at(pool, sheet);
    int64_t count = PAGE_SIZE * pool->dim;
    switch (pool->format) {
    case PAGES_FLOAT32: return (const float *)from;
    case PAGES_FLOAT16: widen_floats(from, PAGES_FLOAT16, count, room); break;
    case PAGES_BFLOAT16: widen_floats(from, PAGES_BFLOAT16, count, room); break;
    case PAGES_E4M3: widen_floats(from, PAGES_E4M3, count, room); break;
    case PAGES_E5M2: widen_floats(from, PAGES_E5M2, count, room); break;
    case PAGES_INT8:
        if (pool->transposed) widen_int8_keys(from, pool->scales + sheet * PAGE_SIZE, pool->dim, room);
        else if (pool->dim == 64) widen_int8_values(from, pool->scales + sheet * PAGE_SIZE, 64, room);  // unrolled
        else widen_int8_values(from, pool->scales + sheet * PAGE_SIZE, pool->dim, room);
    }
    return room;
}
