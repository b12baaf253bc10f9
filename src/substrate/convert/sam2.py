"""SAM 2 as two graphs, so that an image is encoded once for any number of prompts."""

from typing import Any

import torch
import transformers
from torch import Tensor

from substrate.convert.configs import make_config
from substrate.convert.export import export, load, standardized

_FEATURES = ["fine", "middle", "coarse"]


def image_encoder(config: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    model = _load(config, weights)
    side = model.config.prompt_encoder_config.image_size

    def encode(pixels: Tensor, means: Tensor, deviations: Tensor) -> list[Tensor]:
        return list(model.get_image_embeddings(standardized(pixels, means, deviations)))

    inputs: dict[str, tuple[Tensor, list[int]]] = {
        "pixels": (torch.zeros(1, side, side, 3, dtype=torch.uint8), []),
        "means": (torch.ones(3), []),
        "deviations": (torch.ones(3), []),
    }
    return export(model, encode, inputs, _FEATURES)


def mask_decoder(config: dict[str, Any], weights: dict[str, Tensor]) -> bytes:
    """A prompt is some points, each labelled 0 (outside), 1 (inside), or 2 and 3 (a box's corners). It gives four
    masks: one for a prompt that is clear, and three for one that is not."""
    model = _load(config, weights)
    decoder, width = model.mask_decoder, model.config.mask_decoder_config.hidden_size
    decoder.dynamic_multimask_via_stability = True
    decoder._dynamic_multimask_via_stability = lambda masks, scores: (masks, scores)  # the server chooses

    def decode(fine: Tensor, middle: Tensor, coarse: Tensor, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        given = {"input_points": points[None], "input_labels": labels[None], "multimask_output": False}
        found = model(image_embeddings=[fine, middle, coarse], **given)
        return found.pred_masks[0], found.iou_scores[0]

    sizes = zip(_FEATURES, (width // 8, width // 4, width), model.backbone_feature_sizes, strict=True)
    inputs: dict[str, tuple[Tensor, list[int]]] = {name: (torch.zeros(1, n, *size), []) for name, n, size in sizes}
    inputs |= {"points": (torch.zeros(3, 5, 2), [0, 1]), "labels": (torch.zeros(3, 5, dtype=torch.int32), [0, 1])}
    return export(model, decode, inputs, ["logits", "scores"])


def _load(config: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    parts: dict[str, Any] = {
        name: config.get(name) for name in ("vision_config", "prompt_encoder_config", "mask_decoder_config")
    }
    return load(transformers.Sam2Model, make_config(transformers.Sam2Config, parts), weights)
