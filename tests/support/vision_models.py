"""Tiny seeded vision models, made and saved by transformers; and transformers' own answers for them."""

import json

import onnx
import torch
import transformers

LABELS = ["box", "pallet", "person", "forklift", "cone"]
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
DPT = {"image_processor_type": "DPTImageProcessor", "size": {"height": 56, "width": 56}, "resample": 3} | IMAGENET
DPT |= {"keep_aspect_ratio": True, "ensure_multiple_of": 14, "do_pad": False, "size_divisor": None}
RT_DETR = {"image_processor_type": "RTDetrImageProcessor", "size": {"height": 96, "width": 96}, "do_normalize": False}


def save_seeded(folder, model_class, config, processor):
    """Each layer keeps its input's size, so that the answer depends on the image."""
    torch.manual_seed(0)
    config.id2label = dict(enumerate(LABELS))
    model = model_class(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, 0, parameter[0].numel() ** -0.5 if len(parameter) > 1 else 0.3)
        elif parameter.numel() > 1:
            torch.nn.init.normal_(parameter, float(not name.endswith("bias")), 0.1)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def make_vit(folder, processor=None, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes | {"image_size": 32, "patch_size": 8} | changes)
    return save_seeded(folder, transformers.ViTForImageClassification, config, processor or {"size": 32})


def save_ready(folder, architecture, processor, graph, name="onnx/model.onnx", **config):
    """A checkpoint that brings its ONNX file, written in ONNX's text syntax, and has no safetensors."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> model {graph}'), folder / name)
    config |= {"architectures": [architecture], "id2label": dict(enumerate(LABELS))}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def make_depth(folder):
    """Its depth is the mean of each pixel's standardised channels."""
    graph = """(float[n, 3, h, w] pixel_values) => (float[n, h, w] predicted_depth) <int64[1] axes = {1}>
        { predicted_depth = ReduceMean<keepdims = 0>(pixel_values, axes) }"""
    return save_ready(folder, "DepthAnythingForDepthEstimation", DPT, graph, model_type="depth_anything")


def make_detector(folder, processor=RT_DETR, model_type="rt_detr_v2"):
    """It has a query for each channel, whose classes and box follow from that channel's mean and the image's size."""
    graph = """(float[n, 3, h, w] pixel_values) => (float[n, 3, 4] pred_boxes, float[n, 3, 5] logits)
        <int64[1] last = {3}, int64[1] next = {2}, float[5] classes = {4, 1, -3, 2.5, -1}, float[1] unit = {400},
        float[4] places = {0.2, -0.3, -1.5, -1}> {
            rows = ReduceMean<keepdims = 0>(pixel_values, last)
            means = ReduceMean(rows, next)
            logits = Mul(means, classes)
            width = Shape<start = 3>(pixel_values)
            floats = Cast<to = 1>(width)
            shift = Div(floats, unit)
            moved = Add(means, shift)
            raw = Mul(moved, places)
            pred_boxes = Sigmoid(raw)
        }"""
    config = {"model_type": model_type, "feat_strides": [8, 16, 32]}
    return save_ready(folder, "RTDetrV2ForObjectDetection", processor, graph, "model.onnx", **config)
