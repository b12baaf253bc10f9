"""Finds the tensors that make up each quantised weight, checks that they fit together, and decodes rows from them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.models.quantized import codes
from substrate.models.quantized.schemes import WHOLE, Scheme, schemes_of
from substrate.models.stored import FLOAT_TYPES, Stored

# These say how to round activations and the KV cache, which we do in our own formats.
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
_OF_WEIGHTS = re.compile(
    r"(\.weight|_proj)_(scales?|scale_inv|scale_2|global_scale|zero_point|g_idx|shape)$"
    r"|\.(qzeros|scales|g_idx)$|pre_quant_scale$"
)
_CODE_TYPES = {"fp8": "F8_E4M3", "fp4": "U8", "int": "I8", "packed": "I32", "gptq": "I32", "awq": "I32"}
_INDEX_TYPES = ("I32", "I64")
_Rows = Callable[[tuple[int, ...], codes.Indices], NDArray[np.float32]]  # given an expert, if any, and rows


def dequantized(owner: str, settings: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The same tensors, but that the parts of each quantised weight have become one tensor of floats."""
    schemes = schemes_of(owner, settings)
    rest = {name: tensor for name, tensor in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    weights: dict[str, Stored] = {}
    try:
        for name in tensors:
            if weight := _weight_coded_in(name, tensors):
                if weight in weights or (weight != name and weight in tensors):
                    raise _MisfitError(f"it holds {weight} twice, once as {name}")
                parts, matrix = _fitted(schemes, name, weight, tensors)
                weights[weight] = Stored(matrix.shape, "F32", matrix.read)
                for part in parts.used:
                    rest.pop(part, None)
        for name in rest:
            module, _, last = name.rpartition(".")
            if _OF_WEIGHTS.search(name) or (f"{module}.weight" in weights and last != "bias"):
                raise _MisfitError(f"{name} has no place: its weight is missing, or is in an unsupported format")
    except _MisfitError as error:
        raise SetupError(f"{owner}: {error}; fetch it again, or name the bf16 original") from None
    return rest | weights


def _weight_coded_in(name: str, tensors: Mapping[str, Stored]) -> str | None:
    if name.endswith(".qweight"):
        return name.removesuffix("qweight") + "weight"
    if not (found := re.fullmatch(r"(.+(?:\.weight|_proj))(_packed|_blocks)?", name)):
        return None
    scaled = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    return found[1] if found[2] or scaled or tensors[name].dtype not in (*FLOAT_TYPES, "F64") else None


class _MisfitError(Exception):
    pass


class _Parts:
    """The tensors of one weight, as one scheme would have them. Each is checked as it is taken."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.tensors = tensors
        self.used: list[str] = []

    def take(self, name: str, types: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Stored:
        """The libraries differ in how many last axes of length 1 they keep, so those are ignored."""
        if not (part := self.tensors.get(name)):
            raise _MisfitError(f"tensor {name} is missing")
        if part.dtype not in types:
            raise _MisfitError(f"{name} is {part.dtype}; its quantisation implies {' or '.join(types)}")
        if shape is None:
            shape = part.shape
        elif _trimmed(part.shape) != _trimmed(shape):
            raise _MisfitError(f"{name} has shape {part.shape}; its quantisation implies {shape}")
        self.used.append(name)
        return _reshaped(part, shape)

    def has(self, name: str) -> bool:
        return name in self.tensors


@dataclass(frozen=True, slots=True)
class _Matrix:
    shape: tuple[int, ...]  # [outputs, inputs], after an axis of experts if it holds them all
    bits: int
    block: tuple[int, int]
    values: _Rows  # [rows, inputs], of the codes
    scales: _Rows  # [rows, groups]
    zeros: _Rows | None = None  # [rows, groups], or [1, 1]
    order: Stored | None = None  # [inputs], the group of each
    input_scales: Stored | None = None  # [inputs]

    def read(self, index: Any) -> NDArray[np.float32]:
        if len(self.shape) == 2:
            return self._rows((), index)
        if isinstance(index, tuple):
            return self._rows(index[:1], index[1])
        experts = np.arange(self.shape[0])[index]
        values = np.empty((len(experts), *self.shape[1:]), np.float32)
        for place, expert in enumerate(experts):
            values[place] = self._rows((expert,), ...)
        return values

    def _rows(self, expert: tuple[int, ...], index: Any) -> NDArray[np.float32]:
        def spread(groups: NDArray[np.float32]) -> NDArray[np.float32]:
            if groups.shape[1] == 1:
                return groups
            if self.order:
                return groups.take(self.order.read(...), axis=1)
            return groups.repeat(self.block[1], axis=1)[:, : self.shape[-1]]

        rows = np.arange(self.shape[-2])[index]
        with np.errstate(all="ignore"):  # whoever reads the weights reports those that are not finite
            values = np.ascontiguousarray(self.values(expert, rows))
            if self.zeros:
                values -= spread(self.zeros(expert, rows))
            values *= spread(self.scales(expert, rows))
            if self.input_scales:
                values *= self.input_scales.floats()
        return values


def _fitted(schemes: list[Scheme], name: str, weight: str, tensors: Mapping[str, Stored]) -> tuple[_Parts, _Matrix]:
    """A weight's scheme is the one that its tensors fit. The config's patterns of module names are not used, since
    they need the model's classes, and a regular expression from a download might never finish."""
    fits, misfits = [], []
    for scheme in schemes:
        parts = _Parts(tensors)
        try:
            build = _transposed if scheme.kind in ("gptq", "awq") else _upright
            fits.append((parts, build(scheme, parts, name, weight)))
        except _MisfitError as error:
            misfits.append((len(parts.used), error))
    if not schemes:
        raise _MisfitError(f"{name} is quantised, but the config quantises no weights")
    if not fits:
        raise max(misfits, key=lambda misfit: misfit[0])[1]  # the scheme that came closest tells most
    if len({(matrix.shape, matrix.bits, matrix.block) for _, matrix in fits}) > 1:
        raise _MisfitError(f"{name} fits more than one of the config's ways of quantising")
    return fits[0]


def _transposed(scheme: Scheme, parts: _Parts, name: str, weight: str) -> _Matrix:
    """GPTQ and AWQ have a column for each output. GPTQ packs the codes of a column, and AWQ those of a row."""
    module, bits, awq = weight.removesuffix(".weight"), scheme.bits, scheme.kind == "awq"
    words = parts.take(name, ("I32",))
    if len(words.shape) != 2 or not all(words.shape) or not (awq or words.shape[0] * 32 % bits == 0):
        raise _MisfitError(f"{name} has shape {words.shape}, which is not that of a matrix of {bits}-bit codes")
    shape = (words.shape[1] * 8, words.shape[0]) if awq else (words.shape[1], words.shape[0] * 32 // bits)
    block, (_, groups) = _blocks(scheme, shape)
    scales = parts.take(f"{module}.scales", scheme.scale_types, (groups, shape[0]))
    zeros = None
    if scheme.needs_zeros or parts.has(f"{module}.qzeros"):
        zeros = parts.take(f"{module}.qzeros", ("I32",), (groups, codes.words_for(shape[0], bits)))

    def read_codes(_: object, rows: codes.Indices) -> NDArray[np.float32]:
        return codes.awq(words.read(...), rows) if awq else codes.unpacked(words.read(...)[:, rows].T, shape[1], bits)

    def read_zeros(_: object, rows: codes.Indices) -> NDArray[np.float32]:
        if not zeros:
            return np.full((1, 1), 2 ** (bits - 1), np.float32)
        stored = zeros.read(...)
        return codes.awq(stored, rows) if awq else codes.gptq_zeros(stored, rows, bits, scheme.zeros_less_one)

    def read_scales(_: object, rows: codes.Indices) -> NDArray[np.float32]:
        return codes.floats(scales.read(...).T[rows], scales.dtype)

    order = _order(scheme, parts, f"{module}.g_idx", shape[1], groups)
    return _Matrix(shape, bits, block, read_codes, read_scales, read_zeros, order)


def _upright(scheme: Scheme, parts: _Parts, name: str, weight: str) -> _Matrix:
    """The other formats have a row for each output, and name the parts after the weight."""
    shape, read_codes, padded = _upright_codes(scheme, parts, name, weight)
    experts, (block, grid) = shape[:-2], _blocks(scheme, shape)
    names = [weight + suffix for suffix in ("_scale", "_scale_inv", "_scales")]
    scales_name = next(filter(parts.has, names), names[2 if name.endswith("_blocks") else 0])
    given = parts.tensors[scales_name].shape if parts.has(scales_name) else ()
    if experts and scheme.block[0] == WHOLE and given == (*experts, 2, 1) and shape[1] % 2 == 0:
        block, grid = (shape[1] // 2, shape[2]), (2, 1)  # an expert's gate and up each have a scale
    spaced = not experts and given == (grid[0], 1, grid[1], 1)  # ModelOpt keeps the axes that it reduced
    scales = parts.take(scales_name, scheme.scale_types, given if spaced else (*experts, *grid))
    scales = _reshaped(scales, (*experts, *grid))

    # ModelOpt multiplies NVFP4's scales by a second one, and compressed-tensors divides them by its inverse.
    divides, second = name.endswith("_packed"), None
    if scheme.global_scale:
        second = parts.take(weight + ("_global_scale" if divides else "_scale_2"), FLOAT_TYPES, experts)

    def read_scales(expert: tuple[int, ...], rows: codes.Indices) -> NDArray[np.float32]:
        values = codes.floats(scales.read((*expert, rows // block[0])), scales.dtype)
        if second:
            (np.divide if divides else np.multiply)(values, second.floats()[expert], out=values)
        return values

    zeros = _upright_zeros(scheme, parts, f"{weight}_zero_point", scales.shape, block[0], padded)
    order = _order(scheme, parts, f"{weight}_g_idx", shape[-1], grid[1])
    smoothing = weight.removesuffix("weight") + "pre_quant_scale"  # ModelOpt multiplies the inputs by it
    input_scales = parts.take(smoothing, FLOAT_TYPES, shape[-1:]) if parts.has(smoothing) else None
    return _Matrix(shape, scheme.bits, block, read_codes, read_scales, zeros, order, input_scales)


def _upright_codes(scheme: Scheme, parts: _Parts, name: str, weight: str) -> tuple[tuple[int, ...], _Rows, bool]:
    """The weight's shape, its codes, and whether their words are padded, as early compressed-tensors has them."""
    stored, bits = parts.take(name, (_CODE_TYPES[scheme.kind],)), scheme.bits
    if name.endswith("_blocks") and len(stored.shape) > 2 and stored.shape[-1] == 16:
        stored = _reshaped(stored, (*stored.shape[:-2], stored.shape[-2] * 16))
    if len(shape := stored.shape) not in (2, 3) or not all(shape):
        raise _MisfitError(f"{name} has shape {shape}, which is not that of a matrix")
    if scheme.kind == "fp4":
        return (*shape[:-1], shape[-1] * 2), lambda expert, rows: codes.fp4(stored.read((*expert, rows))), False
    if scheme.kind != "packed":
        return shape, lambda expert, rows: codes.floats(stored.read((*expert, rows)), stored.dtype), False
    whole = tuple(parts.take(f"{weight}_shape", _INDEX_TYPES, (len(shape),)).read(...).tolist())
    padded = shape[-1] != codes.words_for(whole[-1], bits)
    if shape != (*whole[:-1], codes.words_for(whole[-1], bits, padded)):
        raise _MisfitError(f"{name} has shape {shape}, which is not that of {whole} codes of {bits} bits")
    return whole, lambda expert, rows: codes.unpacked(stored.read((*expert, rows)), whole[-1], bits, padded), padded


def _upright_zeros(
    scheme: Scheme, parts: _Parts, name: str, grid: tuple[int, ...], block_rows: int, padded: bool
) -> _Rows | None:
    """Codes and zero points that are packed have half their range added, so that none is negative."""
    half = np.full((1, 1), 2 ** (scheme.bits - 1) if scheme.kind == "packed" else 0, np.float32)
    if not scheme.needs_zeros and not parts.has(name):
        return (lambda expert, rows: half) if half.any() else None
    if scheme.kind == "packed" and parts.has(name) and parts.tensors[name].dtype == "I32":
        words = parts.take(name, ("I32",), (*grid[:-2], codes.words_for(grid[-2], scheme.bits, padded), grid[-1]))
        return lambda expert, rows: codes.picked(words.read(expert), rows // block_rows, scheme.bits, padded)
    zeros = parts.take(name, ("I8", "F8_E4M3", *FLOAT_TYPES), grid)
    return lambda expert, rows: codes.floats(zeros.read((*expert, rows // block_rows)), zeros.dtype) + half


def _order(scheme: Scheme, parts: _Parts, name: str, inputs: int, groups: int) -> Stored | None:
    """None if the groups are runs of columns. compressed-tensors leaves all at -1 until it has chosen an order."""
    if not scheme.needs_order and not parts.has(name):
        return None
    order = parts.take(name, _INDEX_TYPES, (inputs,))
    values = order.read(...)
    if name.endswith("_g_idx") and (values == -1).all():
        return None
    if values.min() < 0 or values.max() >= groups:
        raise _MisfitError(f"{name} names groups outside 0 to {groups - 1}")
    return order


def _blocks(scheme: Scheme, shape: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size of a block in this matrix, and how many there are down and across. The last may be cut short."""
    rows, columns = (n if side == WHOLE else min(side, n) for side, n in zip(scheme.block, shape[-2:], strict=True))
    return (rows, columns), (-(-shape[-2] // rows), -(-shape[-1] // columns))


def _reshaped(part: Stored, shape: tuple[int, ...]) -> Stored:
    """A part is a mapping of its file, so to read all of it and then pick rows touches only those rows."""
    return replace(part, shape=shape, read=lambda rows: part.read(...).reshape(shape)[rows])


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape
