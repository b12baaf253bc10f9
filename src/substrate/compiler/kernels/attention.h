/* Attention over the pages of cache.h, in 16-bit integers.
 *
 * Positions are taken in blocks of 128, and block b belongs to split b mod SPLITS. Each split has a softmax of its
 * own, and the splits are merged in order. A step of few rows gives them to many threads, in a phase before the merge.
 * Any other computes them where it merges them. The sums are the same either way, so a row's result depends neither on
 * its neighbours nor on how its prompt was cut. */
#pragma once
#include <float.h>

#include "cache.h"

enum {
    QUERIES = 6,
    WIDE = LANES / 4, /* vectors for each query, so that their sums fill three quarters of the registers */
    KEY_BLOCK = 128,
    BLOCK_PAGES = KEY_BLOCK / PAGE_ROWS,
    SPLITS = 32, /* this and the next are in compiler/refine.py too */
    SPLIT_ROWS = 8,
};

/* A query's softmax over some positions. The scratch holds only as much of `mixed` as a head has. */
typedef struct {
    float peak, total;
    _Alignas(CACHE_LINE) vec mixed[MAX_HEAD_SIZE / LANES];
} Partial;

INLINE int partial_bytes(Layer layer) { return CACHE_LINE + padded_size(layer) * sizeof(float); }

INLINE void clear(Partial *partial, Layer layer) {
    partial->peak = -FLT_MAX, partial->total = 0; /* finite, so that merging it changes nothing */
    memset(partial->mixed, 0, padded_size(layer) * sizeof(float));
}

INLINE void merge(Partial *into, const Partial *other, Layer layer) {
    const float peak = MAX(into->peak, other->peak);
    const vec fades = exponential((vec){into->peak - peak, other->peak - peak});
    for (int i = 0; i < padded_size(layer) / LANES; i++)
        into->mixed[i] = multiply_add(other->mixed[i], splat(fades[1]), into->mixed[i] * fades[0]);
    into->peak = peak, into->total = other->total * fades[1] + into->total * fades[0];
}

/* What is added to a score for the key's position less the query's. */
typedef struct {
    const float *by_bucket; /* for each head; or NULL */
    int bucket_count;
    const int *buckets; /* of each distance from -farthest to farthest */
    int farthest;
} Biases;

/* A few queries of one sequence that share a KV head, in order of position. */
typedef struct {
    const Span *span;
    int head, kv_head, position; /* that of the first */
    Biases biases;
    int count, first[QUERIES], seen[QUERIES]; /* the first of the positions that each one attends to, and their end */
    int row[QUERIES], column[QUERIES];
    float scale[QUERIES];
    int16_t codes[QUERIES][MAX_HEAD_SIZE];
} Queries;

/* Those of a block's positions that any of the queries sees, from a whole vector on. Pages that none sees may not
 * exist, and the nearest that does stands in for them. */
typedef struct {
    int position, first, end; /* the last two count from the block's position */
    const int8_t *pages[BLOCK_PAGES];
} Keys;

INLINE void find_keys(Keys *keys, const Step *step, Layer layer, const Queries *s, int block) {
    const int start = s->first[0], length = s->seen[s->count - 1];
    keys->position = block * KEY_BLOCK, keys->end = MIN(length - keys->position, KEY_BLOCK);
    keys->first = MAX(start - keys->position, 0) / (WIDE * LANES) * (WIDE * LANES);
    for (int i = 0; i < BLOCK_PAGES; i++) {
        const int page = MIN(MAX(block * BLOCK_PAGES + i, start / PAGE_ROWS), (length - 1) / PAGE_ROWS);
        keys->pages[i] = head_at(step, layer, s->span, page, s->kv_head);
    }
}

/* A step's few queries are the first to read their keys and values, so they fetch ahead. A prompt's many find them in
 * the processor's caches. */
INLINE int fetches_ahead(int count) { return count < QUERIES; }

INLINE ivec load_cached(const int8_t *from, int bits) { return bits == 8 ? load_pairs(from) : (ivec)load(from); }

/* sums[q] += the pair at a[q · stride] · `wide` vectors of pairs. Both of attention's products are made of this. */
INLINE void add_outer(ivec sums[][WIDE], const int16_t *a, int stride, const ivec b[], int wide, int count) {
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int j = 0; j < wide; j++) sums[q][j] = dot_pairs(sums[q][j], b[j], broadcast(a + q * stride));
}

/* Pages are scattered, so the processor cannot guess the next. Each load of a block fetches the same of the coming. */
INLINE void score_keys(vec out[][KEY_BLOCK / LANES], Layer layer, const Queries *s, const Keys *keys,
                       const Keys *coming, int count) {
    const int size = layer.key_bits / 8;
    for (int k = keys->first; k < keys->end; k += WIDE * LANES) {
        ivec sums[QUERIES][WIDE] = {0}, pairs[WIDE];
        for (int i = 0; i < padded_size(layer); i += 2) {
            UNROLL for (int j = 0; j < WIDE; j++) {
                const int page = (k + j * LANES) / PAGE_ROWS;
                const int at = KEYS_AT + (i * PAGE_ROWS + j * LANES % PAGE_ROWS * 2) * size;
                if (fetches_ahead(count) && j * LANES % PAGE_ROWS == 0) __builtin_prefetch(coming->pages[page] + at);
                pairs[j] = load_cached(keys->pages[page] + at, layer.key_bits);
            }
            add_outer(sums, s->codes[0] + i, MAX_HEAD_SIZE, pairs, WIDE, count);
        }
        UNROLL for (int j = 0; j < WIDE; j++) {
            const int page = (k + j * LANES) / PAGE_ROWS;
            const vec scales = load((const float *)keys->pages[page] + j * LANES % PAGE_ROWS);
            for (int at = 0; fetches_ahead(count) && at < KEYS_AT; at += CACHE_LINE)
                __builtin_prefetch(coming->pages[page] + at);
            UNROLL for (int q = 0; q < count; q++)
                out[q][k / LANES + j] = as_floats(sums[q][j]) * (scales * s->scale[q]);
        }
    }
}

/* The queries are neighbouring rows of one head, so each takes the biases of the one before, moved by one place. */
INLINE void add_biases(vec scores[][KEY_BLOCK / LANES], const Queries *s, const Keys *keys) {
    const Biases b = s->biases;
    const int end = ROUND_UP(keys->end, LANES), nearest = keys->position - s->position - QUERIES;
    float biases[QUERIES + KEY_BLOCK];
    for (int k = keys->first; k < end + QUERIES; k++)
        biases[k] = b.by_bucket[s->head * b.bucket_count + b.buckets[b.farthest + MAX(MIN(nearest + k, b.farthest), -b.farthest)]];
    for (int q = 0; q < s->count; q++)
        for (int k = keys->first; k < end; k += LANES) scores[q][k / LANES] += load(biases + QUERIES - q + k);
}

/* Turns one query's scores into rounded weights, each times its value's scale. Returns their scale, and in `fade` what
 * the new peak leaves of all that is mixed so far. Positions that it does not see add exact zeros. */
INLINE float soften(int16_t *weights, float *fade, Partial *partial, vec *scores, const Keys *keys, int start,
                    int end) {
    const int first = keys->first / LANES, last = (keys->end - 1) / LANES;
    const ivec position = keys->position + LANE_INDEX;
#define IS_SEEN(i) ((position + i * LANES >= start) & (position + i * LANES < end))
    vec peaks = splat(partial->peak), total = {0}, squares = {0};
    for (int i = first; i <= last; i++)
        peaks = larger(peaks, scores[i] = choose(IS_SEEN(i), scores[i], splat(-INFINITY)));
    const float peak = largest_lane(peaks);
    for (int i = first; i <= last; i++) {
        const vec weight = exponential(scores[i] - peak);
        const vec scales = load((const float *)keys->pages[i * LANES / PAGE_ROWS] + PAGE_ROWS + i * LANES % PAGE_ROWS);
        scores[i] = choose(IS_SEEN(i), weight * scales, splat(0));
        total += weight, squares = multiply_add(scores[i], scores[i], squares);
    }
#undef IS_SEEN
    const float scale = scale_for_length(squares);
    round_vectors(weights + first * LANES, scores + first, last + 1 - first, scale, 16);
    *fade = partial->total ? exponential(splat(partial->peak - peak))[0] : 0;
    partial->peak = peak, partial->total = partial->total * *fade + sum_lanes(total);
    return scale;
}

INLINE void mix_values(Partial partials[], Layer layer, const int16_t weights[][KEY_BLOCK], const float scales[],
                       const float fades[], const Keys *keys, const Keys *coming, int count) {
    const int padded = padded_size(layer), size = layer.value_bits / 8, bytes = padded * size;
    const int wide = MIN(WIDE, (padded & -padded) / LANES); /* as many as divide a head */
    for (int i = 0; i < padded; i += wide * LANES) {
        ivec sums[QUERIES][WIDE] = {0}, pairs[WIDE];
        for (unsigned k = keys->first; k < keys->end; k += 2) {
            UNROLL for (int j = 0; j < wide; j++) {
                const int at = values_at(layer) + (i + j * LANES) * 2 * size;
                if (fetches_ahead(count) && j * LANES * 2 * size % CACHE_LINE == 0) /* from all its pages in turn */
                    __builtin_prefetch(coming->pages[k / 2 % BLOCK_PAGES] + at + k / 2 / BLOCK_PAGES * 2 * bytes);
                pairs[j] = load_cached(keys->pages[k / PAGE_ROWS] + at + k % PAGE_ROWS * bytes, layer.value_bits);
            }
            add_outer(sums, weights[0] + k, KEY_BLOCK, pairs, wide, count);
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int j = 0; j < wide; j++) {
                vec *mixed = partials[q].mixed + i / LANES + j;
                *mixed = multiply_add(as_floats(sums[q][j]), splat(scales[q]), *mixed * fades[q]);
            }
    }
}

/* The two products need the number of queries as a constant, to keep their sums in registers. */
#define WITH_COUNT(function, ...) \
    switch (s->count) { \
    case 1: function(__VA_ARGS__, 1); break; \
    case 2: function(__VA_ARGS__, 2); break; \
    case 3: function(__VA_ARGS__, 3); break; \
    case 4: function(__VA_ARGS__, 4); break; \
    case 5: function(__VA_ARGS__, 5); break; \
    default: function(__VA_ARGS__, QUERIES); \
    }

/* A split's first block from `start` on. */
INLINE int first_block(int start, int split, int splits) { return start + (split + splits - start % splits) % splits; }

/* One split, of so many in all. */
INLINE void attend_split(Partial partials[], const Step *step, Layer layer, const Queries *s, int split, int splits) {
    const int start = s->first[0] / KEY_BLOCK, blocks = (s->seen[s->count - 1] - 1) / KEY_BLOCK + 1;
    for (int q = 0; q < s->count; q++) clear(partials + q, layer);
    for (int block = first_block(start, split, splits); block < blocks; block += splits) {
        Keys keys, coming;
        find_keys(&keys, step, layer, s, block);
        const int next = block + splits < blocks ? block + splits : first_block(start, split + 1, splits);
        if (fetches_ahead(s->count)) find_keys(&coming, step, layer, s, next);
        vec scores[QUERIES][KEY_BLOCK / LANES];
        _Alignas(CACHE_LINE) int16_t weights[QUERIES][KEY_BLOCK];
        float scales[QUERIES], fades[QUERIES];
        WITH_COUNT(score_keys, scores, layer, s, &keys, &coming)
        if (s->biases.by_bucket) add_biases(scores, s, &keys);
        for (int q = 0; q < s->count; q++)
            scales[q] =
                soften(weights[q], fades + q, partials + q, scores[q], &keys, s->first[q], s->seen[q]);
        WITH_COUNT(mix_values, partials, layer, weights, scales, fades, &keys, &coming)
    }
}

/* For a first block, which nothing else fetches. */
INLINE void prefetch_first_block(const Step *step, Layer layer, const Queries *s) {
    if (!fetches_ahead(s->count)) return;
    Keys keys;
    find_keys(&keys, step, layer, s, s->first[0] / KEY_BLOCK);
    for (int i = 0; i < head_bytes(layer); i += CACHE_LINE)
        for (int k = keys.first; k < keys.end; k += PAGE_ROWS) __builtin_prefetch(keys.pages[k / PAGE_ROWS] + i);
}

enum { MASK_ALL, MASK_EARLIER, MASK_SEGMENTS, MASK_IMAGES, MASK_CROSS_ALL, MASK_CROSS_FILLED, MASK_CROSS_AND_OWN };

/* How many positions a row attends to. */
INLINE int seen_from(Place place, Layer layer, int mask) {
    switch (mask) {
    case MASK_IMAGES:
    case MASK_EARLIER: return (layer.cross_rows ? place.span->cross_filled : 0) + place.position + 1;
    case MASK_SEGMENTS: return MAX(place.position + 1, MIN(place.span->second_segment, place.length));
    case MASK_CROSS_ALL: return layer.cross_rows;
    case MASK_CROSS_FILLED: return place.span->cross_filled;
    case MASK_CROSS_AND_OWN: return place.span->cross_filled + place.length;
    default: return layer.window ? MIN(place.position + layer.window, place.length) : place.length;
    }
}

/* The queries of a step's rows, `stride` floats apart. Each KV head is taken as `repeats` heads, which each have
 * `sharing` heads of queries. */
typedef struct {
    const float *queries;
    int stride, row_stride, heads, sharing, repeats, mask;
    float scale;
    Biases biases;
} Attention;

/* Takes the next few of a tile's queries for one KV head, after the first `done`. */
INLINE void gather(Queries *s, const Step *step, Layer layer, Attention a, Tile t, int done) {
    const Place first = place_of(step, t.row + done / a.sharing, a.row_stride);
    s->span = first.span, s->position = first.position, s->kv_head = s->head / a.repeats, s->biases = a.biases;
    for (s->count = 0; s->count < QUERIES && done < t.rows * a.sharing; s->count++, done++) {
        const int q = s->count, row = t.row + done / a.sharing;
        const Place place = place_of(step, row, a.row_stride);
        if (place.span != s->span) break;
        s->row[q] = row, s->column[q] = (s->head * a.sharing + done % a.sharing) * layer.head_size;
        s->seen[q] = seen_from(place, layer, a.mask);
        s->first[q] = first_seen(a.mask == MASK_ALL ? place.position : s->seen[q] - 1, layer.window);
        if (a.mask == MASK_IMAGES && step->coordinates) s->seen[q] += step->coordinates[row].ahead;
        vec v[MAX_HEAD_SIZE / LANES];
        load_head(v, a.queries + row * a.stride + s->column[q], layer, layer.key_bits);
        const float scale = scale_of_head(v, padded_size(layer) / LANES);
        round_vectors(s->codes[q], v, padded_size(layer) / LANES, scale, 16);
        s->scale[q] = scale * (layer.key_bits == 8 ? a.scale / rotation_of(layer) : a.scale);
    }
}

/* Whether this step's splits have a phase of their own. */
INLINE int is_split(const Step *step) {
    for (int i = 0; i < step->span_count && step->row_count <= SPLIT_ROWS; i++)
        if (step->spans[i].position >= 2 * KEY_BLOCK) return 1;
    return 0;
}

INLINE int splits_used(int seen) { return MIN((seen - 1) / KEY_BLOCK + 1, SPLITS); }

INLINE Partial *stored(const void *partials, Layer layer, Attention a, const Queries *s, int q, int split) {
    const int64_t query = s->row[q] * a.heads + s->column[q] / layer.head_size;
    return (Partial *)((const uint8_t *)partials + (query * SPLITS + split) * partial_bytes(layer));
}

/* A tile is a few rows, one KV head, and one of its `parts`, which is a run of splits. */
INLINE void attend_part(void *out, const Step *step, Layer layer, Attention a, int parts, Tile t) {
    const int first = t.column % parts * SPLITS / parts, end = (t.column % parts + 1) * SPLITS / parts;
    Queries s;
    s.head = t.column / parts;
    for (int done = 0; done < t.rows * a.sharing; done += s.count) {
        gather(&s, step, layer, a, t, done);
        for (int split = first; split < MIN(end, splits_used(s.seen[s.count - 1])); split++) {
            Partial partials[QUERIES];
            attend_split(partials, step, layer, &s, split, SPLITS);
            for (int q = 0; q < s.count; q++)
                memcpy(stored(out, layer, a, &s, q, split), partials + q, partial_bytes(layer));
        }
    }
}

/* A tile is a few rows, and the query heads of a few KV heads. A program without `partials` has one split. */
INLINE void attend(float *out, int stride, const Step *step, Layer layer, Attention a, const void *partials,
                   const float *sinks, Tile t) {
    const int width = a.sharing * layer.head_size, has_partials = partials && is_split(step);
    Queries s;
    for (s.head = t.column / width; s.head < (t.column + t.columns) / width; s.head++)
        for (int done = 0; done < t.rows * a.sharing; done += s.count) {
            gather(&s, step, layer, a, t, done);
            Partial whole[QUERIES], more[QUERIES];
            if (!has_partials) prefetch_first_block(step, layer, &s);
            for (int split = 0; split < (partials ? splits_used(s.seen[s.count - 1]) : 1); split++) {
                if (!has_partials) attend_split(split ? more : whole, step, layer, &s, split, partials ? SPLITS : 1);
                for (int q = 0; q < s.count; q++) {
                    const Partial *own = has_partials ? stored(partials, layer, a, &s, q, split) : more + q;
                    if (split) merge(whole + q, own, layer);
                    else if (has_partials) memcpy(whole + q, own, partial_bytes(layer));
                }
            }
            for (int q = 0; q < s.count; q++) {
                if (sinks) whole[q].total += exponential(splat(sinks[s.column[q] / layer.head_size] - whole[q].peak))[0];
                if (layer.value_bits == 8) rotate_head(whole[q].mixed, layer);
                const float inverse = 1 / (whole[q].total * (layer.value_bits == 8 ? rotation_of(layer) : 1));
                for (int i = 0; i < padded_size(layer) / LANES; i++) whole[q].mixed[i] *= inverse;
                float *to = out + (s.row[q] - t.row) * stride + s.column[q] - t.column;
                memcpy(to, whole[q].mixed, layer.head_size * sizeof *out);
            }
        }
}
