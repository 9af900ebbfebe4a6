// Exact dot products of small integers with 16-bit inputs, by the widest instructions that the host has.
//
// A vector has WIDTH lanes of 32 bits, one for each output. In one step a lane multiplies DEPTH levels by as many
// inputs, and adds the products to its sum.
//
// | host              | WIDTH | DEPTH | a step                                                        |
// | AVX-512 with VNNI | 16    | 2     | vpdpwssd                                                      |
// | AVX2              | 8     | 2     | vpdpwssd with AVX-VNNI, otherwise vpmaddwd and an addition    |
// | NEON with dotprod | 4     | 4     | sdot, for the inputs' high bytes and again for their low ones |
// | NEON              | 4     | 2     | smlal and smlal2                                              |
// | any other         | 4     | 2     | plain multiplications                                         |
#pragma once
#include "simd.h"

// The sums of TILE_HEIGHT rows and TILE_WIDTH outputs fit in the registers.
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define WIDTH 16
#define TILE_WIDTH 32
#define TILE_HEIGHT 8
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define WIDTH 8
#define TILE_WIDTH 16
#define TILE_HEIGHT 6
#else
#define WIDTH 4
#define TILE_WIDTH 16
#define TILE_HEIGHT 3
#endif

#if WIDTH > 4
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VECTOR(type) type __attribute__((vector_size(4 * WIDTH)))
typedef VECTOR(float) floats;
typedef VECTOR(int32_t) ints;
typedef VECTOR(uint32_t) uints;
typedef VECTOR(int16_t) words;
typedef VECTOR(uint16_t) uwords;
typedef VECTOR(uint8_t) bytes;

#ifdef __ARM_FEATURE_DOTPROD
#define DEPTH 4
// An input is 256 high + low + 128, since sdot takes only signed bytes.
typedef struct { int8_t high[DEPTH], low[DEPTH]; } Step;
typedef struct { int32x4_t high, low, levels; } Sums;

INLINE void set_input(Step *step, int i, int16_t x) { step->high[i] = x >> 8, step->low[i] = (x & 255) - 128; }
INLINE bytes signed_byte(bytes line, int which) { return line; }
INLINE bytes nibble(bytes line, int which) { return which ? line >> 4 : line & 15; }
INLINE ints total(Sums sums) { return (ints)(sums.high * 256 + sums.low + sums.levels * 128); }

INLINE Sums add_step(Sums sums, bytes levels, const Step *x) {
    int8x8_t both = vld1_s8((const int8_t *)x);
    sums.high = vdotq_lane_s32(sums.high, (int8x16_t)levels, both, 0);
    sums.low = vdotq_lane_s32(sums.low, (int8x16_t)levels, both, 1);
    sums.levels = vdotq_s32(sums.levels, (int8x16_t)levels, vdupq_n_s8(1));
    return sums;
}
#else
#define DEPTH 2
typedef union { int16_t inputs[DEPTH]; int32_t both; } Step;

INLINE void set_input(Step *step, int i, int16_t x) { step->inputs[i] = x; }
// One field of every 16-bit word, widened to fill it.
INLINE bytes signed_byte(bytes line, int which) { return (bytes)((words)((uwords)line << (8 - 8 * which)) >> 8); }
INLINE bytes nibble(bytes line, int which) { return (bytes)((uwords)line >> 4 * which & 15); }

#ifdef __aarch64__
typedef struct { int32x4_t first, second; } Sums;  // of two outputs each, whose products are not yet paired

INLINE ints total(Sums sums) { return (ints)vpaddq_s32(sums.first, sums.second); }

INLINE Sums add_step(Sums sums, bytes levels, const Step *x) {
    int16x8_t inputs = (int16x8_t)vdupq_n_s32(x->both);
    sums.first = vmlal_s16(sums.first, vget_low_s16((int16x8_t)levels), vget_low_s16(inputs));
    sums.second = vmlal_high_s16(sums.second, (int16x8_t)levels, inputs);
    return sums;
}
#else
typedef ints Sums;

INLINE ints total(Sums sums) { return sums; }

INLINE Sums add_step(Sums sums, bytes levels, const Step *x) {
#if WIDTH == 16
    // Given the intrinsic, GCC 12 copies the sums to and fro around it.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(_mm512_set1_epi32(x->both)));
    return sums;
#elif WIDTH == 8 && defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(_mm256_set1_epi32(x->both)));
    return sums;
#elif WIDTH == 8
    sums += (ints)_mm256_madd_epi16((__m256i)levels, _mm256_set1_epi32(x->both));
    __asm__("" : "+x"(sums));  // or the compiler puts the additions off, and spills the products
    return sums;
#else
    return sums + ((ints)((uints)levels << 16) >> 16) * x->inputs[0] + ((ints)levels >> 16) * x->inputs[1];
#endif
}
#endif
#endif

// table[index] for each byte, all below 16.
INLINE bytes look_up(const int8_t table[16], bytes index) {
#if WIDTH == 16
    return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)index);
#elif WIDTH == 8
    return (bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)index);
#elif defined(__aarch64__)
    return (bytes)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index);
#else
    _Pragma("GCC unroll 1") for (int i = 0; i < 4 * WIDTH; i++) index[i] = table[index[i]];
    return index;
#endif
}

// a b + c. Left to itself, a compiler may round once in one tile and twice in another.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if WIDTH == 16
    return _mm512_fmadd_ps(a, b, c);
#elif WIDTH == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// WIDTH unsigned numbers, one to a lane.
INLINE uints load_bytes(const void *from) {
#if WIDTH == 16
    return (uints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif WIDTH == 8
    return (uints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#else
    const uint8_t *each = from;
    return (uints){each[0], each[1], each[2], each[3]};
#endif
}

INLINE uints load_words(const void *from) {
#if WIDTH == 16
    return (uints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
#elif WIDTH == 8
    return (uints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
#else
    const uint16_t *each = from;
    return (uints){each[0], each[1], each[2], each[3]};
#endif
}

// From the bits of a narrow float, with a sign. Magnitudes from `first_nan` on become NaN.
INLINE floats widen_float(uints bits, const int exponent_bits, const int fraction_bits, const uint32_t first_nan) {
    const int size = exponent_bits + fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
    uints magnitude = bits & ((1u << size) - 1), is_tiny = (uints)(magnitude < 1u << fraction_bits);
    uints normal = (magnitude << (23 - fraction_bits)) + ((127u - bias) << 23);
    uints tiny = (uints)(__builtin_convertvector((ints)magnitude, floats) / (float)(1 << (bias - 1 + fraction_bits)));
    return (floats)((is_tiny & tiny) | (~is_tiny & normal) | (uints)(magnitude >= first_nan) | bits >> size << 31);
}

INLINE floats load_fp16(const void *from) {
#if WIDTH == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif WIDTH == 8
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)vld1_u16(from));
#else
    return widen_float(load_words(from), 5, 10, 0x7c00);
#endif
}
