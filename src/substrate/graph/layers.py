"""The words that architectures are written in. A `name` is that of a module in the checkpoint."""

import math
from collections.abc import Sequence

from substrate.graph import ops
from substrate.graph.bounds import within_bounds
from substrate.graph.ops import PER_SEQUENCE, CrossKV, Experts, Graph, Pooling, Tensor, Weight


def decoder(logits: Tensor, context: int, hidden: Tensor | None = None, image_rows: int = 0) -> Graph:
    """`hidden` is for a head that drafts from it."""
    return within_bounds(Graph((logits, hidden) if hidden else (logits,), context, True, image_rows))


def encoder(*outputs: Tensor, context: int) -> Graph:
    return within_bounds(Graph(outputs, context, decodes=False))


def embed(name: str, vocabulary: int, width: int) -> Tensor:
    """Each row's token, looked up in a table."""
    return Tensor(ops.Embed(Weight(f"{name}.weight", (vocabulary, width))), (), width)


def add_positions(x: Tensor, name: str, count: int, first: int = 0) -> Tensor:
    """Adds to each row the table's entry for its position, counted from `first`."""
    return x + Tensor(
        ops.Embed(Weight(f"{name}.weight", (count, x.width)), "position", first), (), x.width, x.row_stride
    )


def add_segments(x: Tensor, name: str, count: int) -> Tensor:
    """Adds the table's entry 0 to the first text of a pair, and its entry 1, if it has one, to the second."""
    table = Weight(f"{name}.weight", (count, x.width))
    return x + Tensor(ops.Embed(table, "segment" if count > 1 else "nothing"), (), x.width)


def add_by_coordinates(x: Tensor, name: str, count: int, used: int) -> Tensor:
    """Adds the entry for each patch's column from one table of `count` entries, and that for its row from a second."""
    across, down = (Weight(name, (used, x.width), (axis * count, 2 * count), stored="stacked") for axis in (0, 1))
    return x + Tensor(ops.Embed(across, "width"), (), x.width) + Tensor(ops.Embed(down, "height"), (), x.width)


def add_stretched(x: Tensor, name: str, side: int) -> Tensor:
    """Adds a square table, which is interpolated so that its corners meet those of the image."""
    return x + Tensor(ops.Embed(Weight(f"{name}.weight", (side**2, x.width)), "grid"), (), x.width)


def features(width: int, first: int = 0, of: int | None = None) -> Tensor:
    """Rows of floats that come with the sequence; or, if those are `of` wide, some of their columns."""
    return Tensor(ops.Features(first, of or width), (), width)


def join(left: Tensor, right: Tensor) -> Tensor:
    return left.then(ops.Join(), right, width=left.width + right.width)


def columns(x: Tensor, first: int, count: int) -> Tensor:
    return x.then(ops.Slice(first, count), width=count)


def gain(x: Tensor, name: str, count: int = 1) -> Tensor:
    return x.then(ops.Gain(Weight(name, (count,))))


def standardize(x: Tensor, means: str, gains: str) -> Tensor:
    return x.then(ops.Standardize(Weight(means, (x.width,)), Weight(gains, (x.width,))))


def gated(x: Tensor, gates: Tensor) -> Tensor:
    """`gates` has one number for each row."""
    return x.then(ops.Gate(), gates)


def scale(x: Tensor, factor: float) -> Tensor:
    return x.then(ops.Scale(factor))


def pixels(count: int, means: Sequence[float], deviations: Sequence[float]) -> Tensor:
    """Rows of `count` pixels that come with the sequence as bytes, with each channel standardised."""
    shifts = tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))
    return Tensor(ops.Pixels(tuple(1 / deviation for deviation in deviations), shifts), (), count * len(means))


def overlay(x: Tensor, token: int, part: int = 0, parts: int = 1) -> Tensor:
    """If floats come with the sequence, they take the place of the rows that hold `token`. They may be several rows
    side by side, and a later `part` of those is added instead."""
    return x.then(ops.Overlay(token, part * x.width, parts * x.width if parts > 1 else 0, adds=part > 0))


def linear(x: Tensor, name: str, width: int, bias: bool = False, *, precise: bool = False) -> Tensor:
    """A `precise` one keeps 16 bits, whatever the rest of the model has."""
    return _product(x, ops.Linear(Weight(f"{name}.weight", (width, x.width)), precise), name, bias)


def fused_linears(x: Tensor, name: str, *widths: int, bias: bool = False) -> list[Tensor]:
    """Several layers that the checkpoint stores as one."""
    parts = (Weight(f"{name}.weight", (n, x.width), (sum(widths[:i]), sum(widths))) for i, n in enumerate(widths))
    return [_product(x, ops.Linear(part), name, bias) for part in parts]


def paired_linears(x: Tensor, name: str, width: int, head_size: int, bias: bool = False) -> list[Tensor]:
    """Two layers that the checkpoint stores as one, with a head of each in turn."""
    runs = head_size, 2 * head_size
    parts = (Weight(f"{name}.weight", (width, x.width), (first, 2 * width), runs) for first in (0, head_size))
    return [_product(x, ops.Linear(part), name, bias) for part in parts]


def project(x: Tensor, name: str, width: int) -> Tensor:
    """By a matrix that is stored as [inputs, outputs], under this whole name."""
    return x.then(ops.Linear(Weight(name, (width, x.width), stored="transposed")), width=width)


def convolve(x: Tensor, name: str, width: int, places: tuple[int, ...]) -> Tensor:
    """A convolution, for rows that each hold the channels of all the places under its kernel."""
    return _product(x, ops.Linear(Weight(f"{name}.weight", (width, x.width // math.prod(places), *places))), name, True)


def _product(x: Tensor, op: ops.Linear, name: str, bias: bool) -> Tensor:
    y = x.then(op, width=op.matrix.shape[0])
    return y.then(ops.Bias(Weight(f"{name}.bias", (y.width,), op.matrix.part, op.matrix.runs))) if bias else y


def rms_norm(x: Tensor, name: str, epsilon: float, head_size: int | None = None, *, plus_one: bool = False) -> Tensor:
    """Of each row, or of each head in it. With `plus_one`, the checkpoint holds the gain less 1."""
    return x.then(ops.RmsNorm(Weight(f"{name}.weight", (head_size or x.width,)), epsilon, plus_one))


def plain_rms_norm(x: Tensor, epsilon: float, head_size: int | None = None) -> Tensor:
    """With no gain."""
    return x.then(ops.PlainRmsNorm(head_size or x.width, epsilon))


def layer_norm(x: Tensor, name: str, epsilon: float, bias: bool = True) -> Tensor:
    gains, biases = (Weight(f"{name}.{part}", (x.width,)) for part in ("weight", "bias"))
    return x.then(ops.LayerNorm(gains, biases if bias else None, epsilon))


def normalize(x: Tensor) -> Tensor:
    """Scales each row to a length of 1."""
    return x.then(ops.Normalize())


def silu(x: Tensor, sharpness: float = 1.0) -> Tensor:
    """x · sigmoid(`sharpness` · x)"""
    return x.then(ops.Silu(sharpness))


def sigmoid(x: Tensor) -> Tensor:
    return x.then(ops.Sigmoid())


def soft_cap(x: Tensor, limit: float | None) -> Tensor:
    """`limit` · tanh(x / `limit`)"""
    return x.then(ops.SoftCap(limit)) if limit else x


def clamp(x: Tensor, low: float, high: float, shift: float = 0.0) -> Tensor:
    return x.then(ops.Clamp(low, high, shift))


def relu(x: Tensor) -> Tensor:
    return clamp(x, 0.0, 3e38)


def clip(x: Tensor, name: str) -> Tensor:
    """Between the checkpoint's NAME_min and NAME_max."""
    return x.then(ops.Clip(*(Weight(f"{name}_{end}", (1,), stored="limit") for end in ("min", "max"))))


def gelu(x: Tensor, variant: str = "gelu") -> Tensor:
    """transformers' other names for it all mean the approximation by tanh."""
    return x.then(ops.Gelu(by_tanh=variant != "gelu"))


def tanh(x: Tensor) -> Tensor:
    return x.then(ops.Tanh())


def angles(
    frequencies: Sequence[float], gain: float = 1.0, *, after_memory: bool = False, axes: Sequence[int] = ()
) -> Tensor:
    """The cosines, then the sines, of each row's position times each frequency.

    Positions `after_memory` go on from where the sequence that filled the memory ended. With `axes`, each
    frequency takes one of the row's coordinates.
    """
    return Tensor(ops.Angles(tuple(frequencies), gain, after_memory, axes=tuple(axes)), (), 2 * len(frequencies))


def angles_by_length(short: Sequence[float], long: Sequence[float], gain: float, longrope_threshold: int) -> Tensor:
    """A sequence takes the `long` frequencies, for all of its rows, once it has more than `longrope_threshold`."""
    return Tensor(ops.Angles(tuple(short), gain, False, longrope_threshold, tuple(long)), (), 2 * len(short))


def rotate(x: Tensor, by: Tensor, head_size: int, first: int = 0) -> Tensor:
    """RoPE, on as many of each head's values from `first` on as `by` has. Value i of their first half turns with value
    i of their second."""
    if x.width % head_size or first + by.width > head_size:
        raise ValueError(f"width {x.width} is not a whole number of heads of {head_size}, with {by.width} to turn")
    return x.then(ops.Rotate(head_size, first), by)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    head_size: int,
    mask: ops.AttentionMask,
    window: int = 0,
    scale: float | None = None,
    sinks: str | None = None,
    biases: ops.DistanceBiases | None = None,
) -> Tensor:
    """Attention within each sequence. With fewer key heads, neighbouring query heads share one.

    A row may see only a `window` of positions to each side, its own included. Layers that are given the
    same keys and values share their place in the cache.
    """
    if keys.width != values.width or keys.width % head_size or queries.width % keys.width:
        raise ValueError(f"queries of width {queries.width} cannot share keys of width {keys.width}")
    scores = Weight(sinks, (queries.width // head_size,)) if sinks else None
    if biases and queries.width != keys.width:
        raise ValueError("heads with biases for distance cannot share keys")
    table, buckets = (biases.table, biases.buckets) if biases else (None, ())
    op = ops.Attention(head_size, scale or head_size**-0.5, mask, window, scores, table, buckets)
    return queries.then(op, keys, values)


def delta_rule(
    x: Tensor, fades: Tensor, strengths: Tensor, name: str, key_heads: int, key_size: int, taps: int
) -> Tensor:
    """Gated DeltaNet. `x` has queries, keys and values, which first go through a convolution over so many rows and a
    SiLU. Each head of values has a state, and a column of `fades` and of `strengths`."""
    heads, width = fades.width, x.width - 2 * key_heads * key_size
    if heads % key_heads:
        raise ValueError(f"{heads} heads of values cannot share {key_heads} of keys")
    gates = Weight(f"{name}.A_log", (heads,)), Weight(f"{name}.dt_bias", (heads,))
    rule = ops.DeltaRule(
        Weight(f"{name}.conv1d.weight", (x.width, 1, taps)), *gates, key_heads, key_size, width // heads
    )
    return x.then(rule, fades, strengths, width=width)


def route(scores: Tensor, chosen: int, normalized: bool, gains: str | None = None) -> Tensor:
    """Each row's best experts. Their weights are a softmax over all experts or, if `normalized`, over those alone."""
    if chosen > scores.width:
        raise ValueError(f"a token cannot choose {chosen} of {scores.width} experts")
    return scores.then(
        ops.Route(chosen, normalized, Weight(gains, (scores.width,)) if gains else None), width=2 * chosen
    )


def dispatch(x: Tensor, routes: Tensor) -> Tensor:
    """A copy of each row for each of its experts."""
    return Tensor(ops.Dispatch(), (x, routes), x.width, x.row_stride, routes.width // 2)


def expert_linear(copies: Tensor, routes: Tensor, name: str, module: str, width: int, bias: bool = False) -> Tensor:
    """Each copy goes through the `module` of its own expert."""
    experts = Experts(name, routes.inputs[0].width, module, (width, copies.width))
    biases = Experts(name, experts.count, module, (width,)) if bias else None
    return copies.then(ops.ExpertLinear(experts, biases), routes, width=width)


def combine(copies: Tensor, routes: Tensor) -> Tensor:
    """The weighted sum of each row's copies."""
    return Tensor(ops.Combine(), (copies, routes), copies.width, copies.row_stride)


def store_cross_kv(keys: Tensor, values: Tensor, memory: CrossKV) -> Tensor:
    """The encoder's half of cross-attention."""
    return keys.then(ops.StoreCrossKV(memory), values)


def cross_attend(
    queries: Tensor, memory: CrossKV, own: tuple[Tensor, Tensor] | None = None, causal: bool = True
) -> Tensor:
    """The decoder's half: every query attends to all of the memory, and to its `own` keys and values: if it is
    `causal`, to those that are not later. A partly filled memory has room for them."""
    return queries.then(ops.CrossAttention(memory, memory.head_size**-0.5, causal), *own or ())


def window(x: Tensor, size: int, stride: int = 1, before: int = 0) -> Tensor:
    """Row i holds `size` rows side by side, from row `stride` × i - `before` on. Past the sequence's ends are zeros."""
    return Tensor(ops.Window(size, stride, before), (x,), size * x.width, x.row_stride * stride)


def average(x: Tensor, size: int) -> Tensor:
    """One row for each `size`, which is their mean."""
    return Tensor(ops.Window(size, size, 0, averaged=True), (x,), x.width, x.row_stride * size)


def pool(x: Tensor, mode: Pooling) -> Tensor:
    """One row for each sequence."""
    return Tensor(ops.Pool(mode), (x,), x.width, PER_SEQUENCE)
