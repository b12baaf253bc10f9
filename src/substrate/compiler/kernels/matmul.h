/* Matrix products over one tile. Each output is summed in the same order however many rows share the tile.
 *
 * A group of a strip's weights stays in the first-level cache while all the rows meet it, a band at a time. A band's
 * integer sums are in registers, and are scaled into floats once for each group. */
#pragma once
#include "formats.h"
#include "step.h"

enum { TILE_ROWS = 64 }; /* as in compiler/fuse.py */

/* One of the codes that have no line of their own, from the spare bits of those that do. */
INLINE uvec gather_code(Matrix m, int64_t block, int k, int pair, int high) {
    const int spare = 8 - m.bits, first = (k - m.bits) * m.bits;
    uvec code = {0};
    UNROLL for (int i = 0; i < m.bits; i++) {
        const int start = MAX(i * spare, first), end = MIN((i + 1) * spare, first + m.bits);
        if (start >= end) continue;
        const uvec bytes = (uvec)load(line_of(m, block, 2 * i + high) + pair * sizeof bytes);
        code |= bytes >> (m.bits + first - i * spare) & 0x01010101u * ((1 << (end - first)) - (1 << (start - first)));
    }
    return code;
}

/* Inputs 4k to 4k + 3 of a pair's low or high outputs, as bytes. */
INLINE ivec load_weights(Matrix m, int64_t block, int k, int pair, int high) {
    const unsigned lowest = 0x01010101u * (WEIGHT_ZERO - (1 << m.bits) / 2);
    if (m.bits > 4 && k >= m.bits) return (ivec)(gather_code(m, block, k, pair, high) + lowest);
    const uint8_t *line = line_of(m, block, m.bits > 4 ? 2 * k + high : k);
    if (m.bits > 4 || !high) prefetch_after(line);
    const uvec bytes = (uvec)load(line + pair * sizeof bytes);
    if (m.bits > 4) return (ivec)((bytes & 0x01010101u * ((1 << m.bits) - 1)) + lowest);
    return look_up(INT4_LEVELS, (ivec)(bytes >> 4 * high & 0x0f0f0f0f));
}

/* What a group's sum begins as, what a block's products are added to, and what that makes of the group's sum. */
INLINE ivec begin_group(const Rounding *own) { return NARROW_SUMS ? (ivec){0} : broadcast(&own->start); }
INLINE ivec begin_block(ivec dots, const Rounding *own) { return NARROW_SUMS ? broadcast(&own->start) : dots; }
INLINE ivec end_block(ivec dots, ivec sums) { return NARROW_SUMS ? dot_pairs(dots, sums, 0x10001 + (ivec){0}) : sums; }

/* The group that begins with a strip's block number `first`. */
INLINE void add_integers(float out[][BLOCK], Matrix m, int strip, int first, int pair, const int8_t *x, int rows) {
    const int64_t stride = quantized_bytes(m.depth), block = (int64_t)strip * m.depth + first;
#define ROUNDING(r) (roundings_of(x + r * stride, m.depth) + first)
    ivec dots[KERNEL_ROWS][2], sums[KERNEL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) dots[r][0] = dots[r][1] = begin_group(ROUNDING(r));
    ROLLED for (int64_t b = 0; b < m.group / BLOCK; b++) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < 2; j++) sums[r][j] = begin_block(dots[r][j], ROUNDING(r) + b);
        UNROLL for (int k = 0; k < BLOCK / 4; k++) {
            const ivec w[2] = {load_weights(m, block + b, k, pair, 0), load_weights(m, block + b, k, pair, 1)};
            UNROLL for (int r = 0; r < rows; r++) {
                const ivec four = broadcast(x + r * stride + (first + b) * BLOCK + 4 * k);
                UNROLL for (int j = 0; j < 2; j++) sums[r][j] = dot_quads(sums[r][j], w[j], four);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < 2; j++) dots[r][j] = end_block(dots[r][j], sums[r][j]);
    }
    prefetch_after(scales_of(m, block));
    UNROLL for (int j = 0; j < 2; j++) {
        const vec scales = widen_bf16(scales_of(m, block) + pair * sizeof scales, j);
        UNROLL for (int r = 0; r < rows; r++) {
            float *to = out[r] + j * HALF_STRIP + pair * LANES;
            store(to, multiply_add(as_floats(dots[r][j]), scales * ROUNDING(r)->scale, load(to)));
        }
    }
#undef ROUNDING
}

INLINE void add_floats(float out[][BLOCK], Matrix m, int strip, int first, int pair, const float *x, int rows) {
    vec sums[KERNEL_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++) sums[r][j] = load(out[r] + j * HALF_STRIP + pair * LANES);
    const uint8_t *lines = line_of(m, (int64_t)strip * m.depth + first, 0) + pair * sizeof(vec);
    ROLLED for (const float *end = (x += first * BLOCK) + BLOCK; x < end; x += STRIPES, lines += CACHE_LINE)
        UNROLL for (int k = 0; k < STRIPES; k++) {
            const uint8_t *words = lines + k * stripe_bytes(m);
            const vec w[2] = {widen_bf16(words, 0), widen_bf16(words, 1)};
            prefetch_after(words);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int j = 0; j < 2; j++)
                    sums[r][j] = multiply_add(w[j], splat(x[r * m.depth * BLOCK + k]), sums[r][j]);
        }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 2; j++) store(out[r] + j * HALF_STRIP + pair * LANES, sums[r][j]);
}

INLINE void add_band(float out[][BLOCK], Matrix m, int strip, int first, const void *x, int rows) {
    ROLLED for (int pair = 0; pair < PAIRS; pair++)
        if (m.bits == 16) add_floats(out, m, strip, first, pair, x, rows);
        else add_integers(out, m, strip, first, pair, x, rows);
}

#ifdef MATRIX_UNIT
#include "matrix_unit.h"
#endif

/* out[t.rows][stride] = x · mᵀ, where x holds quantised rows, or floats for 16 bits. */
INLINE void matmul(float *out, int stride, Matrix m, const void *x, Tile t) {
    const int64_t row_bytes = m.bits == 16 ? m.depth * BLOCK * sizeof(float) : quantized_bytes(m.depth);
    const uint8_t *own = (const uint8_t *)x + t.row * row_bytes;
    ROLLED for (int c = 0; c < t.columns; c += BLOCK) {
        FLOATS sums[TILE_ROWS][BLOCK];
        memset(sums, 0, t.rows * sizeof *sums);
        const int strip = (t.column + c) / BLOCK;
        int done = 0;
#ifdef MATRIX_UNIT
        if (has_matrix_unit) done = multiply_in_the_unit(sums, m, strip, own, t.rows);
#endif
        ROLLED for (int first = 0; first < m.depth; first += m.group / BLOCK)
            for (int r = done, rows; r < t.rows; r += rows)
                switch (rows = t.rows - r >= KERNEL_ROWS ? KERNEL_ROWS : MIN(t.rows - r, 4)) {
                case 1: add_band(sums + r, m, strip, first, own + r * row_bytes, 1); break;
                case 2: add_band(sums + r, m, strip, first, own + r * row_bytes, 2); break;
                case 3: add_band(sums + r, m, strip, first, own + r * row_bytes, 3); break;
                case KERNEL_ROWS: add_band(sums + r, m, strip, first, own + r * row_bytes, KERNEL_ROWS); break;
                default: add_band(sums + r, m, strip, first, own + r * row_bytes, 4);
                }
        for (int r = 0; r < t.rows; r++) memcpy(out + r * stride + c, sums[r], sizeof *sums);
    }
}
