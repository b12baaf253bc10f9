"""Writes one fused kernel as Triton in which every dimension of the model is a constant.

Only numbers and names of our own go into the text: nothing that a checkpoint spelled.
"""

from collections.abc import Callable

from substrate.compiler import lower
from substrate.compiler.cuda.formats import element_of, packed_bytes, stride_of, weights_at
from substrate.compiler.cuda.operands import Constants, Index, Operand, Place
from substrate.compiler.cuda.tiles import TileShape, keys_for, lanes_for
from substrate.compiler.formats import cache_bytes, round_up
from substrate.compiler.fuse import Kernel
from substrate.compiler.plan import Plan
from substrate.graph import ops
from substrate.graph.ops import Tensor

HEADER = '''"""Written by Substrate's compiler."""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels import adapter, attention, experts, matmul, rows, sample
from substrate.compiler.cuda.kernels.step import count_rows, sampled_row, span_of
'''


class KernelWriter:
    """Its lines compute the tile at `down` and `across`, if the step has one there."""

    def __init__(self, plan: Plan, kernel: Kernel, tile: TileShape, name_of: Callable[[Operand], str]) -> None:
        self._plan, self._kernel, self._tile, self._name_of = plan, kernel, tile, name_of

    def lines(self) -> list[str]:
        first, tile, name_of = self._kernel.tensors[0], self._tile, self._name_of
        count = f"count = count_rows(step, {first.row_stride}) * {first.copies}"
        match first.op, first.inputs:
            case lower.Shrink(), [x]:
                sizes = f"{self._site(first)}, down, {first.row_stride}, {x.width}"
                return [f"adapter.shrink(step, {name_of(first)}, {self._rows_of(x)}, {sizes})"]
            case ops.Route(chosen, normalized), [x]:
                how = f"{self._experts(first)}, {chosen}, {normalized}"
                return [count, f"experts.route({name_of(first)}, {self._rows_of(x)}, count, {how})"]
            case lower.Sample(), [x]:
                rows = ", ".join(f"{name_of(each)} + down * {stride_of(each)}" for each in (first, x))
                call = f"sample.sample({name_of('sampled')}, {rows}, step, down, {x.width}, {tile.lanes})"
                return [count, "if down < count:", f"    {call}"]
        finding, placing = self._attention_tile() if self._kernel.attention else self._plain_tile()
        work = [line for tensor in self._kernel.tensors for line in self._compute(tensor)]
        inner = [*finding, "if held > 0:", *(f"    {line}" for line in [*placing, *work])]
        return [count, "if count > 0:", *(f"    {line}" for line in inner)]

    def _plain_tile(self) -> tuple[list[str], list[str]]:
        tile, width = self._tile, self._kernel.width
        finding, row = [f"held = count - down * {tile.rows}"], f"down * {tile.rows} + tl.minimum(slot, held - 1)"
        if tile.style == "experts" and (routes := self._kernel.routes):
            run = f"experts.run_of({self._name_of(routes)}, down, {self._experts(routes)}, {tile.rows})"
            finding, row = [f"expert, copies, held = {run}"], "tl.load(copies + tl.minimum(slot, held - 1))"
        return finding, [
            f"slot, lane = tl.arange(0, {tile.rows})[:, None], tl.arange(0, {tile.lanes})[None, :]",
            f"row, column = {row}, across * {tile.columns} + lane",
            f"inside = (slot < held) & (lane < {tile.columns}) & (column < {width})",
        ]

    def _attention_tile(self) -> tuple[list[str], list[str]]:
        """Each of its slots is one query head of one row."""
        tile, attend = self._tile, self._kernel.attention
        assert attend
        size, sharing = attend.layer.head_size, attend.sharing
        slots = lanes_for(tile.rows * sharing)
        return [f"held = attention.rows_led_by(step, down, count, {self._kernel.row_stride}, {tile.rows})"], [
            f"slot, lane = tl.arange(0, {slots})[:, None], tl.arange(0, {tile.lanes})[None, :]",
            f"row = down + tl.minimum(slot // {sharing}, held - 1)",
            f"column = across * {tile.columns} + slot % {sharing} * {size} + lane",
            f"inside = (slot < held * {sharing}) & (lane < {size})",
            f"span = span_of(step, down, {self._kernel.row_stride})",
        ]

    def _compute(self, tensor: Tensor) -> list[str]:
        if isinstance(op := tensor.op, lower.WriteCache):
            where, sizes = self._layer(op.layer)
            how = f"row, across, inside, {tensor.row_stride}, {int(op.values)}"
            return [f"attention.write_cache({self._value(tensor.inputs[0])}, {where}, {how}, {sizes})"]
        name = self._value(tensor)
        lines = [f"{name} = {self._heavy(tensor) or self._gathered(tensor) or self._within_tile(tensor)}"]
        if tensor in self._plan.scratch:
            rounded = f"{name}.to(tl.bfloat16)" if element_of(tensor) == "bf16" else name
            lines.append(f"tl.store({self._row(tensor)} + column, {rounded}, inside)")
        return lines

    def _heavy(self, tensor: Tensor) -> str | None:
        name_of = self._name_of
        match tensor.op, tensor.inputs:
            case lower.Matmul(matrix), [x, *shrunk]:
                product = f"matmul.matmul({self._row(x)}, {name_of(matrix)}, column, {_sizes(matrix)})"
                if not shrunk:
                    return product
                site = f"{name_of(shrunk[0])}, {self._site(shrunk[0])}"
                return f"adapter.expand({product}, step, {site}, row, column, {tensor.row_stride}, {tensor.width})"
            case lower.ExpertMatmul(stack), [x, _]:
                own = f"{name_of(stack)} + expert.to(tl.int64) * {packed_bytes(stack.matrix(0))}"
                return f"matmul.matmul({self._row(x)}, {own}, column, {_sizes(stack.matrix(0))})"
            case lower.Attend(layer, _, scale, mask), [queries, *_]:
                (where, sizes), memory = self._layer(layer), layer.memory
                seen = f"attention.seen_from(span, row, {tensor.row_stride}, {mask!r}, {memory.rows if memory else 0})"
                window = 0 if memory else self._plan.limits.windows[layer.table]
                how = f"{layer.head_size}, {float(scale)}, {window}, {keys_for(self._tile.lanes)}"
                return f"attention.attend({self._value(queries)}, {seen}, {where}, span, across, {how}, {sizes})"
        return None

    def _gathered(self, tensor: Tensor) -> str | None:
        """The operations whose input is not the same tile of another tensor."""
        name_of, tile = self._name_of, "column, inside"
        match tensor.op, tensor.inputs:
            case lower.Lookup(table, by, offset), []:
                index = f"rows.table_index(step, row, {tensor.row_stride}, {by!r}) + {offset}"
                return f"matmul.look_up({name_of(table)}, {index}, {tile}, {_sizes(table)})"
            case ops.Angles(frequencies, gain, after_memory, longrope_threshold, long_frequencies), []:
                speeds, how = (
                    name_of(Constants(frequencies + long_frequencies)),
                    f"{after_memory}, {longrope_threshold > 0}",
                )
                return f"rows.angles(step, {speeds}, row, column, {len(frequencies)}, {how}) * {float(gain)}"
            case ops.Features(first, of), []:
                return f"rows.read({name_of('features')} + {first}, {of}, row, {tile})"
            case ops.Pixels(scales, shifts), []:
                scale, shift = (f"tl.load({name_of(Constants(x))} + column % {len(x)})" for x in (scales, shifts))
                return f"rows.read({name_of('features')}, {tensor.width}, row, {tile}) * {scale} + {shift}"
            case ops.Join(), [left, right]:
                on_left = f"rows.read({self._rows_of(left)}, row, column, inside & (column < {left.width}))"
                rest = f"column - {left.width}, inside & (column >= {left.width})"
                return f"{on_left} + rows.read({self._rows_of(right)}, row, {rest})"
            case lower.Select(), [x]:
                return f"rows.read({self._rows_of(x)}, sampled_row(step, row), {tile})"
            case ops.Dispatch(), [x, _]:
                return f"rows.read({self._rows_of(x)}, row // {tensor.copies}, {tile})"
            case ops.Combine(), [x, routes]:
                weights = f"{name_of(routes)} + {weights_at(routes, self._plan.limits)}"
                return f"experts.combine({self._rows_of(x)}, {weights}, row, {tile}, {x.copies})"
            case ops.Window(_, stride, before), [x]:
                sizes = f"{x.row_stride}, {x.width}, {before}"
                return f"rows.window(step, {self._rows_of(x)}, row * {stride}, {tile}, {sizes})"
            case ops.Pool(mode), [x]:
                return f"rows.pool(step, {self._rows_of(x)}, row, {tile}, {x.row_stride}, {mode!r})"
        return None

    def _within_tile(self, tensor: Tensor) -> str:
        x, other = self._value(tensor.inputs[0]), tensor.inputs[-1]
        match tensor.op:
            case lower.Quantize() | lower.Pad():
                return x
            case ops.Add():
                return f"{x} + {self._value(other)}"
            case ops.Multiply():
                return f"{x} * {self._value(other)}"
            case ops.Scale(factor):
                return f"{x} * {float(factor)}"
            case ops.Silu():
                return f"{x} * tl.sigmoid({x})"
            case ops.Gelu(by_tanh):
                return f"rows.gelu({x}, {by_tanh})"
            case ops.Tanh():
                return f"rows.tanh({x})"
            case ops.Normalize():
                return f"rows.normalize({x}, inside)"
            case ops.Bias(vector):
                return f"{x} + {self._vector(vector, 'column')}"
            case ops.RmsNorm(gain, epsilon, plus_one):
                gains = self._vector(gain) + " + 1" * plus_one
                return f"rows.rms_norm({x}, inside, {gain.shape[0]}, {float(epsilon)}) * ({gains})"
            case ops.LayerNorm(gain, bias, epsilon):
                normed = f"rows.layer_norm({x}, inside, {tensor.width}, {float(epsilon)})"
                return f"{normed} * {self._vector(gain)} + {self._vector(bias)}"
            case ops.Rotate():
                return f"rows.rotate({x}, {self._row(other)}, {other.width // 2})"
            case ops.Overlay(token):
                given = f"rows.read({self._name_of('features')}, {tensor.width}, row, column, inside)"
                return f"tl.where(rows.is_overlaid(step, row, {token}), {given}, {x})"
        raise TypeError(f"no kernel for {tensor.op}")

    def _value(self, tensor: Tensor) -> str:
        """This tile of it, wherever it lies."""
        if tensor in self._kernel.tensors:
            return f"v{self._kernel.tensors.index(tensor)}"
        return f"rows.read({self._rows_of(tensor)}, row, column, inside)"

    def _row(self, tensor: Tensor) -> str:
        return f"{self._name_of(tensor)} + row * {stride_of(tensor)}"

    def _rows_of(self, tensor: Tensor) -> str:
        return f"{self._name_of(tensor)}, {stride_of(tensor)}"

    def _vector(self, weight: ops.Weight, index: str = "lane") -> str:
        return f"rows.vector({self._name_of(weight)}, {index}, {weight.shape[0]})"

    def _site(self, shrunk: Tensor) -> str:
        assert isinstance(shrunk.op, lower.Shrink)
        return self._name_of(Index(self._plan.sites[shrunk.op.site], shrunk.op.site))

    def _experts(self, routes: Tensor) -> str:
        count = routes.inputs[0].width
        return f"{count}, {lanes_for(count)}, {self._plan.limits.rows_of(routes)}"

    def _layer(self, layer: lower.CacheLayer) -> tuple[str, str]:
        """Where it is, and its sizes."""
        memory, tables = layer.memory, len(self._plan.limits.windows)
        where: list[Operand] = ["step", "cache", Place(layer.offset // 2, layer), Index(layer.table, layer)]
        page_bytes = cache_bytes(memory.width, memory.head_size) if memory else self._plan.page_bytes
        sizes = f"{page_bytes // 2}, {0 if memory else tables}, {round_up(layer.head_size, 16)}"
        return ", ".join(map(self._name_of, where)), sizes


def _sizes(matrix: lower.Matrix) -> str:
    return f"{matrix.weight.shape[0]}, {matrix.weight.inputs}, {matrix.bits}"
