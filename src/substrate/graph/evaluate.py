"""What a graph means, in NumPy and float32. Every back end is tested against this; nothing is served by it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.graph import ops

Floats = NDArray[np.float32]
Read = Callable[[ops.Weight], Floats]


@dataclass(frozen=True)
class Given:
    """One whole sequence."""

    tokens: Sequence[int]
    features: NDArray[Any] | None = None
    second_segment: int = 2**31
    memories: dict[ops.CrossKV, tuple[Floats, Floats]] = field(default_factory=dict)  # an encoder fills it


def evaluate(graph: ops.Graph, read: Read, given: Given) -> Floats:
    """The graph's first output."""
    values: dict[ops.Tensor, Floats] = {}
    for tensor in ops.in_order(graph.outputs):
        values[tensor] = np.asarray(value_of(tensor, [values[x] for x in tensor.inputs], read, given), np.float32)
    return values[graph.outputs[0]]


def value_of(tensor: ops.Tensor, inputs: list[NDArray[Any]], read: Read, given: Given) -> Any:
    return _apply(tensor.op, inputs, read, given) if inputs else _begin(tensor, read, given)


def _begin(tensor: ops.Tensor, read: Read, given: Given) -> Any:
    positions = np.arange(len(given.tokens) // tensor.row_stride)
    match tensor.op:
        case ops.Embed(table, by, offset):
            second = positions >= given.second_segment
            index = {"token": given.tokens, "position": positions, "segment": second, "nothing": 0 * positions}[by]
            return read(table)[np.asarray(index, int) + offset]
        case ops.Features(first):
            return np.asarray(given.features)[:, first : first + tensor.width]
        case ops.Pixels(scales, shifts):
            by_channel = np.asarray(given.features).reshape(-1, len(scales))
            return (by_channel * scales + shifts).reshape(-1, tensor.width)
        case ops.Angles(frequencies, gain, after_memory, longrope_threshold, long_frequencies):
            frequencies = long_frequencies if 0 < longrope_threshold < len(positions) else frequencies
            positions += len(next(iter(given.memories.values()))[0]) if after_memory else 0
            turns = np.outer(positions.astype(np.float32), np.array(frequencies, np.float32))
            return np.hstack([np.cos(turns), np.sin(turns)]) * gain
    raise TypeError(f"{tensor.op} needs inputs")


def _apply(op: ops.Op, inputs: list[Floats], read: Read, given: Given) -> Any:
    match op, inputs:
        case ops.Overlay(token), [x]:
            return x if given.features is None else np.where(np.equal(given.tokens, token)[:, None], given.features, x)
        case ops.Linear(matrix), [x]:
            return x @ read(matrix).T
        case ops.Bias(vector), [x]:
            return x + read(vector)
        case ops.RmsNorm(gain, epsilon, plus_one), [x]:
            heads = x.reshape(-1, *gain.shape)
            normed = heads / np.sqrt(np.mean(heads * heads, axis=1, keepdims=True) + epsilon)
            return (normed * (read(gain) + plus_one)).reshape(x.shape)
        case ops.LayerNorm(gain, bias, epsilon), [x]:
            centred = x - x.mean(axis=1, keepdims=True)
            return centred / np.sqrt(x.var(axis=1, keepdims=True) + epsilon) * read(gain) + read(bias)
        case ops.Normalize(), [x]:
            return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        case ops.Silu(), [x]:
            return x * np.exp(-np.logaddexp(0, -x))
        case ops.Gelu(by_tanh=True), [x]:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case ops.Gelu(), [x]:
            return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
        case ops.Tanh(), [x]:
            return np.tanh(x)
        case ops.Add(), [a, b]:
            return a + b
        case ops.Multiply(), [a, b]:
            return a * b
        case ops.Scale(factor), [x]:
            return x * factor
        case ops.Join(), [left, right]:
            return np.hstack([left, right])
        case ops.Rotate(head_size), [x, by]:
            cos, sin = np.split(by[:, None, :], 2, axis=2)
            a, b, rest = np.split(x.reshape(len(x), -1, head_size), [by.shape[1] // 2, by.shape[1]], axis=2)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)
        case ops.Attention(head_size, scale, mask, window), [queries, keys, values]:
            shared = {"all": len(keys), "earlier": 0, "segments": given.second_segment}[mask]
            return _attend(queries * scale, keys, values, head_size, shared, window)
        case ops.Route(chosen, normalized), [scores]:
            experts = np.argsort(-scores, axis=1, kind="stable")[:, :chosen]
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            best = np.take_along_axis(odds, experts, axis=1)
            return np.hstack([experts, best / (best if normalized else odds).sum(axis=1, keepdims=True)])
        case ops.Dispatch(), [x, routes]:
            return np.repeat(x, routes.shape[1] // 2, axis=0)
        case ops.ExpertLinear(stack), [x, routes]:
            owners, y = np.hsplit(routes, 2)[0].ravel(), np.empty((len(x), stack.shape[0]))
            for expert in np.unique(owners):
                y[owners == expert] = x[owners == expert] @ read(stack.weight(int(expert))).T
            return y
        case ops.Combine(), [x, routes]:
            return np.einsum("rc,rcw->rw", np.hsplit(routes, 2)[1], x.reshape(len(routes), -1, x.shape[1]))
        case ops.StoreCrossKV(memory), [keys, values]:
            given.memories[memory] = keys, values
            return keys
        case ops.CrossAttention(memory, scale), [queries, *own]:
            keys, values = (np.vstack([left, *own[i : i + 1]]) for i, left in enumerate(given.memories[memory]))
            return _attend(queries * scale, keys, values, memory.head_size, len(given.memories[memory][0]))
        case ops.Window(size, stride, before), [x]:
            padded = np.pad(x, [(before, size), (0, 0)])
            return np.hstack([padded[i : i + len(x) : stride] for i in range(size)])
        case ops.Pool(mode), [x]:
            return _pool(x, mode)[None]
    raise TypeError(f"{op} has no meaning for {len(inputs)} inputs")


def _attend(queries: Floats, keys: Floats, values: Floats, head_size: int, shared: int, window: int = 0) -> Floats:
    """All queries see the first `shared` keys. Of the others, which end with the queries' own, each sees no later."""
    visible = np.tri(len(queries), len(keys), len(keys) - len(queries), bool) | (np.arange(len(keys)) < shared)
    if window:
        visible &= ~np.tri(len(queries), len(keys), -window, bool)
    kv_heads = keys.shape[1] // head_size
    # [KV heads, query heads that share one, rows, head size]
    q, k, v = (x.reshape(len(x), kv_heads, -1, head_size).transpose(1, 2, 0, 3) for x in (queries, keys, values))
    scores = np.where(visible, q @ k.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    mixed: Floats = weights @ v / weights.sum(axis=3, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


def _pool(x: Floats, mode: ops.Pooling) -> Any:
    return {
        "first": x[0],
        "last": x[-1],
        "mean": x.mean(axis=0),
        "mean_sqrt": x.sum(axis=0) / math.sqrt(len(x)),
        "weighted_mean": np.average(x, axis=0, weights=np.arange(len(x)) + 1),
        "max": x.max(axis=0),
    }[mode]
