/* The cache of keys and values, which are integers of 8 or 16 bits with a scale for each position and head.
 *
 * A page holds 16 positions. Within a layer's part of it, each KV head has the scales of its keys and of its values,
 * float [2][16]; its keys, [size / 2][16][2]; and its values, [8][size][2]. So a lane always holds a pair that is
 * summed over. The head's size is padded to 16. What has 8 bits is rotated first.
 *
 * A sequence lists one page of each table for its first 16 positions, then one of each for the next, and so on. A
 * table with a window has no pages for the positions that none of a step's rows can see. */
#pragma once
#include "rounding.h"

/* Attention's sums are of 32 bits. Queries, 16-bit keys and a block's weights are scaled to this length, and a block of
 * 128 values is no longer than twice that. By Cauchy-Schwarz, no sum can then overflow. */
#define LENGTH 32700.0f
#define LARGEST_WIDE_VALUE 5700.0f

/* One layer's place: in the cache, or else in the `cross_rows` rows of a sequence's cross-attention. */
typedef struct {
    int64_t offset, page_bytes;
    int head_size, key_bits, value_bits, cross_rows;
    int table, tables, window;
} Layer;

enum { KEYS_AT = 2 * PAGE_ROWS * sizeof(float) };
INLINE int padded_size(Layer layer) { return ROUND_UP(layer.head_size, 16); }
INLINE int values_at(Layer layer) { return KEYS_AT + PAGE_ROWS * padded_size(layer) * layer.key_bits / 8; }
INLINE int head_bytes(Layer layer) { return values_at(layer) + PAGE_ROWS * padded_size(layer) * layer.value_bits / 8; }

INLINE int8_t *head_at(const Step *step, Layer layer, const Span *span, int page, int head) {
    const int listed = span->table + page * layer.tables + layer.table;
    uint8_t *start = layer.cross_rows ? span->cross_kv + page * layer.page_bytes
                                      : step->cache + step->pages[listed] * layer.page_bytes;
    return (int8_t *)start + layer.offset + head * head_bytes(layer);
}

/* A head is rotated in pieces of this size. Rotating twice multiplies by it. */
INLINE int rotation_of(Layer layer) { return MIN(padded_size(layer) & -padded_size(layer), MAX_GROUP); }

INLINE void rotate_head(vec v[], Layer layer) {
    for (int i = 0; i < padded_size(layer); i += rotation_of(layer)) hadamard(v + i / LANES, rotation_of(layer));
}

/* A row's padding may end with its last head. */
INLINE void load_head(vec v[], const float *x, Layer layer, int bits) {
    memset(v, 0, padded_size(layer) * sizeof *x);
    memcpy(v, x, layer.head_size * sizeof *x);
    if (bits == 8) rotate_head(v, layer);
}

INLINE float scale_for_length(vec squares) { return sqrtf(sum_lanes(squares) + 1e-28f) * (1 / LENGTH); }

INLINE float scale_of_head(const vec v[], int count) {
    vec squares = {0};
    for (int i = 0; i < count; i++) squares = multiply_add(v[i], v[i], squares);
    return scale_for_length(squares);
}

INLINE void round_vectors(void *out, const vec v[], int count, float scale, int bits) {
    for (int i = 0; i < count; i++)
        store_narrow((int8_t *)out + i * LANES * bits / 8, nearest(v[i] * (1 / scale)), bits);
}

/* Stores the keys or the values of the heads that lie in columns [column, column + n) of one row. */
INLINE void write_cache(const Step *step, Layer layer, int values, Place place, const float *x, int column, int n) {
    const int padded = padded_size(layer), bits = values ? layer.value_bits : layer.key_bits, size = bits / 8;
    const int position = place.position + (layer.cross_rows ? place.span->cross_filled : 0);
    const int slot = position % PAGE_ROWS;
    for (int first = 0; first < n; first += layer.head_size) {
        int8_t *head = head_at(step, layer, place.span, position / PAGE_ROWS, (column + first) / layer.head_size);
        vec v[MAX_HEAD_SIZE / LANES];
        load_head(v, x + first, layer, bits);
        const float largest = bits == 8 ? 127 : LARGEST_WIDE_VALUE;
        const float scale = bits == 16 && !values ? scale_of_head(v, padded / LANES)
                                                  : peak_magnitude(v, padded / LANES) * (1 / largest) + 1e-18f;
        ((float *)head)[values * PAGE_ROWS + slot] = scale;
        int8_t codes[2 * MAX_HEAD_SIZE];
        round_vectors(codes, v, padded / LANES, scale, bits);
        int8_t *to = head + (values ? values_at(layer) + (slot / 2 * 2 * padded + slot % 2) * size
                                    : KEYS_AT + 2 * slot * size);
        if (values) for (int i = 0; i < padded; i++) memcpy(to + 2 * i * size, codes + i * size, size);
        else for (int i = 0; i < padded; i += 2) memcpy(to + i * PAGE_ROWS * size, codes + i * size, 2 * size);
    }
}
