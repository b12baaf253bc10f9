"""Attention over pages of bfloat16 keys and values, with a running softmax.

Pages and their lists are as in kernels/attention.h, but that keys are [16][size], like values. A `place` is where a
layer's part begins: in a page of the cache, or else in a sequence's memory. All sizes count bfloat16 values.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels.step import (
    CROSS_FILLED,
    CROSS_KV,
    FIRST_ROW,
    PAGE_ROWS,
    PAGES,
    SECOND_SEGMENT,
    SPAN_ROWS,
    TABLE,
    address_at,
    length_of,
    listed,
    position_of,
    span_of,
)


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
    keys = keys_at(step, cache, place, table, span, position, head, PAGE, TABLES, PADDED)
    tl.store(keys + VALUES * PAGE_ROWS * PADDED + tl.arange(0, x.shape[1])[None, :], x.to(tl.bfloat16), inside)


@triton.jit
def rows_led_by(
    step: tl.tensor, row: tl.tensor, count: tl.tensor, ROW_STRIDE: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Every row has a program, and one in every `ROWS` of a sequence computes for those that follow it. So no tile
    holds two sequences, and the grid need not know where they lie."""
    span = span_of(step, tl.minimum(row, count - 1), ROW_STRIDE)
    done = row - tl.load(span + FIRST_ROW) // ROW_STRIDE
    return tl.where(done % ROWS == 0, tl.minimum(tl.load(span + SPAN_ROWS) // ROW_STRIDE - done, ROWS), 0)


@triton.jit
def seen_from(
    span: tl.tensor, row: tl.tensor, ROW_STRIDE: tl.constexpr, MASK: tl.constexpr, CROSS_ROWS: tl.constexpr
) -> tl.tensor:
    """The end of the positions that each row attends to."""
    seen = position_of(span, row, ROW_STRIDE) + 1
    if MASK == "earlier":
        if CROSS_ROWS > 0:
            seen += tl.load(span + CROSS_FILLED)
    elif MASK == "segments":
        seen = tl.maximum(seen, tl.minimum(tl.load(span + SECOND_SEGMENT), length_of(span, ROW_STRIDE)))
    elif MASK == "cross_all":
        seen = tl.zeros_like(row) + CROSS_ROWS
    elif MASK == "cross_filled":
        seen = tl.zeros_like(row) + tl.load(span + CROSS_FILLED)
    else:
        seen = tl.zeros_like(row) + length_of(span, ROW_STRIDE)
    return seen


@triton.jit
def attend(
    queries: tl.tensor,
    seen: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    place: tl.tensor,
    table: tl.tensor,
    span: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Each row of `queries` is one query head at one position. All share a sequence and a KV head."""
    lane, rounded = tl.arange(0, queries.shape[1])[None, :], queries.to(tl.bfloat16)
    earliest = tl.maximum(seen - WINDOW, 0) if WINDOW > 0 else tl.zeros_like(seen)
    start, end = tl.min(earliest), tl.max(seen)
    peak = tl.full(seen.shape, -3e38, tl.float32)  # finite, since a row's window may begin in a later block
    total, mixed = tl.zeros(seen.shape, tl.float32), tl.zeros(queries.shape, tl.float32)
    for first in range(start // KEYS * KEYS, end, KEYS):
        position = first + tl.arange(0, KEYS)
        written = tl.minimum(tl.maximum(position, start), end - 1)[:, None]
        keys = keys_at(step, cache, place, table, span, written, head, PAGE, TABLES, PADDED) + lane
        scores = tl.dot(rounded, tl.trans(tl.load(keys, lane < SIZE, 0))) * SCALE
        scores = tl.where((position[None, :] >= earliest) & (position[None, :] < seen), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)[:, None]
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(keys + PAGE_ROWS * PADDED, lane < SIZE, 0), mixed * fade)
    return mixed / total
