"""LoRA, as in kernels/adapter.h: `shrink` computes A · x before a product, and `expand` adds B times that to its tile.

An adapter begins with a table of three int64 for each site: the rank, and the offsets of A and B. A is
[rank, inputs] with its rows filled as a matrix's are, and B is [outputs, rank], both in bfloat16.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.kernels.matmul import matmul
from substrate.compiler.cuda.kernels.step import ADAPTED, ADAPTER, address_at, count_rows, halves_at, span_of
from substrate.models import lora

RANKS, MAX_RANK = tl.constexpr(formats.RANKS), tl.constexpr(lora.MAX_RANK)
_ROWS = tl.constexpr(16)  # the fewest that the tensor cores take


@triton.jit
def patch_of(adapter: tl.tensor, site: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = adapter.to(tl.pointer_type(tl.int64)) + 3 * site
    return tl.load(entry).to(tl.int32), halves_at(adapter + tl.load(entry + 1)), halves_at(adapter + tl.load(entry + 2))


@triton.jit
def shrink(
    step: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    site: tl.tensor,
    own_row: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Every row has a program. Among 16 neighbours, the first with each adapter computes for all that have it."""
    count = count_rows(step, ROW_STRIDE)
    if own_row < count:
        adapter = address_at(span_of(step, own_row, ROW_STRIDE) + ADAPTER)
        row = tl.minimum(own_row // _ROWS * _ROWS + tl.arange(0, _ROWS)[:, None], count - 1)
        has_it = address_at(span_of(step, row, ROW_STRIDE) + ADAPTER) == adapter
        if (adapter != 0) & (tl.min(tl.where(has_it, row, count)) == own_row):
            rank, a, _b = patch_of(adapter, site)
            for first in range(0, rank, RANKS):
                column = first + tl.arange(0, RANKS)[None, :]
                shrunk = matmul(x + row * STRIDE, a.to(tl.pointer_type(tl.uint8)), column, MAX_RANK, INPUTS, 16)
                tl.store(out + row * MAX_RANK + column, shrunk.to(tl.bfloat16), has_it)


@triton.jit
def expand(
    product: tl.tensor,
    step: tl.tensor,
    shrunk: tl.tensor,
    site: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Takes the tile's adapters one after another."""
    if tl.load(step + ADAPTED) != 0:
        waiting = address_at(span_of(step, row, ROW_STRIDE) + ADAPTER)
        adapter = tl.max(waiting)
        while adapter != 0:
            rank, _a, b = patch_of(adapter, site)
            b += tl.minimum(column, OUTPUTS - 1) * (rank // RANKS * RANKS)  # which shows the compiler the alignment
            for first in range(0, rank, RANKS):
                ranks = first + tl.arange(0, RANKS)
                own = tl.load(shrunk + row * MAX_RANK + ranks[None, :], waiting == adapter, 0)
                product = tl.dot(own, tl.load(b + ranks[:, None]), product)
            waiting = tl.where(waiting == adapter, 0, waiting)
            adapter = tl.max(waiting)
    return product
