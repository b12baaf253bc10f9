"""Writes one fused kernel as Triton in which every dimension of the model is a constant.

Only numbers and names of our own go into the text: nothing that a checkpoint spelled.
"""

import math
from collections.abc import Callable, Collection

from substrate.compiler import lower
from substrate.compiler.cuda.formats import (
    MAX_SAMPLES,
    code_of,
    element_of,
    packed_bytes,
    scales_at,
    stride_of,
    weights_at,
)
from substrate.compiler.cuda.operands import Constants, Index, Operand, Place
from substrate.compiler.cuda.tiles import TileShape, lanes_for, matrix_of, products_of
from substrate.compiler.formats import round_up
from substrate.compiler.fuse import Kernel
from substrate.compiler.plan import Plan
from substrate.graph import ops
from substrate.graph.ops import Tensor

HEADER = '''"""Written by Substrate's compiler."""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels import adapter, attention, experts, matmul, overlap, recurrence, rows, sample
from substrate.compiler.cuda.kernels import splits
from substrate.compiler.cuda.kernels.step import count_rows, position_of, sampled_row, span_of
'''
_WAIT, _RELEASE = "overlap.wait(SM)", "overlap.release(SM)"
LEAST_POSITIONS = 256  # that are worth a split of their own
_MERGED_VALUES = 4096  # of partial results, that registers hold at once


class KernelWriter:
    """Its lines compute the tile at `down` and `across`, if the step has one there."""

    def __init__(
        self, plan: Plan, kernel: Kernel, tile: TileShape, floats: int, name_of: Callable[[Operand], str]
    ) -> None:
        """Each program of its launch has so many `floats` for a partial result."""
        self._plan, self._kernel, self._tile, self._floats, self._name_of = plan, kernel, tile, floats, name_of

    def lines(self) -> list[str]:
        first, tile, name_of = self._kernel.tensors[0], self._tile, self._name_of
        count = f"count = count_rows(step, {first.row_stride}) * {first.copies}"
        match first.op, first.inputs:
            case lower.Shrink(), [x]:
                sizes = f"{self._site(first)}, down, {first.row_stride}, {x.width}"
                return [_RELEASE, _WAIT, f"adapter.shrink(step, {name_of(first)}, {self._rows_of(x)}, {sizes})"]
            case ops.Route(chosen, normalized, gains), [x]:
                how = f"{name_of(gains) if gains else None}, count, {self._experts(first)}, {chosen}, {normalized}"
                return [_RELEASE, count, _WAIT, f"experts.route({name_of(first)}, {self._rows_of(x)}, {how})"]
            case lower.Recur() as rule, _:
                exists = f"down < count_rows(step, {ops.PER_SEQUENCE})"
                return [_RELEASE, *_when(exists, [_WAIT, self._recurrence(rule, first)])]
            case lower.Sample(), [x]:
                rows = ", ".join(f"{name_of(each)} + down * {stride_of(each)}" for each in (first, x))
                call = f"sample.sample({name_of('sampled')}, {rows}, step, down, {x.width}, {tile.lanes})"
                return [count, *_when("down < count", [_WAIT, call])]
        split = f"down, split = down // {tile.splits}, down % {tile.splits}"
        if self._kernel.attention:
            return [_RELEASE, count, *_when("count > 0", [split, *self._attention()])]
        if tile.style == "rows":
            return [_RELEASE, count, *self._plain_tile([_WAIT, *self._compute(self._kernel.tensors)])]
        return [count, split, *_when("count > 0", self._products())]

    def _recurrence(self, rule: lower.Recur, tensor: Tensor) -> str:
        (x, fades, strengths), tile, taps = tensor.inputs, self._tile, rule.taps.inputs
        rows = self._rows_of(tensor), self._rows_of(x), self._name_of(fades), self._rows_of(strengths)
        own = (
            *map(self._name_of, (rule.taps, rule.log_rates, rule.fade_biases)),
            self._name_of(Index(rule.first_head, rule)),
        )
        sizes = rule.key_heads, rule.heads, rule.key_size, rule.value_size, taps
        words = rule.head_bytes // 4, self._plan.page_bytes // 4
        lanes = lanes_for(rule.key_size), tile.lanes, lanes_for(taps, 1)
        given = "step", self._name_of("cache"), *rows, *own, "down", f"across * {tile.columns}", *sizes, *words, *lanes
        return f"recurrence.recur({', '.join(map(str, given))})"

    def _products(self) -> list[str]:
        """Each of the kernel's products is a `sums`, and so is each pair, whose columns alternate."""
        tile, groups = self._tile, products_of(self._kernel)
        lines, stores, loads, parted = [_WAIT], [], [], []
        for index, group in enumerate(groups):
            name, lanes = f"sums{index}", len(group) * tile.lanes
            lines += [
                f"each{index} = tl.arange(0, {lanes})",
                f"outputs{index} = across * {tile.columns} + each{index} // {len(group)}",
                f"{name} = tl.trans({self._product(group, f'outputs{index}', f'each{index} % {len(group)}')})",
            ]
            before = sum(map(len, groups[:index])) * tile.rows * tile.lanes
            place = f"splits.places(partials + {before}, {tile.rows}, {lanes}, {self._floats})"
            stores += [f"tl.store({place}, {name}, slot < held)"]
            loads += [f"{name} = splits.add_up({place}, slot < held, split, {tile.splits}, {self._floats})"]
            parts = f"{name}.reshape({tile.rows}, {tile.lanes}, 2).split()" if group[1:] else name
            parted += [f"{', '.join(map(self._value, group))} = {parts}"]
            for x in group:
                if isinstance(x.op, lower.ExpertMatmul) and x.op.biases:
                    own = f"{self._name_of(x.op.biases)} + expert * {x.width}"
                    parted += [f"{self._value(x)} += rows.vector({own}, column, {x.width})"]
        rest = [*parted, *self._compute(self._kernel.tensors, [x for group in groups for x in group])]
        if tile.splits > 1:
            rest = [*stores, *_when(f"splits.is_last(tickets, split, {tile.splits})", [*loads, *rest])]
        return self._plain_tile([*lines, _RELEASE, *rest])

    def _product(self, group: list[Tensor], outputs: str, which: str) -> str:
        name_of, x, matrix = self._name_of, group[0].inputs[0], matrix_of(group[0])
        first, *second = (
            name_of(each.op.stack if isinstance(each.op, lower.ExpertMatmul) else matrix_of(each)) for each in group
        )
        weights = f"tl.where(({which})[:, None] == 0, {first}, {second[0]})" if second else first
        if self._kernel.routes:
            weights += f" + expert.to(tl.int64) * {packed_bytes(matrix)}"
        how = f"{_sizes(matrix)}, {self._tile.turn}, {self._tile.splits}, SM"
        inputs = f"{name_of(x)} + own_rows * {stride_of(x)}, slots < held"
        product = f"matmul.matmul({inputs}, {weights}, {outputs}, split, {how})"
        if matrix.is_float8:
            product += f" * tl.load({self._scales(x)} + own_rows)[None, :]"
        for index, tensor in enumerate(group):
            if isinstance((shrunk := tensor.inputs[-1]).op, lower.Shrink):
                site = f"{name_of(shrunk)}, {self._site(shrunk)}, own_rows, {outputs}, {which} == {index}, split"
                product = f"adapter.expand({product}, step, {site}, {tensor.row_stride}, {tensor.width})"
        return product

    def _plain_tile(self, work: list[str]) -> list[str]:
        tile, width = self._tile, self._kernel.width
        finding, rows = [f"held = count - down * {tile.rows}"], f"down * {tile.rows} + tl.minimum(slots, held - 1)"
        if tile.style == "experts" and (routes := self._kernel.routes):
            run = f"experts.run_of({self._name_of(routes)}, down, {self._experts(routes)}, {tile.rows})"
            finding, rows = [_WAIT, f"expert, copies, held = {run}"], "tl.load(copies + tl.minimum(slots, held - 1))"
        placing = [
            f"slots, lanes = tl.arange(0, {tile.rows}), tl.arange(0, {tile.lanes})",
            f"own_rows, columns = {rows}, across * {tile.columns} + lanes",
            "slot, lane, row, column = slots[:, None], lanes[None, :], own_rows[:, None], columns[None, :]",
            f"inside = (slot < held) & (lane < {tile.columns}) & (column < {width})",
        ]
        return [*finding, *_when("held > 0", [*placing, *work])]

    def _attention(self) -> list[str]:
        """Each of its tile's slots is one query head of one row."""
        tile, (tensor, *_), attend, limits = self._tile, self._kernel.tensors, self._kernel.attention, self._plan.limits
        assert attend
        (where, sizes), memory = self._layer(attend.layer), attend.layer.memory
        size, sharing, window = (
            attend.layer.head_size,
            attend.sharing,
            0 if memory else attend.window or limits.windows[attend.layer.table],
        )
        is_near = attend.mask == "all" and window > 0
        mask = f"{'earlier' if is_near else attend.mask!r}, {memory.rows if memory else 0}"
        finding = [f"slot, lane = tl.arange(0, {tile.slots})[:, None], tl.arange(0, {tile.lanes})[None, :]"]
        if is_stream := tile.style == "streams":
            how = f"{min(lanes_for(tile.down), MAX_SAMPLES)}, {mask}, {window}, {LEAST_POSITIONS}"
            finding += [f"spans, split, shares = attention.find_stream(step, down, {how})"]
            placing = [
                "first_row = attention.first_row_of(spans)",
                f"seen, row = attention.seen_from(spans, first_row, 1, {mask}), first_row + 0 * slot",
                f"inside = (slot < {sharing}) & (lane < {size})",
            ]
        else:
            how = f"{tensor.row_stride}, {limits.decodes}, {tile.splits}, {mask}, {window}, {LEAST_POSITIONS}"
            finding += [
                f"down, across = attention.last_rows_first(down, across, {tile.down}, {tensor.width // tile.columns})",
                f"row = down * {tile.rows} + slot // {sharing}",
                f"row, is_real = tl.minimum(row, count - 1), (slot < {tile.rows * sharing}) & (row < count)",
                f"spans, seen, shares = attention.find_prompts(step, row, is_real, {how})",
            ]
            placing = [f"inside = (spans != 0) & (lane < {size})"]
        how = f"{is_stream}, {window}, {size}, {float(attend.scale)}, {tile.turn}, {sizes}"
        ahead = "attention.ahead_of(step, row)" if attend.mask == "images" and not is_stream else "0"
        ahead = f"attention.near_ahead(step, row, seen, {tensor.row_stride}, {window})" if is_near else ahead
        given = f"spans, seen, {ahead}, split, shares, ({where}), across, {self._biases(attend, tensor.row_stride)}"
        state = f"attention.attend({self._value(tensor.inputs[0])}, {given}, {how})"
        if attend.sinks:
            scores = f"{self._name_of(attend.sinks)} + across * {sharing} + slot % {sharing}"
            state = f"attention.add_sink({state}, {scores}, split)"
        if is_stream or tile.splits > 1:
            how = f"{self._floats}, {min(max(_MERGED_VALUES // (tile.slots * tile.lanes), 1), 8)}"
            whole = f"v0, is_whole = attention.merge(state, inside, partials, tickets, split, shares, {how})"
            rest = [whole, *_when("is_whole", self._compute(self._kernel.tensors, [tensor]))]
        else:
            rest = ["v0 = state[0] / state[2]", *self._compute(self._kernel.tensors, [tensor])]
        placing += [f"column = across * {tile.columns} + slot % {sharing} * {size} + lane"]
        return [*finding, *_when("split < shares", [*placing, _WAIT, f"state = {state}", *rest])]

    def _biases(self, attend: lower.Attend, row_stride: int) -> str | None:
        if not attend.biases:
            return None
        own, buckets = f"{self._name_of(attend.biases)} + across, {attend.biases.inputs}", Constants(attend.buckets)
        position = f"position_of(span_of(step, row, {row_stride}), row, {row_stride})"
        return f"({own}, {self._name_of(buckets)}, {len(attend.buckets) // 2}, {position})"

    def _compute(self, tensors: list[Tensor], known: Collection[Tensor] = ()) -> list[str]:
        lines = []
        for tensor in tensors:
            name = self._value(tensor)
            if isinstance(op := tensor.op, lower.WriteCache):
                where, sizes = self._layer(op.layer)
                how = f"row, across, inside, {tensor.row_stride}, {int(op.values)}"
                lines.append(f"attention.write_cache({self._value(tensor.inputs[0])}, {where}, {how}, {sizes})")
            elif tensor not in known:
                lines.append(f"{name} = {self._gathered(tensor) or self._within_tile(tensor)}")
            if tensor in self._plan.scratch:
                rounded = f"{name}.to(tl.bfloat16)" if element_of(tensor) == "bf16" else name
                lines.append(f"tl.store({self._row(tensor)} + column, {rounded}, inside)")
        return lines

    def _gathered(self, tensor: Tensor) -> str | None:
        """The operations whose input is not the same tile of another tensor."""
        name_of, tile = self._name_of, "column, inside"
        match tensor.op, tensor.inputs:
            case lower.Lookup(table, "grid", 0), []:
                sizes = f"{math.isqrt(table.weight.shape[0])}, {_sizes(table)}"
                return f"matmul.look_up_stretched({name_of(table)}, step, row, {tile}, {sizes})"
            case lower.Lookup(table, by, offset), []:
                index = f"rows.table_index(step, row, {tensor.row_stride}, {by!r}, {table.weight.shape[0]}) + {offset}"
                return f"matmul.look_up({name_of(table)}, {index}, {tile}, {_sizes(table)})"
            case ops.Angles(frequencies, gain, after_memory, longrope_threshold, long_frequencies, axes), []:
                speeds = name_of(Constants(frequencies + long_frequencies))
                speeds += f", {name_of(Constants(axes)) if axes else None}"
                how = f"{len(frequencies)}, {after_memory}, {longrope_threshold > 0}"
                return f"rows.angles(step, {speeds}, row, column, {how}) * {float(gain)}"
            case ops.Features(first, of), []:
                return f"rows.read({name_of('features')} + {first}, {of}, row, {tile})"
            case ops.Pixels(scales, shifts), []:
                scale, shift = (f"tl.load({name_of(Constants(x))} + column % {len(x)})" for x in (scales, shifts))
                return f"rows.read({name_of('features')}, {tensor.width}, row, {tile}) * {scale} + {shift}"
            case ops.Join(), [left, right]:
                on_left = f"rows.read({self._rows_of(left)}, row, column, inside & (column < {left.width}))"
                rest = f"column - {left.width}, inside & (column >= {left.width})"
                return f"{on_left} + rows.read({self._rows_of(right)}, row, {rest})"
            case ops.Slice(first), [x]:
                return f"rows.read({name_of(x)} + {first}, {stride_of(x)}, row, {tile})"
            case lower.Select(), [x]:
                return f"rows.read({self._rows_of(x)}, sampled_row(step, row), {tile})"
            case ops.Dispatch(), [x, _]:
                return f"rows.read({self._rows_of(x)}, row // {tensor.copies}, {tile})"
            case ops.Combine(), [x, routes]:
                weights = f"{name_of(routes)} + {weights_at(routes, self._plan.limits)}"
                return f"experts.combine({self._rows_of(x)}, {weights}, row, {tile}, {x.copies})"
            case ops.Window(size, averaged=True), [x]:
                return f"rows.average({self._rows_of(x)}, row * {size}, {tile}, {size})"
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
            case lower.Float8():
                return f"rows.to_float8({x}, inside, {self._scales(tensor)} + row, slot < held)"
            case ops.Add():
                return f"{x} + {self._value(other)}"
            case ops.Multiply():
                return f"{x} * {self._value(other)}"
            case ops.Scale(factor):
                return f"{x} * {float(factor)}"
            case ops.Gate():
                return f"{x} * tl.load({self._row(other)})"
            case ops.Gain(vector) if vector.shape == (1,):
                return f"{x} * tl.load({self._name_of(vector)})"
            case ops.Gain(vector):
                return f"{x} * {self._vector(vector, 'column')}"
            case ops.Standardize(means, factors):
                return f"({x} - {self._vector(means, 'column')}) * {self._vector(factors, 'column')}"
            case ops.Silu(sharpness):
                return f"{x} * tl.sigmoid({x} * {float(sharpness)})"
            case ops.Sigmoid():
                return f"tl.sigmoid({x})"
            case ops.SoftCap(limit):
                return f"rows.tanh({x} * {1 / limit}) * {float(limit)}"
            case ops.Clamp(low, high, shift):
                return f"rows.clamp({x}, {float(low)}, {float(high)}) + {float(shift)}"
            case ops.Clip(lowest, highest):
                return f"rows.clamp({x}, tl.load({self._name_of(lowest)}), tl.load({self._name_of(highest)}))"
            case ops.Gelu(by_tanh):
                return f"rows.gelu({x}, {by_tanh})"
            case ops.Tanh():
                return f"rows.tanh({x})"
            case ops.Normalize():
                return f"rows.normalize({x}, inside)"
            case ops.Bias(vector):
                return f"{x} + {self._vector(vector, 'column')}"
            case ops.RmsNorm(gain, epsilon, plus_one):
                (size,) = gain.shape
                gains = self._vector(gain, f"lane % {size}" if size < self._tile.columns else "lane")
                return f"{self._rms_norm(x, size, epsilon)} * ({gains}{' + 1' * plus_one})"
            case ops.PlainRmsNorm(size, epsilon):
                return self._rms_norm(x, size, epsilon)
            case ops.LayerNorm(gain, bias, epsilon):
                normed = f"rows.layer_norm({x}, inside, {tensor.width}, {float(epsilon)})"
                return f"{normed} * {self._vector(gain)}" + (f" + {self._vector(bias)}" if bias else "")
            case ops.Rotate(_, first):
                return f"rows.rotate({x}, {self._row(other)}, {first}, {other.width // 2})"
            case ops.Overlay(token, first, of, adds):
                given = f"rows.read({self._name_of('features')} + {first}, {of or tensor.width}, row, column, inside)"
                return f"tl.where(rows.is_overlaid(step, row, {token}), {given}{f' + {x}' * adds}, {x})"
        raise TypeError(f"no kernel for {tensor.op}")

    def _rms_norm(self, x: str, size: int, epsilon: float) -> str:
        if size < self._tile.columns:
            return f"rows.rms_norm_heads({x}, {size}, {float(epsilon)})"
        return f"rows.rms_norm({x}, inside, {size}, {float(epsilon)})"

    def _value(self, tensor: Tensor) -> str:
        """This tile of it, wherever it lies."""
        if tensor in self._kernel.tensors:
            return f"v{self._kernel.tensors.index(tensor)}"
        return f"rows.read({self._rows_of(tensor)}, row, column, inside)"

    def _row(self, tensor: Tensor) -> str:
        return f"{self._name_of(tensor)} + row * {stride_of(tensor)}"

    def _rows_of(self, tensor: Tensor) -> str:
        return f"{self._name_of(tensor)}, {stride_of(tensor)}"

    def _scales(self, rounded: Tensor) -> str:
        return f"({self._name_of(rounded)} + {scales_at(rounded, self._plan.limits)}).to(tl.pointer_type(tl.float32))"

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
        where: list[Operand] = ["step", "cache", Place(self._plan.cache[layer] // 2, layer), Index(layer.table, layer)]
        page_bytes = layer.page_bytes if memory else self._plan.page_bytes
        sizes = f"{page_bytes // 2}, {0 if memory else tables}, {round_up(layer.head_size, 16)}"
        return ", ".join(map(self._name_of, where)), sizes


def _sizes(matrix: lower.Matrix) -> str:
    return f"{matrix.weight.shape[0]}, {matrix.weight.inputs}, {code_of(matrix)!r}"


def _when(condition: str, lines: list[str]) -> list[str]:
    return [f"if {condition}:", *(f"    {line}" for line in lines)]
