/* 64-bit Arm with the dot product: the same contract as avx2.h. A vector is two of its 32 registers. */
#pragma once
#include <arm_neon.h>

#include "formats.h"

#define LOW(v) __builtin_shufflevector(v, v, 0, 1, 2, 3)
#define HIGH(v) __builtin_shufflevector(v, v, 4, 5, 6, 7)
INLINE vec both(float32x4_t low, float32x4_t high) { return __builtin_shufflevector(low, high, FACING(0)); }

INLINE vec multiply_add(vec a, vec b, vec c) {
    return both(vfmaq_f32(LOW(c), LOW(a), LOW(b)), vfmaq_f32(HIGH(c), HIGH(a), HIGH(b)));
}

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); } /* `fmax` would give NaN if either is */
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

INLINE vec load_halves(const half *from) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(from));
    return both(vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves));
}

INLINE void store_halves(half *to, vec v) {
    vst1q_u16(to, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(LOW(v)), HIGH(v))));
}

INLINE vec load_codes(const int8_t *from) {
    const int16x8_t codes = vmovl_s8(vld1_s8(from));
    return both(vcvtq_f32_s32(vmovl_s16(vget_low_s16(codes))), vcvtq_f32_s32(vmovl_high_s16(codes)));
}

/* `sdot` takes signed weights, so no sum needs a start. */
INLINE void round_group(Group *out, const vec v[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        const int16x8_t codes = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(LOW(v[i]))), vcvtnq_s32_f32(HIGH(v[i])));
        vst1_s8(out->codes + i * LANES, vqmovn_s16(codes));
    }
}

/* Inputs 4k to 4k + 3 of the outputs from 4j to 4j + 3. */
INLINE int8x16_t load_weights(const uint8_t *codes, int bits, int k, int j) {
    if (bits == 8) return vreinterpretq_s8_u8(vld1q_u8(codes + 64 * k + 16 * j) ^ WEIGHT_ZERO);
    const uint8x16_t pairs = vld1q_u8(codes + 32 * k + 16 * (j % 2));
    return vreinterpretq_s8_u8(vqtbl1q_u8(vld1q_u8(INT4_LEVELS) ^ WEIGHT_ZERO, j < 2 ? pairs & 15 : pairs >> 4));
}

enum { KERNEL_ROWS = 4 };

INLINE void dot_block(vec out[][2], const uint8_t *codes, int bits, const Group *x, int stride, int rows) {
    int32x4_t sums[KERNEL_ROWS][4] = {0};
    UNROLL for (int k = 0; k < GROUP / 4; k++)
        UNROLL for (int r = 0; r < rows; r++) {
            const int32x4_t sixteen = vreinterpretq_s32_s8(vld1q_s8(x[r * stride].codes + k / 4 * 16));
            const int8x16_t four = vreinterpretq_s8_s32(vdupq_n_s32(sixteen[k % 4]));
            UNROLL for (int j = 0; j < 4; j++) sums[r][j] = vdotq_s32(sums[r][j], load_weights(codes, bits, k, j), four);
        }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++)
            out[r][j] = both(vcvtq_f32_s32(sums[r][2 * j]), vcvtq_f32_s32(sums[r][2 * j + 1]));
}
