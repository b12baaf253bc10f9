"""DETR: pixels in; for each query, its classes' probabilities and its box's centre and size as shares of the image."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from substrate.convert.configs import make_config
from substrate.convert.export import export, load, standardized

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
# From timm's names to those of transformers' own ResNet, which needs neither timm nor torchvision.
_RENAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    **{rf"^layer{n + 1}": f"encoder.stages.{n}.layers" for n in range(4)},
    **{rf"conv{n + 1}": f"layer.{n}.convolution" for n in range(3)},
    **{rf"bn{n + 1}": f"layer.{n}.normalization" for n in range(3)},
}


def open_detr(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    backbone = config.get("backbone_config") or {}
    if backbone.get("model_type") != "resnet":
        name = backbone.get("backbone") or backbone.get("model_type") or config.get("backbone") or "resnet50"
        if name not in _DEPTHS or config.get("dilation"):
            raise ValueError(f"its backbone must be {' or '.join(_DEPTHS)}, without dilation")
        backbone = {"depths": _DEPTHS[name], "out_features": ["stage4"]}
        weights = {_renamed(name): tensor for name, tensor in weights.items()}
    own = {name: value for name, value in config.items() if "backbone" not in name}
    own["backbone_config"] = backbone | {"model_type": "resnet"}
    return make_config(transformers.DetrConfig, own), weights


def detector(config: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    model = load(transformers.DetrForObjectDetection, *open_detr(config, weights))

    def detect(pixels: Tensor, means: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
        found = model(standardized(pixels, means, deviations))
        return found.logits[0].softmax(-1), found.pred_boxes[0]

    inputs = {
        "pixels": (torch.zeros(1, 352, 480, 3, dtype=torch.uint8), [1, 2]),
        "means": (torch.ones(3), []),
        "deviations": (torch.ones(3), []),
    }
    return export(model, detect, inputs, ["probabilities", "boxes"])


def _renamed(name: str) -> str:
    if not (parts := re.fullmatch(r"(model\.backbone\.(?:conv_encoder\.)?model\.)(.*)", name)):
        return name
    inner = parts[2]
    for pattern, replacement in _RENAMES.items():
        inner = re.sub(pattern, replacement, inner)
    return parts[1] + inner
