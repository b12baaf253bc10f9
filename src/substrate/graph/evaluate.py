"""What a graph means, in NumPy and float32. Every back end is tested against this; nothing is served by it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.graph import ops

Floats = NDArray[np.float32]


def evaluate(graph: ops.Graph, read: Callable[[ops.Weight], Floats], tokens: Sequence[int]) -> Floats:
    """The logits, [tokens, vocabulary], of one whole sequence."""
    values: dict[ops.Tensor, Floats] = {}
    for tensor in ops.in_order(graph.logits):
        values[tensor] = _apply(tensor.op, [values[x] for x in tensor.inputs], read, tokens)
    return values[graph.logits]


def _apply(op: ops.Op, inputs: list[Floats], read: Callable[[ops.Weight], Floats], tokens: Sequence[int]) -> Floats:
    match op, inputs:
        case ops.Embed(table), []:
            y = read(table)[list(tokens)]
        case ops.Linear(matrix), [x]:
            y = x @ read(matrix).T
        case ops.Bias(vector), [x]:
            y = x + read(vector)
        case ops.RmsNorm(gain, epsilon), [x]:
            y = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon) * read(gain)
        case ops.Silu(), [x]:
            y = x * np.exp(-np.logaddexp(0, -x))
        case ops.Add(), [a, b]:
            y = a + b
        case ops.Multiply(), [a, b]:
            y = a * b
        case ops.Angles(frequencies, gain), []:
            turns = np.outer(np.arange(len(tokens), dtype=np.float32), np.array(frequencies, np.float32))
            y = np.hstack([np.cos(turns), np.sin(turns)]) * gain
        case ops.Rotate(), [x, by]:
            cos, sin = np.split(by[:, None, :], 2, axis=2)
            a, b = np.split(x.reshape(len(x), -1, by.shape[1]), 2, axis=2)
            y = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)
        case ops.Attention(head_size, scale), [queries, keys, values]:
            y = _attend(queries * scale, keys, values, head_size)
        case _:
            raise TypeError(f"{op} has no meaning for {len(inputs)} inputs")
    return np.asarray(y, np.float32)


def _attend(queries: Floats, keys: Floats, values: Floats, head_size: int) -> Floats:
    rows, kv_heads = len(queries), keys.shape[1] // head_size
    # [KV heads, query heads that share one, rows, head size]
    q, k, v = (x.reshape(rows, kv_heads, -1, head_size).transpose(1, 2, 0, 3) for x in (queries, keys, values))
    scores = np.where(np.tri(rows, dtype=bool), q @ k.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    mixed: Floats = weights @ v / weights.sum(axis=3, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)
