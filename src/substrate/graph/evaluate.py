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
    coordinates: NDArray[Any] | None = None  # [rows, axes]
    seen: NDArray[Any] | None = None  # the end of each row's image, or else its own


def evaluate(graph: ops.Graph, read: Read, given: Given, output: int = 0) -> Floats:
    values: dict[ops.Tensor, Floats] = {}
    for tensor in ops.in_order(graph.outputs):
        values[tensor] = np.asarray(value_of(tensor, [values[x] for x in tensor.inputs], read, given), np.float32)
    return values[graph.outputs[output]]


def value_of(tensor: ops.Tensor, inputs: list[NDArray[Any]], read: Read, given: Given) -> Any:
    return _apply(tensor.op, inputs, read, given) if inputs else _begin(tensor, read, given)


def _begin(tensor: ops.Tensor, read: Read, given: Given) -> Any:
    positions = np.arange(len(given.tokens) // tensor.row_stride)
    coordinates = np.tile(positions[:, None], len(ops.AXES)) if given.coordinates is None else given.coordinates
    match tensor.op:
        case ops.Embed(table, "grid"):
            side = math.isqrt(table.shape[0])
            down, across = (_stretching(coordinates[:, axis], side) for axis in (ops.HEIGHT, ops.WIDTH))
            return (down[:, :, None] * across[:, None]).reshape(len(down), -1) @ read(table)
        case ops.Embed(table, "height" | "width" as by):
            return read(table)[coordinates[:, ops.HEIGHT if by == "height" else ops.WIDTH]]
        case ops.Embed(table, by, offset):
            second = positions >= given.second_segment
            index = {"token": given.tokens, "position": positions, "segment": second, "nothing": 0 * positions}[by]
            return read(table)[np.asarray(index, int) + offset]
        case ops.Features(first):
            return np.asarray(given.features)[:, first : first + tensor.width]
        case ops.Pixels(scales, shifts):
            by_channel = np.asarray(given.features).reshape(-1, len(scales))
            return (by_channel * scales + shifts).reshape(-1, tensor.width)
        case ops.Angles(frequencies, gain, after_memory, longrope_threshold, long_frequencies, axes):
            frequencies = long_frequencies if 0 < longrope_threshold < len(positions) else frequencies
            positions += len(next(iter(given.memories.values()))[0]) if after_memory else 0
            places = coordinates[:, list(axes)] if axes else positions[:, None]
            turns = places.astype(np.float32) * np.array(frequencies, np.float32)
            return np.hstack([np.cos(turns), np.sin(turns)]) * gain
    raise TypeError(f"{tensor.op} needs inputs")


def _apply(op: ops.Op, inputs: list[Floats], read: Read, given: Given) -> Any:
    match op, inputs:
        case ops.Overlay(token, first, _, adds), [x]:
            if given.features is None:
                return x
            return np.where(
                np.equal(given.tokens, token)[:, None], given.features[:, first:][:, : x.shape[1]] + adds * x, x
            )
        case ops.Linear(matrix), [x]:
            return x @ read(matrix).T
        case ops.Bias(vector), [x]:
            return x + read(vector)
        case ops.RmsNorm(gain, epsilon, plus_one), [x]:
            return (_rms_norm(x.reshape(-1, *gain.shape), epsilon) * (read(gain) + plus_one)).reshape(x.shape)
        case ops.PlainRmsNorm(size, epsilon), [x]:
            return _rms_norm(x.reshape(-1, size), epsilon).reshape(x.shape)
        case ops.Gain(vector), [x]:
            return x * read(vector)
        case ops.Standardize(means, gains), [x]:
            return (x - read(means)) * read(gains)
        case ops.LayerNorm(gain, bias, epsilon), [x]:
            centred = x - x.mean(axis=1, keepdims=True)
            return centred / np.sqrt(x.var(axis=1, keepdims=True) + epsilon) * read(gain) + (read(bias) if bias else 0)
        case ops.Normalize(), [x]:
            return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        case ops.Silu(sharpness), [x]:
            return x * _sigmoid(sharpness * x)
        case ops.Sigmoid(), [x]:
            return _sigmoid(x)
        case ops.SoftCap(limit), [x]:
            return limit * np.tanh(x / limit)
        case ops.Clamp(low, high, shift), [x]:
            return x.clip(low, high) + shift
        case ops.Clip(lowest, highest), [x]:
            return x.clip(read(lowest), read(highest))
        case ops.Gelu(by_tanh=True), [x]:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case ops.Gelu(), [x]:
            return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
        case ops.Tanh(), [x]:
            return np.tanh(x)
        case ops.Add(), [a, b]:
            return a + b
        case ops.Multiply() | ops.Gate(), [a, b]:
            return a * b
        case ops.Scale(factor), [x]:
            return x * factor
        case ops.Join(), [left, right]:
            return np.hstack([left, right])
        case ops.Slice(first, count), [x]:
            return x[:, first : first + count]
        case ops.Rotate(head_size, first), [x, by]:
            cos, sin = np.split(by[:, None, :], 2, axis=2)
            cuts = first, first + by.shape[1] // 2, first + by.shape[1]
            before, a, b, rest = np.split(x.reshape(len(x), -1, head_size), cuts, axis=2)
            return np.concatenate([before, a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)
        case ops.Attention(head_size, scale, mask, window, sinks, table, buckets), [queries, keys, values]:
            images = 0 if given.seen is None else given.seen[:, None]
            shared = {"all": len(keys), "earlier": 0, "segments": given.second_segment, "images": images}[mask]
            positions, far = np.arange(len(keys)), len(buckets) // 2
            biases = (
                read(table)[list(buckets)].T[:, (positions - positions[:, None]).clip(-far, far) + far]
                if table
                else None
            )
            how = shared, window, mask == "all", read(sinks) if sinks else None, biases
            return _attend(queries * scale, keys, values, head_size, *how)
        case ops.DeltaRule(), [x, fades, strengths]:
            return _follow_delta_rule(op, x, fades, strengths, read)
        case ops.Route(chosen, normalized, gains_of), [scores]:
            experts = np.argsort(-scores, axis=1, kind="stable")[:, :chosen]
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            best = np.take_along_axis(odds, experts, axis=1)
            weights = best / (best if normalized else odds).sum(axis=1, keepdims=True)
            return np.hstack([experts, weights * read(gains_of)[experts] if gains_of else weights])
        case ops.Dispatch(), [x, routes]:
            return np.repeat(x, routes.shape[1] // 2, axis=0)
        case ops.ExpertLinear(stack, biases), [x, routes]:
            owners, y = np.hsplit(routes, 2)[0].ravel(), np.empty((len(x), stack.shape[0]))
            for expert in np.unique(owners):
                y[owners == expert] = x[owners == expert] @ read(stack.weight(int(expert))).T
                y[owners == expert] += read(biases.weight(int(expert))) if biases else 0
            return y
        case ops.Combine(), [x, routes]:
            return np.einsum("rc,rcw->rw", np.hsplit(routes, 2)[1], x.reshape(len(routes), -1, x.shape[1]))
        case ops.StoreCrossKV(memory), [keys, values]:
            given.memories[memory] = keys, values
            return keys
        case ops.CrossAttention(memory, scale, causal), [queries, *own]:
            keys, values = (np.vstack([left, *own[i : i + 1]]) for i, left in enumerate(given.memories[memory]))
            shared = len(given.memories[memory][0] if causal else keys)
            return _attend(queries * scale, keys, values, memory.head_size, shared)
        case ops.Window(size, averaged=True), [x]:
            return x.reshape(-1, size, x.shape[1]).mean(axis=1)
        case ops.Window(size, stride, before), [x]:
            padded = np.pad(x, [(before, size), (0, 0)])
            return np.hstack([padded[i : i + len(x) : stride] for i in range(size)])
        case ops.Pool(mode), [x]:
            return _pool(x, mode)[None]
    raise TypeError(f"{op} has no meaning for {len(inputs)} inputs")


def _attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    head_size: int,
    shared: Any,
    window: int = 0,
    to_both_sides: bool = False,
    sinks: Floats | None = None,
    biases: Floats | None = None,
) -> Floats:
    """All queries see the first `shared` keys. Of the others, which end with the queries' own, each sees no later."""
    visible = np.tri(len(queries), len(keys), len(keys) - len(queries), bool) | (np.arange(len(keys)) < shared)
    if window:
        visible &= ~np.tri(len(queries), len(keys), -window, bool)
        visible &= np.tri(len(queries), len(keys), window - 1, bool) | (not to_both_sides)
    kv_heads = keys.shape[1] // head_size
    # [KV heads, query heads that share one, rows, head size]
    q, k, v = (x.reshape(len(x), kv_heads, -1, head_size).transpose(1, 2, 0, 3) for x in (queries, keys, values))
    scores = np.where(visible, q @ k.swapaxes(2, 3) + (0 if biases is None else biases[:, None]), -np.inf)
    weights = np.exp(scores - (peaks := scores.max(axis=3, keepdims=True)))
    sunk = 0 if sinks is None else np.exp(np.minimum(sinks.reshape(kv_heads, -1, 1, 1) - peaks, 80))
    mixed: Floats = weights @ v / (weights.sum(axis=3, keepdims=True) + sunk)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


def _follow_delta_rule(rule: ops.DeltaRule, x: Floats, fades: Floats, strengths: Floats, read: Read) -> Any:
    taps = read(rule.taps).T
    padded = np.pad(x, [(len(taps) - 1, 0), (0, 0)])
    x = np.sum([tap * padded[index : index + len(x)] for index, tap in enumerate(taps)], axis=0)
    *both, values = np.split(x * _sigmoid(x), np.array([1, 2]) * rule.key_heads * rule.key_size, axis=1)
    heads = (each.reshape(len(x), -1, rule.key_size).repeat(rule.heads // rule.key_heads, axis=1) for each in both)
    queries, keys = (each / np.sqrt(np.square(each).sum(axis=2, keepdims=True) + 1e-6) for each in heads)
    kept = np.exp(-np.exp(read(rule.log_rates)) * np.logaddexp(0, fades + read(rule.fade_biases)))
    state, outputs = np.zeros((rule.heads, rule.key_size, rule.value_size), x.dtype), []
    for row, value in enumerate(values.reshape(len(x), rule.heads, 1, -1)):
        state *= kept[row, :, None, None]
        change = (value - keys[row, :, None] @ state) * _sigmoid(strengths[row, :, None, None])
        state += keys[row, :, :, None] * change
        outputs.append((queries[row, :, None] @ state).ravel() / math.sqrt(rule.key_size))
    return outputs


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _rms_norm(x: Floats, epsilon: float) -> Any:
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon)


def _stretching(coordinates: NDArray[Any], side: int) -> Any:
    """[rows, side]: each row's shares of the two entries that it lies between."""
    places = coordinates * (side - 1) / max(coordinates.max(), 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(side)), 0)


def _pool(x: Floats, mode: ops.Pooling) -> Any:
    return {
        "first": x[0],
        "last": x[-1],
        "mean": x.mean(axis=0),
        "mean_sqrt": x.sum(axis=0) / math.sqrt(len(x)),
        "weighted_mean": np.average(x, axis=0, weights=np.arange(len(x)) + 1),
        "max": x.max(axis=0),
    }[mode]
