/* x86-64 with AVX2, FMA and F16C. */
#pragma once
#include <immintrin.h>

#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }  /* b, if either is NaN */
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); } /* likewise */
INLINE vec load_halves(const half *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
INLINE vec load_codes(const int8_t *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE void store_halves(half *to, vec v) { _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, 0)); }

/* Rounds a group's 32 floats into its codes, and starts a 16-bit sum for each half. */
INLINE void round_group(Group *out, const vec v[4]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); /* packing interleaves the 128-bit lanes */
    __m256i codes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
    _mm256_storeu_si256((__m256i *)out->codes, codes);

    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8((char)WEIGHT_ZERO), codes);
    __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
    _mm_storeu_si32(&out->start, _mm_sub_epi16(_mm_setzero_si128(), sums));
}

INLINE __m256i broadcast_word(const void *from) {
    float word;
    memcpy(&word, from, sizeof word);
    return (__m256i)splat(word);
}

enum { KERNEL_ROWS = 4 };

/* The integer products of one block's 16 outputs with one group of each of `rows` rows.
 *
 * `maddubs` leaves two 16-bit sums for each output, one for each half of the group. They stay 16 bits wide for
 * the whole group, which saves a widening multiply after every product. They wrap on the way, and that is
 * harmless: the bounds on both sides' norms make the true total fit. */
INLINE void dot_block(vec out[][2], const uint8_t *codes, int bits, const Group *x, int stride, int rows) {
    __m256i sums[KERNEL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = broadcast_word(&x[r * stride].start);
    UNROLL for (int k = 0; k < GROUP / 4; k++) {
        __m256i w[2];
        if (bits == 8) {
            w[0] = _mm256_loadu_si256((const __m256i *)codes + 2 * k);
            w[1] = _mm256_loadu_si256((const __m256i *)codes + 2 * k + 1);
        } else {
            __m256i levels = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)INT4_LEVELS));
            __m256i both = _mm256_loadu_si256((const __m256i *)codes + k), nibble = _mm256_set1_epi8(15);
            w[0] = _mm256_shuffle_epi8(levels, both & nibble);
            w[1] = _mm256_shuffle_epi8(levels, _mm256_srli_epi16(both, 4) & nibble);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            __m256i four = broadcast_word(x[r * stride].codes + 4 * k);
            UNROLL for (int j = 0; j < 2; j++) {
                sums[r][j] = _mm256_add_epi16(sums[r][j], _mm256_maddubs_epi16(w[j], four));
                __asm__ volatile("" : "+x"(sums[r][j])); /* or the compiler regroups the additions, and spills */
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++)
            out[r][j] = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r][j], _mm256_set1_epi16(1)));
}
