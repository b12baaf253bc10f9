"""From one of transformers' models, by way of a function that calls it, to the bytes of an ONNX file."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_ATTENTION = "onnx_runtime"
_UNUSED = "neck.fusion_stage.layers.0.residual_layer1."  # DPT never calls it, and its checkpoints leave it out


def load(model_class: Any, config: Any, weights: dict[str, Tensor]) -> Any:
    """transformers gets no folder, so that nothing in one can make it open a file or import a module."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation=_ATTENTION if model_class._supports_sdpa else "eager",
        output_loading_info=True,
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith(_UNUSED)]:
        raise ValueError(f"tensor {min(missing)} is missing")
    return model


def export(
    model: torch.nn.Module,
    function: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, tuple[Tensor, Sequence[int]]],
    outputs: Sequence[str],
) -> bytes:
    """Each input comes as an example, with the axes that are left open."""

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, given: list[Tensor]) -> Sequence[Tensor]:
            return function(*given)

    with torch.no_grad(), _traceable(model):
        program = torch.onnx.export(
            Whole().eval(),
            ([example for example, _ in inputs.values()],),
            dynamic_shapes=([dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values()],),
            input_names=list(inputs),
            output_names=outputs,
        )
    assert program
    return bytes(program.model_proto.SerializeToString())


class _SymbolicInt(type):
    """Stands in for `int`, which would turn a size that is left open into that of the example."""

    def __call__(cls, *given: Any) -> Any:
        if given and isinstance(given[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(*given)  # type: ignore[no-untyped-call]
        return int(*given)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, int)


@contextlib.contextmanager
def _traceable(model: torch.nn.Module) -> Iterator[None]:
    """ONNX also has no operator for transformers' assertions."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        for name in {type(module).__module__ for module in model.modules()}:
            if name.startswith("transformers.models."):
                stack.enter_context(patch.object(sys.modules[name], "int", _SymbolicInt("int", (), {}), create=True))
        yield


def standardized(pixels: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    """From bytes, [1, height, width, 3], which are a quarter as much to send, to [1, 3, height, width]."""
    return (pixels.permute(0, 3, 1, 2).float() / 255 - means[:, None, None]) / deviations[:, None, None]


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None, **others: Any
) -> tuple[Tensor, None]:
    """ONNX Runtime's fused kernel, which never writes out the whole table of scores. It is for plain attention."""
    batch, heads, rows, size = queries.shape
    is_plain = attention_mask is None and not any(isinstance(each, Tensor) for each in others.values())
    if not (is_plain and values.shape[1::2] == (heads, size) and torch.onnx.is_in_onnx_export()):
        others["is_causal"] = False
        return sdpa_attention_forward(module, queries, keys, values, attention_mask, **others)
    flat = [x.transpose(1, 2).flatten(2) for x in (queries, keys, values)]
    attributes: dict[str, Any] = {"num_heads": heads, "scale": others.get("scaling") or size**-0.5}
    mixed = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention", flat, attributes, dtype=queries.dtype, shape=flat[0].shape, version=1
    )
    return mixed.reshape(batch, rows, heads, size), None
