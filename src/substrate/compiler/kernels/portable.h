/* Any little-endian processor: the same contract as avx2.h, in plain C. */
#pragma once
#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

/* float16 and float32 differ in exponent bias by 112. The cache holds finite values only. */
INLINE vec load_halves(const half *from) {
    uvec bits;
    for (int i = 0; i < LANES; i++) bits[i] = from[i];
    return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE void store_halves(half *to, vec v) {
    uvec bits = (uvec)(absolute(v) * 0x1p-112f);
    bits = (bits + 0xfff + (bits >> 13 & 1)) >> 13 | ((uvec)v >> 16 & 0x8000);
    for (int i = 0; i < LANES; i++) to[i] = (half)bits[i];
}

INLINE vec load_codes(const int8_t *from) {
    vec v;
    for (int i = 0; i < LANES; i++) v[i] = from[i];
    return v;
}

INLINE void round_group(Group *out, const vec v[4]) {
    for (int k = 0; k < GROUP; k++) out->codes[k] = (int8_t)lrintf(v[k / LANES][k % LANES]);
}

enum { KERNEL_ROWS = 4 };

INLINE void dot_block(vec out[][2], const uint8_t *codes, int bits, const Group *x, int stride, int rows) {
    for (int j = 0; j < PANEL; j++) {
        int16_t w[GROUP];
        for (int k = 0; k < GROUP; k++) {
            int code = bits == 8 ? codes[(k / 4 * PANEL + j) * 4 + k % 4]
                                 : INT4_LEVELS[codes[(k / 4 * LANES + j % LANES) * 4 + k % 4] >> j / LANES * 4 & 15];
            w[k] = (int16_t)(code - WEIGHT_ZERO);
        }
        for (int r = 0; r < rows; r++) {
            int sum = 0;
            for (int k = 0; k < GROUP; k++) sum += w[k] * x[r * stride].codes[k];
            out[r][j / LANES][j % LANES] = (float)sum;
        }
    }
}
