/* What one thread can do at best, and a clock for each tile of a step. ceilings.py puts an instruction set's header
 * before this. */
#include <time.h>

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

enum { CHAINS = 12, ROUNDS = 256 };

/* Nothing but the instruction that multiplies integers of so many bits, in enough chains to hide its latency. */
INLINE int64_t multiply_in_chains(int times, int bits) {
    static volatile int32_t seed = 0x01020304, sink;
    ivec sums[CHAINS], factor = seed + (ivec){0};
    UNROLL for (int j = 0; j < CHAINS; j++) sums[j] = seed + (ivec){0};
    for (int i = 0; i < times * ROUNDS; i++)
        UNROLL for (int j = 0; j < CHAINS; j++) {
            /* The sum is a factor too, or a product that is apart from its sum would be made only once. */
            sums[j] = bits == 8 ? dot_quads(sums[j], sums[j], factor) : dot_pairs(sums[j], sums[j], factor);
        }
    UNROLL for (int j = 0; j < CHAINS; j++) sink = sum_lanes((vec)sums[j]) > 0;
    return (int64_t)times * ROUNDS * CHAINS * LANES * 32 / bits;
}

/* Each of these returns its multiply-adds. */
EXPORT int64_t multiply_integers(int times) {
#ifdef MATRIX_UNIT
    if (has_matrix_unit) {
        static const Shapes shapes = {{1}, {64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16}};
        _tile_loadconfig(&shapes);
        for (int i = 0; i < times * ROUNDS / 4; i++) {
            _tile_dpbsud(0, 4, 5); _tile_dpbsud(1, 4, 5); _tile_dpbsud(2, 4, 5); _tile_dpbsud(3, 4, 5);
        }
        return (int64_t)times * ROUNDS * 16 * 16 * 64;
    }
#endif
    return multiply_in_chains(times, 8);
}

EXPORT int64_t multiply_shorts(int times) { return multiply_in_chains(times, 16); }

EXPORT int64_t multiply_floats(int times) {
    static volatile float seed = 0.5f, sink;
    const vec factor = splat(seed);
    vec sums[CHAINS];
    UNROLL for (int j = 0; j < CHAINS; j++) sums[j] = splat(seed);
    for (int i = 0; i < times * ROUNDS; i++)
        UNROLL for (int j = 0; j < CHAINS; j++) sums[j] = multiply_add(sums[j], factor, factor);
    UNROLL for (int j = 0; j < CHAINS; j++) sink = sum_lanes(sums[j]);
    return (int64_t)times * ROUNDS * CHAINS * LANES;
}

/* Stands for a step before a pool of one thread, and notes each tile's phase and nanoseconds. */
typedef struct {
    int (*count_tiles)(const void *step, int phase);
    void (*run_tile)(const void *step, int phase, int tile);
    const void *step;
    int64_t (*notes)[2], room, count;
} Timed;

EXPORT int timed_count_tiles(const Timed *timed, int phase) { return timed->count_tiles(timed->step, phase); }

EXPORT void timed_run_tile(Timed *timed, int phase, int tile) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    timed->run_tile(timed->step, phase, tile);
    clock_gettime(CLOCK_MONOTONIC, &end);
    if (timed->count < timed->room) {
        timed->notes[timed->count][0] = phase;
        timed->notes[timed->count][1] = (end.tv_sec - start.tv_sec) * 1000000000ll + end.tv_nsec - start.tv_nsec;
    }
    timed->count++;
}
