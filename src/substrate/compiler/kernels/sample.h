/* Chooses a token from one row of logits, without sorting them. */
#pragma once
#include <float.h>

#include "rows.h"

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

/* The sum, or the number, of the weights that reach `floor`. */
INLINE float measure(const float *weights, int n, float floor, int counting) {
    vec total = {0};
    for (int i = 0; i < n; i += LANES) {
        vec v = load(weights + i);
        total += choose(v >= floor, counting ? splat(1) : v, splat(0));
    }
    return sum_lanes(total);
}

/* The highest floor that keeps `wanted` of the weights. Positive floats are ordered as their bits are. */
INLINE float highest_floor(const float *weights, int n, float wanted, int counting) {
    union { uint32_t bits; float value; } low = {.value = 0}, high = {.value = 1}, middle;
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (measure(weights, n, middle.value, counting) >= wanted) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* Applies top-k, top-p and min-p in that order, each as a floor on the weights, and samples from what is left. */
static int sample_weighted(const float *weights, int n, const SampleRequest *request) {
    float floor = FLT_MIN;
    if (request->top_k > 0 && request->top_k < n) floor = fmaxf(floor, highest_floor(weights, n, request->top_k, 1));
    if (request->top_p < 1)
        floor = fmaxf(floor, highest_floor(weights, n, request->top_p * measure(weights, n, floor, 0), 0));
    floor = fmaxf(floor, request->min_p);

    double total = 0;
    for (int i = 0; i < n; i += LANES) total += measure(weights + i, LANES, floor, 0);
    double left = request->uniform * total;
    int first = 0;
    for (; first + LANES < n; first += LANES) {
        float part = measure(weights + first, LANES, floor, 0);
        if (left < part) break;
        left -= part;
    }
    for (int i = first; i < MIN(first + LANES, n); i++)
        if (weights[i] >= floor && (left -= weights[i]) < 0) return i;
    return find(weights, n, 1); /* rounding carried the random number past the end */
}

static void bias_logits(float *logits, const SampleRequest *request, const LogitBias *biases) {
    const LogitBias *first = biases + request->first_bias;
    for (const LogitBias *entry = first; entry < first + request->bias_count; entry++) {
        const float penalty = entry->repeated ? request->repetition_penalty : 1, bias = entry->bias;
        for (float *x = logits + entry->token, *last = x + entry->count; x < last; x++) {
            const float biased = (*x > 0 ? *x / penalty : *x * penalty) + bias;
            *x = MAX(MIN(biased, FLT_MAX), -FLT_MAX);
        }
    }
}

/* Whisper spreads one choice, that a timestamp comes next, over 1,501 tokens. Each alone would lose to a word. */
static void favour_bloc(float *logits, int n, int bloc) {
    const float rival = peak_of(logits, bloc);
    float total = 0;
    for (int i = bloc; i < n; i++) total += expf(logits[i] - rival);
    if (total > 1)
        for (int i = 0; i < bloc; i++) logits[i] = -FLT_MAX;
}

static void keep_allowed(float *logits, int n, const uint32_t *allowed) {
    for (int first = 0; first < n; first += 32) {
        const uint32_t bits = allowed[first / 32];
        for (int i = 0; i < MIN(32, n - first); i++) logits[first + i] = bits >> i & 1 ? logits[first + i] : -FLT_MAX;
    }
}

static int choose_token(float *work, const float *logits, int n, float peak, const SampleRequest *request,
                        const LogitBias *biases) {
    if (request->bias_count || request->bloc || request->allowed) {
        memcpy(work, logits, n * sizeof(float));
        bias_logits(work, request, biases);
        if (request->allowed) keep_allowed(work, n, request->allowed);
        if (request->bloc) favour_bloc(work, n, request->bloc);
        logits = work, peak = peak_of(work, n);
    }
    if (request->temperature == 0) return find(logits, n, peak);
    weigh(work, logits, n, peak, request->temperature);
    return sample_weighted(work, n, request);
}

static void list_likeliest(SampledToken *sampled, const float *logits, int n, int wanted, float log_total) {
    int listed = 0;
    for (int token = 0; token < n && wanted; token++) {
        if (listed == wanted && logits[token] <= logits[sampled->top_tokens[wanted - 1]]) continue;
        int place = listed < wanted ? listed++ : wanted - 1;
        for (; place && logits[sampled->top_tokens[place - 1]] < logits[token]; place--)
            sampled->top_tokens[place] = sampled->top_tokens[place - 1];
        sampled->top_tokens[place] = token;
    }
    for (int i = 0; i < listed; i++) sampled->top_logprobs[i] = logits[sampled->top_tokens[i]] - log_total;
}

/* Log-probabilities are the model's own: they see no penalty, bias or temperature. */
static void sample(float *work, const Step *step, int index, const float *logits, int n) {
    const SampleRequest *request = step->requests + index;
    SampledToken *sampled = step->sampled + index;
    const float peak = peak_of(logits, n);
    sampled->token = -1;
    if (isnan(peak)) return;
    sampled->token = request->given >= 0 ? request->given : choose_token(work, logits, n, peak, request, step->biases);
    if (request->alternatives < 0) return;
    const float log_total = peak + logf(weigh(work, logits, n, peak, 1));
    sampled->logprob = logits[sampled->token] - log_total;
    list_likeliest(sampled, logits, n, request->alternatives, log_total);
}
