/* Reads memory as fast as one thread can, in several distant places at once. */
#include <stdint.h>

typedef uint64_t Half __attribute__((vector_size(32))); /* of a cache line */

static inline __attribute__((always_inline)) uint64_t read_streams(const Half *from, int64_t lines, int streams) {
    const int64_t halves = 2 * (lines / streams - 37); /* streams a power of two apart would fight for cache sets */
    Half low = {0}, high = {0};
    for (int64_t i = 0; i < halves; i += 2)
        _Pragma("GCC unroll 8") for (int s = 0; s < streams; s++)
            low ^= from[s * halves + i], high ^= from[s * halves + i + 1];
    low ^= high;
    return low[0] ^ low[1] ^ low[2] ^ low[3];
}

__attribute__((visibility("default"))) uint64_t read_all(uintptr_t address, int64_t bytes, int streams) {
    const Half *from = (const Half *)(address + -address % 64);
    switch (streams) {
    case 1: return read_streams(from, bytes / 64, 1);
    case 2: return read_streams(from, bytes / 64, 2);
    case 4: return read_streams(from, bytes / 64, 4);
    case 6: return read_streams(from, bytes / 64, 6);
    default: return read_streams(from, bytes / 64, 8);
    }
}
