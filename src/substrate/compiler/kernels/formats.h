/* How weights and activations lie in memory. compiler/quantize.py writes the weights, and explains the rounding.
 *
 * A matrix is cut into strips of 32 outputs, and a strip into blocks of 32 inputs. The inputs of one, two or four
 * blocks are a group, and share a scale. */
#pragma once
#include "vector.h"

enum { BLOCK = 32, MAX_GROUP = 128, STRIPES = 4, WEIGHT_ZERO = 128 };
enum { STRIPE_GAP = 17 }; /* lines; stripes 2ⁿ apart would fight for the same sets of a cache */

/* A strip's outputs j and j + 16 lie side by side, so one load gives a pair of vectors. A strip has this many pairs. */
enum { HALF_STRIP = BLOCK / 2, PAIRS = HALF_STRIP / LANES };

/* A block is a list of cache lines:
 *    4 bits   8 of uint8_t[16][4]   four inputs: places in INT4_LEVELS, output j low and j + 16 high
 *    n bits  2n of uint8_t[16][4]   for n of 5 to 7: the first lines that 8 bits would have, with a code in each byte's
 *                                   low n bits. The bits above those, taken line after line, are the remaining codes.
 *    8 bits  16 of uint8_t[16][4]   four inputs: the value plus WEIGHT_ZERO; a line for each half of the outputs
 *   16 bits  32 of uint32_t[16]     one input: bfloat16, output j low and j + 16 high
 *
 * Blocks are used strip by strip, and their lines are dealt in that order to four or more stripes. One thread thus
 * reads distant streams at once, which keeps more loads in flight than one stream does. After the stripes come the
 * scales, by strip and group, each laid out like a line of 16 bits. */
typedef struct {
    const uint8_t *blocks;
    int bits, strips, depth, group; /* `depth` is a strip's blocks, and `group` the inputs of one */
} Matrix;

static const uint8_t INT4_LEVELS[16] = {85, 96, 103, 108, 113, 118, 122, 126, 130, 134, 138, 143, 148, 153, 160, 171};

INLINE int block_lines(int bits) { return BLOCK * BLOCK * bits / 8 / CACHE_LINE; }

/* So that each gets the same share of every block. */
INLINE int stripes_of(Matrix m) { return m.bits % 2 ? m.bits : STRIPES; }

INLINE int64_t stripe_bytes(Matrix m) {
    return ((int64_t)m.strips * m.depth * block_lines(m.bits) / stripes_of(m) + STRIPE_GAP) * CACHE_LINE;
}

/* A block is named by its place in the order of use. Lines past its last are those of the blocks after it. */
INLINE const uint8_t *line_of(Matrix m, int64_t block, unsigned line) {
    const int64_t in_stripe = block * (block_lines(m.bits) / stripes_of(m)) + line / stripes_of(m);
    return m.blocks + line % stripes_of(m) * stripe_bytes(m) + in_stripe * CACHE_LINE;
}

/* Of the group that begins with this block. */
INLINE const uint8_t *scales_of(Matrix m, uint64_t block) {
    return m.blocks + stripes_of(m) * stripe_bytes(m) + block / (m.group / BLOCK) * CACHE_LINE;
}

/* What comes later in its stream, which may be past the matrix's end. */
INLINE void prefetch_after(const uint8_t *line) {
    __builtin_prefetch((const void *)((uintptr_t)line + 16 * CACHE_LINE));
}

INLINE vec widen_bf16(const void *words, int high) {
    const uvec both = (uvec)load(words);
    return (vec)(high ? both & 0xffff0000u : both << 16);
}

/* A quantised row is the 8-bit codes of all its blocks, and then one of these for each. */
typedef struct {
    float scale;
    int32_t start; /* what a sum of products starts at, to undo WEIGHT_ZERO; its form is the instruction set's own */
} Rounding;

INLINE int quantized_bytes(int depth) { return ROUND_UP(depth * (BLOCK + (int)sizeof(Rounding)), CACHE_LINE); }
INLINE Rounding *roundings_of(const int8_t *row, int depth) { return (Rounding *)(row + depth * BLOCK); }
