"""Any classifier of images, detector or estimator of depth that transformers has, by its Auto classes.

The graph has the inputs and outputs that other exporters give it, so it is served as a ready ONNX file is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from torch import Tensor

from substrate.convert.configs import config_class_of, make_config
from substrate.convert.export import export, load

_TOLERANCE = 0.01
TASKS = {
    "image classifier": (transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, ["logits"]),
    "object detector": (transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING, ["logits", "pred_boxes"]),
    "depth estimator": (transformers.MODEL_FOR_DEPTH_ESTIMATION_MAPPING, ["predicted_depth"]),
}


def graph(
    task: str, settings: dict[str, Any], weights: dict[str, Tensor], width: int, height: int, is_fixed: bool
) -> bytes:
    """Unless its size `is_fixed`, the width and height are only an example."""
    (models, outputs), config_class = TASKS[task], config_class_of(settings)
    if config_class not in models:
        raise ValueError(f"transformers has no {task} of the model_type {config_class.model_type}")
    classes: Any = found if isinstance(found := models[config_class], tuple) else (found,)
    model_class = next((x for x in classes if x.__name__ in (settings.get("architectures") or ())), classes[0])
    config = make_config(config_class, settings | {"anchor_image_size": None})  # so that anchors follow the image
    model, example = load(model_class, config, weights), torch.zeros(1, 3, height, width)

    def run(pixel_values: Tensor) -> list[Tensor]:
        result = model(pixel_values=pixel_values)
        return [result[name] for name in outputs]

    try:
        with torch.no_grad():
            run(example)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"it does not run on an image of {width} × {height}: {error}") from error
    file = export(model, run, {"pixel_values": (example, [] if is_fixed else [2, 3])}, outputs)
    if not is_fixed:
        _check_open(file, run, torch.randn(1, 3, width, height, generator=torch.Generator().manual_seed(0)))
    return file


def _check_open(file: bytes, run: Callable[[Tensor], list[Tensor]], image: Tensor) -> None:
    """A trace can keep its example's size without a word. Values are sorted, since a detector's queries may swap."""
    with torch.no_grad():
        expected = run(image)[0].numpy()
    found = onnxruntime.InferenceSession(file).run(None, {"pixel_values": image.numpy()})[0]
    ours, theirs = np.sort(found, axis=None), np.sort(expected, axis=None)
    if found.shape != expected.shape or np.linalg.norm(ours - theirs) > _TOLERANCE * np.linalg.norm(theirs):
        raise ValueError("its graph holds for one size of image alone; give its processor a height and a width")
