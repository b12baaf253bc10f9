"""What one step of a program can hold, and what each of its sequences must bring. Each back end enforces it."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from substrate.compiler.formats import MAX_ROWS, MAX_SAMPLES, PAGE_ROWS
from substrate.compiler.lower import PER_SAMPLE
from substrate.compiler.tables import tables_of
from substrate.graph import ops


@dataclass(frozen=True)
class Limits:
    decodes: bool
    context: int
    max_rows: int
    max_samples: int
    tokens: int  # how many can be looked up
    row_stride: int  # a sequence's rows are a multiple of this
    features: tuple[str, int] | None  # the type and the width of the rows that come with a sequence
    needs_features: bool
    cross_kv_bytes: int  # of each sequence's cross-attention
    max_cross_filled: int  # the most filled rows of a sequence's cross-attention, if it must say how many; or 0
    windows: tuple[int, ...]  # of each table of the cache; 0 for one that keeps every position
    longrope_threshold: int  # a sequence that is longer has other keys and values at every position; or 0
    state_pages: int = 0  # that one recurrent state takes
    has_experts: bool = False
    takes_any_size: bool = False  # of an image

    @property
    def max_spans(self) -> int:
        return self.max_rows // self.row_stride

    def cache_pages(self, if_it_decodes: int) -> int:
        """An encoder's keys and values last for one step."""
        return if_it_decodes if self.decodes else self.max_rows // PAGE_ROWS + self.max_spans

    def takes(self, features: NDArray[Any], rows: int) -> bool:
        dtype, width = self.features or ("V", 0)
        return bool(features.dtype == dtype and features.shape == (rows, width) and features.flags.c_contiguous)

    def rows_of(self, tensor: ops.Tensor) -> int:
        return rows_for(tensor.row_stride, self.max_rows, self.max_spans, self.max_samples) * tensor.copies


def rows_for(row_stride: int, rows: int, spans: int, samples: int) -> int:
    counts = {PER_SAMPLE: samples, ops.PER_SEQUENCE: spans}
    return counts[row_stride] if row_stride in counts else rows // row_stride


def limits_of(
    graph: ops.Graph, rows: int = MAX_ROWS, samples: int = MAX_SAMPLES, cross_kv_bytes: int = 0, state_pages: int = 0
) -> Limits:
    """An encoder's step takes twice the `rows` of a decoder's, or one whole sequence if that is more. A decoder's has
    room for an image beside its streams."""
    tensors = ops.in_order(graph.outputs)
    tables = [x.op.table.shape[0] for x in tensors if isinstance(x.op, ops.Embed) and x.op.by == "token"]
    given = next((x for x in tensors if isinstance(x.op, ops.Features | ops.Pixels | ops.Overlay)), None)
    partial = [x.op.memory.rows for x in tensors if isinstance(x.op, ops.CrossAttention) and x.op.memory.partly_filled]
    features = None
    if given:
        width = (given.op.of if isinstance(given.op, ops.Features | ops.Overlay) else 0) or given.width
        features = "uint8" if isinstance(given.op, ops.Pixels) else "float32", width
    return Limits(
        decodes=graph.decodes,
        context=graph.context,
        max_rows=max(rows, graph.image_rows + samples) if graph.decodes else max(2 * rows, graph.context),
        max_samples=samples if graph.decodes else 0,
        tokens=min(tables, default=1),
        row_stride=math.lcm(*(x.row_stride for x in tensors if x.row_stride)),
        features=features,
        needs_features=bool(given and not given.inputs),
        cross_kv_bytes=cross_kv_bytes,
        max_cross_filled=min(partial) - graph.context if partial else 0,
        windows=tables_of(graph).windows,
        longrope_threshold=max((x.op.longrope_threshold for x in tensors if isinstance(x.op, ops.Angles)), default=0),
        state_pages=state_pages,
        takes_any_size=any(isinstance(x.op, ops.Angles) and bool(x.op.axes) for x in tensors),
        has_experts=any(isinstance(x.op, ops.Route) for x in tensors),
    )
