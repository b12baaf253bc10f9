/* Operations on one row, or on the slice of it that a tile holds. Each may touch a row's padding. */
#pragma once
#include "step.h"

enum { MAX_HEAD_SIZE = 512 };

INLINE float largest_lane(vec v) {
    if (LANES > 8) v = larger(v, SWAP(v, 8));
    v = larger(v, SWAP(v, 4));
    v = larger(v, SWAP(v, 2));
    return larger(v, SWAP(v, 1))[0];
}

/* e^x to about 2e-7, as 2^n · e^r with |r| <= ln 2 / 2. It is exactly 1 at 0, and exactly 0 below -88. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    x = smaller(splat(88.0f), larger(splat(-88.0f), x));
    vec shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    vec series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (vec)(((uvec)shifted + 127) << 23);
}

INLINE void add(float *out, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, load(a + i) + load(b + i));
}

INLINE void multiply(float *out, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, load(a + i) * load(b + i));
}

INLINE void scale(float *out, const float *x, float factor, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, load(x + i) * factor);
}

INLINE void join(float *out, const float *left, int left_n, const float *right, int right_n) {
    memcpy(out, left, left_n * sizeof *out);
    memcpy(out + left_n, right, right_n * sizeof *out);
}

INLINE void standardize(float *out, const float *x, const float *means, const float *gains, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, (load(x + i) - load(means + i)) * load(gains + i));
}

/* What is not a number stays so. */
INLINE void clamp(float *out, const float *x, float low, float high, float shift, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, smaller(splat(high), larger(splat(low), load(x + i))) + shift);
}

INLINE void silu(float *out, const float *x, float sharpness, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, load(x + i) / (1 + exponential(-sharpness * load(x + i))));
}

INLINE void sigmoid(float *out, const float *x, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, 1 / (1 + exponential(-load(x + i))));
}

INLINE void soft_cap(float *out, const float *x, float limit, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, limit - 2 * limit / (1 + exponential(2 / limit * load(x + i))));
}

/* Both forms are x · sigmoid(x · p(x²)). For the one by tanh that is exact; for the other, p is fitted to 3e-5. */
INLINE void gelu(float *out, const float *x, int by_tanh, int n) {
    for (int i = 0; i < n; i += LANES) {
        const vec v = load(x + i), s = smaller(v * v, splat(36));
        const vec p = by_tanh ? multiply_add(s, splat(0.0713548163f), splat(1.59576912f))
                              : multiply_add(s, multiply_add(s, splat(-7.03033561e-4f), splat(0.0740112921f)),
                                             splat(1.59501577f));
        store(out + i, v / (1 + exponential(-v * p)));
    }
}

INLINE void hyperbolic_tangent(float *out, const float *x, int n) {
    for (int i = 0; i < n; i += LANES) store(out + i, 1 - 2 / (1 + exponential(2 * load(x + i))));
}

INLINE float sum_squares(const float *x, float centre, int n) {
    vec squares = {0};
    for (int i = 0; i < n; i += LANES) {
        vec v = load_first(x + i, n - i, centre) - centre;
        squares = multiply_add(v, v, squares);
    }
    return sum_lanes(squares);
}

INLINE void rms_norm(float *out, const float *x, const float *weight, int plus_one, float epsilon, int n) {
    const float scale = 1 / sqrtf(sum_squares(x, 0, n) / n + epsilon);
    for (int i = 0; i < n; i += LANES)
        store(out + i, load(x + i) * scale * (!weight ? splat(1) : plus_one ? load(weight + i) + 1 : load(weight + i)));
}

/* A head has no padding of its own, so each is copied to where it has some. */
INLINE void rms_norm_heads(float *out, const float *x, const float *weight, int plus_one, float epsilon, int size,
                           int n) {
    for (int first = 0; first < n; first += size) {
        float head[MAX_HEAD_SIZE];
        memcpy(head, x + first, size * sizeof *x);
        rms_norm(head, head, weight, plus_one, epsilon, size);
        memcpy(out + first, head, size * sizeof *x);
    }
}

INLINE void layer_norm(float *out, const float *x, const float *weight, const float *bias, float epsilon, int n) {
    vec sums = {0};
    for (int i = 0; i < n; i += LANES) sums += load_first(x + i, n - i, 0);
    const float mean = sum_lanes(sums) / n, scale = 1 / sqrtf(sum_squares(x, mean, n) / n + epsilon);
    for (int i = 0; i < n; i += LANES)
        store(out + i, multiply_add((load(x + i) - mean) * scale, load(weight + i), bias ? load(bias + i) : splat(0)));
}

INLINE void normalize(float *out, const float *x, int n) {
    const float length = fmaxf(sqrtf(sum_squares(x, 0, n)), 1e-12f);
    for (int i = 0; i < n; i += LANES) store(out + i, load(x + i) / length);
}

/* The cosines, then the sines, of a position's rotary angles. */
INLINE void angles(float *out, const float *frequencies, float gain, int position, int n) {
    for (int i = 0; i < n / 2; i++) {
        out[i] = gain * cosf(position * frequencies[i]);
        out[n / 2 + i] = gain * sinf(position * frequencies[i]);
    }
}

INLINE void angles_by_axes(float *out, const float *frequencies, const int *axes, float gain, const Step *step, int row,
                           int n) {
    for (int i = 0; i < n / 2; i++) {
        const float turn = coordinate_of(step, row, axes[i]) * frequencies[i];
        out[i] = gain * cosf(turn), out[n / 2 + i] = gain * sinf(turn);
    }
}

INLINE void rotate(float *restrict out, const float *x, const float *turn, int first, int turned, int head_size, int n) {
    const int h = turned / 2;
    for (int head = 0; head < n; head += head_size) {
        for (int i = 0; i < first; i++) out[head + i] = x[head + i];
        for (int i = 0, at = head + first; i < h; i++, at++) {
            float a = x[at], b = x[at + h];
            out[at] = a * turn[i] - b * turn[h + i];
            out[at + h] = b * turn[i] + a * turn[h + i];
        }
        for (int i = first + turned; i < head_size; i++) out[head + i] = x[head + i];
    }
}
