"""Several neighbouring programs can share one tile, each taking a split of its inputs or of its context.

Each leaves its partial result in its own place, and takes a ticket. The last to come adds them up, always in the same
order, and goes on with the tile. So none waits for another.
"""

import triton
import triton.language as tl


@triton.jit
def own_number() -> tl.tensor:
    return tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)


@triton.jit
def places(partials: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr, FLOATS: tl.constexpr) -> tl.tensor:
    """Of this program's partial tile. Each program has `FLOATS`."""
    return partials + own_number() * FLOATS + tl.arange(0, ROWS)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def is_last(tickets: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """After the program's stores. The ticket is left at 0, for the next launch."""
    ticket = tickets + own_number() - split
    tl.debug_barrier()
    last = tl.atomic_add(ticket, 1) == splits - 1
    tl.store(ticket, 0, last)
    return last


@triton.jit
def add_up(
    own: tl.tensor, inside: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr, FLOATS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(own.shape, tl.float32)
    for each in tl.static_range(SPLITS):
        total += tl.load(own + (each - split) * FLOATS, inside, 0, cache_modifier=".cg")
    return total
