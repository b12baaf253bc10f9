"""A mixture of experts. A row's copies stay side by side, and each expert has a list of those that chose it.

A routing is words: each expert's count, then each expert's list of up to `MOST` copies, then each copy's weight.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels.rows import read
from substrate.compiler.cuda.kernels.step import float_at

_ROWS = tl.constexpr(16)


@triton.jit
def route(
    routing: tl.tensor,
    scores: tl.tensor,
    STRIDE: tl.constexpr,
    gains: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    MOST: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    """For all the rows of a step. Ties go to the first, and scores that are not finite still choose real experts.
    `gains` may be None."""
    expert = tl.arange(0, LANES)[None, :]
    listed = tl.zeros((1, LANES), tl.int32)
    for first in range(0, count, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None]
        inside = (row < count) & (expert < EXPERTS)
        given = read(scores, STRIDE, row, expert, inside)
        left = tl.where(expert < EXPERTS, tl.where(given > -3e38, given, -3e38), float("-inf"))
        odds = tl.where(expert < EXPERTS, tl.exp(given - tl.max(left, 1)[:, None]), 0)
        rank = tl.full((_ROWS, LANES), CHOSEN, tl.int32)
        for each in range(CHOSEN):
            is_best = expert == tl.argmax(left, 1)[:, None]
            left, rank = tl.where(is_best, float("-inf"), left), tl.where(is_best, each, rank)
        is_chosen, copy = inside & (rank < CHOSEN), row * CHOSEN + rank
        weight = odds / tl.sum(tl.where(rank < CHOSEN, odds, 0) if NORMALIZED else odds, 1)[:, None]
        if gains is not None:
            weight *= tl.load(gains + expert, expert < EXPERTS, 0)
        tl.store(routing + EXPERTS * (1 + MOST) + copy, weight.to(tl.int32, bitcast=True), is_chosen)
        tl.store(routing + EXPERTS + expert * MOST + listed + tl.cumsum(is_chosen.to(tl.int32), 0) - 1, copy, is_chosen)
        listed += tl.sum(is_chosen.to(tl.int32), 0)[None, :]
    tl.store(routing + expert, listed, expert < EXPERTS)


@triton.jit
def run_of(
    routing: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lists are cut into runs of up to `ROWS` copies. Returns one run's expert, its entries and their number."""
    each = tl.arange(0, LANES)
    counts = tl.load(routing + each, each < EXPERTS, 0)
    runs = (counts + ROWS - 1) // ROWS
    is_before = tl.cumsum(runs, 0) <= tile
    expert, done = tl.sum(is_before.to(tl.int32)), (tile - tl.sum(tl.where(is_before, runs, 0))) * ROWS
    return expert, routing + EXPERTS + expert * MOST + done, tl.sum(tl.where(each == expert, counts, 0)) - done


@triton.jit
def combine(
    copies: tl.tensor,
    STRIDE: tl.constexpr,
    weights: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    CHOSEN: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(inside.shape, tl.float32)
    for rank in tl.static_range(CHOSEN):
        total += read(copies, STRIDE, row * CHOSEN + rank, column, inside) * float_at(weights + row * CHOSEN + rank)
    return total
