/* A mixture of experts. Each row is copied once for each expert that it chooses, and the copies are sorted by expert.
 *
 * A tile is then one run of copies with the same expert, so a step reads the chosen experts' weights, once, and no
 * others. A copy's product does not depend on its neighbours, and a row's copies are summed from its best expert down,
 * so the bits are the same in any company. */
#pragma once
#include "matmul.h"
#include "rows.h"

/* Three lists side by side, none longer than the number of copies. compiler/lower.py knows the sizes. */
typedef struct {
    int32_t copy; /* by row, and then by rank */
    float weight;
    int32_t row, expert; /* by copy */
    int32_t first, count; /* by run: its copies */
} RouteEntry;

typedef struct {
    int32_t runs;
    RouteEntry entries[];
} Routing;

/* Leaves each expert in `copy`. Ties go to the first, and scores that are not finite still choose real experts. */
INLINE void choose_experts(RouteEntry *choices, const float *scores, int experts, int chosen, int normalized) {
    uint8_t taken[experts];
    memset(taken, 0, experts);
    for (int rank = 0; rank < chosen; rank++) {
        int best = -1;
        for (int e = 0; e < experts; e++)
            if (!taken[e] && (best < 0 || scores[e] > scores[best])) best = e;
        taken[best] = 1, choices[rank].copy = best;
    }
    const float peak = scores[choices[0].copy];
    float total = 0;
    for (int e = 0; e < experts; e++)
        if (taken[e] || !normalized) total += exponential(splat(scores[e] - peak))[0];
    for (int rank = 0; rank < chosen; rank++)
        choices[rank].weight = exponential(splat(scores[choices[rank].copy] - peak))[0] / total;
}

/* For all the rows of a step at once. */
INLINE void route(Routing *out, const float *scores, int stride, int experts, int chosen, int normalized,
                  const float *gains, int rows) {
    RouteEntry *entries = out->entries;
    int counts[experts], next[experts];
    memset(counts, 0, sizeof counts);
    for (int row = 0; row < rows; row++)
        choose_experts(entries + row * chosen, scores + row * stride, experts, chosen, normalized);
    for (int i = 0; i < rows * chosen; i++) {
        counts[entries[i].copy]++;
        if (gains) entries[i].weight *= gains[entries[i].copy];
    }
    out->runs = 0;
    for (int e = 0, first = 0; e < experts; first += counts[e++]) {
        next[e] = first;
        for (int done = 0; done < counts[e]; done += TILE_ROWS) {
            RouteEntry *run = entries + out->runs++;
            run->first = first + done, run->count = MIN(TILE_ROWS, counts[e] - done);
        }
    }
    for (int i = 0; i < rows * chosen; i++) {
        const int expert = entries[i].copy, copy = entries[i].copy = next[expert]++;
        entries[copy].row = i / chosen, entries[copy].expert = expert;
    }
}

/* `m` is the first expert's matrix, and the others follow it `bytes` apart. */
INLINE void expert_matmul(float *out, int stride, Matrix m, int64_t bytes, const float *biases, const void *x,
                          const Routing *routing, Tile t) {
    const int64_t expert = routing->entries[t.row].expert;
    m.blocks += expert * bytes;
    matmul(out, stride, m, x, t);
    for (int r = 0; biases && r < t.rows; r++)
        add(out + r * stride, out + r * stride, biases + expert * m.strips * BLOCK + t.column, t.columns);
}

INLINE void combine(float *out, const float *copies, int stride, const Routing *routing, int row, int chosen, int n) {
    const RouteEntry *choices = routing->entries + row * chosen;
    for (int i = 0; i < n; i += LANES) {
        vec sum = {0};
        for (const RouteEntry *choice = choices; choice < choices + chosen; choice++)
            sum = multiply_add(load(copies + (int64_t)choice->copy * stride + i), splat(choice->weight), sum);
        store(out + i, sum);
    }
}
