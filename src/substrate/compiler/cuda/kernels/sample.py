"""Chooses a token from one row of logits, without sorting them: the rules of kernels/sample.h, a block at a time.

Threads read what others have written, so every pass that writes ends at a barrier.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels import step as given
from substrate.compiler.cuda.kernels.step import float_at, listed, request_of

_LOWEST, _LEAST = tl.constexpr(-3.4e38), tl.constexpr(1.2e-38)  # of float32
_ONE, _MINUS_INFINITY = tl.constexpr(0x3F800000), tl.constexpr(-0x800000)  # their bits
_BIASES = tl.constexpr(1024)  # at a time, since each takes several registers


@triton.jit
def best_of(
    x: tl.tensor, end: tl.tensor, last: tl.tensor, last_token: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best of the values that rank after the `last`, its token, and whether all the values are finite."""
    peaks, tokens = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    flaws = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        value = tl.load(x + token, token < end, 0)
        flaws |= tl.where(tl.abs(value) < float("inf"), 0, 1)
        wins = (token < end) & (value > peaks) & ((value < last) | ((value == last) & (token > last_token)))
        peaks, tokens = tl.where(wins, value, peaks), tl.where(wins, token, tokens)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, tokens, end)), tl.max(flaws) == 0


@triton.jit
def weigh(
    out: tl.tensor,
    x: tl.tensor,
    start: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The sum of e^((x - peak) / temperature) from `start` on. They are written out too, unless `out` is None."""
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(start // BLOCK * BLOCK, N, BLOCK):
        token = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(x + token, (token >= start) & (token < N), float("-inf")) - peak) / temperature)
        totals += weights
        if out is not None:
            tl.debug_barrier()  # in a small block, several threads hold one value
            tl.store(out + token, weights, token < N)
    tl.debug_barrier()
    return tl.sum(totals)


@triton.jit
def part_of(weight: tl.tensor, floor: tl.tensor, COUNTING: tl.constexpr) -> tl.tensor:
    return tl.where(weight >= floor, 1.0 if COUNTING else weight, 0)


@triton.jit
def measure(
    weights: tl.tensor, floor: tl.tensor, COUNTING: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum, or the number, of the weights that reach `floor`."""
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, N, BLOCK):
        token = first + tl.arange(0, BLOCK)
        totals += part_of(tl.load(weights + token, token < N, -1), floor, COUNTING)
    return tl.sum(totals)


@triton.jit
def leaders_of(weights: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The three largest weights that each lane of a block meets. Nearly always they hold all that a cut keeps."""
    first = tl.full((BLOCK,), -1, tl.float32)
    second, third = first, first
    for start in range(0, N, BLOCK):
        token = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + token, token < N, -1)
        first, weight = tl.maximum(first, weight), tl.minimum(first, weight)
        second, third = tl.maximum(second, weight), tl.maximum(third, tl.minimum(second, weight))
    return first, second, third


@triton.jit
def measure_leaders(leaders: tl.tuple, floor: tl.tensor, COUNTING: tl.constexpr) -> tl.tensor:
    return tl.sum(
        part_of(leaders[0], floor, COUNTING)
        + part_of(leaders[1], floor, COUNTING)
        + part_of(leaders[2], floor, COUNTING)
    )


@triton.jit
def floor_of_leaders(leaders: tl.tuple, wanted: tl.tensor, COUNTING: tl.constexpr) -> tl.tensor:
    """The bits of the highest floor that keeps `wanted` of them. Positive floats are ordered as their bits are."""
    low, high = tl.full((), 0, tl.int32), tl.full((), _ONE, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        keeps = measure_leaders(leaders, middle.to(tl.float32, bitcast=True), COUNTING) >= wanted
        low, high = tl.where(keeps, middle, low), tl.where(keeps, high, middle - 1)
    return low


@triton.jit
def highest_floor(
    weights: tl.tensor, wanted: tl.tensor, COUNTING: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """That keeps `wanted` of the weights. The leaders give it, or else bounds between which it is searched for."""
    leaders = leaders_of(weights, N, BLOCK)
    low = floor_of_leaders(leaders, wanted, COUNTING)
    high, floor = low, low.to(tl.float32, bitcast=True)
    if tl.max(leaders[2]) > floor:
        found = measure_leaders(leaders, floor, COUNTING)
        missed = measure(weights, floor, COUNTING, N, BLOCK) - found
        high = floor_of_leaders(leaders_of(weights, N, BLOCK), wanted - missed, COUNTING)  # no registers to keep them
    while low < high:  # each pass moves one bound to a weight that exists
        middle = low + (high - low + 1) // 2
        totals, above = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), _ONE, tl.int32)
        below = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, N, BLOCK):
            token = first + tl.arange(0, BLOCK)
            weight = tl.load(weights + token, token < N, 0)
            bits = weight.to(tl.int32, bitcast=True)
            totals += part_of(weight, middle.to(tl.float32, bitcast=True), COUNTING)
            above = tl.where(bits >= middle, tl.minimum(above, bits), above)
            below = tl.where(bits < middle, tl.maximum(below, bits), below)
        if tl.sum(totals) >= wanted:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample_weighted(
    weights: tl.tensor, request: tl.tensor, likeliest: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Applies top-k, top-p and min-p in that order, each as a floor on the weights, and samples from what is left."""
    floor = tl.full((), _LEAST, tl.float32)
    top_k, top_p = tl.load(request + given.TOP_K), float_at(request + given.TOP_P)
    if (top_k > 0) & (top_k < N):
        floor = tl.maximum(floor, highest_floor(weights, top_k.to(tl.float32), True, N, BLOCK))
    if top_p < 1:
        wanted = top_p * measure(weights, floor, False, N, BLOCK)
        floor = tl.maximum(floor, highest_floor(weights, wanted, False, N, BLOCK))
    floor = tl.maximum(floor, float_at(request + given.MIN_P))

    left = float_at(request + given.UNIFORM) * measure(weights, floor, False, N, BLOCK)
    found, first = tl.full((), N, tl.int32), tl.full((), 0, tl.int32)
    while (found == N) & (first < N):
        token = first + tl.arange(0, BLOCK)
        weight = tl.load(weights + token, token < N, 0)
        kept = tl.where(weight >= floor, weight, 0)
        part = tl.sum(kept)
        if left < part:
            found = tl.min(tl.where((kept > 0) & (tl.cumsum(kept, 0) > left), token, N))
        left, first = left - part, first + BLOCK
    return tl.where(found == N, likeliest, found)  # rounding may carry the random number past the end


@triton.jit
def ban(work: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> None:
    for first in range(start, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        tl.store(work + token, _LOWEST, token < end)
    tl.debug_barrier()


@triton.jit
def shape_logits(
    work: tl.tensor, logits: tl.tensor, step: tl.tensor, request: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes them as a request's biases, bans, mask and bloc leave them."""
    allowed, entries = tl.load(request + given.ALLOWED) >> 2, tl.load(request + given.BIAS_COUNT)
    first_entry = listed(step, given.BIASES) + tl.load(request + given.FIRST_BIAS) * given.BIAS_WORDS
    biases = entries  # those before the bans
    while tl.load(first_entry + (biases - 1) * given.BIAS_WORDS + given.BIAS, biases > 0, 0) == _MINUS_INFINITY:
        biases -= 1
    for first in range(0, N, BLOCK):
        token = first + tl.arange(0, BLOCK)
        bits = tl.load(step + allowed + token // 32, (token < N) & (allowed > 0), -1)
        value = tl.where(bits >> token % 32 & 1 == 1, tl.load(logits + token, token < N), _LOWEST)
        tl.store(work + token, value, token < N)
    tl.debug_barrier()
    for first in range(0, biases, _BIASES):
        index = first + tl.arange(0, _BIASES)
        entry = first_entry + given.BIAS_WORDS * tl.minimum(index, biases - 1)
        token = tl.load(entry + given.BIASED)
        penalty = tl.where(tl.load(entry + given.REPEATED) != 0, float_at(request + given.REPETITION_PENALTY), 1)
        bits, value = tl.load(step + allowed + token // 32, allowed > 0, -1), tl.load(logits + token)
        biased = tl.where(value > 0, value / penalty, value * penalty) + float_at(entry + given.BIAS)
        tl.store(work + token, tl.clamp(biased, _LOWEST, -_LOWEST), (index < biases) & (bits >> token % 32 & 1 == 1))
    tl.debug_barrier()
    for each in range(biases, entries):
        start = tl.load(first_entry + each * given.BIAS_WORDS + given.BIASED)
        ban(work, start, start + tl.load(first_entry + each * given.BIAS_WORDS + given.COUNT), BLOCK)
    bloc = tl.load(request + given.BLOC)
    if bloc > 0:
        rival, _token, _finite = best_of(work, bloc, float("inf"), 0, BLOCK)
        if weigh(None, work, bloc, rival, 1.0, N, BLOCK) > 1:
            ban(work, 0, bloc, BLOCK)


@triton.jit
def sample(
    sampled: tl.tensor,
    work: tl.tensor,
    logits: tl.tensor,
    step: tl.tensor,
    index: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Log-probabilities are the model's own: they see no penalty, bias or temperature."""
    request, out = request_of(step, index), sampled + index * given.SAMPLED_WORDS
    peak, likeliest, is_finite = best_of(logits, N, float("inf"), 0, BLOCK)
    token, alternatives = tl.load(request + given.GIVEN), tl.load(request + given.ALTERNATIVES)
    if is_finite & (token < 0):
        shaped, shaped_peak, token = logits, peak, likeliest
        if tl.load(request + given.BIAS_COUNT) + tl.load(request + given.BLOC) + tl.load(request + given.ALLOWED) > 0:
            shape_logits(work, logits, step, request, N, BLOCK)
            shaped = work
            shaped_peak, token, _finite = best_of(work, N, float("inf"), 0, BLOCK)
        temperature = float_at(request + given.TEMPERATURE)
        if temperature > 0:
            weigh(work, shaped, 0, shaped_peak, tl.maximum(temperature, 1e-30), N, BLOCK)
            token = sample_weighted(work, request, token, N, BLOCK)
    tl.store(out + given.TOKEN, tl.where(is_finite, token, -1))

    logprob = tl.full((), 0, tl.float32)
    if is_finite & (alternatives >= 0):
        log_total = peak + tl.log(weigh(None, logits, 0, peak, 1.0, N, BLOCK))
        logprob = tl.load(logits + token) - log_total
        for place in range(tl.minimum(alternatives, N)):
            tl.store(out + given.TOP_TOKENS + place, likeliest)
            tl.store(out + given.TOP_LOGPROBS + place, (peak - log_total).to(tl.int32, bitcast=True))
            peak, likeliest, _all_finite = best_of(logits, N, peak, likeliest, BLOCK)
    tl.store(out + given.LOGPROB, logprob.to(tl.int32, bitcast=True))
