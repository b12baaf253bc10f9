/* What one step is given, and what it gives back. This is the one definition of these structures:
 * compiler/layout.py reads it for Python and for the GPU's kernels. Bundles hold programs that were built with it. */
#pragma once
#include "vector.h"

enum { PAGE_ROWS = 16, MAX_ALTERNATIVES = 20, AXES = 3, MAX_REPLAYED = 7 };

/* A tensor has a row for each sample request, for each sequence, or for every `row_stride` rows of the step. */
enum { PER_SAMPLE = -1, PER_SEQUENCE = 0 };

/* Consecutive rows of one sequence. For an encoder, all of its rows. */
typedef struct {
    const void *features;   /* [rows][width] floats or pixels, if the program takes any */
    uint8_t *cross_kv;      /* the keys and values of cross-attention, if it has that */
    const uint8_t *adapter; /* see adapter.h; or NULL */
    int32_t first_row, rows;
    int32_t position;       /* of its first row */
    int32_t table;          /* the sequence's cache pages are listed from `pages[table]` on, see attention.h */
    int32_t second_segment; /* the position at which the second text of a pair begins */
    int32_t cross_filled;   /* the filled rows of a partly filled `cross_kv`; its own keys and values go after them */
    int32_t is_long;        /* whether the whole sequence is past its program's longrope threshold */
} Span;

/* A span's recurrent states, see recurrence.h. The pages of each are listed from that place in `pages` on; -1 is none. */
typedef struct {
    int32_t old_state, replayed;    /* it stands so many rows before the span's first */
    int32_t new_state, known_rows;  /* it is to stand after so many of the span's rows; the others are draft tokens */
    int32_t snapshot, snapshot_rows; /* likewise */
} Recurrence;

/* What images make of a row. */
typedef struct {
    int32_t offsets[AXES]; /* from its position to each of its coordinates */
    int32_t ahead;         /* the later rows of its image, if it sees them */
} Coordinates;

/* A change to the logits of `count` tokens: the repetition penalty if `repeated`, and then the bias.
 * Only a ban, whose bias is minus infinity, covers several tokens. A request's bans come after its other biases. */
typedef struct {
    int32_t token, count, repeated;
    float bias;
} LogitBias;

/* A request for the token that follows `row`. */
typedef struct {
    const uint32_t *allowed; /* a bit for each token that a grammar lets come next; or NULL */
    int32_t row;
    int32_t given;        /* score this token instead of choosing one; or -1 */
    int32_t alternatives; /* how many of the likeliest tokens to report; -1 for no log-probabilities at all */
    int32_t first_bias, bias_count;
    int32_t bloc; /* the tokens from this one on win if together they are likelier than any other; or 0 */
    int32_t top_k;
    float temperature, top_p, min_p, repetition_penalty;
    float uniform; /* the random number, in [0, 1) */
} SampleRequest;

/* The answer to a sample request. The token is -1 if the logits were not finite. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t top_tokens[MAX_ALTERNATIVES];
    float top_logprobs[MAX_ALTERNATIVES];
} SampledToken;

typedef struct {
    const uint8_t *weights;
    uint8_t *scratch, *cache;
    Span *spans;
    int32_t *tokens, *row_spans; /* for each row: its token, and the index of its span */
    const int32_t *pages;
    SampleRequest *requests;
    const LogitBias *biases;
    SampledToken *sampled;
    int32_t span_count, row_count, page_count, request_count, bias_count, cache_pages;
    int32_t adapted; /* whether any span has an adapter */
    const Recurrence *recurrences;  /* for each span; or NULL */
    const Coordinates *coordinates; /* for each row; or NULL */
} Step;

/* The part of a kernel's output that one thread computes at a time. */
typedef struct {
    int row, rows, column, columns;
} Tile;

/* Where a row stands in its sequence. */
typedef struct {
    const Span *span;
    int position, length;
} Place;

/* The first position that a row sees, in a layer with this window; 0 stands for none. */
INLINE int first_seen(int position, int window) { return window ? MAX(position + 1 - window, 0) : 0; }

/* For a tensor with one row for every `row_stride` rows of the step. */
INLINE Place place_of(const Step *step, int row, int row_stride) {
    const Span *span = step->spans + step->row_spans[row * row_stride];
    const int position = span->position - span->first_row + row * row_stride;
    return (Place){span, position / row_stride, (span->position + span->rows) / row_stride};
}

INLINE int coordinate_of(const Step *step, int row, int axis) {
    return place_of(step, row, 1).position + (step->coordinates ? step->coordinates[row].offsets[axis] : 0);
}
