/* The vector types that every kernel is written in. The compiler maps them onto any processor; what it
 * cannot map well comes from the instruction set's own header. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Inlining is what turns a model's dimensions into constants inside the kernels. A debugging build may forgo it. */
#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))

enum { LANES = 8, CACHE_LINE = 64 };

typedef float vec __attribute__((vector_size(32)));
typedef int32_t ivec __attribute__((vector_size(32)));
typedef uint32_t uvec __attribute__((vector_size(32)));
typedef uint16_t half; /* the bits of a float16 */

#define LANE_INDEX ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#define SWAP_1(v) __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6)
#define SWAP_2(v) __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5)
#define SWAP_4(v) __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3)

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* Rows are padded, so a load may pass a row's end. This replaces what lies past its first `count` floats. */
INLINE vec load_first(const float *from, int count, float padding) {
    return count >= LANES ? load(from) : choose(LANE_INDEX < count, load(from), splat(padding));
}

INLINE vec absolute(vec v) { return (vec)((ivec)v & INT32_MAX); }

INLINE float sum_lanes(vec v) {
    v += SWAP_4(v);
    v += SWAP_2(v);
    return v[0] + v[1];
}

/* Sixteen bfloat16 values are stored with values j and j + 8 in one word, so that widening needs no shuffle. */
INLINE void widen_bf16(vec out[2], const uint32_t words[LANES]) {
    uvec pairs = (uvec)load(words);
    out[0] = (vec)(pairs << 16);
    out[1] = (vec)(pairs & 0xffff0000u);
}
