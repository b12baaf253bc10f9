"""Writes a plan as C in which every dimension of the model is a constant.

Only numbers and names of our own go into the text: nothing that a checkpoint spelled.
"""

from importlib.resources import files
from string import Template

from substrate.compiler import lower
from substrate.compiler.formats import GROUP, MAX_DRAWS, MAX_ROWS, groups_of, round_up
from substrate.compiler.fuse import Kernel, is_tile_wide
from substrate.compiler.plan import Plan
from substrate.graph import ops
from substrate.graph.ops import Tensor

# These write straight to their place in the scratch; other values are made in a local array first.
_WRITTEN_IN_PLACE = (lower.Quantize, lower.Pad, lower.Sample)


def emit(plan: Plan, instruction_set: str) -> str:
    names: dict[str, str] = {}  # by body, so that the layers share one copy of each kernel
    table = []
    for phase in plan.phases:
        entries = []
        for kernel in phase:
            writer = _KernelWriter(plan, kernel)
            name = names.setdefault(writer.body(), f"{_describe(kernel)}_{len(names)}")
            over = "OVER_DRAWS" if kernel.over_draws else "OVER_ROWS"
            # Attention's neighbouring tiles share a head's keys; a product's, their rows.
            order = "COLUMN_MAJOR" if kernel.attention else "ROW_MAJOR"
            offsets = ", ".join(map(str, writer.offsets))
            rows, columns = kernel.tile
            entries.append(f"KERNEL({name}, {over}, {order}, {rows}, {columns}, {kernel.width}, {offsets})")
        table.append("    PHASE(" + ",\n          ".join(entries) + "),")
    functions = (
        f"static void {name}(const Step *step, const int64_t *at, Tile t) {{\n{b}\n}}" for b, name in names.items()
    )
    return Template((files(__package__) / "kernels" / "program.c.in").read_text()).substitute(
        instruction_set=instruction_set,
        kernels="\n\n".join(functions),
        phases="\n".join(table),
        limits=f"{MAX_ROWS}, {MAX_DRAWS}, {plan.logits.width}",
    )


def _describe(kernel: Kernel) -> str:
    return "_".join(dict.fromkeys(type(x.op).__name__.lower() for x in kernel.tensors))


class _KernelWriter:
    """Writes one kernel's body, and collects the offsets that this use of it passes as `at`."""

    def __init__(self, plan: Plan, kernel: Kernel) -> None:
        self._plan, self._kernel = plan, kernel
        self._rows, self._columns = kernel.tile
        self._stride = round_up(self._columns, GROUP)
        if kernel.width <= self._columns:
            self._n = str(kernel.width)
        else:
            self._n = "t.columns" if kernel.width % self._columns else str(self._columns)
        self._slots: dict[object, int] = {}
        self.offsets: list[int] = []

    def body(self) -> str:
        before, each_row = [], []
        for tensor in self._kernel.tensors:
            if is_tile_wide(tensor):
                before += [f"float {self._name(tensor)}[{self._rows}][{self._stride}];", self._over_tile(tensor)]
            elif isinstance(tensor.op, (*_WRITTEN_IN_PLACE, lower.WriteCache)):
                each_row.append(self._over_row(tensor))
                continue
            else:
                each_row += [f"float {self._name(tensor)}[{self._stride}];", self._over_row(tensor)]
            if tensor in self._plan.scratch:
                each_row.append(f"memcpy({self._stored(tensor)}, {self._slice(tensor)}, {self._n} * sizeof(float));")
        loop = "for (int row = t.row; row < t.row + t.rows; row++) {"
        return "\n".join(f"    {line}" for line in [*before, loop, *(f"    {line}" for line in each_row), "}"])

    def _over_tile(self, tensor: Tensor) -> str:
        out, x = f"{self._name(tensor)}[0], {self._stride}", tensor.inputs[0]
        match tensor.op:
            case lower.Matmul(matrix):
                return f"matmul({out}, {self._matrix(matrix)}, {self._buffer(x)}, t);"
            case lower.Attend(layer, sharing, scale):
                queries = f"{self._buffer(x)}, {round_up(x.width, GROUP)}"
                return f"attend({out}, step, {self._layer(layer)}, {queries}, {sharing}, {_float(scale)}, t);"
        raise TypeError(f"no kernel for {tensor.op}")

    def _over_row(self, tensor: Tensor) -> str:
        n, inputs = self._n, tensor.inputs
        out = self._stored(tensor) if isinstance(tensor.op, _WRITTEN_IN_PLACE) else self._name(tensor)
        match tensor.op:
            case lower.Lookup(table):
                return f"embed({out}, {self._matrix(table)}, step->rows[row].token);"
            case ops.Angles(frequencies, gain):
                listed = f"(const float[]){{{', '.join(map(_float, frequencies))}}}"
                return f"angles({out}, {listed}, {_float(gain)}, step->rows[row].position, {n});"
            case lower.Select():
                return f"memcpy({out}, {self._row(inputs[0], 'step->draws[row].row')}, {n} * sizeof(float));"
        x = self._slice(inputs[0])
        match tensor.op:
            case ops.Add() | ops.Multiply() | ops.Silu() | lower.Quantize() | lower.Pad():
                return f"{type(tensor.op).__name__.lower()}({out}, {', '.join(map(self._slice, inputs))}, {n});"
            case ops.Bias(vector):
                return f"add({out}, {x}, {self._weights(vector, 'float')} + t.column, {n});"
            case ops.RmsNorm(vector, epsilon):
                return f"rms_norm({out}, {x}, {self._weights(vector, 'float')}, {_float(epsilon)}, {n});"
            case ops.Rotate():
                return f"rotate({out}, {x}, {self._row(inputs[1])}, {inputs[1].width}, {n});"
            case lower.WriteCache(layer, values):
                return f"write_cache(step, {self._layer(layer)}, {int(values)}, row, {x}, t.column, {n});"
            case lower.Sample():
                return f"sample({out}, step, row, {x}, {n});"
        raise TypeError(f"no kernel for {tensor.op}")

    def _name(self, tensor: Tensor) -> str:
        return f"v{self._kernel.tensors.index(tensor)}"

    def _slice(self, tensor: Tensor) -> str:
        """This row's part of the tile, wherever it lies."""
        if tensor not in self._kernel.tensors:
            return self._stored(tensor)
        return f"{self._name(tensor)}[row - t.row]" if is_tile_wide(tensor) else self._name(tensor)

    def _stored(self, tensor: Tensor) -> str:
        if self._kernel.width <= self._columns:
            return self._row(tensor)
        return f"{self._row(tensor)} + t.column" + (" / GROUP" if isinstance(tensor.op, lower.Quantize) else "")

    def _row(self, tensor: Tensor, row: str = "row") -> str:
        stride = groups_of(tensor.width) * (1 if isinstance(tensor.op, lower.Quantize) else GROUP)
        return f"{self._buffer(tensor)} + {row} * {stride}"

    def _buffer(self, tensor: Tensor) -> str:
        element = "Group" if isinstance(tensor.op, lower.Quantize) else "float"
        return f"SCRATCH({element}, {self._slot(tensor, self._plan.scratch[tensor])})"

    def _weights(self, item: lower.Matrix | ops.Weight, element: str) -> str:
        return f"WEIGHTS({element}, {self._slot(item, self._plan.weights[item])})"

    def _matrix(self, matrix: lower.Matrix) -> str:
        return f"(Matrix){{{self._weights(matrix, 'uint8_t')}, {matrix.bits}, {matrix.panels}, {matrix.groups}}}"

    def _layer(self, layer: lower.CacheLayer) -> str:
        return f"(Layer){{at[{self._slot(layer, layer.offset)}], {self._plan.page_bytes}, {layer.head_size}}}"

    def _slot(self, thing: object, offset: int) -> int:
        if thing not in self._slots:
            self._slots[thing] = len(self.offsets)
            self.offsets.append(offset)
        return self._slots[thing]


def _float(value: float) -> str:
    return f"{value:.9e}f"
