/* Matrix products over one tile. Each output is summed in the same order however many rows share the tile. */
#pragma once
#include "formats.h"
#include "step.h"

INLINE int block_bytes(int bits) {
    return bits == 4 ? sizeof(Int4Block) : bits == 8 ? sizeof(Int8Block) : sizeof(Bf16Block);
}

/* Weights still to be asked for. While one panel is multiplied, the next comes from memory at an even rate. */
typedef struct {
    uintptr_t next;
    int bytes_per_block;
} Prefetch;

INLINE void prefetch_share(Prefetch *ahead) {
    for (int i = 0; i < ahead->bytes_per_block; i += CACHE_LINE) __builtin_prefetch((void *)(ahead->next + i), 0, 2);
    ahead->next += ahead->bytes_per_block;
}

INLINE void add_integer_block(vec sums[][2], const uint8_t *block, int bits, const Group *x, int groups, int rows) {
    vec dots[KERNEL_ROWS][2], scales[2];
    dot_block(dots, block, bits, x, groups, rows);
    widen_bf16(scales, bits == 8 ? ((const Int8Block *)block)->scales : ((const Int4Block *)block)->scales);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++)
            sums[r][j] = multiply_add(dots[r][j], scales[j] * x[r * groups].scale, sums[r][j]);
}

INLINE void add_bf16_block(vec sums[][2], const Bf16Block *block, const float *x, int groups, int rows) {
    for (int k = 0; k < GROUP; k++) {
        vec w[2];
        widen_bf16(w, block->values[k]);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < 2; j++)
                sums[r][j] = multiply_add(w[j], splat(x[r * groups * GROUP + k]), sums[r][j]);
    }
}

/* One panel times `rows` rows from `row` on, few enough that their sums stay in registers. */
INLINE void multiply_panel(float *out, int stride, const uint8_t *panel, int bits, const void *x, int groups, int row,
                           int rows, Prefetch *ahead) {
    vec sums[KERNEL_ROWS][2] = {0};
    for (int g = 0; g < groups; g++, panel += block_bytes(bits)) {
        prefetch_share(ahead);
        int first = row * groups + g;
        if (bits == 16) add_bf16_block(sums, (const Bf16Block *)panel, (const float *)x + first * GROUP, groups, rows);
        else add_integer_block(sums, panel, bits, (const Group *)x + first, groups, rows);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++) store(out + r * stride + j * LANES, sums[r][j]);
}

/* out[t.rows][stride] = x · matrixᵀ, where x holds Groups for 4 or 8 bits and floats for 16. */
INLINE void matmul(float *out, int stride, const uint8_t *matrix, int bits, const void *x, int groups, Tile t) {
    const int64_t panel_bytes = (int64_t)groups * block_bytes(bits);
    const int passes = (t.rows + KERNEL_ROWS - 1) / KERNEL_ROWS;
    for (int c = 0; c < t.columns; c += PANEL) {
        const uint8_t *panel = matrix + (t.column + c) / PANEL * panel_bytes;
        Prefetch ahead = {(uintptr_t)panel + panel_bytes, block_bytes(bits) / passes};
        for (int r = 0; r < t.rows; r += KERNEL_ROWS) {
#define PASS(rows) multiply_panel(out + r * stride + c, stride, panel, bits, x, groups, t.row + r, rows, &ahead)
            switch (t.rows - r) {
            case 1: PASS(1); break;
            case 2: PASS(2); break;
            case 3: PASS(3); break;
            default: PASS(KERNEL_ROWS);
            }
#undef PASS
        }
    }
}
