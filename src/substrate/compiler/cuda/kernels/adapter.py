"""LoRA, as in kernels/adapter.h: `shrink` computes A · x before a product, and `expand` adds B times that to its tile.

An adapter begins with a table of three int64 for each site: the rank, and the offsets of A and B. A is
[rank, inputs] with its rows filled as a matrix's are, and B is [outputs, rank], both in bfloat16.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.kernels.matmul import DEPTH, matmul
from substrate.compiler.cuda.kernels.step import ADAPTED, ADAPTER, address_at, count_rows, halves_at, span_of
from substrate.models import lora

RANKS, MAX_RANK = tl.constexpr(formats.RANKS), tl.constexpr(lora.MAX_RANK)
_ROWS = tl.constexpr(16)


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
        row = tl.minimum(own_row // _ROWS * _ROWS + tl.arange(0, _ROWS), count - 1)
        has_it = address_at(span_of(step, row, ROW_STRIDE) + ADAPTER) == adapter
        if (adapter != 0) & (tl.min(tl.where(has_it, row, count)) == own_row):
            rank, a, _b = patch_of(adapter, site)
            for first in range(0, rank, RANKS):
                columns, matrix = first + tl.arange(0, RANKS), a.to(tl.pointer_type(tl.uint8))
                shrunk = matmul(x + row * STRIDE, has_it, matrix, columns, 0, MAX_RANK, INPUTS, "bf16", DEPTH, 1, 0)
                tl.store(out + row[None, :] * MAX_RANK + columns[:, None], shrunk.to(tl.bfloat16), has_it[None, :])


@triton.jit
def expand(
    product: tl.tensor,
    step: tl.tensor,
    shrunk: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    is_own: tl.tensor,
    split: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The first split of a product, as [columns, rows], takes the tile's adapters one after another.
    Of two products that share a tile, only some columns are this site's own."""
    if (tl.load(step + ADAPTED) != 0) & (split == 0):
        waiting = address_at(span_of(step, rows, ROW_STRIDE) + ADAPTER)
        adapter = tl.max(waiting)
        while adapter != 0:
            rank, _a, b = patch_of(adapter, site)
            b += tl.minimum(columns, OUTPUTS - 1)[:, None] * (rank // RANKS * RANKS)  # which shows the alignment
            for first in tl.range(0, rank, RANKS, num_stages=1):
                ranks = first + tl.arange(0, RANKS)
                own = tl.load(shrunk + rows[None, :] * MAX_RANK + ranks[:, None], waiting[None, :] == adapter, 0)
                product = tl.dot(tl.load(b + ranks[None, :], is_own[:, None], 0), own, product)
            waiting = tl.where(waiting == adapter, 0, waiting)
            adapter = tl.max(waiting)
    return product
