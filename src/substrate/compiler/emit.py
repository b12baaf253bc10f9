"""Writes a plan as C in which every dimension of the model is a constant.

Only numbers and names of our own go into the text: nothing that a checkpoint spelled.
"""

import math
from importlib.resources import files
from string import Template

from substrate.compiler import lower
from substrate.compiler.formats import BLOCK, blocks_of, quantized_bytes, round_up
from substrate.compiler.fuse import Kernel, is_tile_wide
from substrate.compiler.plan import Packed, Plan, packed_bytes
from substrate.compiler.refine import AttendParts, WeighSlices
from substrate.graph import ops
from substrate.graph.ops import Tensor

# These write straight to their place in the scratch; other values are made in a local array first.
_WRITTEN_IN_PLACE = (lower.Quantize, lower.Pad, lower.WriteCache, WeighSlices, lower.Sample)
_ELEMENTS: dict[type[ops.Op], str] = {lower.Quantize: "int8_t", ops.Route: "Routing", WeighSlices: "Slice"}
_CONDITIONS: dict[type[ops.Op], str] = {lower.Shrink: "IF_ADAPTED", AttendParts: "IF_SPLIT"}
# The limits that kernels/check.h has under the same name.
_NAMED_ALIKE = (
    *("max_rows", "max_spans", "max_samples", "context", "tokens", "row_stride"),
    *("decodes", "needs_features", "max_cross_filled", "state_pages"),
)


def emit(plan: Plan, instruction_set: str) -> str:
    names: dict[str, str] = {}  # by body, so that the layers share one copy of each kernel
    table = []
    for phase in plan.phases:
        entries = []
        for kernel in phase:
            writer = _KernelWriter(plan, kernel)
            name = names.setdefault(writer.body(), f"{kernel.description}_{len(names)}")
            # Attention's neighbouring tiles share a head's keys; a product's, their rows.
            order = "COLUMN_MAJOR" if kernel.attention else "BY_EXPERT" if kernel.routes else "ROW_MAJOR"
            when = _CONDITIONS.get(type(kernel.tensors[0].op), "ALWAYS")
            offsets = ", ".join(map(str, writer.offsets))
            rows, columns = kernel.tile
            shape = f"{_row_stride(kernel.row_stride)}, {order}, {rows}, {columns}, {kernel.width}"
            entries.append(f"KERNEL({name}, {when}, {shape}, {offsets})")
        table.append("    PHASE(" + ",\n          ".join(entries) + "),")
    functions = (
        f"static void {name}(const Step *step, const int64_t *at, Tile t) {{\n{b}\n}}" for b, name in names.items()
    )
    return Template((files(__package__) / "kernels" / "program.c.in").read_text()).substitute(
        instruction_set=instruction_set,
        kernels="\n\n".join(functions),
        phases="\n".join(table),
        limits=_limits(plan),
    )


def _limits(plan: Plan) -> str:
    limits = plan.limits
    values = {name: int(getattr(limits, name)) for name in _NAMED_ALIKE}
    values |= {"logits": plan.width, "needs_cross_kv": int(limits.cross_kv_bytes > 0)}
    tables = f".tables = {len(limits.windows)}, .windows = (const int[]){{{', '.join(map(str, limits.windows))}}}"
    return ", ".join([*(f".{name} = {value}" for name, value in values.items()), tables])


class _KernelWriter:
    """Writes one kernel's body, and collects the offsets that this use of it passes as `at`."""

    def __init__(self, plan: Plan, kernel: Kernel) -> None:
        self._plan, self._kernel = plan, kernel
        self._rows, self._columns = kernel.tile
        self._stride = round_up(self._columns, BLOCK)
        if kernel.width <= self._columns:
            self._n = str(kernel.width)
        else:
            self._n = "t.columns" if kernel.width % self._columns else str(self._columns)
        self._slots: dict[object, int] = {}
        self.offsets: list[int] = []
        if kernel.routes:  # kernels/program.h looks for them at the first offset
            self._buffer(kernel.routes)

    def body(self) -> str:
        if self._kernel.for_adapters:
            (shrunk,) = self._kernel.tensors
            x = f"{self._buffer(shrunk.inputs[0])}, {blocks_of(shrunk.inputs[0].width)}"
            return f"    shrink({self._buffer(shrunk)}, step, {self._site(shrunk)}, {x}, t);"
        if isinstance(op := (first := self._kernel.tensors[0]).op, lower.Recur):
            return f"    recur({self._buffer(first)}, step, {self._rule(op, first)}, t);"
        if isinstance(op, ops.Route):
            scores, how = first.inputs[0], f"{op.chosen}, {int(op.normalized)}, {self._optional(op.gains)}, t.rows"
            return f"    route({self._buffer(first)}, {self._rows_of(scores)}, {scores.width}, {how});"
        if isinstance(op, AttendParts):
            return f"    attend_part({self._buffer(first)}, {self._attention(op.attend, first)}, {op.parts}, t);"
        before, each_row = [], []
        for tensor in self._kernel.tensors:
            if is_tile_wide(tensor):
                before += [f"FLOATS {self._name(tensor)}[{self._rows}][{self._stride}];", self._over_tile(tensor)]
            elif isinstance(tensor.op, _WRITTEN_IN_PLACE):
                is_optional = isinstance(tensor.op, lower.Quantize | lower.Pad) and tensor.op.for_adapters
                each_row.append("if (step->adapted) " * is_optional + self._in_place(tensor))
                continue
            else:
                each_row += [f"FLOATS {self._name(tensor)}[{self._stride}];", self._over_row(tensor)]
            if tensor in self._plan.scratch:
                each_row.append(f"memcpy({self._stored(tensor)}, {self._slice(tensor)}, {self._n} * sizeof(float));")
        loop = "for (int row = t.row; row < t.row + t.rows; row++) {"
        return "\n".join(f"    {line}" for line in [*before, loop, *(f"    {line}" for line in each_row), "}"])

    def _over_tile(self, tensor: Tensor) -> str:
        out, x = f"{self._name(tensor)}[0], {self._stride}", tensor.inputs[0]
        match tensor.op:
            case lower.Matmul(matrix):
                product, shrunk = f"{out}, {self._matrix(matrix)}, {self._buffer(x)}", tensor.inputs[-1]
                if shrunk is x:
                    return f"matmul({product}, t);"
                return f"adapted_matmul({product}, step, {self._site(shrunk)}, {self._buffer(shrunk)}, t);"
            case lower.ExpertMatmul(stack, biases):
                matrices = f"{self._matrix(stack)}, {packed_bytes(stack.matrix(0))}, {self._optional(biases)}"
                return f"expert_matmul({out}, {matrices}, {self._buffer(x)}, {self._buffer(tensor.inputs[1])}, t);"
            case lower.Attend():
                parts = self._buffer(last) if isinstance((last := tensor.inputs[-1]).op, AttendParts) else "NULL"
                sinks = self._optional(tensor.op.sinks)
                return f"attend({out}, {self._attention(tensor.op, tensor)}, {parts}, {sinks}, t);"
        raise TypeError(f"no kernel for {tensor.op}")

    def _in_place(self, tensor: Tensor) -> str:
        n, x = self._n, tensor.inputs[0]
        match tensor.op:
            case lower.Quantize(group, smoothing):
                out = f"{self._row(tensor)}, {blocks_of(tensor.width)}, {group}"
                return f"quantize({out}, {self._slice(x)}, {self._optional(smoothing)}, t.column, {n});"
            case lower.Pad(for_adapters):
                return f"pad({self._stored(tensor)}, {self._slice(x)}, {int(for_adapters)}, {n});"
            case lower.WriteCache(layer, values):
                where = f"{self._layer(layer)}, {int(values)}, {_place(tensor)}"
                return f"write_cache(step, {where}, {self._slice(x)}, t.column, {n});"
            case WeighSlices():
                return f"weigh_slice({self._row(tensor)}, step, row, {self._row(x)}, {x.width}, t.column);"
            case lower.Sample():
                return f"sample({self._row(tensor.inputs[1])}, step, row, {self._row(x)}, {x.width});"
        raise TypeError(f"no kernel for {tensor.op}")

    def _over_row(self, tensor: Tensor) -> str:
        out = self._name(tensor)
        return self._gathering(tensor, out) or self._within_row(tensor, out)

    def _gathering(self, tensor: Tensor, out: str) -> str | None:
        """The operations whose input is not the same row of another tensor."""
        n, place = self._n, _place(tensor)
        match tensor.op, tensor.inputs:
            case lower.Lookup(table, "grid"), []:
                return f"embed_stretched({out}, {self._matrix(table)}, {math.isqrt(table.weight.shape[0])}, step, row);"
            case lower.Lookup(table, by, offset), []:
                last = table.weight.shape[0] - 1
                index = {
                    "token": "step->tokens[row]",
                    "position": f"{place}.position + {offset}",
                    "segment": f"{place}.position >= {place}.span->second_segment",
                    "nothing": "0",
                    "height": f"MIN(coordinate_of(step, row, {ops.HEIGHT}), {last})",
                    "width": f"MIN(coordinate_of(step, row, {ops.WIDTH}), {last})",
                }
                return f"embed({out}, {self._matrix(table)}, {self._optional(table.smoothing)}, {index[by]});"
            case ops.Angles(frequencies, gain, axes=axes), [] if axes:
                how = f"{_floats(frequencies)}, (const int[]){{{', '.join(map(str, axes))}}}, {_float(gain)}"
                return f"angles_by_axes({out}, {how}, step, row, {n});"
            case ops.Slice(first), [x]:
                return f"memcpy({out}, {self._row(x)} + {first}, {n} * sizeof(float));"
            case ops.Window(size, averaged=True), [x]:
                return f"average({out}, {self._row(x, f'row * {size}')}, {round_up(x.width, BLOCK)}, {size}, {n});"
            case ops.Angles(frequencies, gain, after_memory, longrope_threshold, long_frequencies), []:
                position = f"{place}.position" + (f" + {place}.span->cross_filled" if after_memory else "")
                if_long = f"{place}.span->is_long ? {_floats(long_frequencies)} : " if longrope_threshold else ""
                return f"angles({out}, {if_long}{_floats(frequencies)}, {_float(gain)}, {position}, {n});"
            case ops.Features(first, of), []:
                return f"features({out}, {place}, {first}, {of}, {n});"
            case ops.Join(), [left, right]:
                return f"join({out}, {self._row(left)}, {left.width}, {self._row(right)}, {right.width});"
            case ops.Pixels(scales, shifts), []:
                return f"pixels({out}, {place}, {_floats(scales)}, {_floats(shifts)}, {len(scales)}, {n});"
            case lower.Select(), [x]:
                return f"memcpy({out}, {self._row(x, 'step->requests[row].row')}, {n} * sizeof(float));"
            case ops.Dispatch(), [x, routes]:
                source = f"{self._buffer(routes)}->entries[row].row"
                return f"memcpy({out}, {self._row(x, source)}, {n} * sizeof(float));"
            case ops.Combine(), [x, routes]:
                return f"combine({out}, {self._rows_of(x)}, {self._buffer(routes)}, row, {x.copies}, {n});"
            case ops.Window(size, stride, before), [x]:
                row = f"row * {stride}"
                centre = f"{self._row(x, row)}, {round_up(x.width, BLOCK)}, {_place(x, row)}"
                return f"window({out}, {centre}, {size}, {before}, {x.width});"
            case ops.Pool(mode), [x]:
                return f"pool({out}, {self._rows_of(x)}, step->spans + row, {x.row_stride}, POOL_{mode.upper()}, {n});"
        return None

    def _within_row(self, tensor: Tensor, out: str) -> str:
        n, inputs, x = self._n, tensor.inputs, self._slice(tensor.inputs[0])
        match tensor.op:
            case ops.Add() | ops.Multiply() | ops.Sigmoid() | ops.Normalize():
                return f"{type(tensor.op).__name__.lower()}({out}, {', '.join(map(self._slice, inputs))}, {n});"
            case ops.Silu(sharpness):
                return f"silu({out}, {x}, {_float(sharpness)}, {n});"
            case ops.SoftCap(limit):
                return f"soft_cap({out}, {x}, {_float(limit)}, {n});"
            case ops.Clamp(low, high, shift):
                return f"clamp({out}, {x}, {_float(low)}, {_float(high)}, {_float(shift)}, {n});"
            case ops.Clip(lowest, highest):
                return f"clamp({out}, {x}, *{self._weights(lowest)}, *{self._weights(highest)}, 0, {n});"
            case ops.Gate():
                return f"scale({out}, {x}, *({self._row(inputs[1])}), {n});"
            case ops.Gain(vector) if vector.shape == (1,):
                return f"scale({out}, {x}, *{self._weights(vector)}, {n});"
            case ops.Gain(vector):
                return f"multiply({out}, {x}, {self._weights(vector)} + t.column, {n});"
            case ops.Standardize(means, gains):
                vectors = f"{self._weights(means)} + t.column, {self._weights(gains)} + t.column"
                return f"standardize({out}, {x}, {vectors}, {n});"
            case ops.Gelu(by_tanh):
                return f"gelu({out}, {x}, {int(by_tanh)}, {n});"
            case ops.Scale(factor):
                return f"scale({out}, {x}, {_float(factor)}, {n});"
            case ops.Tanh():
                return f"hyperbolic_tangent({out}, {x}, {n});"
            case ops.Bias(vector):
                return f"add({out}, {x}, {self._weights(vector)} + t.column, {n});"
            case ops.RmsNorm(gain, epsilon, plus_one):
                return self._rms_norm(
                    tensor, f"{self._weights(gain)}, {int(plus_one)}, {_float(epsilon)}", gain.shape[0]
                )
            case ops.PlainRmsNorm(size, epsilon):
                return self._rms_norm(tensor, f"NULL, 0, {_float(epsilon)}", size)
            case ops.LayerNorm(gain, bias, epsilon):
                return f"layer_norm({out}, {x}, {self._weights(gain)}, {self._optional(bias)}, {_float(epsilon)}, {n});"
            case ops.Rotate(head_size, first):
                return f"rotate({out}, {x}, {self._row(inputs[1])}, {first}, {inputs[1].width}, {head_size}, {n});"
            case ops.Overlay(token, first, of, adds):
                how = f"step->tokens[row] == {token}, {first}, {of or tensor.width}, {int(adds)}"
                return f"overlay({out}, {x}, {_place(tensor)}, {how}, {n});"
        raise TypeError(f"no kernel for {tensor.op}")

    def _rms_norm(self, tensor: Tensor, how: str, size: int) -> str:
        norm = f"{self._name(tensor)}, {self._slice(tensor.inputs[0])}, {how}"
        return (
            f"rms_norm({norm}, {self._n});" if size == tensor.width else f"rms_norm_heads({norm}, {size}, {self._n});"
        )

    def _rule(self, op: lower.Recur, tensor: Tensor) -> str:
        arrays = [*map(self._buffer, tensor.inputs), *map(self._weights, (op.taps, op.log_rates, op.fade_biases))]
        sizes = op.key_heads, op.heads, op.key_size, op.value_size, op.taps.inputs
        place = f"at[{self._slot(op, op.first_head)}]", op.head_bytes, self._plan.page_bytes
        return f"(Rule){{{', '.join(map(str, (*arrays, *sizes, *place)))}}}"

    def _name(self, tensor: Tensor) -> str:
        return f"v{self._kernel.tensors.index(tensor)}"

    def _slice(self, tensor: Tensor) -> str:
        """This row's part of the tile, wherever it lies."""
        if tensor not in self._kernel.tensors:
            return self._stored(tensor)
        return f"{self._name(tensor)}[row - t.row]" if is_tile_wide(tensor) else self._name(tensor)

    def _stored(self, tensor: Tensor) -> str:
        return self._row(tensor) + " + t.column" * (self._kernel.width > self._columns)

    def _row(self, tensor: Tensor, row: str = "row") -> str:
        stride = tensor.width if isinstance(tensor.op, WeighSlices) else round_up(tensor.width, BLOCK)
        stride = quantized_bytes(tensor.width) if isinstance(tensor.op, lower.Quantize) else stride
        return f"{self._buffer(tensor)} + {row} * {stride}"

    def _rows_of(self, tensor: Tensor) -> str:
        return f"{self._buffer(tensor)}, {round_up(tensor.width, BLOCK)}"

    def _buffer(self, tensor: Tensor) -> str:
        element = _ELEMENTS.get(type(tensor.op), "float")
        return f"SCRATCH({element}, {self._slot(tensor, self._plan.scratch[tensor])})"

    def _weights(self, item: Packed, element: str = "float") -> str:
        return f"WEIGHTS({element}, {self._slot(item, self._plan.weights[item])})"

    def _matrix(self, item: lower.Matrix | lower.Stack) -> str:
        matrix = item.matrix(0) if isinstance(item, lower.Stack) else item
        sizes = f"{matrix.bits}, {matrix.strips}, {matrix.depth}, {matrix.group}"
        return f"(Matrix){{{self._weights(item, 'uint8_t')}, {sizes}}}"

    def _optional(self, item: Packed | None) -> str:
        return self._weights(item) if item else "NULL"

    def _attention(self, op: lower.Attend, tensor: Tensor) -> str:
        queries = tensor.inputs[0]
        heads = f"{queries.width // op.layer.head_size}, {op.sharing}, {op.repeats}"
        how = f"{self._rows_of(queries)}, {queries.row_stride}, {heads}, MASK_{op.mask.upper()}, {_float(op.scale)}"
        if op.biases:
            buckets = f"(const int[]){{{', '.join(map(str, op.buckets))}}}, {len(op.buckets) // 2}"
            how += f", {{{self._weights(op.biases)}, {op.biases.shape[0]}, {buckets}}}"
        return f"step, {self._layer(op.layer, op.window)}, (Attention){{{how}}}"

    def _site(self, shrunk: Tensor) -> str:
        assert isinstance(shrunk.op, lower.Shrink)
        site = shrunk.op.site
        return (
            f"(Site){{at[{self._slot(site, self._plan.sites[site])}], {site.bits}, {_row_stride(shrunk.row_stride)}}}"
        )

    def _layer(self, layer: lower.CacheLayer, window: int = 0) -> str:
        memory, offset = layer.memory, f"at[{self._slot(layer, self._plan.cache[layer])}]"
        assert layer.bits
        page_bytes = layer.page_bytes if memory else self._plan.page_bytes
        windows = self._plan.limits.windows
        table = f"at[{self._slot((layer, 'table'), layer.table)}]" if len(windows) > 1 else 0
        sizes = f"{page_bytes}, {layer.head_size}, {layer.bits[0]}, {layer.bits[1]}, {memory.rows if memory else 0}"
        return (
            f"(Layer){{{offset}, {sizes}, {table}, {len(windows)}, {0 if memory else window or windows[layer.table]}}}"
        )

    def _slot(self, thing: object, offset: int) -> int:
        if thing not in self._slots:
            self._slots[thing] = len(self.offsets)
            self.offsets.append(offset)
        return self._slots[thing]


def _row_stride(row_stride: int) -> str:
    return {lower.PER_SAMPLE: "PER_SAMPLE", ops.PER_SEQUENCE: "PER_SEQUENCE"}.get(row_stride, str(row_stride))


def _place(tensor: Tensor, row: str = "row") -> str:
    return f"place_of(step, {row}, {tensor.row_stride})"


def _floats(values: tuple[float, ...]) -> str:
    return f"(const float[]){{{', '.join(map(_float, values))}}}"


def _float(value: float) -> str:
    return f"{value:.9e}f"
