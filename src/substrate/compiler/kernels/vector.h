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
#define SHARED static __attribute__((noinline, unused)) /* one copy serves all of a program's kernels */
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))

/* An instruction set's header may ask for 16 before it includes this one. */
#ifndef LANES
#define LANES 8
#endif
enum { CACHE_LINE = 64 };
#define FLOATS _Alignas(CACHE_LINE) float

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int16_t svec __attribute__((vector_size(4 * LANES)));

/* The index of the lane that faces each one across a distance of n, a power of two. */
#define FACING_8(n) n, 1 ^ n, 2 ^ n, 3 ^ n, 4 ^ n, 5 ^ n, 6 ^ n, 7 ^ n
#if LANES == 16
#define FACING(n) FACING_8(n), FACING_8((n ^ 8))
#else
#define FACING(n) FACING_8(n % 8)
#endif
#define LANE_INDEX ((ivec){FACING(0)})
#define SWAP(v, n) __builtin_shufflevector(v, v, FACING(n))

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }

/* Four bytes, in every lane. */
INLINE ivec broadcast(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (ivec){0};
}

INLINE vec as_floats(ivec v) { return __builtin_convertvector(v, vec); }

/* Narrows each lane to `bits`, 8 or 16. */
INLINE void store_narrow(void *to, ivec v, int bits) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
    const Shorts shorts = __builtin_convertvector(v, Shorts);
    const Bytes bytes = __builtin_convertvector(v, Bytes);
    if (bits == 8) memcpy(to, &bytes, sizeof bytes);
    else memcpy(to, &shorts, sizeof shorts);
}

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* Rows are padded, so a load may pass a row's end. This replaces what lies past its first `count` floats. */
INLINE vec load_first(const float *from, int count, float padding) {
    return count >= LANES ? load(from) : choose(LANE_INDEX < count, load(from), splat(padding));
}

INLINE vec absolute(vec v) { return (vec)((ivec)v & INT32_MAX); }

INLINE float sum_lanes(vec v) {
    if (LANES > 8) v += SWAP(v, 8);
    v += SWAP(v, 4);
    v += SWAP(v, 2);
    return v[0] + v[1];
}
