"""Attention over pages of bfloat16 keys and values, with a running softmax.

Pages and their lists are as in kernels/attention.h, but that keys are [16][size], like values. A `place` is where a
layer's part begins: in a page of the cache, or else in a sequence's memory. All sizes count bfloat16 values.

A tile's slots are the query heads of one KV head. A stream, which is a decoder's span of one row, has a tile to itself.
Any other span is a prompt, and a tile takes several of its rows. Either kind splits a long context among programs.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels import splits as shared
from substrate.compiler.cuda.kernels.step import (
    AHEAD,
    CROSS_FILLED,
    CROSS_KV,
    FIRST_ROW,
    PAGE_ROWS,
    PAGES,
    SECOND_SEGMENT,
    SPAN_COUNT,
    SPAN_ROWS,
    SPAN_WORDS,
    SPANS,
    TABLE,
    address_at,
    image_word,
    length_of,
    listed,
    position_of,
    span_of,
)

_LOG2_E = tl.constexpr(1.44269504)
_FLOOR = tl.constexpr(-3e38)  # of a peak: finite, since a slot may see nothing of a split


@triton.jit
def keys_at(
    step: tl.tensor,
    cache: tl.tensor,
    place: tl.tensor,
    table: tl.tensor,
    span: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """The values lie 16 rows further on. A memory has no tables."""
    index = position // PAGE_ROWS
    if TABLES == 0:
        page = (address_at(span + CROSS_KV) // 16 * 16).to(tl.pointer_type(tl.bfloat16)) + index * PAGE
    else:
        page = cache + tl.load(listed(step, PAGES) + tl.load(span + TABLE) + index * TABLES + table).to(tl.int64) * PAGE
    return page + place + (2 * head * PAGE_ROWS + position % PAGE_ROWS) * PADDED


@triton.jit
def write_cache(
    x: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    place: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    inside: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VALUES: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The tile is one head."""
    span = span_of(step, row, ROW_STRIDE)
    position = position_of(span, row, ROW_STRIDE)
    if TABLES == 0:
        position += tl.load(span + CROSS_FILLED)
    if VALUES:  # sequences share tiles, and a value that is not finite would reach the others even with a weight of 0
        x = tl.where(tl.abs(x) < -_FLOOR, x, -_FLOOR)
    keys = keys_at(step, cache, place, table, span, position, head, PAGE, TABLES, PADDED)
    tl.store(keys + VALUES * PAGE_ROWS * PADDED + tl.arange(0, x.shape[1])[None, :], x.to(tl.bfloat16), inside)


@triton.jit
def seen_from(
    span: tl.tensor, row: tl.tensor, ROW_STRIDE: tl.constexpr, MASK: tl.constexpr, CROSS_ROWS: tl.constexpr
) -> tl.tensor:
    """The end of the positions that each row attends to, but for those `ahead_of` it."""
    seen = position_of(span, row, ROW_STRIDE) + 1
    if MASK == "earlier" or MASK == "images":
        if CROSS_ROWS > 0:
            seen += tl.load(span + CROSS_FILLED)
    elif MASK == "segments":
        seen = tl.maximum(seen, tl.minimum(tl.load(span + SECOND_SEGMENT), length_of(span, ROW_STRIDE)))
    elif MASK == "cross_all":
        seen = tl.zeros_like(row) + CROSS_ROWS
    elif MASK == "cross_filled":
        seen = tl.zeros_like(row) + tl.load(span + CROSS_FILLED)
    elif MASK == "cross_and_own":
        seen = tl.zeros_like(row) + tl.load(span + CROSS_FILLED) + length_of(span, ROW_STRIDE)
    else:
        tl.static_assert(MASK == "all")
        seen = tl.zeros_like(row) + length_of(span, ROW_STRIDE)
    return seen


@triton.jit
def ahead_of(step: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The later rows of its image, which are in the same span. Its window still counts back from the row itself."""
    return image_word(step, row, AHEAD)


@triton.jit
def near_ahead(
    step: tl.tensor, row: tl.tensor, seen: tl.tensor, STRIDE: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """The later rows that an encoder's window reaches."""
    return tl.minimum(length_of(span_of(step, row, STRIDE), STRIDE) - seen, WINDOW - 1)


@triton.jit
def biases_at(biases: tl.tuple, position: tl.tensor) -> tl.tensor:
    """`biases` has the head's first, the count of heads, each distance's bucket, the farthest, and the positions."""
    by_bucket, heads, buckets, farthest, own = biases
    distance = tl.maximum(tl.minimum(position[None, :] - own, farthest), -farthest)
    return tl.load(by_bucket + tl.load(buckets + farthest + distance).to(tl.int32) * heads)


@triton.jit
def earliest_of(seen: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(seen - WINDOW, 0) if WINDOW > 0 else tl.zeros_like(seen)


@triton.jit
def first_row_of(span: tl.tensor) -> tl.tensor:
    return tl.load(span + FIRST_ROW)


@triton.jit
def find_stream(
    step: tl.tensor,
    program: tl.tensor,
    MOST: tl.constexpr,
    MASK: tl.constexpr,
    CROSS_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LEAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Deals the grid's programs to the streams, by the positions that each sees, and at least `LEAST` to a program.
    Returns this one's span, its split, and the number of that span's splits, which is 0 for a spare program."""
    index, spans, count = tl.arange(0, MOST), listed(step, SPANS), tl.load(step + SPAN_COUNT)
    span = spans + tl.minimum(index, count - 1) * SPAN_WORDS
    seen = seen_from(span, first_row_of(span), 1, MASK, CROSS_ROWS)
    lengths = tl.where((index < count) & (tl.load(span + SPAN_ROWS) == 1), seen - earliest_of(seen, WINDOW), 0)
    splits = tl.cdiv(lengths, tl.maximum(tl.cdiv(tl.sum(lengths), tl.num_programs(0) - count), LEAST))
    is_before = tl.cumsum(splits, 0) <= program
    own, split = tl.sum(is_before.to(tl.int32)), program - tl.sum(tl.where(is_before, splits, 0))
    return spans + own * SPAN_WORDS, split, tl.sum(tl.where(index == own, splits, 0))


@triton.jit
def last_rows_first(
    down: tl.tensor, across: tl.tensor, DOWN: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's tile. Those that see most begin first, for every head, or the launch would wait for a late one."""
    number = across * DOWN + down
    return DOWN - 1 - number // HEADS, number % HEADS


@triton.jit
def find_prompts(
    step: tl.tensor,
    row: tl.tensor,
    is_real: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    DECODES: tl.constexpr,
    SPLITS: tl.constexpr,
    MASK: tl.constexpr,
    CROSS_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LEAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each slot's span, as a place in the step or else 0; what it sees; and the number of the tile's splits."""
    span = span_of(step, row, ROW_STRIDE)
    if DECODES:
        is_real &= tl.load(span + SPAN_ROWS) > 1
    seen = seen_from(span, row, ROW_STRIDE, MASK, CROSS_ROWS)
    splits = tl.minimum(tl.cdiv(tl.max(tl.where(is_real, seen - earliest_of(seen, WINDOW), 0)), LEAST), SPLITS)
    return tl.where(is_real, (span.to(tl.int64) - step.to(tl.int64)).to(tl.int32) // 4, 0), seen, splits


@triton.jit
def attend_to_span(
    state: tl.tuple,
    queries: tl.tensor,
    earliest: tl.tensor,
    seen: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    layer: tl.tuple,
    span: tl.tensor,
    head: tl.tensor,
    biases: tl.tuple,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """Adds one split of the positions from `start` to `end` to the running softmax, whose peak is a power of 2."""
    mixed, peak, total = state
    lane, blocks = tl.arange(0, queries.shape[1])[None, :], tl.cdiv(end - start, KEYS)
    IS_STREAM: tl.constexpr = len(seen.shape) == 0
    if not IS_STREAM:  # every slot sees the positions between these, so most blocks need no mask
        all_from, all_until = tl.max(earliest), tl.min(seen)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        position = start + block * KEYS + tl.arange(0, KEYS)
        keys = keys_at(*layer, span, tl.minimum(position, end - 1)[:, None], head, PAGE, TABLES, PADDED) + lane
        scores = tl.dot(queries, tl.trans(tl.load(keys, lane < SIZE, 0)))
        if biases is not None:
            scores += biases_at(biases, position) / SCALE
        if IS_STREAM or (start + block * KEYS < all_from) | (start + (block + 1) * KEYS > all_until):
            scores = tl.where((position[None, :] >= earliest) & (position[None, :] < seen), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None] * (SCALE * _LOG2_E))
        weights, fade = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)[:, None]
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(keys + PAGE_ROWS * PADDED, lane < SIZE, 0), mixed * fade)
    return mixed, peak, total


@triton.jit
def nothing_seen(SLOTS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((SLOTS, 1), tl.float32)
    return tl.zeros((SLOTS, LANES), tl.float32), zeros + _FLOOR, zeros


@triton.jit
def attend(
    queries: tl.tensor,
    spans: tl.tensor,
    seen: tl.tensor,
    ahead: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    layer: tl.tuple,
    head: tl.tensor,
    biases: tl.tuple,
    IS_STREAM: tl.constexpr,
    WINDOW: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """A stream has one span and one `seen`. A tile of prompts has them for each slot, and takes its spans in turn."""
    state = nothing_seen(queries.shape[0], queries.shape[1])
    rounded, earliest = queries.to(tl.bfloat16), earliest_of(seen, WINDOW)
    if IS_STREAM:
        own = rounded, earliest, seen, earliest, seen, split, splits
        state = attend_to_span(state, *own, layer, spans, head, biases, SIZE, SCALE, KEYS, PAGE, TABLES, PADDED)
    else:
        span = tl.max(spans)
        while span != 0:
            own_seen = tl.where(spans == span, seen + ahead, 0)
            start, end = tl.min(tl.where(spans == span, earliest, 2**31 - 1)), tl.max(own_seen)
            own = rounded, earliest, own_seen, start, end, split, splits
            state = attend_to_span(
                state, *own, layer, layer[0] + span, head, biases, SIZE, SCALE, KEYS, PAGE, TABLES, PADDED
            )
            span = tl.max(tl.where(spans < span, spans, 0))
    return state


@triton.jit
def add_sink(state: tl.tuple, scores: tl.tensor, split: tl.tensor) -> tl.tuple:
    """The first split counts one more key for each slot, which has no value."""
    mixed, peak, total = state
    score = tl.where(split == 0, tl.load(scores) * _LOG2_E, float("-inf"))
    new_peak = tl.maximum(peak, score)
    fade = tl.exp2(peak - new_peak)
    return mixed * fade, new_peak, total * fade + tl.exp2(score - new_peak)


@triton.jit
def merge(
    state: tl.tuple,
    inside: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    FLOATS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile, and whether this program is the one that has it whole."""
    mixed, peak, total = state
    SLOTS: tl.constexpr = mixed.shape[0]
    result, is_whole = mixed / total, splits == 1
    if splits > 1:
        own = shared.places(partials, SLOTS, mixed.shape[1], FLOATS)
        own_mass = shared.places(partials, SLOTS, 1, FLOATS) + SLOTS * mixed.shape[1]
        tl.store(own, tl.where(total == 0, 0, result), inside)
        tl.store(own_mass, tl.maximum(peak + tl.log2(total), _FLOOR))
        is_whole = shared.is_last(tickets, split, splits)
        if is_whole:
            mixed, peak, total = nothing_seen(SLOTS, mixed.shape[1])
            for first in range(0, splits, AT_ONCE):
                for each in tl.static_range(AT_ONCE):  # so that their loads are in flight together
                    away, exists = (first + each - split) * FLOATS, first + each < splits
                    mass = tl.load(own_mass + away, exists, float("-inf"), cache_modifier=".cg")
                    part = tl.load(own + away, exists & inside, 0, cache_modifier=".cg")
                    new_peak = tl.maximum(peak, mass)
                    weight, fade = tl.exp2(mass - new_peak), tl.exp2(peak - new_peak)
                    mixed, peak, total = mixed * fade + part * weight, new_peak, total * fade + weight
            result = mixed / total
    return result, is_whole
