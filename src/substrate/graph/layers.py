"""The words that architectures are written in. A `name` is that of a module in the checkpoint."""

import math
from collections.abc import Sequence

from substrate.graph import ops
from substrate.graph.bounds import within_bounds
from substrate.graph.ops import PER_SEQUENCE, CrossKV, Experts, Graph, Pooling, Tensor, Weight


def decoder(logits: Tensor, context: int) -> Graph:
    return within_bounds(Graph((logits,), context, decodes=True))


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


def features(width: int, first: int = 0, of: int | None = None) -> Tensor:
    """Rows of floats that come with the sequence; or, if those are `of` wide, some of their columns."""
    return Tensor(ops.Features(first, of or width), (), width)


def join(left: Tensor, right: Tensor) -> Tensor:
    return left.then(ops.Join(), right, width=left.width + right.width)


def scale(x: Tensor, factor: float) -> Tensor:
    return x.then(ops.Scale(factor))


def pixels(count: int, means: Sequence[float], deviations: Sequence[float]) -> Tensor:
    """Rows of `count` pixels that come with the sequence as bytes, with each channel standardised."""
    shifts = tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))
    return Tensor(ops.Pixels(tuple(1 / deviation for deviation in deviations), shifts), (), count * len(means))


def overlay(x: Tensor, token: int) -> Tensor:
    """If floats come with the sequence, they take the place of the rows that hold `token`."""
    return x.then(ops.Overlay(token))


def linear(x: Tensor, name: str, width: int, bias: bool = False, *, precise: bool = False) -> Tensor:
    """A `precise` one keeps 16 bits, whatever the rest of the model has."""
    return _product(x, ops.Linear(Weight(f"{name}.weight", (width, x.width)), precise), name, bias)


def fused_linears(x: Tensor, name: str, *widths: int) -> list[Tensor]:
    """Several layers that the checkpoint stores as one."""
    parts = (Weight(f"{name}.weight", (n, x.width), (sum(widths[:i]), sum(widths))) for i, n in enumerate(widths))
    return [_product(x, ops.Linear(part), name, False) for part in parts]


def convolve(x: Tensor, name: str, width: int, places: tuple[int, ...]) -> Tensor:
    """A convolution, for rows that each hold the channels of all the places under its kernel."""
    return _product(x, ops.Linear(Weight(f"{name}.weight", (width, x.width // math.prod(places), *places))), name, True)


def _product(x: Tensor, op: ops.Linear, name: str, bias: bool) -> Tensor:
    y = x.then(op, width=op.matrix.shape[0])
    return y.then(ops.Bias(Weight(f"{name}.bias", (y.width,)))) if bias else y


def rms_norm(x: Tensor, name: str, epsilon: float, head_size: int | None = None, *, plus_one: bool = False) -> Tensor:
    """Of each row, or of each head in it. With `plus_one`, the checkpoint holds the gain less 1."""
    return x.then(ops.RmsNorm(Weight(f"{name}.weight", (head_size or x.width,)), epsilon, plus_one))


def layer_norm(x: Tensor, name: str, epsilon: float) -> Tensor:
    return x.then(ops.LayerNorm(Weight(f"{name}.weight", (x.width,)), Weight(f"{name}.bias", (x.width,)), epsilon))


def normalize(x: Tensor) -> Tensor:
    """Scales each row to a length of 1."""
    return x.then(ops.Normalize())


def silu(x: Tensor) -> Tensor:
    return x.then(ops.Silu())


def gelu(x: Tensor, variant: str = "gelu") -> Tensor:
    """transformers' other names for it all mean the approximation by tanh."""
    return x.then(ops.Gelu(by_tanh=variant != "gelu"))


def tanh(x: Tensor) -> Tensor:
    return x.then(ops.Tanh())


def angles(frequencies: Sequence[float], gain: float = 1.0, *, after_memory: bool = False) -> Tensor:
    """The cosines, then the sines, of each row's position times each frequency.

    Positions `after_memory` go on from where the sequence that filled the memory ended.
    """
    return Tensor(ops.Angles(tuple(frequencies), gain, after_memory), (), 2 * len(frequencies))


def angles_by_length(short: Sequence[float], long: Sequence[float], gain: float, longrope_threshold: int) -> Tensor:
    """A sequence takes the `long` frequencies, for all of its rows, once it has more than `longrope_threshold`."""
    return Tensor(ops.Angles(tuple(short), gain, False, longrope_threshold, tuple(long)), (), 2 * len(short))


def rotate(x: Tensor, by: Tensor, head_size: int) -> Tensor:
    """RoPE, on as many of each head's first values as `by` has. Value i of their first half turns with value i of
    their second."""
    if x.width % head_size or by.width > head_size:
        raise ValueError(f"width {x.width} is not a whole number of heads of {head_size}, with {by.width} to turn")
    return x.then(ops.Rotate(head_size), by)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    head_size: int,
    mask: ops.AttentionMask,
    window: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Attention within each sequence. With fewer key heads, neighbouring query heads share one.

    A decoder's row may see only a `window` of the latest positions, its own included.
    """
    if keys.width != values.width or keys.width % head_size or queries.width % keys.width:
        raise ValueError(f"queries of width {queries.width} cannot share keys of width {keys.width}")
    return queries.then(ops.Attention(head_size, scale or head_size**-0.5, mask, window), keys, values)


def route(scores: Tensor, chosen: int, normalized: bool) -> Tensor:
    """Each row's best experts. Their weights are a softmax over all experts or, if `normalized`, over those alone."""
    if chosen > scores.width:
        raise ValueError(f"a token cannot choose {chosen} of {scores.width} experts")
    return scores.then(ops.Route(chosen, normalized), width=2 * chosen)


def dispatch(x: Tensor, routes: Tensor) -> Tensor:
    """A copy of each row for each of its experts."""
    return Tensor(ops.Dispatch(), (x, routes), x.width, x.row_stride, routes.width // 2)


def expert_linear(copies: Tensor, routes: Tensor, name: str, module: str, width: int) -> Tensor:
    """Each copy goes through the `module` of its own expert."""
    experts = Experts(name, routes.inputs[0].width, module, (width, copies.width))
    return copies.then(ops.ExpertLinear(experts), routes, width=width)


def combine(copies: Tensor, routes: Tensor) -> Tensor:
    """The weighted sum of each row's copies."""
    return Tensor(ops.Combine(), (copies, routes), copies.width, copies.row_stride)


def store_cross_kv(keys: Tensor, values: Tensor, memory: CrossKV) -> Tensor:
    """The encoder's half of cross-attention."""
    return keys.then(ops.StoreCrossKV(memory), values)


def cross_attend(queries: Tensor, memory: CrossKV, own: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """The decoder's half: every query attends to all of the memory, and to those of its `own` keys and values that
    are not later. A partly filled memory has room for them."""
    return queries.then(ops.CrossAttention(memory, memory.head_size**-0.5), *own or ())


def window(x: Tensor, size: int, stride: int = 1, before: int = 0) -> Tensor:
    """Row i holds `size` rows side by side, from row `stride` × i - `before` on. Past the sequence's ends are zeros."""
    return Tensor(ops.Window(size, stride, before), (x,), size * x.width, x.row_stride * stride)


def pool(x: Tensor, mode: Pooling) -> Tensor:
    """One row for each sequence."""
    return Tensor(ops.Pool(mode), (x,), x.width, PER_SEQUENCE)
