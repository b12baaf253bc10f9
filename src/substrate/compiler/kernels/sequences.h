/* Operations that bring a sequence's rows in, or that gather several of its rows into one. */
#pragma once
#include "rows.h"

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

INLINE void overlay(float *out, const float *x, Place place, int marked, int n) {
    memcpy(out, marked && place.span->features ? given_row(place, n * sizeof *out) : x, n * sizeof *out);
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
