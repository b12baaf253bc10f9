/* LoRA. An adapter adds B · A · x to a product, where A has few rows and B as few columns.
 *
 * Every linear layer is a site for one. `shrink` computes A · x in a phase before the product, and `expand` adds B
 * times that to the product's tile. Each row takes its own sequence's adapter, so a step reads the base's weights once
 * however many adapters it holds. compiler/patches.py writes an adapter's file. */
#pragma once
#include "matmul.h"

enum { MAX_RANK = 512 };

/* The file begins with one of these for each site. A is a Matrix. B goes panel by panel, and in a panel by rank. */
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

/* out[row][MAX_RANK] = A · x. Neighbouring rows with one adapter read its A together. */
static __attribute__((noinline)) void shrink(float *out, const Step *step, Site site, const void *x, int groups,
                                             Tile t) {
    for (int row = t.row, rows; row < t.row + t.rows; row += rows) {
        const uint8_t *adapter = adapter_of(step, site, row);
        for (rows = 1; row + rows < t.row + t.rows && adapter_of(step, site, row + rows) == adapter;) rows++;
        const Patch patch = patch_of(adapter, site);
        if (!patch.rank) continue;
        const int panels = patch.rank / PANEL;
        prefetch(adapter + patch.a, panels * groups * block_bytes(site.bits));
        const Tile run = {row, rows, 0, patch.rank};
        float *to = out + row * MAX_RANK;
        if (site.bits == 8) matmul(to, MAX_RANK, (Matrix){adapter + patch.a, 8, panels, groups}, x, run);
        else matmul(to, MAX_RANK, (Matrix){adapter + patch.a, 16, panels, groups}, x, run);
    }
}

/* All at once, before the tile's product: spread over its loop, these were slower. */
static __attribute__((noinline)) void fetch_for_expand(const Step *step, Site site, Tile t) {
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

/* Four sums, so that a multiply-add need not wait for the one before. */
INLINE void expand_panel(float *out, const uint8_t *b, int bits, const float *shrunk, int rank) {
    vec sums[4][PANEL_VECTORS] = {0}, w[PANEL_VECTORS];
    for (int first = 0; first < rank; first += 4)
        UNROLL for (int k = 0; k < 4; k++, b += PANEL * bits / 8) {
            if (bits == 16) widen_bf16(w, (const uint32_t *)b);
            UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
                sums[k][j] = multiply_add(bits == 16 ? w[j] : load_codes((const int8_t *)b + j * LANES),
                                          splat(shrunk[first + k]), sums[k][j]);
        }
    if (bits == 8) widen_bf16(w, (const uint32_t *)b);
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) {
        const vec sum = (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j]);
        store(out + j * LANES, multiply_add(sum, bits == 8 ? w[j] : splat(1), load(out + j * LANES)));
    }
}

/* out[t.rows][stride] += B · shrunk */
static __attribute__((noinline)) void expand(float *out, int stride, const Step *step, Site site, const float *shrunk,
                                             Tile t) {
    for (int row = t.row; row < t.row + t.rows; row++, out += stride) {
        const uint8_t *adapter = adapter_of(step, site, row);
        const Patch patch = patch_of(adapter, site);
        for (int c = 0; patch.rank && c < t.columns; c += PANEL) {
            const uint8_t *b = adapter + patch.b + (int64_t)(t.column + c) / PANEL * panel_bytes(site.bits, patch.rank);
            if (site.bits == 8) expand_panel(out + c, b, 8, shrunk + row * MAX_RANK, patch.rank);
            else expand_panel(out + c, b, 16, shrunk + row * MAX_RANK, patch.rank);
        }
    }
}

INLINE void adapted_matmul(float *out, int stride, Matrix m, const void *x, const Step *step, Site site,
                           const float *shrunk, Tile t) {
    if (step->adapted) fetch_for_expand(step, site, t);
    matmul(out, stride, m, x, t);
    if (step->adapted) expand(out, stride, step, site, shrunk, t);
}
