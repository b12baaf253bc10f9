/* The gated delta rule, with the short convolution before it. A tile is one head of one sequence.
 *
 * A head's state is a matrix of keys by values. Each row fades it, and moves what it answers to the row's key towards
 * the row's value. Rows are taken one by one, in a prompt as in decoding, so the bits do not depend on the steps.
 *
 * A sequence's state lies in pages of the cache, and each holds a few heads. A step reads the old state and writes a
 * new one beside it, so it can be dropped. After its matrix a head has its latest inputs: those that the convolution
 * still needs, and those of the draft tokens that followed. The next step replays as many of these as were right. */
#pragma once
#include "rows.h"

enum {
    CHUNK = 16,         /* rows that are convolved at a time */
    COLUMNS = LANES / 4 /* vectors of a matrix's row that are in registers together */
};

typedef struct {
    const float *inputs, *fades, *strengths; /* of each row: its queries, keys and values; and two gates for each head */
    const float *taps, *log_rates, *fade_biases;
    int key_heads, heads, key_size, value_size, tap_count;
    int64_t first_head, head_bytes, page_bytes; /* `first_head` counts those of all the layers before */
} Rule;

/* One row of one head, as floats: its query, its key, its value, and its two gates. compiler/lower.py has the sizes. */
INLINE int key_at(Rule rule) { return ROUND_UP(rule.key_size, 16); }
INLINE int value_at(Rule rule) { return 2 * key_at(rule); }
INLINE int padded_values(Rule rule) { return ROUND_UP(rule.value_size, 64); }
INLINE int gates_at(Rule rule) { return value_at(rule) + padded_values(rule); }
INLINE int input_floats(Rule rule) { return gates_at(rule) + 16; }
INLINE int matrix_floats(Rule rule) { return rule.key_size * padded_values(rule); }
INLINE int channels_of(Rule rule) { return 2 * rule.key_heads * rule.key_size + rule.heads * rule.value_size; }

typedef struct {
    const Span *span;
    const float *old; /* NULL at a sequence's beginning */
    int head, replayed;
} Head;

INLINE float *head_in(const Step *step, Rule rule, int listed, int head) {
    if (listed < 0) return NULL;
    const int64_t number = rule.first_head + head, in_a_page = rule.page_bytes / rule.head_bytes;
    return (float *)(step->cache + step->pages[listed + number / in_a_page] * rule.page_bytes +
                     number % in_a_page * rule.head_bytes);
}

/* A head's part of a vector that has all the channels. */
INLINE void take_channels(float *out, Rule rule, const float *all, int head) {
    const int keys = rule.key_heads * rule.key_size, own = head / (rule.heads / rule.key_heads) * rule.key_size;
    memset(out, 0, input_floats(rule) * sizeof *out);
    memcpy(out, all + own, rule.key_size * sizeof *out);
    memcpy(out + key_at(rule), all + keys + own, rule.key_size * sizeof *out);
    memcpy(out + value_at(rule), all + 2 * keys + head * rule.value_size, rule.value_size * sizeof *out);
}

/* Rows count from the span's first. Those before it are in the old state. */
INLINE void take_input(float *out, Rule rule, const Head *h, int row) {
    const int floats = input_floats(rule), at = h->span->first_row + row;
    if (row >= 0) {
        take_channels(out, rule, rule.inputs + (int64_t)at * ROUND_UP(channels_of(rule), 32), h->head);
        out[gates_at(rule)] = rule.fades[at * ROUND_UP(rule.heads, 32) + h->head];
        out[gates_at(rule) + 1] = rule.strengths[at * ROUND_UP(rule.heads, 32) + h->head];
    } else if (h->old) {
        memcpy(out, h->old + matrix_floats(rule) + (rule.tap_count - 1 + h->replayed + row) * floats, floats * sizeof *out);
    } else {
        memset(out, 0, floats * sizeof *out);
    }
}

INLINE void to_length(float *x, float length, int n) { scale(x, x, length / sqrtf(sum_squares(x, 0, n) + 1e-6f), n); }

/* `inputs` has the rows that the taps meet, of which the row's own is the last. */
INLINE void prepare_row(float *out, Rule rule, const float *inputs, const float *taps, int head) {
    const int floats = input_floats(rule);
    for (int i = 0; i < gates_at(rule); i += LANES) {
        vec sum = {0};
        for (int tap = 0; tap < rule.tap_count; tap++)
            sum = multiply_add(load(taps + tap * floats + i), load(inputs + tap * floats + i), sum);
        store(out + i, sum);
    }
    silu(out, out, 1, gates_at(rule));
    to_length(out, 1 / sqrtf(rule.key_size), rule.key_size);
    to_length(out + key_at(rule), 1, rule.key_size);
    const float *gates = inputs + (rule.tap_count - 1) * floats + gates_at(rule), x = gates[0] + rule.fade_biases[head];
    const vec powers = exponential((vec){-fabsf(x), -gates[1], rule.log_rates[head]});
    const float exponent = powers[2] * (fmaxf(x, 0) + log1pf(powers[0]));
    out[gates_at(rule)] = exponential(splat(-fminf(exponent, 40)))[0]; /* any less would make subnormal products */
    out[gates_at(rule) + 1] = 1 / (1 + powers[1]);
}

/* Takes some columns of a matrix through `count` prepared rows. Each pass over them also finds their answer to the next
 * row's key, in the same order as the pass before the first row does. */
INLINE void follow_rows(float *outputs, vec *to, const vec *from, Rule rule, const float *rows, int count, int column) {
    vec answer[COLUMNS] = {0};
    for (int i = 0; i < rule.key_size; i++)
        UNROLL for (int j = 0; j < COLUMNS; j++)
            answer[j] = multiply_add(from[i * COLUMNS + j], splat(rows[key_at(rule) + i]), answer[j]);
    for (int r = 0; r < count; r++, from = to, outputs += padded_values(rule)) {
        const float *row = rows + r * input_floats(rule), *key = row + key_at(rule);
        const float *next_key = key + (r + 1 < count) * input_floats(rule);
        const float fade = row[gates_at(rule)], strength = row[gates_at(rule) + 1];
        vec change[COLUMNS], output[COLUMNS] = {0};
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            change[j] = (load(row + value_at(rule) + column + j * LANES) - answer[j] * fade) * strength;
            answer[j] = splat(0);
        }
        for (int i = 0; i < rule.key_size; i++) {
            const vec query = splat(row[i]), own = splat(key[i]), next = splat(next_key[i]);
            UNROLL for (int j = 0; j < COLUMNS; j++) {
                const vec entry = to[i * COLUMNS + j] = multiply_add(own, change[j], from[i * COLUMNS + j] * fade);
                output[j] = multiply_add(entry, query, output[j]);
                answer[j] = multiply_add(entry, next, answer[j]);
            }
        }
        UNROLL for (int j = 0; j < COLUMNS; j++) store(outputs + column + j * LANES, output[j]);
    }
}

/* The state after rows [first, end), from that before them. */
INLINE void follow(float *out, float *to, const float *from, Rule rule, const Head *h, const float *taps, int first,
                   int end) {
    const int floats = input_floats(rule), before = rule.tap_count - 1;
    FLOATS inputs[CHUNK + before][floats], rows[CHUNK][floats], outputs[CHUNK][padded_values(rule)];
    if (!from) from = memset(to, 0, matrix_floats(rule) * sizeof *to);
    if (first == end && from != to) memcpy(to, from, matrix_floats(rule) * sizeof *to);
    for (int count; (count = MIN(end - first, CHUNK)); first += count, from = to) {
        for (int r = 0; r < count + before; r++) take_input(inputs[r], rule, h, first + r - before);
        for (int r = 0; r < count; r++) prepare_row(rows[r], rule, inputs[r], taps, h->head);
        for (int column = 0; column < rule.value_size; column += COLUMNS * LANES) {
            const int at = column * rule.key_size;
            follow_rows(outputs[0], (vec *)(to + at), (const vec *)(from + at), rule, rows[0], count, column);
        }
        for (int r = MAX(-first, 0); r < count; r++) {
            const int64_t at = (int64_t)(h->span->first_row + first + r) * ROUND_UP(rule.heads * rule.value_size, 32);
            memcpy(out + at + h->head * rule.value_size, outputs[r], rule.value_size * sizeof *out);
        }
    }
}

/* It has three stretches of rows: up to the snapshot, up to the new state, and the draft tokens. */
INLINE void recur(float *out, const Step *step, Rule rule, Tile t) {
    const Recurrence *own = step->recurrences + t.row;
    const int head = t.column / rule.value_size, floats = input_floats(rule), rows = step->spans[t.row].rows;
    const Head h = {step->spans + t.row, head_in(step, rule, own->old_state, head), head, own->replayed};
    FLOATS taps[rule.tap_count][floats], passing[matrix_floats(rule)];
    for (int tap = 0; tap < rule.tap_count; tap++) take_channels(taps[tap], rule, rule.taps + tap * channels_of(rule), head);
    float *states[] = {head_in(step, rule, own->snapshot, head), head_in(step, rule, own->new_state, head), passing};
    const int ends[] = {own->snapshot_rows, own->known_rows, rows}, last_inputs[] = {own->snapshot_rows, rows};
    const float *from = h.old;
    ROLLED for (int stretch = 0, first = -own->replayed; stretch < 3; stretch++) {
        float *to = states[stretch];
        if (!to || (to == passing && first == rows)) continue;
        follow(out, to, from, rule, &h, taps[0], first, ends[stretch]);
        from = to, first = ends[stretch];
        for (int i = 0, row = first - rule.tap_count + 1; to != passing && row < last_inputs[stretch]; i++, row++)
            take_input(to + matrix_floats(rule) + i * floats, rule, &h, row);
    }
}
