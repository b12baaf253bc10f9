"""Rounds a checkpoint's weights into the forms of compiler/cuda/kernels/matmul.py. The GPU does the arithmetic."""

from collections.abc import Callable

import torch

from substrate.compiler.cuda.formats import DEPTH, GROUP, code_bytes, code_of
from substrate.compiler.lower import Matrix, Stack
from substrate.compiler.plan import Packed
from substrate.graph.ops import Experts, Weight

# Some rows of a weight, from a first one on, as float32 on any device.
Read = Callable[[Weight, int, int], torch.Tensor]

SLAB = 2**23  # weights rounded at a time
_REFITS = 3


def pack(item: Packed, read: Read, out: torch.Tensor) -> None:
    """`out` is zeroed bytes."""
    if isinstance(item, Weight | Experts):
        weights = [item] if isinstance(item, Weight) else map(item.weight, range(item.count))
        values = torch.cat([read(weight, 0, weight.shape[0]).flatten() for weight in weights])
        out.view(torch.float32)[: len(values)] = values
    elif isinstance(item, Stack):
        for expert, part in enumerate(out.chunk(item.experts.count)):
            _pack_matrix(item.matrix(expert), read, part)
    else:
        assert isinstance(item, Matrix)
        _pack_matrix(item, read, out)


def _pack_matrix(matrix: Matrix, read: Read, out: torch.Tensor) -> None:
    outputs, inputs = matrix.weight.shape[0], matrix.weight.inputs
    codes, words = out[: code_bytes(matrix)].view(outputs, -1), out[code_bytes(matrix) :].view(torch.int32)
    for start in range(0, outputs, count := max(SLAB // inputs, 1)):
        own = slice(start, start + count)
        rows = torch.nn.functional.pad(read(matrix.weight, start, count).to(out.device), (0, -inputs % DEPTH))
        if matrix.bits == 16:
            codes[own] = rows.bfloat16().view(torch.uint8)
            continue
        codes[own], scales = _ROUNDINGS[code_of(matrix)](rows)
        words[: len(scales) * outputs].view(-1, outputs)[:, own] = scales


def round_to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes as bytes, [rows, inputs]; and scales as words, [1, rows]."""
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
    codes = (rows / scales).round().to(torch.int8).view(len(rows), -1, 2, GROUP // 2)
    return codes.transpose(2, 3).flatten(1).view(torch.uint8), scales.view(torch.int32).T


def round_to_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `round_to_int8`. 448 is the largest value of E4M3."""
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-20) / 448
    return (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales.view(torch.int32).T


def round_to_int4(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, [rows, inputs / 2]; and levels, [groups, rows]. The levels begin by spanning a group, and are then fitted
    by least squares to the codes that they give."""
    groups = rows.view(len(rows), -1, GROUP)

    def nearest(step: torch.Tensor, lowest: torch.Tensor) -> torch.Tensor:
        return ((groups - lowest) / step.clamp_min(1e-20)).round_().clamp_(0, 15)

    lowest = groups.amin(2, keepdim=True)
    step = (groups.amax(2, keepdim=True) - lowest) / 15
    for _ in range(_REFITS):
        centred = (codes := nearest(step, lowest)) - codes.mean(2, keepdim=True)
        step = (centred * groups).sum(2, keepdim=True) / centred.square().sum(2, keepdim=True).clamp_min(1e-6)
        lowest = (groups - codes * step).mean(2, keepdim=True)
    levels = torch.cat([step, lowest], 2).bfloat16()
    first, second, third, fourth = nearest(*levels.float().chunk(2, 2)).to(torch.uint8).chunk(4, 2)
    words = torch.stack([first | second << 4, third | fourth << 4], 3)
    return words.flatten(1), levels.view(torch.int32).squeeze(2).T


_ROUNDINGS = {"int8": round_to_int8, "fp8": round_to_fp8, "int4": round_to_int4}
