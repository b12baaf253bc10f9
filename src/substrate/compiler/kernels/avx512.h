/* x86-64 with AVX-512 and VNNI: the same contract as avx2.h, with a whole panel in one vector. */
#pragma once
#include <immintrin.h>

#define LANES 16
#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec load_halves(const half *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE void store_halves(half *to, vec v) { _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, 0)); }

INLINE vec load_codes(const int8_t *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)));
}

INLINE void round_group(Group *out, const vec v[2]) {
    const __m512i low = _mm512_cvtps_epi32(v[0]), high = _mm512_cvtps_epi32(v[1]);
    _mm_storeu_si128((__m128i *)out->codes, _mm512_cvtsepi32_epi8(low));
    _mm_storeu_si128((__m128i *)out->codes + 1, _mm512_cvtsepi32_epi8(high));
    uvec sums = (uvec)low + (uvec)high; /* unsigned, since a NaN rounds to INT32_MIN */
    sums += SWAP(sums, 8), sums += SWAP(sums, 4), sums += SWAP(sums, 2), sums += SWAP(sums, 1);
    out->start = (int32_t)(sums[0] * -WEIGHT_ZERO);
}

/* Inputs 4k to 4k + 3 of each of a block's outputs, as bytes. */
INLINE __m512i load_weights(const uint8_t *codes, int bits, int k) {
    if (bits == 8) return _mm512_loadu_si512(codes + 64 * k);
    const uvec both = (uvec)_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)codes + k));
    const uvec places = both >> (uvec)((LANE_INDEX >= 8) & 4) & 0x0f0f0f0f;
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)INT4_LEVELS)), (__m512i)places);
}

enum { KERNEL_ROWS = 8 }; /* two `dpbusd` start in each cycle, and each takes four */

INLINE void dot_block(vec out[][1], const uint8_t *codes, int bits, const Group *x, int stride, int rows) {
    __m512i sums[KERNEL_ROWS];
    UNROLL for (int r = 0; r < rows; r++) sums[r] = _mm512_set1_epi32(x[r * stride].start);
    UNROLL for (int k = 0; k < GROUP / 4; k++) {
        const __m512i w = load_weights(codes, bits, k);
        UNROLL for (int r = 0; r < rows; r++) {
            int32_t four;
            memcpy(&four, x[r * stride].codes + 4 * k, sizeof four);
            sums[r] = _mm512_dpbusd_epi32(sums[r], w, _mm512_set1_epi32(four));
        }
    }
    UNROLL for (int r = 0; r < rows; r++) out[r][0] = _mm512_cvtepi32_ps(sums[r]);
}
