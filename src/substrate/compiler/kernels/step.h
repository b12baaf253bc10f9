/* What one step is given, and what it gives back. backends/cpu/abi.py mirrors these structures. */
#pragma once
#include <stdint.h>

enum { PAGE_ROWS = 16, MAX_ALTERNATIVES = 20 };

/* One token of one sequence. The sequence's cache pages are listed from `pages[table]` on. */
typedef struct {
    int32_t token, position, table;
} Row;

/* A change to one token's logit: the repetition penalty if `repeated`, and then the bias. */
typedef struct {
    int32_t token, repeated;
    float bias;
} Nudge;

/* A request for the token that follows `row`. */
typedef struct {
    int32_t row;
    int32_t given;        /* score this token instead of choosing one; or -1 */
    int32_t alternatives; /* how many of the likeliest tokens to report; -1 for no log-probabilities at all */
    int32_t first_nudge, nudge_count;
    int32_t top_k;
    float temperature, top_p, min_p, repetition_penalty;
    float uniform; /* the random number, in [0, 1) */
} Draw;

/* The answer to a draw. The token is -1 if the logits were not finite. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t top_tokens[MAX_ALTERNATIVES];
    float top_logprobs[MAX_ALTERNATIVES];
} Pick;

typedef struct {
    const uint8_t *weights;
    uint8_t *scratch, *cache;
    const Row *rows;
    const int32_t *pages;
    const Draw *draws;
    const Nudge *nudges;
    Pick *picks;
    int32_t row_count, page_count, draw_count, nudge_count, cache_pages;
} Step;

/* The part of a kernel's output that one thread computes at a time. */
typedef struct {
    int row, rows, column, columns;
} Tile;
