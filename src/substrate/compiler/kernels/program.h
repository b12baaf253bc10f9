/* What turns a model's kernels into a program: the table of phases, and the cutting of each into tiles. */
#pragma once
#include "adapter.h"
#include "attention.h"
#include "check.h"
#include "experts.h"
#include "recurrence.h"
#include "repeat.h"
#include "sample.h"
#include "sequences.h"

#define EXPORT __attribute__((visibility("default")))

/* Layers share a kernel's code. Each use of it brings its own offsets into the weights, scratch and cache. */
#define WEIGHTS(type, i) ((const type *)(step->weights + at[i]))
#define SCRATCH(type, i) ((type *)(step->scratch + at[i]))

enum { ALWAYS, IF_ADAPTED, IF_SPLIT };
enum { ROW_MAJOR, COLUMN_MAJOR, BY_EXPERT };

typedef struct {
    void (*run)(const Step *step, const int64_t *at, Tile t);
    int when, row_stride, order, tile_rows, tile_columns, width;
    const int64_t *at;
} Kernel;

/* Kernels that do not depend on each other. No tile of a phase starts before all of the last one's have ended. */
typedef struct {
    int count;
    const Kernel *kernels;
} Phase;

#define KERNEL(run, when, row_stride, order, rows, columns, width, ...) \
    {run, when, row_stride, order, rows, columns, width, (const int64_t[]){__VA_ARGS__}}
#define PHASE(...) {sizeof((Kernel[]){__VA_ARGS__}) / sizeof(Kernel), (const Kernel[]){__VA_ARGS__}}

INLINE int rows_of(const Kernel *k, const Step *step) {
    if ((k->when == IF_ADAPTED && !step->adapted) || (k->when == IF_SPLIT && !is_split(step))) return 0;
    return k->row_stride == PER_SAMPLE ? step->request_count
           : k->row_stride == PER_SEQUENCE ? step->span_count
                                     : step->row_count / k->row_stride;
}

INLINE const Routing *routing_of(const Kernel *k, const Step *step) {
    return (const Routing *)(step->scratch + k->at[0]);
}

INLINE int tiles_down(const Kernel *k, const Step *step) {
    if (k->order == BY_EXPERT) return rows_of(k, step) ? routing_of(k, step)->runs : 0; /* no rows, no routing */
    return (rows_of(k, step) + k->tile_rows - 1) / k->tile_rows;
}

INLINE int tiles_across(const Kernel *k) { return (k->width + k->tile_columns - 1) / k->tile_columns; }

INLINE int count_tiles(const Phase *phase, const Step *step) {
    int tiles = 0;
    for (int i = 0; i < phase->count; i++)
        tiles += tiles_down(phase->kernels + i, step) * tiles_across(phase->kernels + i);
    return tiles;
}

INLINE void run_tile(const Phase *phase, const Step *step, int tile) {
    for (const Kernel *k = phase->kernels;; k++) {
        const int down = tiles_down(k, step), across = tiles_across(k);
        if (tile < down * across) {
            const int band = k->order == COLUMN_MAJOR ? tile % down : tile / across, row = band * k->tile_rows;
            const int column = (k->order == COLUMN_MAJOR ? tile / down : tile % across) * k->tile_columns;
            Tile t = {row, MIN(k->tile_rows, rows_of(k, step) - row), column, MIN(k->tile_columns, k->width - column)};
            if (k->order == BY_EXPERT) {
                const RouteEntry *run = routing_of(k, step)->entries + band;
                t.row = run->first, t.rows = run->count;
            }
            k->run(step, k->at, t);
            return;
        }
        tile -= down * across;
    }
}
