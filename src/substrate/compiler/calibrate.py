"""Finds the factors that smooth each product's input, by running the model on a short text.

A few channels of a model's activations are far larger than the rest. Rotating a group spreads both sides' rounding
errors evenly over its channels, so a weight's error would meet those at full size. Each channel is therefore multiplied
by a factor, and its weights are divided by it. The product is unchanged, and its error is least when both sides are as
large as each other in every channel.
"""

from collections.abc import Callable, Collection, Sequence
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from substrate.compiler.limits import Limits
from substrate.compiler.lower import Smoothing
from substrate.compiler.quantize import Floats
from substrate.core.errors import SubstrateError
from substrate.core.progress import Progress
from substrate.graph import ops
from substrate.graph.evaluate import Given, value_of
from substrate.models.tensors import Tensors

Doubles = NDArray[np.float64]

_TOKENS = 256
_SLAB = 2**19
_FLOOR = 0.25  # of the median channel's squares, added to all: one that is quiet in this text may be loud in another
_STEPS = 4  # between two powers of two. Machines differ in a sum's last bits, and must find the same factors.


def sample_for(encode: Callable[[str], list[int]], limits: Limits) -> list[int]:
    """Model-written prose, code and figures. It keeps the tokens that open and close a text, which are special to a
    model."""
    text = (files(__package__) / "calibration.txt").read_text(encoding="utf-8")
    try:
        ids = encode(text)
    except SubstrateError:  # as with a small alphabet that has no token for the unknown
        ids = list(range(_TOKENS))
    *tokens, last = [token for token in ids if token < limits.tokens] or [0]
    return [*tokens[: min(_TOKENS, limits.context) - 1], last]


def calibrate(
    graph: ops.Graph, smoothings: Collection[Smoothing], tensors: Tensors, sample: Sequence[int], progress: Progress
) -> dict[Smoothing, Floats]:
    if not smoothings:
        return {}
    squares = _measure(graph, tensors, sample, progress)
    return {
        each: factors_for(squares[each.weights[0]][0], np.sum([squares[x][1] for x in each.weights], axis=0))
        for each in smoothings
    }


def factors_for(inputs: Doubles, weights: Doubles) -> Floats:
    """From each channel's sum of squares on the two sides."""
    inputs, weights = (x + _FLOOR * np.median(x) + 1e-4 * x.mean() + 1e-60 for x in (inputs, weights))
    exponents = np.nan_to_num(np.log2(weights / inputs) / 4, posinf=0, neginf=0)
    return np.asarray(np.exp2(np.rint((exponents - np.median(exponents)) * _STEPS) / _STEPS), np.float32)


def _measure(
    graph: ops.Graph, tensors: Tensors, sample: Sequence[int], progress: Progress
) -> dict[ops.Weight, tuple[Doubles, Doubles]]:
    """For each product, the sums of squares of its inputs' channels and of its weights', which are read in slabs."""
    ordered, given = ops.in_order(graph.outputs), Given(sample)
    last_reader = {x: tensor for tensor in ordered for x in tensor.inputs}
    needed = set(ops.in_order(x.inputs[0] for x in ordered if isinstance(x.op, ops.Linear)))  # as the logits are not
    values: dict[ops.Tensor, Doubles] = {}
    squares = {}
    for done, tensor in enumerate(ordered):
        progress("calibrating", done / len(ordered))
        match tensor.op:
            case ops.Embed(table, "token"):
                distinct, places = np.unique(sample, return_inverse=True)
                y = np.vstack([tensors.read(table, token, 1) for token in distinct.tolist()])[places]
            case ops.Linear(weight):
                x, parts, columns = values[tensor.inputs[0]], [], np.zeros(weight.inputs)
                for slab in tensors.read_slabs(weight, max(_SLAB // weight.inputs, 1)):
                    wide = slab.astype(np.float64)
                    columns += np.einsum("ij,ij->j", wide, wide)
                    parts.append((x if tensor in needed else x[:0]) @ wide.T)
                y, squares[weight] = np.hstack(parts), (_typical_squares(x), columns)
            case _ if tensor not in needed:
                continue
            case _:
                with np.errstate(all="ignore"):
                    y = value_of(tensor, [values[x] for x in tensor.inputs], tensors.read, given)
        values[tensor] = np.asarray(y, np.float64)
        values = {each: value for each, value in values.items() if last_reader.get(each) is not tensor}
    progress("calibrating", 1)
    return squares


def _typical_squares(x: Doubles) -> Doubles:
    """Every row counts alike. A model's first token is often a thousand times as large as the others."""
    squares = np.square(x)
    return np.asarray((squares / (squares.sum(axis=1, keepdims=True) + 1e-60)).sum(axis=0))
