/* x86-64 with AVX-512 and VNNI: the same contract as avx2.h, in vectors of 16. */
#pragma once
#include <immintrin.h>

#define LANES 16
#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE ivec nearest(vec v) { return (ivec)_mm512_cvtps_epi32(v); }

INLINE ivec load_bytes(const int8_t *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE ivec load_pairs(const int8_t *from) {
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

INLINE ivec look_up(const uint8_t table[16], ivec places) {
    return (ivec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)places);
}

INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) {
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

enum { KERNEL_ROWS = 8, NARROW_SUMS = 0 };

INLINE ivec dot_quads(ivec sums, ivec weights, ivec x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

INLINE void start_sums(Rounding *roundings, const int8_t *codes, int blocks) {
    __m256i sums = _mm256_setzero_si256();
    UNROLL for (int b = 0; b < blocks; b++)
        sums = _mm256_dpbusd_epi32(sums, _mm256_set1_epi8((char)WEIGHT_ZERO),
                                   _mm256_loadu_si256((const __m256i *)codes + b));
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    roundings->start = -_mm_cvtsi128_si32(_mm_add_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
}
