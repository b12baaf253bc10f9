/* Makes rows into the input of a product, and reads a token's row back out of a packed matrix. */
#pragma once
#include "matmul.h"
#include "rows.h"

/* Before rounding for NARROW_SUMS, neither half of a block is longer than this. */
#define HALF_NORM 179.0f

#define BUTTERFLY(v, n) multiply_add(v, choose((LANE_INDEX & n) == 0, splat(1), splat(-1)), SWAP(v, n))

/* Multiplies by the Hadamard matrix of this size, which spreads an outlier over all the values. */
INLINE void hadamard(vec v[], int size) {
    UNROLL for (int n = 1; n < size / LANES; n *= 2)
        UNROLL for (int i = 0; i < size / LANES; i++)
            if (i & n) {
                const vec a = v[i - n], b = v[i];
                v[i - n] = a + b, v[i] = a - b;
            }
    UNROLL for (int i = 0; i < size / LANES; i++) {
        v[i] = BUTTERFLY(v[i], 1);
        v[i] = BUTTERFLY(v[i], 2);
        v[i] = BUTTERFLY(v[i], 4);
        if (LANES > 8) v[i] = BUTTERFLY(v[i], 8);
    }
}

INLINE float peak_magnitude(const vec v[], int count) {
    vec peak = {0};
    UNROLL for (int i = 0; i < count; i++) peak = larger(peak, absolute(v[i]));
    return largest_lane(peak);
}

/* The finest scale under which no 16-bit sum can go wrong: each half of a block has a norm within HALF_NORM, and each
 * value and each sum of neighbours is within 127. */
INLINE float narrow_scale(const vec v[], int blocks) {
    vec peak = {0}, longest = {0};
    UNROLL for (int b = 0; b < blocks; b++) {
        vec squares = {0};
        UNROLL for (int i = b * BLOCK / LANES; i < (b + 1) * BLOCK / LANES; i++) {
            squares = multiply_add(v[i], v[i], squares);
            peak = larger(peak, larger(absolute(v[i]), absolute(v[i] + SWAP(v[i], 1))));
        }
        squares += SWAP(squares, 4);
        longest = larger(longest, squares + SWAP(squares, 1));
    }
    return sqrtf(largest_lane(larger(peak * peak * (1.0f / (127 * 127)), longest * (1 / (HALF_NORM * HALF_NORM)))));
}

/* Columns [column, column + n) of a row of `depth` blocks: each times its factor, if there are any, and then rotated
 * and rounded group by group. */
INLINE void quantize(int8_t *row, int depth, int group, const float *x, const float *factors, int column, int n) {
    for (int first = 0; first < n; first += group) {
        vec v[MAX_GROUP / LANES];
        UNROLL for (int i = 0; i < group / LANES; i++) {
            v[i] = load_first(x + first + i * LANES, n % group ? n - first - i * LANES : LANES, 0);
            if (factors) v[i] *= load(factors + column + first + i * LANES);
        }
        hadamard(v, group);
        const float finest = NARROW_SUMS ? narrow_scale(v, group / BLOCK) : peak_magnitude(v, group / LANES) / 127;
        const float scale = finest + 1e-18f;
        int8_t *codes = row + column + first;
        UNROLL for (int i = 0; i < group / LANES; i++) store_narrow(codes + i * LANES, nearest(v[i] * (1 / scale)), 8);
        roundings_of(row, depth)[(column + first) / BLOCK].scale = scale;
    }
    for (int first = column; first < column + n; first += group) /* apart, since a wide load waits for narrow stores */
        start_sums(roundings_of(row, depth) + first / BLOCK, row + first, group / BLOCK);
}

/* A bfloat16 product takes its rows as they are, filled to a whole block with zeros. */
INLINE void pad(float *out, const float *x, int for_adapters, int n) {
    for (int i = 0; i < ROUND_UP(n, BLOCK); i += LANES) {
        vec v = load_first(x + i, n - i, 0);
#ifdef MATRIX_UNIT
        if (has_matrix_unit && !for_adapters) v = split(v);
#endif
        store(out + i, v);
    }
}

INLINE float bf16_at(const void *words, int output) {
    const uint32_t both = ((const uint32_t *)words)[output % HALF_STRIP];
    return (union { uint32_t bits; float value; }){output < HALF_STRIP ? both << 16 : both & 0xffff0000u}.value;
}

/* So a tied embedding is stored once. The `factors` undo its smoothing. */
INLINE void embed(float *out, Matrix m, const float *factors, int token) {
    const int j = token % BLOCK;
    for (int first = 0; first < m.depth * BLOCK; first += m.group) {
        const int block = token / BLOCK * m.depth + first / BLOCK;
        if (m.bits == 16) {
            for (int k = 0; k < BLOCK; k++) out[first + k] = bf16_at(line_of(m, block, k), j);
            continue;
        }
        uint32_t fours[MAX_GROUP / 4];
        for (int k = 0; k < m.group / 4; k++) {
            memcpy(fours + k, line_of(m, block, 2 * k + j / HALF_STRIP) + j % HALF_STRIP * 4, 4);
            fours[k] ^= 0x01010101u * WEIGHT_ZERO;
        }
        vec v[MAX_GROUP / LANES];
        UNROLL for (int i = 0; i < m.group / LANES; i++)
            v[i] = as_floats(load_bytes((const int8_t *)fours + i * LANES)) * bf16_at(scales_of(m, block), j);
        hadamard(v, m.group);
        UNROLL for (int i = 0; i < m.group / LANES; i++)
            store(out + first + i * LANES, factors ? v[i] * load(factors + first + i * LANES) : v[i]);
    }
}
