"""Chooses what to serve among a repository's files: its safetensors, or else one GGUF or ONNX file."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

from substrate.core.errors import SetupError
from substrate.core.references import Reference
from substrate.core.requests import Kind

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
CONVERT_PICKLES = "if you trust it, load it with transformers, call save_pretrained, and serve that folder"
_SAFETENSORS = {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}
_PICKLE = re.compile(r"(pytorch_model|adapter_model)[\w-]*\.bin|[^/]*\.(pt|pth|ckpt)")
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)  # GGUF files that go with one
_DEFAULTS = {".gguf": "Q4_K_M", ".onnx": "model"}
READY_ONNX = "model.onnx", "onnx/model.onnx"  # where exporters leave a checkpoint's graph
_VISION_TASKS: dict[str, Kind] = {
    "ImageClassification": "classify",
    "ObjectDetection": "detect",
    "DepthEstimation": "depth",
}


def vision_kind(config: Mapping[str, Any]) -> Kind | None:
    """Of a model that takes one image, by the name of its class in transformers."""
    match config:
        case {"model_type": "detr"}:
            return "detect"
        case {"model_type": "depth_anything"} if not config.get("architectures"):  # as onnx-community leaves it
            return "depth"
        case {"architectures": [str(name), *_]}:
            return next((kind for task, kind in _VISION_TASKS.items() if f"For{task}" in name), None)
    return None


def has_safetensors(files: Collection[str]) -> bool:
    return not _SAFETENSORS.isdisjoint(files)


def has_pickles(files: Collection[str]) -> bool:
    return any(map(_PICKLE.fullmatch, files))


def model_files(files: Collection[str], suffix: str) -> list[str]:
    """Of a split file, only the first part."""
    named = (name for name in files if name.lower().endswith(suffix) and not _NO_MODEL.search(name))
    return sorted(name for name in named if not (part := SPLIT.search(name)) or int(part[1]) == 1)


def parts_of(name: str) -> list[str]:
    if not (part := SPLIT.search(name)):
        return [name]
    return [SPLIT.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, max(int(part[2]), 1) + 1)]


def choose(reference: Reference, files: Collection[str]) -> str | None:
    """None stands for the checkpoint. ONNX is no default beside pickles, since it answers only with tensors."""
    ggufs, onnxes = model_files(files, ".gguf"), model_files(files, ".onnx")
    if reference.pick:
        candidates, matches = ggufs + onnxes, _matching(parts_of(reference.pick)[0], ggufs + onnxes)
    elif has_safetensors(files) or not (candidates := ggufs or ([] if has_pickles(files) else onnxes)):
        return None
    else:
        matches = candidates if len(candidates) == 1 else _matching(_DEFAULTS[candidates[0][-5:].lower()], candidates)
    if len(matches) == 1:
        return matches[0]
    if not candidates:
        raise SetupError(f"{reference.id} has no GGUF or ONNX file, so leave out :{reference.pick}")
    fault = "has several files" if matches or not reference.pick else f"has no file for {reference.pick}"
    names = ", ".join((matches or candidates)[:40])
    raise SetupError(f"{reference.id} {fault}; name one as {reference.id}:FILE, or by its name's end: {names}")


def _matching(pick: str, candidates: list[str]) -> list[str]:
    """By the whole path; or else by the name; or else by its last words."""
    stems = {name: PurePosixPath(SPLIT.sub("", name)).stem.lower() for name in candidates}
    wanted = re.sub(r"\.(gguf|onnx)$", "", SPLIT.sub("", pick).lower())
    return (
        [name for name in candidates if name == pick]
        or [name for name, stem in stems.items() if stem == wanted]
        or [name for name, stem in stems.items() if re.search(rf"[-._]{re.escape(wanted)}$", stem)]
    )
