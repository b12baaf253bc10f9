/* Chooses a token from one row of logits, without sorting them.
 *
 * The row is cut into slices, which many threads weigh, each against its own peak. One thread then joins their sums,
 * and looks into only the slices that matter. */
#pragma once
#include <float.h>

#include "rows.h"

enum { SLICE = 2048 }; /* this and the size of a Slice are in compiler/refine.py too */

typedef struct {
    float peak, total;
} Summary;

typedef struct {
    float weights[SLICE]; /* e^((x - peak) / temperature); for a greedy request, x itself */
    Summary steered, own; /* of the logits after and before biases and masks */
    float factor;         /* from its own peak to the row's; also its largest weight */
    float padding[27];
} Slice;

static float peak_of(const float *x, int n) {
    vec peaks = splat(-INFINITY), poison = {0};
    for (int i = 0; i < n; i += LANES) {
        vec v = load_first(x + i, n - i, -FLT_MAX);
        peaks = larger(peaks, v);
        poison = (vec)((ivec)poison | (ivec)(v - v)); /* zero, unless a value is infinite or NaN */
    }
    return sum_lanes(poison) == 0 ? largest_lane(peaks) : NAN;
}

static int find(const float *x, int n, float peak) {
    int i = 0;
    while (i + LANES < n && largest_lane(load(x + i)) < peak) i += LANES;
    while (i < n - 1 && x[i] != peak) i++;
    return i;
}

/* Writes e^((x - peak) / temperature), with zeros in the padding, and returns the sum. */
static float weigh(float *out, const float *x, int n, float peak, float temperature) {
    vec total = {0};
    for (int i = 0; i < n; i += LANES) {
        vec weights = exponential((load_first(x + i, n - i, -INFINITY) - peak) / temperature);
        store(out + i, weights);
        total += weights;
    }
    return sum_lanes(total);
}

/* `x` holds the logits of tokens [first, first + n). */
static void bias_logits(float *x, int first, int n, const SampleRequest *request, const LogitBias *biases) {
    const LogitBias *own = biases + request->first_bias;
    for (const LogitBias *entry = own; entry < own + request->bias_count; entry++) {
        const float penalty = entry->repeated ? request->repetition_penalty : 1;
        for (int i = MAX(entry->token - first, 0); i < MIN(entry->token + entry->count - first, n); i++) {
            const float biased = (x[i] > 0 ? x[i] / penalty : x[i] * penalty) + entry->bias;
            x[i] = MAX(MIN(biased, FLT_MAX), -FLT_MAX);
        }
    }
}

static void keep_allowed(float *x, int n, const uint32_t *allowed) {
    for (int first = 0; first < n; first += 32) {
        const uint32_t bits = allowed[first / 32];
        for (int i = 0; i < MIN(32, n - first); i++) x[first + i] = bits >> i & 1 ? x[first + i] : -FLT_MAX;
    }
}

INLINE int tokens_in(int slice, int tokens) { return MIN(SLICE, tokens - slice * SLICE); }

static void weigh_steered(Slice *slice, int n, float temperature) {
    slice->steered.peak = peak_of(slice->weights, n);
    if (temperature) slice->steered.total = weigh(slice->weights, slice->weights, n, slice->steered.peak, temperature);
}

/* Slice number `index` of one request's logits. */
SHARED void weigh_slice(Slice *slices, const Step *step, int row, const float *logits, int tokens, int index) {
    const SampleRequest *request = step->requests + row;
    const int first = index * SLICE, n = tokens_in(index, tokens);
    Slice *slice = slices + index;
    slice->own.peak = peak_of(logits + first, n);
    if (request->alternatives >= 0) slice->own.total = weigh(slice->weights, logits + first, n, slice->own.peak, 1);
    if (request->given >= 0) return;
    memcpy(slice->weights, logits + first, n * sizeof *logits);
    bias_logits(slice->weights, first, n, request, step->biases);
    if (request->allowed) keep_allowed(slice->weights, n, request->allowed + first / 32);
    if (!request->bloc) weigh_steered(slice, n, request->temperature);
}

/* Whisper spreads one choice, that a timestamp comes next, over 1,501 tokens. Each alone would lose to a word. */
static void favour_bloc(Slice *slices, int tokens, int bloc) {
    float rival = -FLT_MAX, total = 0;
    for (int i = 0; i * SLICE < bloc; i++) rival = fmaxf(rival, peak_of(slices[i].weights, tokens_in(i, bloc)));
    for (int i = bloc; i < tokens; i++) total += expf(slices[i / SLICE].weights[i % SLICE] - rival);
    for (int i = 0; i < bloc && total > 1; i++) slices[i / SLICE].weights[i % SLICE] = -FLT_MAX;
}

/* The sum, or the number, of the weights that reach `floor`. */
INLINE float measure(const float *weights, int n, float factor, float floor, int counting) {
    vec total = {0};
    for (int i = 0; i < n; i += LANES) {
        vec v = load(weights + i) * factor;
        total += choose(v >= floor, counting ? splat(1) : v, splat(0));
    }
    return sum_lanes(total);
}

INLINE float measure_slice(const Slice *slice, int n, float floor, int counting) {
    if (slice->factor < floor) return 0;
    if (floor == FLT_MIN && !counting) return slice->steered.total * slice->factor;
    return measure(slice->weights, n, slice->factor, floor, counting);
}

INLINE float measure_row(const Slice *slices, int tokens, float floor, int counting) {
    float total = 0;
    for (int i = 0; i * SLICE < tokens; i++) total += measure_slice(slices + i, tokens_in(i, tokens), floor, counting);
    return total;
}

/* The highest floor that keeps `wanted` of the weights. Positive floats are ordered as their bits are. */
INLINE float highest_floor(const Slice *slices, int tokens, float wanted, int counting) {
    union { uint32_t bits; float value; } low = {.value = 0}, high = {.value = 1}, middle;
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (measure_row(slices, tokens, middle.value, counting) >= wanted) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* Applies top-k, top-p and min-p in that order, each as a floor on the weights, and samples from what is left. Returns
 * -1 if rounding carried the random number past the end. */
static int sample_weighted(const Slice *slices, int tokens, const SampleRequest *request) {
    float floor = FLT_MIN;
    if (request->top_k > 0 && request->top_k < tokens)
        floor = fmaxf(floor, highest_floor(slices, tokens, request->top_k, 1));
    if (request->top_p < 1)
        floor = fmaxf(floor, highest_floor(slices, tokens, request->top_p * measure_row(slices, tokens, floor, 0), 0));
    floor = fmaxf(floor, request->min_p);

    double left = (double)request->uniform * measure_row(slices, tokens, floor, 0);
    for (int index = 0; index * SLICE < tokens; index++) {
        const Slice *slice = slices + index;
        const float part = measure_slice(slice, tokens_in(index, tokens), floor, 0);
        if (left >= part) {
            left -= part;
            continue;
        }
        for (int i = 0; i < tokens_in(index, tokens); i++) {
            const float weight = slice->weights[i] * slice->factor;
            if (weight >= floor && (left -= weight) < 0) return index * SLICE + i;
        }
        break;
    }
    return -1;
}

static int choose_token(Slice *slices, int tokens, const SampleRequest *request) {
    const int count = (tokens + SLICE - 1) / SLICE;
    if (request->bloc) favour_bloc(slices, tokens, request->bloc);
    int best = 0, token = -1;
    for (int i = 0; i < count; i++) {
        if (request->bloc) weigh_steered(slices + i, tokens_in(i, tokens), request->temperature);
        if (slices[i].steered.peak > slices[best].steered.peak) best = i;
    }
    const float peak = slices[best].steered.peak;
    if (request->temperature) {
        for (int i = 0; i < count; i++)
            slices[i].factor = exponential(splat((slices[i].steered.peak - peak) / request->temperature))[0];
        token = sample_weighted(slices, tokens, request);
    }
    if (token >= 0) return token;
    return best * SLICE + find(slices[best].weights, tokens_in(best, tokens), request->temperature ? 1 : peak);
}

static void list_likeliest(SampledToken *sampled, const Slice *slices, const float *logits, int n, int wanted) {
    int32_t *top = sampled->top_tokens;
    for (int token = 0, listed = 0; token < n && wanted; token++) {
        if (listed == wanted && token % SLICE == 0 && slices[token / SLICE].own.peak <= logits[top[wanted - 1]])
            token += SLICE - 1;
        else if (listed < wanted || logits[token] > logits[top[wanted - 1]]) {
            int place = listed < wanted ? listed++ : wanted - 1;
            for (; place && logits[top[place - 1]] < logits[token]; place--) top[place] = top[place - 1];
            top[place] = token;
        }
    }
}

/* Log-probabilities are the model's own: they see no penalty, bias or temperature. */
SHARED void sample(Slice *slices, const Step *step, int row, const float *logits, int tokens) {
    const SampleRequest *request = step->requests + row;
    SampledToken *sampled = step->sampled + row;
    sampled->token = -1;
    float peak = -FLT_MAX, total = 0;
    for (int i = 0; i * SLICE < tokens; i++) {
        if (isnan(slices[i].own.peak)) return;
        peak = MAX(peak, slices[i].own.peak);
    }
    sampled->token = request->given >= 0 ? request->given : choose_token(slices, tokens, request);
    if (request->alternatives < 0) return;
    for (int i = 0; i * SLICE < tokens; i++) total += slices[i].own.total * expf(slices[i].own.peak - peak);
    const float log_total = peak + logf(total);
    sampled->logprob = logits[sampled->token] - log_total;
    list_likeliest(sampled, slices, logits, tokens, request->alternatives);
    for (int i = 0; i < MIN(request->alternatives, tokens); i++)
        sampled->top_logprobs[i] = logits[sampled->top_tokens[i]] - log_total;
}
