/* Every index that a kernel will follow is checked here, once, before its step runs. */
#pragma once
#include "step.h"

typedef struct {
    int max_rows, max_spans, max_samples, context;
    int tokens, logits; /* how many can be looked up, and sampled */
    int row_stride;     /* a sequence's rows are a multiple of this */
    int decodes, needs_features, needs_cross_kv;
    int max_cross_filled;
    int state_pages;
    int tables; /* of the cache */
    const int *windows;
} Limits;

INLINE int within(int64_t value, int64_t low, int64_t end) { return low <= value && value < end; }

/* Those that have left a table's window are never followed. */
static int has_pages(const Step *step, const Span *span, Limits limits) {
    const int last = (span->position + span->rows - 1) / PAGE_ROWS;
    for (int table = 0; table < limits.tables; table++)
        for (int index = first_seen(span->position, limits.windows[table]) / PAGE_ROWS; index <= last; index++)
            if (!within(step->pages[span->table + index * limits.tables + table], 0, step->cache_pages)) return 0;
    return 1;
}

static int has_state(const Step *step, int listed, Limits limits) {
    if (!within(listed, 0, step->page_count - limits.state_pages + 1)) return listed == -1;
    for (int i = listed; i < listed + limits.state_pages; i++)
        if (!within(step->pages[i], 0, step->cache_pages)) return 0;
    return 1;
}

static int can_recur(const Step *step, const Recurrence *own, int rows, Limits limits) {
    const int known = own->new_state < 0 ? rows : own->known_rows;
    return has_state(step, own->old_state, limits) && has_state(step, own->new_state, limits) &&
           has_state(step, own->snapshot, limits) && within(own->replayed, 0, MAX_REPLAYED + 1) &&
           within(known, MAX(rows - MAX_REPLAYED, 0), rows + 1) && within(own->snapshot_rows, 0, known + 1);
}

static int has_coordinates(const Coordinates *own, int position, int later_rows, Limits limits) {
    for (int axis = 0; axis < AXES; axis++)
        if (!within((int64_t)position + own->offsets[axis], 0, limits.context)) return 0;
    /* Attention takes a span's rows to see ever more. */
    return within(own->ahead, 0, later_rows + 1) && (!own->ahead || own[1].ahead >= own->ahead - 1);
}

static const char *check_span(const Step *step, int index, int first_row, Limits limits) {
    const Span *span = step->spans + index;
    if (span->first_row != first_row || !within(span->rows, 1, step->row_count - first_row + 1)) return "a span";
    if (span->rows % limits.row_stride) return "a span's length";
    if (!within(span->position, 0, limits.context - span->rows + 1) || (span->position && !limits.decodes))
        return "a position";
    const int64_t table_end = MIN(index + 1 < step->span_count ? span[1].table : INT32_MAX, step->page_count);
    const int64_t listed = (int64_t)((span->position + span->rows - 1) / PAGE_ROWS + 1) * limits.tables;
    if (!within(span->table, 0, table_end - listed + 1)) return "a position";
    if (!has_pages(step, span, limits)) return "a page";
    if ((limits.needs_features && !span->features) || (limits.needs_cross_kv && !span->cross_kv))
        return "a span's input";
    if (!within(span->cross_filled, limits.max_cross_filled > 0, limits.max_cross_filled + 1))
        return "the length of cross-attention";
    if (span->second_segment < 0) return "a segment";
    if (limits.state_pages && !(step->recurrences && can_recur(step, step->recurrences + index, span->rows, limits)))
        return "a state";
    for (int row = first_row; row < first_row + span->rows; row++) {
        if (step->row_spans[row] != index) return "a row's span";
        if (!within(step->tokens[row], 0, limits.tokens)) return "a token";
        const int done = row - first_row;
        if (step->coordinates && !has_coordinates(step->coordinates + row, span->position + done, span->rows - done - 1, limits))
            return "a row's coordinates";
    }
    return NULL;
}

static const char *check_request(const Step *step, const SampleRequest *request, Limits limits) {
    if (!within(request->row, 0, step->row_count)) return "a sample request's row";
    if (!within(request->given, -1, limits.logits)) return "a scored token";
    if (!within(request->bloc, 0, limits.logits)) return "a bloc of tokens";
    if (!within(request->alternatives, -1, MAX_ALTERNATIVES + 1)) return "the number of alternatives";
    if (request->bias_count < 0 || !within(request->first_bias, 0, (int64_t)step->bias_count - request->bias_count + 1))
        return "a sample request's biases";
    return NULL;
}

/* Returns what is out of range, or NULL. */
static const char *check_step(const Step *step, Limits limits) {
    if (!within(step->row_count, 0, limits.max_rows + 1)) return "the number of rows";
    if (!within(step->span_count, 0, limits.max_spans + 1)) return "the number of sequences";
    if (!within(step->request_count, 0, limits.max_samples + 1)) return "the number of sample requests";
    const char *fault;
    int rows = 0;
    for (int i = 0; i < step->span_count; rows += step->spans[i++].rows)
        if ((fault = check_span(step, i, rows, limits))) return fault;
    if (rows != step->row_count) return "the number of rows";
    for (const LogitBias *entry = step->biases; entry < step->biases + step->bias_count; entry++)
        if (entry->count < 0 || !within(entry->token, 0, (int64_t)limits.logits - entry->count + 1))
            return "a biased token";
    for (int i = 0; i < step->request_count; i++)
        if ((fault = check_request(step, step->requests + i, limits))) return fault;
    return NULL;
}
