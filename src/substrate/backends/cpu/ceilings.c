/* What one thread can do at best. ceilings.py puts an instruction set's header before this. */
#include "program.h"

INLINE int32_t read_streams(const ivec *from, int64_t lines, int streams) {
    enum { IN_A_LINE = CACHE_LINE / sizeof *from };
    const int64_t apart = IN_A_LINE * (lines / streams - 37); /* streams 2ⁿ apart would fight for cache sets */
    ivec sums[IN_A_LINE] = {0};
    for (int64_t i = 0; i < apart; i += IN_A_LINE)
        UNROLL for (int s = 0; s < streams; s++)
            UNROLL for (int j = 0; j < IN_A_LINE; j++) sums[j] ^= from[s * apart + i + j];
    return sum_lanes((vec)(sums[0] + sums[IN_A_LINE - 1])) > 0;
}

/* Reads memory in several distant places at once. */
EXPORT int32_t read_all(uintptr_t address, int64_t bytes, int streams) {
    const ivec *from = (const ivec *)(address + -address % CACHE_LINE);
    switch (streams) {
    case 1: return read_streams(from, bytes / CACHE_LINE, 1);
    case 2: return read_streams(from, bytes / CACHE_LINE, 2);
    case 4: return read_streams(from, bytes / CACHE_LINE, 4);
    default: return read_streams(from, bytes / CACHE_LINE, 8);
    }
}

/* The integer product's own kernel, on a tile that stays in the first-level cache. Returns its multiply-adds. */
EXPORT int64_t multiply_integers(int times) {
    enum { ROWS = 32, GROUPS = 16 };
    _Alignas(CACHE_LINE) Int8Block blocks[GROUPS] = {0};
    Group x[ROWS][GROUPS] = {0};
    float out[ROWS][PANEL];
    for (int i = 0; i < times; i++) {
        __asm__ volatile("" : : "r"(blocks), "r"(x), "r"(out) : "memory");
        matmul(out[0], PANEL, (Matrix){(const uint8_t *)blocks, 8, 1, GROUPS}, x, (Tile){0, ROWS, 0, PANEL});
    }
    __asm__ volatile("" : : "r"(out) : "memory");
    return (int64_t)times * ROWS * GROUPS * GROUP * PANEL;
}

/* Nothing but multiply-adds of floats, in enough chains to hide their latency. Returns how many. */
EXPORT int64_t multiply_floats(int times) {
    enum { CHAINS = 12, LENGTH = 256 };
    static volatile float seed = 0.5f, sink;
    const vec factor = splat(seed);
    vec sums[CHAINS];
    UNROLL for (int j = 0; j < CHAINS; j++) sums[j] = splat(seed);
    for (int i = 0; i < times * LENGTH; i++)
        UNROLL for (int j = 0; j < CHAINS; j++) sums[j] = multiply_add(sums[j], factor, factor);
    UNROLL for (int j = 0; j < CHAINS; j++) sink = sum_lanes(sums[j]);
    return (int64_t)times * LENGTH * CHAINS * LANES;
}
