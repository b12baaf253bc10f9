/* 64-bit Arm with the dot product: the same contract as avx2.h. A vector is two of its 32 registers. */
#pragma once
#include <arm_neon.h>

#include "formats.h"

#define LOW(v) __builtin_shufflevector(v, v, 0, 1, 2, 3)
#define HIGH(v) __builtin_shufflevector(v, v, 4, 5, 6, 7)
#define BOTH(low, high) __builtin_shufflevector(low, high, FACING(0))

INLINE vec multiply_add(vec a, vec b, vec c) {
    return BOTH(vfmaq_f32(LOW(c), LOW(a), LOW(b)), vfmaq_f32(HIGH(c), HIGH(a), HIGH(b)));
}

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); } /* `fmax` would give NaN if either is */
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }
INLINE ivec nearest(vec v) { return BOTH(vcvtnq_s32_f32(LOW(v)), vcvtnq_s32_f32(HIGH(v))); }

INLINE ivec load_bytes(const int8_t *from) {
    const int16x8_t shorts = vmovl_s8(vld1_s8(from));
    return BOTH(vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts));
}

INLINE ivec load_pairs(const int8_t *from) {
    return BOTH((int32x4_t)vmovl_s8(vld1_s8(from)), (int32x4_t)vmovl_s8(vld1_s8(from + 8)));
}

INLINE ivec look_up(const uint8_t table[16], ivec places) {
    const uint8x16_t entries = vld1q_u8(table);
    return BOTH((int32x4_t)vqtbl1q_u8(entries, (uint8x16_t)LOW(places)),
                (int32x4_t)vqtbl1q_u8(entries, (uint8x16_t)HIGH(places)));
}

INLINE int32x4_t products_of_pairs(int32x4_t a, int32x4_t b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) {
    return (ivec)((uvec)sums + (uvec)BOTH(products_of_pairs(LOW(a), LOW(b)), products_of_pairs(HIGH(a), HIGH(b))));
}

enum { KERNEL_ROWS = 4, NARROW_SUMS = 0 };

/* `sdot` takes signed weights, so every sum starts at zero. */
INLINE ivec dot_quads(ivec sums, ivec weights, ivec x) {
    const ivec w = (ivec)((uvec)weights ^ 0x01010101u * WEIGHT_ZERO);
    return BOTH(vdotq_s32(LOW(sums), (int8x16_t)LOW(w), (int8x16_t)LOW(x)),
                vdotq_s32(HIGH(sums), (int8x16_t)HIGH(w), (int8x16_t)HIGH(x)));
}

INLINE void start_sums(Rounding *roundings, const int8_t *codes, int blocks) { roundings->start = 0; }
