"""The Vision Transformer, with a classifier on its class token.

The first row stands for that token, and the others are patches. After its pixels, each row has two flags: one that is 1
for a patch, and one that is 1 for the class token.
"""

from typing import Literal

from substrate.graph import ops
from substrate.graph.layers import attention, convolve, encoder, features, gated, gelu, layer_norm, linear, pool
from substrate.graph.ops import Tensor, Weight
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, Positive, Size, head_size
from substrate.models.labels import Head
from substrate.models.network import Network
from substrate.models.processors import Side, read_processor

FLAGS = 2


class Config(Head, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Side = 224
    patch_size: Side = 16
    qkv_bias: bool = True
    hidden_act: Gelu = "gelu"
    layer_norm_eps: Positive = 1e-12


def build(config: Config, checkpoint: Checkpoint) -> Network:
    if config.task != "ImageClassification":
        raise ValueError(f"its head is for {config.task or 'nothing'}; a vit is served for ImageClassification")
    if read_processor(checkpoint).fixed_size != (side := config.image_size, side):
        raise ValueError(f"image_size is {side}, but its image processor makes another size")
    if side < config.patch_size:
        raise ValueError("patch_size is larger than image_size")
    x = embeddings(config, "vit.embeddings", rows := 1 + (side // config.patch_size) ** 2)
    for index in range(config.num_hidden_layers):
        x = layer(config, f"vit.encoder.layer.{index}", x, is_last=index == config.num_hidden_layers - 1)
    x = layer_norm(x, "vit.layernorm", config.layer_norm_eps)
    logits = linear(x, "classifier", len(config.labels), bias=True, precise=True)
    return Network("classify", encoder(logits, context=rows))


def embeddings(config: Config, name: str, rows: int) -> Tensor:
    width, side, values = config.hidden_size, config.patch_size, 3 * config.patch_size**2
    pixels, is_patch, is_class = (
        features(*own, of=values + FLAGS) for own in ((values, 0), (1, values), (1, values + 1))
    )
    patches = convolve(pixels, f"{name}.patch_embeddings.projection", width, (side, side))
    token = Tensor(ops.Embed(Weight(f"{name}.cls_token", (1, width), stored="stacked"), "nothing"), (), width)
    places = ops.Embed(Weight(f"{name}.position_embeddings", (rows, width), stored="stacked"), "position")
    return gated(patches, is_patch) + gated(token, is_class) + Tensor(places, (), width)


def layer(config: Config, name: str, x: Tensor, is_last: bool) -> Tensor:
    """After the last attention, only the class token is needed."""
    normed = layer_norm(x, f"{name}.layernorm_before", config.layer_norm_eps)
    queries, keys, values = (
        linear(normed, f"{name}.attention.attention.{part}", x.width, config.qkv_bias)
        for part in ("query", "key", "value")
    )
    mixed = attention(queries, keys, values, head_size(x.width, config.num_attention_heads), "all")
    if is_last:
        x, mixed = pool(x, "first"), pool(mixed, "first")
    x = x + linear(mixed, f"{name}.attention.output.dense", x.width, bias=True)
    normed = layer_norm(x, f"{name}.layernorm_after", config.layer_norm_eps)
    inner = gelu(linear(normed, f"{name}.intermediate.dense", config.intermediate_size, bias=True), config.hidden_act)
    return x + linear(inner, f"{name}.output.dense", x.width, bias=True)
