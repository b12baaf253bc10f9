/* LoRA. An adapter adds B · A · x to a product, where A has few rows and B as few columns.
 *
 * Every linear layer is a site for one. `shrink` computes A · x in a phase before the product, and `expand` adds B
 * times that to the product's tile. Each row takes its own sequence's adapter, so a step reads the base's weights once
 * however many adapters it holds. compiler/patches.py writes an adapter's file. */
#pragma once
#include "matmul.h"

/* An adapter's matrices are cut into panels of 16 outputs, since that is a common rank. */
enum { MAX_RANK = 512, PANEL = 16, PANEL_VECTORS = PANEL / LANES };

/* The file begins with one of these for each site. B goes panel by panel, and in a panel by rank. A goes by panels of
 * ranks, in blocks of 32 inputs that are dealt whole to four stripes. At 16 bits a block is like a panel of B of rank
 * 32. At 8 it is uint8_t [8][16][4], by fours of inputs, and then its scales. */
typedef struct {
    int64_t rank; /* a multiple of PANEL; 0 where the adapter leaves the layer alone */
    int64_t a, b; /* offsets in the file */
} Patch;

/* A site's `bits` are 8 or 16. */
typedef struct {
    int index, bits, row_stride;
} Site;

/* With 8 bits, a panel's scales follow its codes. */
INLINE int panel_bytes(int bits, int rank) { return bits == 8 ? (rank + 2) * PANEL : 2 * rank * PANEL; }

INLINE const uint8_t *adapter_of(const Step *step, Site site, int row) {
    if (site.row_stride == PER_SEQUENCE) return step->spans[row].adapter;
    const int own_row = site.row_stride == PER_SAMPLE ? step->requests[row].row : row * site.row_stride;
    return step->spans[step->row_spans[own_row]].adapter;
}

INLINE Patch patch_of(const uint8_t *adapter, Site site) {
    return adapter ? ((const Patch *)adapter)[site.index] : (Patch){0};
}

/* Into the second-level cache. An adapter is read in pieces too short for the processor to foresee. */
INLINE void prefetch(const uint8_t *from, int bytes) {
    for (int i = 0; i < bytes + 63; i += 64) __builtin_prefetch(from + i, 0, 2);
}

/* Sixteen bfloat16 values are stored with values j and j + 8 in one word, so that widening needs no shuffle. */
INLINE void widen_panel(vec out[PANEL_VECTORS], const void *words) {
#if LANES == 16
    uint32_t __attribute__((vector_size(32))) pairs;
    memcpy(&pairs, words, sizeof pairs);
    const uvec twice = __builtin_shufflevector(pairs, pairs, FACING_8(0), FACING_8(0));
    out[0] = (vec)(twice << (uvec)((LANE_INDEX < 8) & 16) & 0xffff0000u);
#else
    out[0] = widen_bf16(words, 0), out[1] = widen_bf16(words, 1);
#endif
}

/* Four sums, so that a multiply-add need not wait for the one before. */
INLINE void add_panel(float *out, const uint8_t *b, int bits, const float *x, int rank) {
    vec sums[4][PANEL_VECTORS] = {0}, w[PANEL_VECTORS];
    for (int first = 0; first < rank; first += 4)
        UNROLL for (int k = 0; k < 4; k++, b += PANEL * bits / 8) {
            if (bits == 16) widen_panel(w, b);
            UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
                sums[k][j] = multiply_add(bits == 16 ? w[j] : as_floats(load_bytes((const int8_t *)b + j * LANES)),
                                          splat(x[first + k]), sums[k][j]);
        }
    if (bits == 8) widen_panel(w, b);
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) {
        const vec sum = (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j]);
        store(out + j * LANES, multiply_add(sum, bits == 8 ? w[j] : splat(1), load(out + j * LANES)));
    }
}

INLINE void add_rounded_block(vec out[PANEL_VECTORS], const uint8_t *block, const int8_t *x, const Rounding *rounding) {
    vec scales[PANEL_VECTORS];
    widen_panel(scales, block + BLOCK * PANEL);
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) {
        const ivec dots = begin_group(rounding);
        ivec sums = begin_block(dots, rounding);
        UNROLL for (int k = 0; k < BLOCK / 4; k++)
            sums = dot_quads(sums, (ivec)load(block + (k * PANEL + j * LANES) * 4), broadcast(x + 4 * k));
        out[j] = multiply_add(as_floats(end_block(dots, sums)), scales[j] * rounding->scale, out[j]);
    }
}

/* out[row][MAX_RANK] = A · x, where x is in groups of one block, and is not smoothed. */
SHARED void shrink(float *out, const Step *step, Site site, const void *x, int depth, Tile t) {
    const uint8_t *last = NULL;
    for (int row = t.row; row < t.row + t.rows; row++) {
        const uint8_t *adapter = adapter_of(step, site, row);
        const Patch patch = patch_of(adapter, site);
        const int64_t bytes = panel_bytes(site.bits, BLOCK);
        const int64_t stripe = (patch.rank / PANEL * depth + STRIPES - 1) / STRIPES;
        if (patch.rank && adapter != last) prefetch(adapter + patch.a, STRIPES * stripe * bytes);
        last = adapter;
        const int8_t *codes = (const int8_t *)x + (int64_t)row * quantized_bytes(depth);
        for (int panel = 0; panel < patch.rank / PANEL; panel++) {
            vec sums[PANEL_VECTORS] = {0};
            for (int b = 0, index = panel * depth; b < depth; b++, index++) {
                const uint8_t *block = adapter + patch.a + (index % STRIPES * stripe + index / STRIPES) * bytes;
                if (site.bits == 8) add_rounded_block(sums, block, codes + b * BLOCK, roundings_of(codes, depth) + b);
                else add_panel((float *)sums, block, 16, (const float *)x + ((int64_t)row * depth + b) * BLOCK, BLOCK);
            }
            memcpy(out + row * MAX_RANK + panel * PANEL, sums, sizeof sums);
        }
    }
}

/* All at once, before the tile's product: spread over its loop, these were slower. */
SHARED void fetch_for_expand(const Step *step, Site site, Tile t) {
    const uint8_t *last = NULL;
    for (int row = t.row; row < t.row + t.rows; row++) {
        const uint8_t *adapter = adapter_of(step, site, row);
        const Patch patch = patch_of(adapter, site);
        const int64_t bytes = panel_bytes(site.bits, patch.rank);
        if (patch.rank && adapter != last)
            prefetch(adapter + patch.b + t.column / PANEL * bytes, t.columns / PANEL * bytes);
        last = adapter;
    }
}

/* out[t.rows][stride] += B · shrunk */
SHARED void expand(float *out, int stride, const Step *step, Site site, const float *shrunk, Tile t) {
    for (int row = t.row; row < t.row + t.rows; row++, out += stride) {
        const uint8_t *adapter = adapter_of(step, site, row);
        const Patch patch = patch_of(adapter, site);
        for (int c = 0; patch.rank && c < t.columns; c += PANEL) {
            const uint8_t *b = adapter + patch.b + (int64_t)(t.column + c) / PANEL * panel_bytes(site.bits, patch.rank);
            if (site.bits == 8) add_panel(out + c, b, 8, shrunk + row * MAX_RANK, patch.rank);
            else add_panel(out + c, b, 16, shrunk + row * MAX_RANK, patch.rank);
        }
    }
}

INLINE void adapted_matmul(float *out, int stride, Matrix m, const void *x, const Step *step, Site site,
                           const float *shrunk, Tile t) {
    if (step->adapted) fetch_for_expand(step, site, t);
    matmul(out, stride, m, x, t);
    if (step->adapted) expand(out, stride, step, site, shrunk, t);
}
