/* Operations that bring a sequence's rows in, or that gather several of its rows into one. */
#pragma once
#include "rounding.h"

INLINE const void *given_row(Place place, int bytes) {
    return (const uint8_t *)place.span->features + (int64_t)(place.position - place.span->position) * bytes;
}

INLINE void features(float *out, Place place, int first, int width, int n) {
    memcpy(out, (const float *)given_row(place, width * sizeof *out) + first, n * sizeof *out);
}

INLINE void pixels(float *out, Place place, const float *scales, const float *shifts, int channels, int n) {
    const uint8_t *bytes = given_row(place, n);
    for (int i = 0; i < n; i += channels)
        for (int c = 0; c < channels; c++) out[i + c] = bytes[i + c] * scales[c] + shifts[c];
}

INLINE void overlay(float *out, const float *x, Place place, int marked, int first, int width, int adds, int n) {
    if (!marked || !place.span->features) {
        memcpy(out, x, n * sizeof *out);
        return;
    }
    features(out, place, first, width, n);
    if (adds) add(out, out, x, n);
}

/* A square table, interpolated at a patch. An image's last patch is in its far corner. */
INLINE void embed_stretched(float *out, Matrix m, int side, const Step *step, int row) {
    const Span *span = place_of(step, row, 1).span;
    float places[2];
    for (int axis = 1; axis < AXES; axis++) {
        const int last = coordinate_of(step, span->first_row + span->rows - 1, axis);
        places[axis - 1] = (float)MIN(coordinate_of(step, row, axis), last) * (side - 1) / MAX(last, 1);
    }
    FLOATS entry[m.depth * BLOCK];
    memset(out, 0, sizeof entry);
    ROLLED for (int corner = 0; corner < 4; corner++) {
        const int y = (int)places[0] + corner / 2, x = (int)places[1] + corner % 2;
        if (MAX(y, x) >= side) continue;
        embed(entry, m, NULL, y * side + x);
        scale(entry, entry, (1 - fabsf(places[0] - y)) * (1 - fabsf(places[1] - x)), m.depth * BLOCK);
        add(out, out, entry, m.depth * BLOCK);
    }
}

/* Of `size` rows that are `stride` floats apart. */
INLINE void average(float *out, const float *x, int stride, int size, int n) {
    memset(out, 0, stride * sizeof *out);
    for (int i = 0; i < size; i++) add(out, out, x + i * stride, n);
    scale(out, out, 1.0f / size, n);
}

/* `x` is the row at `place`, and its neighbours are `stride` floats apart. */
INLINE void window(float *out, const float *x, int stride, Place place, int size, int before, int n) {
    for (int i = -before; i < size - before; i++, out += n) {
        if (place.position + i < 0 || place.position + i >= place.length) memset(out, 0, n * sizeof *out);
        else memcpy(out, x + i * stride, n * sizeof *out);
    }
}

enum { POOL_FIRST, POOL_LAST, POOL_MEAN, POOL_MEAN_SQRT, POOL_WEIGHTED_MEAN, POOL_MAX };

INLINE void pool(float *out, const float *all_rows, int stride, const Span *span, int row_stride, int mode, int n) {
    const int rows = span->rows / row_stride;
    const float *x = all_rows + (int64_t)(span->first_row / row_stride + (mode == POOL_LAST ? rows - 1 : 0)) * stride;
    for (int i = 0; i < n; i += LANES) {
        vec v = load(x + i);
        for (int r = 1; r < rows && mode > POOL_LAST; r++) {
            const vec next = load(x + (int64_t)r * stride + i);
            v = mode == POOL_MAX ? larger(v, next) : v + next * (mode == POOL_WEIGHTED_MEAN ? r + 1.0f : 1.0f);
        }
        if (mode == POOL_MEAN) v /= (float)rows;
        if (mode == POOL_MEAN_SQRT) v /= sqrtf(rows);
        if (mode == POOL_WEIGHTED_MEAN) v /= rows * (rows + 1.0f) / 2;
        store(out + i, v);
    }
}
