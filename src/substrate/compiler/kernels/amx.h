/* x86-64 with AMX: avx512.h, and the matrix unit.
 *
 * It takes an integer product's rows in bands of 16. It gives the same integers as `dot_block`, and they are scaled and
 * summed in the same order, so a row's result does not depend on which of the two computed it. Its sums of floats have
 * an order of their own, so it takes all rows of a bfloat16 product. */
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

/* The sizes of the unit's eight registers. Each product sets its own. */
typedef struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
} Shapes;

/* gcc does not know that the unit's loads read memory, and would drop the stores before them. */
INLINE void publish(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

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

/* Macros, and of statements, because gcc's tile operations are `asm` with the register's number in its text. */
#define DOT_BAND(products, rows, block, out, x, stride, codes) \
    do { \
        _tile_zero(products); _tile_loadd(rows, x, stride); _tile_loadd(block, codes, 64); \
        _tile_dpbssd(products, rows, block); \
        _tile_stored(products, out, 64); \
    } while (0)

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
    /* Two sets of three registers, for even and odd blocks: the products, a group of each row, and a block. */
    static const Shapes shapes = {{1}, {64, GROUP, 64, 64, GROUP, 64}, {16, 16, GROUP / 4, 16, 16, GROUP / 4}};
    _tile_loadconfig(&shapes);
    for (int c = 0; c < t.columns; c += PANEL)
        for (int first = 0; first < m.groups; first += STAGED) {
            const int panel = (t.column + c) / PANEL, count = MIN(STAGED, m.groups - first);
            Staged blocks[STAGED];
            for (int g = 0; g < count; g++) stage(blocks + g, m.blocks + block_offset(m, panel, first + g), m.bits);
            publish(blocks);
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

/* The unit multiplies pairs of bfloat16. So an input becomes two that add up to it, within 2⁻¹⁶, and meets its weight
 * twice. */
INLINE vec split(vec x) {
    const uvec high = ((uvec)x + 0x8000) & 0xffff0000u;
    return (vec)(high | (uvec)(x - (vec)high) >> 16);
}

INLINE void stage_twice(__m512i out[GROUP], const Bf16Block *block) {
    const ivec order = (LANE_INDEX & 3) * 0x04040404 + ((LANE_INDEX >= 8) & 0x02020202) + 0x01000100;
    UNROLL for (int k = 0; k < GROUP; k++)
        out[k] = _mm512_shuffle_epi8(_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)block->values[k])),
                                     (__m512i)order);
    publish(out);
}

/* Register 0 sums the last band, which may be short, and takes its inputs from 4. Registers 1 to 3 sum the whole bands
 * before it, from 5. */
#define ADD_SPLIT(band, weights) \
    if (whole >= band) { _tile_loadd(5, from + (band - 1) * 16 * width, 4 * width); _tile_dpbf16ps(band, 5, weights); }
#define ADD_HALF_BLOCK(weights, first) \
    { \
        const float *from = x + g * GROUP + first; \
        _tile_loadd(weights, staged[g % 3] + first, 64); \
        _tile_loadd(4, from + whole * 16 * width, 4 * width); _tile_dpbf16ps(0, 4, weights); \
        ADD_SPLIT(1, weights) ADD_SPLIT(2, weights) ADD_SPLIT(3, weights) \
    }

/* As `matmul`, for up to 64 rows that have been `split`. */
INLINE void multiply_split(float *out, int stride, Matrix m, const float *x, Tile t) {
    const int whole = (t.rows - 1) / 16, last = t.rows - 16 * whole, width = m.groups * GROUP;
    const Shapes shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {last, 16, 16, 16, last, 16, 16, 16}};
    publish(&shapes);
    _tile_loadconfig(&shapes);
    x += (int64_t)t.row * width;
    for (int c = 0; c < t.columns; c += PANEL) {
        const int first = (t.column + c) / PANEL * m.groups;
        __m512i staged[3][GROUP];
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
        for (int g = -2; g < m.groups; g++) {
            prefetch_block(m, first + g + 10);
            if (g >= 0) { ADD_HALF_BLOCK(6, 0) ADD_HALF_BLOCK(7, 16) }
            if (g + 2 < m.groups)
                stage_twice(staged[(g + 2) % 3], (const Bf16Block *)(m.blocks + block_offset(m, 0, first + g + 2)));
        }
        _tile_stored(0, out + whole * 16 * stride + c, 4 * stride);
        if (whole >= 1) _tile_stored(1, out + c, 4 * stride);
        if (whole >= 2) _tile_stored(2, out + 16 * stride + c, 4 * stride);
        if (whole >= 3) _tile_stored(3, out + 32 * stride + c, 4 * stride);
    }
}
