"""Deals a decoder's layers to the tables of its cache.

A sequence has a list of pages for each table, and a page holds 16 positions of that table's layers. Those all have the
same window, so a page that has left it is of use to none of them. All pages are of one size, and share one pool.
"""

from collections import Counter
from dataclasses import dataclass

from substrate.compiler.formats import round_up
from substrate.graph import ops

_MOST_PADDING = 1 / 7  # of the layers; larger tables leave more places empty, and smaller ones have longer lists


@dataclass(frozen=True)
class Tables:
    windows: tuple[int, ...]  # each table's; 0 for one that keeps every position
    of: dict[ops.Tensor, int]  # the table of each layer, by its keys


def tables_of(graph: ops.Graph) -> Tables:
    layers = {
        x.inputs[1]: x.op.window if graph.decodes and x.op.window < graph.context else 0
        for x in ops.in_order(graph.outputs)
        if isinstance(x.op, ops.Attention)
    }
    counts = Counter(layers.values()).values()
    sizes = range(1, min(counts, default=1) + 1)
    size = max(n for n in sizes if sum(round_up(count, n) - count for count in counts) <= _MOST_PADDING * len(layers))
    dealt, numbers, of = Counter[int](), dict[tuple[int, int], int](), {}
    for tensor, window in layers.items():
        of[tensor] = numbers.setdefault((window, dealt[window] // size), len(numbers))
        dealt[window] += 1
    return Tables(tuple(window for window, _ in numbers) or (0,), of)
