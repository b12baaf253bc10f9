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


def save_ready(folder, architecture, processor, graph, name="onnx/model.onnx", external=False, **config):
    """A checkpoint that brings its ONNX file, written in ONNX's text syntax, and has no safetensors."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> model {graph}')
    for tensor in model.graph.initializer if external else ():  # only raw bytes go to a file of their own
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, folder / name, save_as_external_data=external, location="model.onnx_data", size_threshold=0)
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


_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
_DINO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
_DECODER = {"d_model": 32, "num_queries": 12, "decoder_layers": 1, "decoder_ffn_dim": 32}
_HYBRID = _DECODER | {"encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "encoder_in_channels": [16, 32]}
_HYBRID |= {"feat_strides": [16, 32], "decoder_in_channels": [32, 32], "num_feature_levels": 2}
_HYBRID |= {"encode_proj_layers": [1], "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_STAGES = {"hidden_sizes": [8, 8, 16, 32], "depths": [1] * 4, "out_indices": [3, 4], "embedding_size": 8}
_HGNET = {"stem_channels": [3, 8, 8], "stage_in_channels": [8, 8, 8, 16], "stage_mid_channels": [8] * 4}
_HGNET |= {"stage_out_channels": [8, 8, 16, 32], "stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
# By model_type: the class, its config and its processor's.
FAMILIES = {
    "resnet": ("ResNetForImageClassification", _RESNET, {"size": 32, "crop_pct": 0.875} | IMAGENET),
    "beit": (  # whose attention has a bias
        "BeitForImageClassification",
        _DINO | {"intermediate_size": 32, "use_relative_position_bias": True},
        {"image_processor_type": "BeitImageProcessor", "size": 56},
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
        {"size": 32},
    ),
    "detr": (
        "DetrForObjectDetection",
        _DECODER
        | {"encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
        | {"backbone_config": _RESNET | {"model_type": "resnet", "out_features": ["stage2"]}},
        {"size": {"shortest_edge": 64, "longest_edge": 120}},
    ),
    "rt_detr_v2": (
        "RTDetrV2ForObjectDetection",
        _HYBRID
        | {"decoder_layers": 2, "decoder_n_levels": 2, "anchor_image_size": [96, 96]}
        | {"backbone_config": _STAGES | {"model_type": "rt_detr_resnet", "layer_type": "basic"}},
        RT_DETR,
    ),
    "d_fine": (
        "DFineForObjectDetection",
        _HYBRID | {"decoder_layers": 2, "backbone_config": _STAGES | _HGNET | {"model_type": "hgnet_v2"}},
        RT_DETR,
    ),
    "rf_detr": (
        "RfDetrForObjectDetection",
        _DECODER
        | {"group_detr": 2, "c2f_num_blocks": 1, "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
        | {"backbone_config": _DINO | {"model_type": "rf_detr_dinov2", "num_windows": 2, "out_indices": [2]}},
        {"image_processor_type": "RfDetrImageProcessor", "size": {"height": 84, "width": 84}},
    ),
    "depth_anything": (
        "DepthAnythingForDepthEstimation",
        {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 0.5]}
        | {"fusion_hidden_size": 8, "head_hidden_size": 8, "depth_estimation_type": "metric", "max_depth": 20}
        | {"backbone_config": _DINO | {"model_type": "dinov2", "out_indices": [1, 2], "reshape_hidden_states": False}},
        DPT,
    ),
}


def make_family(folder, model_type):
    name, settings, processor = FAMILIES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    return save_seeded(folder, getattr(transformers, name), config, processor)


def make_segmenter(folder):
    backbone = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "blocks_per_stage": [1] * 4}
    backbone |= {"num_attention_heads_per_stage": [1] * 4, "global_attention_blocks": [], "image_size": [128, 128]}
    backbone |= {"window_size_per_stage": [8, 4, 4, 4], "model_type": "sam2_hiera_det_model"}
    vision = {"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32}
    config = transformers.Sam2Config(
        vision_config=vision | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"iou_head_hidden_dim": 16},
    )
    return save_seeded(folder, transformers.Sam2Model, config, {})


def their_processor(source, name, **changes):
    return getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(source, **changes)


@torch.inference_mode()
def their_outputs(source, pixel_values, **changes):
    (name,) = transformers.AutoConfig.from_pretrained(source).architectures
    return getattr(transformers, name).from_pretrained(source, **changes)(pixel_values=pixel_values)


def their_probabilities(source, name, image):
    pixel_values = their_processor(source, name)(image, return_tensors="pt").pixel_values
    return their_outputs(source, pixel_values).logits[0].softmax(-1).numpy()
