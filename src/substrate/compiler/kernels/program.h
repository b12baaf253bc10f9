/* What turns a model's kernels into a program: the table of phases, and the check that guards every step. */
#pragma once
#include "attention.h"
#include "sample.h"

#define EXPORT __attribute__((visibility("default")))

/* Layers share a kernel's code. Each use of it brings its own offsets into the weights, scratch and cache. */
#define WEIGHTS(type, i) ((const type *)(step->weights + at[i]))
#define SCRATCH(type, i) ((type *)(step->scratch + at[i]))

enum { OVER_ROWS, OVER_DRAWS };
enum { ROW_MAJOR, COLUMN_MAJOR };

typedef struct {
    void (*run)(const Step *step, const int64_t *at, Tile t);
    int over, order, tile_rows, tile_columns, width;
    const int64_t *at;
} Kernel;

/* Kernels that do not depend on each other. No tile of a phase starts before all of the last one's have ended. */
typedef struct {
    int count;
    const Kernel *kernels;
} Phase;

#define KERNEL(run, over, order, rows, columns, width, ...) \
    {run, over, order, rows, columns, width, (const int64_t[]){__VA_ARGS__}}
#define PHASE(...) {sizeof((Kernel[]){__VA_ARGS__}) / sizeof(Kernel), (const Kernel[]){__VA_ARGS__}}

typedef struct {
    int max_rows, max_draws, vocabulary;
} Limits;

INLINE int rows_of(const Kernel *k, const Step *step) {
    return k->over == OVER_ROWS ? step->row_count : step->draw_count;
}

INLINE int tiles_down(const Kernel *k, const Step *step) {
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
            const int row = (k->order == ROW_MAJOR ? tile / across : tile % down) * k->tile_rows;
            const int column = (k->order == ROW_MAJOR ? tile % across : tile / down) * k->tile_columns;
            k->run(step, k->at, (Tile){row, MIN(k->tile_rows, rows_of(k, step) - row), column,
                                       MIN(k->tile_columns, k->width - column)});
            return;
        }
        tile -= down * across;
    }
}

INLINE int within(int64_t value, int64_t low, int64_t end) { return low <= value && value < end; }

/* Every index that a kernel will follow is checked here, once. Returns what is out of range, or NULL. */
static const char *check_step(const Step *step, Limits limits) {
    if (!within(step->row_count, 1, limits.max_rows + 1)) return "the number of rows";
    if (!within(step->draw_count, 0, limits.max_draws + 1)) return "the number of draws";
    for (int i = 0; i < step->page_count; i++)
        if (!within(step->pages[i], 0, step->cache_pages)) return "a page";
    for (int i = 0; i < step->row_count; i++) {
        const Row *row = step->rows + i;
        if (!within(row->token, 0, limits.vocabulary)) return "a token";
        if (row->position < 0 || !within(row->table, 0, step->page_count - row->position / PAGE_ROWS))
            return "a position";
        if (i && row->table == row[-1].table && row->position - 1 != row[-1].position) return "a position";
    }
    for (int i = 0; i < step->nudge_count; i++)
        if (!within(step->nudges[i].token, 0, limits.vocabulary)) return "a biased token";
    for (int i = 0; i < step->draw_count; i++) {
        const Draw *draw = step->draws + i;
        if (!within(draw->row, 0, step->row_count)) return "a draw's row";
        if (!within(draw->given, -1, limits.vocabulary)) return "a scored token";
        if (!within(draw->alternatives, -1, MAX_ALTERNATIVES + 1)) return "the number of alternatives";
        if (draw->nudge_count < 0 || !within(draw->first_nudge, 0, (int64_t)step->nudge_count - draw->nudge_count + 1))
            return "a draw's biases";
    }
    return NULL;
}
