/* Any little-endian processor: the same contract as avx2.h, in plain C. */
#pragma once
#include "formats.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

/* Adding this leaves the nearest integer in a float's low bits. */
INLINE ivec nearest(vec v) { return (ivec)((uvec)(v + 0x1.8p23f) - (uvec)splat(0x1.8p23f)); }

INLINE ivec load_bytes(const int8_t *from) {
    ivec v;
    for (int i = 0; i < LANES; i++) v[i] = from[i];
    return v;
}

INLINE ivec load_pairs(const int8_t *from) {
    svec v;
    for (int i = 0; i < 2 * LANES; i++) v[i] = from[i];
    return (ivec)v;
}

INLINE ivec look_up(const uint8_t table[16], ivec places) {
    uint8_t bytes[sizeof places];
    memcpy(bytes, &places, sizeof bytes);
    for (unsigned i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (ivec)load(bytes);
}

INLINE ivec low_shorts(ivec v) { return (ivec)((uvec)v << 16) >> 16; }

INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) {
    return (ivec)((uvec)sums + (uvec)(low_shorts(a) * low_shorts(b)) + (uvec)((a >> 16) * (b >> 16)));
}

enum { KERNEL_ROWS = 4, NARROW_SUMS = 0 };

/* Two products of signed bytes fit 16 bits. So the weights are made signed, and every sum starts at zero. */
INLINE ivec dot_quads(ivec sums, ivec weights, ivec x) {
    typedef uint16_t Shorts __attribute__((vector_size(sizeof(svec))));
    const svec even = ((svec)weights & 255) - WEIGHT_ZERO, odd = (svec)((Shorts)weights >> 8) - WEIGHT_ZERO;
    const ivec pairs = (ivec)((Shorts)(even * ((svec)((Shorts)x << 8) >> 8)) + (Shorts)(odd * ((svec)x >> 8)));
    return sums + low_shorts(pairs) + (pairs >> 16);
}

INLINE void start_sums(Rounding *roundings, const int8_t *codes, int blocks) { roundings->start = 0; }
