/* x86-64 with AMX: avx512.h, and the matrix unit for 16 rows or more.
 *
 * The unit gives the same integers as `dot_block`, and they are scaled and summed in the same order. So a row's
 * result does not depend on which of the two computed it. */
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include "avx512.h"
#include "step.h"

#define BAND_ROWS 16
enum {
    STAGED = 16, /* blocks that are made ready at a time, and then serve every band of a tile */
    AHEAD = 2,   /* the matrix unit works this many blocks ahead of the vector units, which hides its latency */
};

/* Linux lends the unit only to a process that asks, and a sandbox may refuse. */
static int has_bands;
__attribute__((constructor)) static void ask_for_bands(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    has_bands = !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}

/* Two sets of three registers, for even and odd blocks: the products, a group of each row, and a block. */
static void shape_registers(void) {
    static const struct {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {{1}, {64, GROUP, 64, 64, GROUP, 64}, {BAND_ROWS, BAND_ROWS, GROUP / 4, BAND_ROWS, BAND_ROWS, GROUP / 4}};
    _tile_loadconfig(&shapes); /* every time, since another release's program may have run on this thread */
}

/* A block as the matrix unit takes it: aligned, signed, and 8 bits wide. */
typedef struct {
    __m512i codes[GROUP / 4];
    vec scales;
} Staged;

INLINE void stage(Staged *out, const uint8_t *block, int bits) {
    UNROLL for (int k = 0; k < GROUP / 4; k++)
        out->codes[k] = load_weights(block, bits, k) ^ _mm512_set1_epi8((char)WEIGHT_ZERO);
    widen_bf16(&out->scales, scales_of(block, bits));
}

#define DOT_BAND(products, rows, block, out, x, stride, codes) \
    (_tile_zero(products), _tile_loadd(rows, x, stride), _tile_loadd(block, codes, 64), \
     _tile_dpbssd(products, rows, block), _tile_stored(products, out, 64))

/* Adds `count` blocks' products with one band of rows to its sums. Meanwhile it fetches the blocks from `coming` on. */
INLINE void add_band(vec sums[BAND_ROWS], const Staged *blocks, int count, const Group *x, Matrix m, int coming) {
    __m512i dots[2 * AHEAD][BAND_ROWS];
    for (int g = 0; g < count + AHEAD; g++) {
        if (g < count) {
            __m512i *to = dots[g % (2 * AHEAD)];
            if (g % 2) DOT_BAND(0, 1, 2, to, x + g, m.groups * sizeof *x, blocks[g].codes);
            else DOT_BAND(3, 4, 5, to, x + g, m.groups * sizeof *x, blocks[g].codes);
            if (coming) prefetch_block(m, coming + g);
        }
        if (g < AHEAD) continue;
        const int done = g - AHEAD;
        UNROLL for (int r = 0; r < BAND_ROWS; r++) {
            const vec scales = blocks[done].scales * x[r * m.groups + done].scale;
            sums[r] = multiply_add(_mm512_cvtepi32_ps(dots[done % (2 * AHEAD)][r]), scales, sums[r]);
        }
    }
}

/* As `matmul`, for a tile whose rows are whole bands. */
INLINE void multiply_bands(float *out, int stride, Matrix m, const Group *x, Tile t) {
    shape_registers();
    for (int c = 0; c < t.columns; c += PANEL)
        for (int first = 0; first < m.groups; first += STAGED) {
            const int panel = (t.column + c) / PANEL, count = MIN(STAGED, m.groups - first);
            Staged blocks[STAGED];
            for (int g = 0; g < count; g++) stage(blocks + g, m.blocks + block_offset(m, panel, first + g), m.bits);
            __asm__ volatile("" : : "r"(blocks) : "memory"); /* gcc does not know that loading a register reads them */
            for (int row = 0; row < t.rows; row += BAND_ROWS) {
                float *to = out + row * stride + c;
                vec sums[BAND_ROWS];
                UNROLL for (int r = 0; r < BAND_ROWS; r++) sums[r] = first ? load(to + r * stride) : splat(0);
                const int coming = row ? 0 : panel * m.groups + first + STAGED;
                add_band(sums, blocks, count, x + (int64_t)(t.row + row) * m.groups + first, m, coming);
                UNROLL for (int r = 0; r < BAND_ROWS; r++) store(to + r * stride, sums[r]);
            }
        }
}
