/* How weights and activations lie in memory. compiler/quantize.py writes the weights and explains the bounds.
 *
 * A matrix is cut into panels of 16 outputs, and a panel into blocks of 32 inputs. */
#pragma once
#include "vector.h"

enum { PANEL = 16, GROUP = 32, STRIPES = 4, WEIGHT_ZERO = 128 };
enum { PANEL_VECTORS = PANEL / LANES, GROUP_VECTORS = GROUP / LANES };

/* Before rounding, neither half of a group (inputs 0, 1, 4, 5... and 2, 3, 6, 7...) is longer than this. */
#define HALF_NORM 179.0f

typedef struct {
    uint8_t codes[GROUP / 4][PANEL][4]; /* the value plus WEIGHT_ZERO */
    uint32_t scales[PANEL / 2];         /* bfloat16 */
} Int8Block;

typedef struct {
    uint8_t codes[GROUP / 4][PANEL / 2][4]; /* places in INT4_LEVELS: output j low, output j + 8 high */
    uint32_t scales[PANEL / 2];
} Int4Block;

typedef struct {
    uint32_t values[GROUP][PANEL / 2];
} Bf16Block;

/* Sixteen bfloat16 values are stored with values j and j + 8 in one word, so that widening needs no shuffle. */
INLINE void widen_bf16(vec out[PANEL_VECTORS], const uint32_t words[PANEL / 2]) {
    uint32_t __attribute__((vector_size(32))) pairs;
    memcpy(&pairs, words, sizeof pairs);
#if LANES == 16
    const uvec twice = __builtin_shufflevector(pairs, pairs, FACING_8(0), FACING_8(0));
    out[0] = (vec)(twice << (uvec)((LANE_INDEX < 8) & 16) & 0xffff0000u);
#else
    out[0] = (vec)(pairs << 16);
    out[1] = (vec)(pairs & 0xffff0000u);
#endif
}

/* Blocks are used panel by panel, and are dealt in that order to four stripes. One thread thus reads four distant
 * streams at once, which keeps more loads in flight than one stream does. */
typedef struct {
    const uint8_t *blocks;
    int bits, panels, groups;
} Matrix;

INLINE int block_bytes(int bits) {
    return bits == 4 ? sizeof(Int4Block) : bits == 8 ? sizeof(Int8Block) : sizeof(Bf16Block);
}

INLINE uint64_t block_offset(Matrix m, int panel, int group) {
    const uint64_t index = (uint64_t)panel * m.groups + group;
    const uint64_t stripe = ((uint64_t)m.panels * m.groups + STRIPES - 1) / STRIPES;
    return (index % STRIPES * stripe + index / STRIPES) * block_bytes(m.bits);
}

INLINE const uint32_t *scales_of(const void *block, int bits) {
    return bits == 8 ? ((const Int8Block *)block)->scales : ((const Int4Block *)block)->scales;
}

/* By its place in the order of use, which may be past the matrix's end. */
INLINE void prefetch_block(Matrix m, int index) {
    const uintptr_t block = (uintptr_t)m.blocks + block_offset(m, 0, index);
    UNROLL for (int i = 0; i < block_bytes(m.bits); i += CACHE_LINE) __builtin_prefetch((const void *)(block + i));
}

/* 32 activations of one row, rotated and rounded. */
typedef struct {
    int8_t codes[GROUP];
    float scale;
    int32_t start; /* what a sum of products starts at, to undo WEIGHT_ZERO; its form is the instruction set's own */
} Group;

static const uint8_t INT4_LEVELS[16] = {41, 62, 76, 88, 98, 107, 116, 124, 132, 140, 149, 158, 168, 180, 194, 215};
