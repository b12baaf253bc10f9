/* Attention over pages of float16 keys and values.
 *
 * A page holds 16 positions. Within a layer's part of it, each KV head has its keys, transposed to [size][16], and
 * then its values, [16][size], with the head's size padded to 16. Every key and value is read from the pages, in
 * blocks that start at fixed positions, so a row's result depends neither on its neighbours nor on how its prompt
 * was cut.
 *
 * A sequence lists one page of each table for its first 16 positions, then one of each for the next, and so on. A
 * table with a window has no pages for the positions that none of a step's rows can see. */
#pragma once
#include <float.h>

#include "rows.h"

enum {
    QUERIES = 6,
    WIDE = LANES / 4, /* vectors for each query, so that their sums fill three quarters of the registers */
    KEY_BLOCK = 128,  /* positions between two corrections of the running softmax */
};

/* One layer's place: in the cache, or else in the `cross_rows` rows of a sequence's cross-attention. */
typedef struct {
    int64_t offset, page_bytes;
    int head_size, cross_rows;
    int table, tables, window;
} Layer;

INLINE int head_halves(Layer layer) { return PAGE_ROWS * ROUND_UP(layer.head_size, 16); }

INLINE half *keys_at(const Step *step, Layer layer, const Span *span, int position, int head) {
    const int index = position / PAGE_ROWS, listed = span->table + index * layer.tables + layer.table;
    uint8_t *page = layer.cross_rows ? span->cross_kv + index * layer.page_bytes
                                      : step->cache + step->pages[listed] * layer.page_bytes;
    return (half *)(page + layer.offset) + 2 * head * head_halves(layer);
}

/* Stores the keys or the values of the heads that lie in columns [column, column + n) of one row. */
INLINE void write_cache(const Step *step, Layer layer, int values, Place place, const float *x, int column, int n) {
    const int size = layer.head_size, padded = ROUND_UP(size, 16);
    const int position = place.position + (layer.cross_rows ? place.span->cross_filled : 0);
    const int slot = position % PAGE_ROWS;
    for (int first = 0; first < n; first += size) {
        half *keys = keys_at(step, layer, place.span, position, (column + first) / size);
        half rounded[MAX_HEAD_SIZE];
        for (int i = 0; i < size; i += LANES) {
            vec v = {0};
            memcpy(&v, x + first + i, MIN(LANES, size - i) * sizeof *x); /* a row's padding may end with its last head */
            store_halves(rounded + i, smaller(larger(v, splat(-65504)), splat(65504)));
        }
        if (values) memcpy(keys + head_halves(layer) + slot * padded, rounded, size * sizeof(half));
        else for (int i = 0; i < size; i++) keys[i * PAGE_ROWS + slot] = rounded[i];
    }
}

/* sums[q] += a[q · stride] × `wide` vectors. Both of attention's products are made of this. */
INLINE void add_outer(vec sums[][WIDE], const float *a, int stride, const vec b[], int wide, int count) {
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int j = 0; j < wide; j++) sums[q][j] = multiply_add(splat(a[q * stride]), b[j], sums[q][j]);
}

/* A few queries of one sequence that share a KV head, in order of position, with their running softmax. */
typedef struct {
    const Span *span;
    int head, seen[QUERIES]; /* the end of the positions that each one attends to */
    float query[QUERIES][MAX_HEAD_SIZE], mixed[QUERIES][MAX_HEAD_SIZE];
    float scores[QUERIES][KEY_BLOCK], peak[QUERIES];
    vec total[QUERIES];
} Queries;

INLINE int earliest(Layer layer, const Queries *s, int q) { return first_seen(s->seen[q] - 1, layer.window); }

/* Pages are scattered, so the processor cannot guess the next. Scoring a block fetches its values, and mixing those
 * fetches the next block's keys: memory is never idle while the arithmetic is done. */
INLINE void score_keys(const Step *step, Layer layer, Queries *s, int count, int first, int keys) {
    const int start = earliest(layer, s, 0), last = s->seen[count - 1] - 1;
    for (int k = 0; k < keys; k += WIDE * LANES) {
        const half *at[WIDE];
        UNROLL for (int j = 0; j < WIDE; j++) {
            const int position = MIN(first + k + j * LANES, last);
            at[j] = keys_at(step, layer, s->span, layer.window ? MAX(position, start) : position, s->head);
            at[j] += j * LANES % PAGE_ROWS;
        }
        vec sums[QUERIES][WIDE] = {0};
        for (int i = 0; i < layer.head_size; i++) {
            vec column[WIDE];
            UNROLL for (int j = 0; j < WIDE; j++) {
                if (j * LANES % PAGE_ROWS == 0) __builtin_prefetch(at[j] + head_halves(layer) + i * PAGE_ROWS);
                column[j] = load_halves(at[j] + i * PAGE_ROWS);
            }
            add_outer(sums, &s->query[0][i], MAX_HEAD_SIZE, column, WIDE, count);
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int j = 0; j < WIDE; j++) store(s->scores[q] + k + j * LANES, sums[q][j]);
    }
}

/* Turns one query's scores into weights, and rescales what it has mixed so far to the new peak. */
INLINE void soften(Layer layer, Queries *s, int q, int first, int keys, int padded) {
    float *scores = s->scores[q];
    const int visible = s->seen[q] - first;
    for (int k = MAX(visible, 0); k < ROUND_UP(keys, LANES); k++) scores[k] = -INFINITY;
    for (int k = 0; layer.window && k < MIN(earliest(layer, s, q) - first, keys); k++) scores[k] = -INFINITY;
    vec peaks = splat(s->peak[q]);
    for (int k = 0; k < keys; k += LANES) peaks = larger(peaks, load(scores + k));
    const float peak = largest_lane(peaks);
    const vec fade = exponential(splat(s->peak[q] - peak));
    vec total = s->total[q] * fade;
    for (int k = 0; k < keys; k += LANES) {
        vec weights = exponential(load(scores + k) - peak);
        store(scores + k, weights);
        total += weights;
    }
    for (int i = 0; i < padded; i += LANES) store(s->mixed[q] + i, load(s->mixed[q] + i) * fade);
    s->peak[q] = peak, s->total[q] = total;
}

INLINE void mix_values(const Step *step, Layer layer, Queries *s, int count, int first, int keys) {
    const int padded = ROUND_UP(layer.head_size, 16), last = s->seen[count - 1] - 1;
    const int unseen = layer.window ? MAX(earliest(layer, s, 0) - first, 0) / PAGE_ROWS * PAGE_ROWS : 0;
    const int wide = MIN(WIDE, (padded & -padded) / LANES); /* as many as divide a head */
    for (int i = 0; i < padded; i += wide * LANES) {
        vec sums[QUERIES][WIDE], row[WIDE];
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int j = 0; j < wide; j++) sums[q][j] = load(s->mixed[q] + i + j * LANES);
        for (int k = unseen; k < keys; k += PAGE_ROWS) {
            const half *values = keys_at(step, layer, s->span, first + k, s->head) + head_halves(layer) + i;
            const half *coming = keys_at(step, layer, s->span, MIN(first + k + KEY_BLOCK, last), s->head) + i;
            for (int slot = 0; slot < MIN(PAGE_ROWS, keys - k); slot++, values += padded, coming += padded) {
                UNROLL for (int j = 0; j < wide; j++) {
                    if (j * LANES * sizeof(half) % CACHE_LINE == 0) __builtin_prefetch(coming + j * LANES);
                    row[j] = load_halves(values + j * LANES);
                }
                add_outer(sums, &s->scores[0][k + slot], KEY_BLOCK, row, wide, count);
            }
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int j = 0; j < wide; j++) store(s->mixed[q] + i + j * LANES, sums[q][j]);
    }
}

/* For a first block, which nothing else fetches. A prompt's many queries find it in the cache anyway. */
INLINE void prefetch_keys(const Step *step, Layer layer, const Queries *s, int first, int end) {
    for (int k = first; k < end; k += PAGE_ROWS)
        for (int i = 0; i < head_halves(layer); i += CACHE_LINE / sizeof(half))
            __builtin_prefetch(keys_at(step, layer, s->span, k, s->head) + i);
}

INLINE void attend_queries(const Step *step, Layer layer, Queries *s, int count) {
    const int padded = ROUND_UP(layer.head_size, 16), length = s->seen[count - 1];
    for (int q = 0; q < count; q++) {
        s->peak[q] = -FLT_MAX, s->total[q] = splat(0); /* finite, since its window may begin in a later block */
        memset(s->mixed[q], 0, padded * sizeof(float));
    }
    /* Wherever the window begins, a position keeps its block and its lane, and those before it add exact zeros. */
    const int start = earliest(layer, s, 0) / (2 * LANES) * (2 * LANES);
    if (count < QUERIES) prefetch_keys(step, layer, s, earliest(layer, s, 0), MIN(length, start + KEY_BLOCK));
    for (int block = start / KEY_BLOCK * KEY_BLOCK; block < length; block += KEY_BLOCK) {
        const int first = layer.window ? MAX(block, start) : block;
        const int keys = MIN(KEY_BLOCK - (first - block), length - first);
        score_keys(step, layer, s, count, first, keys);
        for (int q = 0; q < count; q++) soften(layer, s, q, first, keys, padded);
        mix_values(step, layer, s, count, first, keys);
    }
}

enum { MASK_ALL, MASK_EARLIER, MASK_SEGMENTS, MASK_CROSS_ALL, MASK_CROSS_FILLED };

/* How many positions a row attends to. */
INLINE int seen_from(Place place, Layer layer, int mask) {
    switch (mask) {
    case MASK_EARLIER: return (layer.cross_rows ? place.span->cross_filled : 0) + place.position + 1;
    case MASK_SEGMENTS: return MAX(place.position + 1, MIN(place.span->second_segment, place.length));
    case MASK_CROSS_ALL: return layer.cross_rows;
    case MASK_CROSS_FILLED: return place.span->cross_filled;
    default: return place.length;
    }
}

/* A tile is a few rows, and the `sharing` query heads of one KV head. */
INLINE void attend(float *out, int out_stride, const Step *step, Layer layer, const float *queries, int stride,
                   int row_stride, int sharing, float scale, int mask, Tile t) {
    const int size = layer.head_size;
    Queries s;
    s.head = t.column / (sharing * size);
    for (int done = 0, count; done < t.rows * sharing; done += count) {
        s.span = place_of(step, t.row + done / sharing, row_stride).span;
        for (count = 0; count < QUERIES && done + count < t.rows * sharing; count++) {
            const int row = t.row + (done + count) / sharing, column = t.column + (done + count) % sharing * size;
            const Place place = place_of(step, row, row_stride);
            if (place.span != s.span) break;
            s.seen[count] = seen_from(place, layer, mask);
            for (int i = 0; i < size; i++) s.query[count][i] = queries[row * stride + column + i] * scale;
        }
        switch (count) {
        case 1: attend_queries(step, layer, &s, 1); break;
        case 2: attend_queries(step, layer, &s, 2); break;
        case 3: attend_queries(step, layer, &s, 3); break;
        case 4: attend_queries(step, layer, &s, 4); break;
        case 5: attend_queries(step, layer, &s, 5); break;
        default: attend_queries(step, layer, &s, QUERIES);
        }
        for (int q = 0; q < count; q++) {
            float *to = out + (done + q) / sharing * out_stride + (done + q) % sharing * size;
            const float inverse = 1 / sum_lanes(s.total[q]);
            for (int i = 0; i < size; i++) to[i] = s.mixed[q][i] * inverse;
        }
    }
}
