/* Matrix products over one tile. Each output is summed in the same order however many rows share the tile. */
#pragma once
#include "formats.h"
#include "step.h"

enum { PREFETCHED_BLOCKS = 16 };

typedef vec Sums[KERNEL_ROWS][PANEL_VECTORS];

INLINE void add_integer_block(Sums sums, const uint8_t *block, int bits, const Group *x, int groups, int rows) {
    vec dots[KERNEL_ROWS][PANEL_VECTORS], scales[PANEL_VECTORS];
    dot_block(dots, block, bits, x, groups, rows);
    widen_bf16(scales, scales_of(block, bits));
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
            sums[r][j] = multiply_add(dots[r][j], scales[j] * x[r * groups].scale, sums[r][j]);
}

INLINE void add_bf16_block(Sums sums, const Bf16Block *block, const float *x, int groups, int rows) {
    for (int k = 0; k < GROUP; k++) {
        vec w[PANEL_VECTORS];
        widen_bf16(w, block->values[k]);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
                sums[r][j] = multiply_add(w[j], splat(x[r * groups * GROUP + k]), sums[r][j]);
    }
}

/* One panel times `rows` rows from `row` on, few enough that their sums stay in registers.
 * The first rows to meet a panel find it `cold`. */
INLINE void multiply_panel(float *out, int stride, Matrix m, int panel, const void *x, int row, int rows, int cold) {
    Sums sums = {0};
    for (int g = 0; g < m.groups; g++) {
        const void *block = m.blocks + block_offset(m, panel, g);
        const int64_t group = (int64_t)row * m.groups + g;
        if (cold) prefetch_block(m, panel * m.groups + g + PREFETCHED_BLOCKS);
        if (m.bits == 16) add_bf16_block(sums, block, (const float *)x + group * GROUP, m.groups, rows);
        else add_integer_block(sums, block, m.bits, (const Group *)x + group, m.groups, rows);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < PANEL_VECTORS; j++) store(out + r * stride + j * LANES, sums[r][j]);
}

/* out[t.rows][stride] = x · mᵀ, where x holds Groups for 4 or 8 bits and floats for 16. */
INLINE void matmul(float *out, int stride, Matrix m, const void *x, Tile t) {
#ifdef BAND_ROWS
    if (has_bands && m.bits == 16) return multiply_split(out, stride, m, x, t);
    const int banded = has_bands ? t.rows / BAND_ROWS * BAND_ROWS : 0;
    if (banded) multiply_bands(out, stride, m, x, (Tile){t.row, banded, t.column, t.columns});
    out += banded * stride, t.row += banded, t.rows -= banded;
#endif
    for (int c = 0; c < t.columns; c += PANEL)
        for (int r = 0, rows; r < t.rows; r += rows) {
            const int panel = (t.column + c) / PANEL;
            float *to = out + r * stride + c;
            rows = t.rows - r >= KERNEL_ROWS ? KERNEL_ROWS : MIN(t.rows - r, 4);
            switch (rows) {
            case 1: multiply_panel(to, stride, m, panel, x, t.row + r, 1, !r); break;
            case 2: multiply_panel(to, stride, m, panel, x, t.row + r, 2, !r); break;
            case 3: multiply_panel(to, stride, m, panel, x, t.row + r, 3, !r); break;
            case KERNEL_ROWS: multiply_panel(to, stride, m, panel, x, t.row + r, KERNEL_ROWS, !r); break;
            default: multiply_panel(to, stride, m, panel, x, t.row + r, 4, !r);
            }
        }
}
