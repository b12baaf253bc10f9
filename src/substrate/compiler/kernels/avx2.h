/* x86-64 with AVX2 and FMA. This header also says what every instruction set must give. */
#pragma once
#include <immintrin.h>

#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }  /* b, if either is NaN */
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); } /* likewise */
INLINE ivec nearest(vec v) { return (ivec)_mm256_cvtps_epi32(v); }

/* Signed bytes, widened: one for each lane, or a pair of 16-bit values. */
INLINE ivec load_bytes(const int8_t *from) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }

INLINE ivec load_pairs(const int8_t *from) {
    return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

/* Replaces each byte, which is under 16, with that entry of the table. */
INLINE ivec look_up(const uint8_t table[16], ivec places) {
    const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (ivec)_mm256_shuffle_epi8(entries, (__m256i)places);
}

/* Adds to each lane the products of its two 16-bit values. */
INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) {
    __m256i added = _mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    __asm__("" : "+x"(added)); /* or the compiler regroups the additions, and spills */
    return (ivec)added;
}

/* A product has this many rows' sums in registers.
 *
 * With NARROW_SUMS, a lane is two 16-bit sums, one for each half of a block: inputs 0, 1, 4, 5... and 2, 3, 6, 7...
 * They are widened once for each block, which saves a multiply after every product. They wrap on the way, and that is
 * harmless: both sides are rounded so that the true total fits. */
enum { KERNEL_ROWS = 6, NARROW_SUMS = 1 };

/* Adds to each lane the products of its four weights and four activations. */
INLINE ivec dot_quads(ivec sums, ivec weights, ivec x) {
    __m256i added = _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
    __asm__ volatile("" : "+x"(added));
    return (ivec)added;
}

/* Sets the `start` of a group: of each of its blocks with NARROW_SUMS, or else of the first. */
INLINE void start_sums(Rounding *roundings, const int8_t *codes, int blocks) {
    UNROLL for (int b = 0; b < blocks; b++) {
        const __m256i own = (__m256i)load(codes + b * BLOCK);
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8((char)WEIGHT_ZERO), own);
        __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
        _mm_storeu_si32(&roundings[b].start, _mm_sub_epi16(_mm_setzero_si128(), sums));
    }
}
