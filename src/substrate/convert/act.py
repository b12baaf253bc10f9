"""ACT as an ONNX graph, which is written straight from its tensors. A ResNet turns each camera into rows, a transformer
encodes those with the states, and its decoder gives the whole chunk at once. The latent style is zero when it acts."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.models.config import Layers, Size
from substrate.models.policies import ACTION, ENVIRONMENT, STATE, Count, PolicyConfig
from substrate.models.stored import FLOAT_TYPES, Stored, checked

GRAPH_VERSION = 1  # rises whenever the same checkpoint would become another graph
_EPSILON, _MAX_SIDE = 1e-5, 4096
_PROJECTIONS = {STATE: "encoder_robot_state_input_proj", ENVIRONMENT: "encoder_env_state_input_proj"}


class Config(PolicyConfig, frozen=True):
    chunk_size: Count = 100
    n_action_steps: Count = 100
    vision_backbone: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] = "resnet18"
    replace_final_stride_with_dilation: Literal[False, 0] = False
    pre_norm: bool = False
    dim_model: Size = 512
    n_heads: Size = 8
    dim_feedforward: Size = 3200
    feedforward_activation: Literal["relu", "gelu"] = "relu"
    n_encoder_layers: Layers = 4
    n_decoder_layers: Layers = 1
    temporal_ensemble_coeff: Annotated[float, msgspec.Meta(ge=-100, le=100)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size_of(ACTION)
        if ENVIRONMENT not in self.states and not self.cameras:
            raise ValueError(f"input_features must have a camera or {ENVIRONMENT}")
        if self.dim_model % 4 or self.dim_model % self.n_heads:
            raise ValueError("dim_model must be a multiple of 4 and of n_heads")
        for name in self.cameras:
            if len(shape := self.input_features[name].shape) != 3 or shape[0] != 3 or max(shape) > _MAX_SIDE:
                raise ValueError(f"the shape of {name} must be [3, height, width], with sides of up to {_MAX_SIDE}")

    @property
    def states(self) -> dict[str, int]:
        return {name: self.size_of(name) for name in _PROJECTIONS if name in self.input_features}


class ActGraph:
    """Its inputs are the normalised states and then the cameras, by LeRobot's names. A value goes by its name."""

    def __init__(self, owner: str, config: Config, tensors: Mapping[str, Stored]) -> None:
        self._owner, self._config, self._tensors = owner, config, tensors
        self._nodes: list[tuple[str, tuple[str, ...], str, dict[str, Any]]] = []
        self._constants: dict[str, NDArray[Any]] = {}
        self._convolutions: dict[str, tuple[str, str]] = {}  # which the cameras share
        self._output = self._linear(self._decoder(*self._encoder()), "action_head", config.size_of(ACTION))

    def save(self, path: Path) -> None:
        from onnx import TensorProto, helper, numpy_helper  # only the process that builds needs it

        config = self._config
        shapes: dict[str, tuple[int, ...]] = {name: (1, 1, size) for name, size in config.states.items()}
        shapes |= {name: (1, *config.input_features[name].shape) for name in config.cameras}
        graph = helper.make_graph(
            [helper.make_node(op, inputs, [output], **settings) for op, inputs, output, settings in self._nodes],
            "act",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()],
            [
                helper.make_tensor_value_info(
                    self._output, TensorProto.FLOAT, (1, config.chunk_size, config.size_of(ACTION))
                )
            ],
            [numpy_helper.from_array(values, name) for name, values in self._constants.items()],
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())

    def _encoder(self) -> tuple[str, str]:
        """Its rows, and their positions."""
        config, width = self._config, self._config.dim_model
        rows = [self._constant(self._read("encoder_latent_input_proj.bias", width)[None, None])]
        rows += (self._linear(name, _PROJECTIONS[name], width, size) for name, size in config.states.items())
        places = [self._read("encoder_1d_feature_pos_embed.weight", len(rows), width)]
        for camera in config.cameras:
            flat = self._node("Reshape", self._resnet(camera), self._constant(np.array([1, width, -1])))
            rows.append(self._node("Transpose", flat, perm=[0, 2, 1]))
            down, across = (-(-pixels // 32) for pixels in config.input_features[camera].shape[1:])
            places.append(_grid_positions(down, across, width))
        x, positions = self._node("Concat", *rows, axis=1), self._constant(np.vstack(places)[None])
        for layer in self._layers("encoder", config.n_encoder_layers):
            x = self._attend(x, f"{layer}.self_attn", f"{layer}.norm1", positions)
            x = self._feed_forward(x, layer, f"{layer}.norm2")
        return self._norm(x, "encoder.norm") if config.pre_norm else x, positions

    def _decoder(self, encoded: str, their_positions: str) -> str:
        config = self._config
        places = self._read("decoder_pos_embed.weight", config.chunk_size, config.dim_model)[None]
        x, positions = self._constant(np.zeros_like(places)), self._constant(places)
        memory = self._node("Add", encoded, their_positions), encoded
        for layer in self._layers("decoder", config.n_decoder_layers):
            x = self._attend(x, f"{layer}.self_attn", f"{layer}.norm1", positions)
            x = self._attend(x, f"{layer}.multihead_attn", f"{layer}.norm2", positions, memory)
            x = self._feed_forward(x, layer, f"{layer}.norm3")
        return self._norm(x, "decoder.norm")

    def _layers(self, part: str, count: int) -> list[str]:
        if f"model.{part}.layers.{count}.norm1.weight" in self._tensors:
            raise SetupError(f"{self._owner}: it holds {part}.layers.{count}, but config.json has fewer layers")
        return [f"{part}.layers.{index}" for index in range(count)]

    def _attend(self, x: str, name: str, norm: str, positions: str, memory: tuple[str, str] | None = None) -> str:
        """Positions are added to queries and keys, and not to values."""
        width, normed = self._config.dim_model, self._before(x, norm)
        placed = self._node("Add", normed, positions)
        matrices = np.split(self._read(f"{name}.in_proj_weight", 3 * width, width), 3)
        biases = np.split(self._read(f"{name}.in_proj_bias", 3 * width), 3)
        projected = map(self._product, (placed, *(memory or (placed, normed))), matrices, biases)
        mixed = self._node("MultiHeadAttention", *projected, domain="com.microsoft", num_heads=self._config.n_heads)
        return self._after(x, self._linear(mixed, f"{name}.out_proj", width), norm)

    def _feed_forward(self, x: str, layer: str, norm: str) -> str:
        config = self._config
        inner = self._linear(self._before(x, norm), f"{layer}.linear1", config.dim_feedforward)
        inner = self._node(config.feedforward_activation.title(), inner)
        return self._after(x, self._linear(inner, f"{layer}.linear2", config.dim_model, config.dim_feedforward), norm)

    def _before(self, x: str, norm: str) -> str:
        return self._norm(x, norm) if self._config.pre_norm else x

    def _after(self, x: str, change: str, norm: str) -> str:
        x = self._node("Add", x, change)
        return x if self._config.pre_norm else self._norm(x, norm)

    def _resnet(self, x: str) -> str:
        """A block has two convolutions, or three if it is a bottleneck."""
        x = self._node("Relu", self._convolve(x, "backbone.conv1", "backbone.bn1", 2))
        x = self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index in itertools.count():
                block, stride = f"backbone.layer{stage}.{index}", 2 if stage > 1 and not index else 1
                if index and f"model.{block}.conv1.weight" not in self._tensors:
                    break
                y, strides = x, (1, stride, 1) if f"model.{block}.conv3.weight" in self._tensors else (stride, 1)
                for n, each in enumerate(strides, 1):
                    y = self._convolve(y, f"{block}.conv{n}", f"{block}.bn{n}", each)
                    y = self._node("Relu", y) if n < len(strides) else y
                if f"model.{block}.downsample.0.weight" in self._tensors:
                    x = self._convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = self._node("Relu", self._node("Add", y, x))
        return self._convolve(x, "encoder_img_feat_input_proj", None, 1)

    def _convolve(self, x: str, name: str, norm: str | None, stride: int) -> str:
        """Its frozen batch norm is folded into it."""
        if name not in self._convolutions:
            kernel = self._read(f"{name}.weight", -1, -1, -1, -1)
            bias = self._read(f"{norm or name}.bias", len(kernel))
            if norm:
                parts = "weight", "running_mean", "running_var"
                gain, mean, variance = (self._read(f"{norm}.{part}", len(kernel)) for part in parts)
                gain = gain / np.sqrt(variance + _EPSILON)
                kernel, bias = kernel * gain[:, None, None, None], bias - mean * gain
            self._convolutions[name] = self._constant(kernel), self._constant(bias)
        side = self._constants[self._convolutions[name][0]].shape[-1]
        return self._node("Conv", x, *self._convolutions[name], strides=[stride] * 2, pads=[side // 2] * 4)

    def _norm(self, x: str, name: str) -> str:
        own = (self._constant(self._read(f"{name}.{part}", self._config.dim_model)) for part in ("weight", "bias"))
        return self._node("LayerNormalization", x, *own, epsilon=_EPSILON)

    def _linear(self, x: str, name: str, outputs: int, inputs: int | None = None) -> str:
        matrix = self._read(f"{name}.weight", outputs, inputs or self._config.dim_model)
        return self._product(x, matrix, self._read(f"{name}.bias", outputs))

    def _product(self, x: str, matrix: NDArray[Any], bias: NDArray[Any]) -> str:
        return self._node("Add", self._node("MatMul", x, self._constant(matrix.T)), self._constant(bias))

    def _read(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A size of -1 may be any."""
        if not (stored := self._tensors.get(name := f"model.{name}")):
            raise SetupError(f"{self._owner}: tensor {name} is missing")
        if len(stored.shape) != len(shape) or any(n not in (-1, m) or not m for n, m in zip(shape, stored.shape)):  # noqa: B905
            raise SetupError(f"{self._owner}: {name} has shape {stored.shape}; config.json implies {shape}")
        if stored.dtype not in FLOAT_TYPES:
            raise SetupError(f"{self._owner}: {name} is {stored.dtype}; weights must be BF16, F16 or F32")
        return checked(self._owner, name, stored.floats())

    def _constant(self, values: NDArray[Any]) -> str:
        self._constants[name := f"constant {len(self._constants)}"] = values
        return name

    def _node(self, op: str, *inputs: str, **settings: Any) -> str:
        self._nodes.append((op, inputs, name := f"{op} {len(self._nodes)}", settings))
        return name


def _grid_positions(rows: int, columns: int, width: int) -> NDArray[np.float32]:
    """[rows × columns, width]: sines and cosines in turn, of the row and then of the column. Each axis is one turn."""
    places = (np.indices((rows, columns)).reshape(2, -1).T + 1) / (np.array([rows, columns]) + 1e-6) * 2 * np.pi
    turns = places[..., None] / 10_000 ** (np.arange(width // 4) * 4 / width)
    return np.stack([np.sin(turns), np.cos(turns)], axis=-1).reshape(-1, width).astype(np.float32)
