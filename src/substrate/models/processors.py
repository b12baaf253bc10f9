"""A checkpoint's image processor, as transformers reads it: the size at which a model sees an image, and its levels."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
from msgspec.structs import replace

from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Fraction, Positive
from substrate.models.levels import Level

MAX_SIDE = 4096
Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
_BILINEAR, _BICUBIC = 2, 3  # as Pillow numbers them
_UNCROPPED_SIDE = 384  # from which on ConvNeXt's processor squeezes an image into its square


@dataclass(frozen=True, slots=True)
class Framing:
    """How one image becomes a model's input. Each pair is across, and then down."""

    resized: tuple[int, int]
    corner: tuple[int, int]  # of the resized image, in the input: negative if it is cropped, and positive if padded
    size: tuple[int, int]  # of the input


class Size(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None
    max_height: Side | None = None
    max_width: Side | None = None

    @property
    def exact(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


class ImageProcessor(msgspec.Struct, frozen=True, kw_only=True):
    """Its fields have the names of the file's settings."""

    name: str  # of its class in transformers, without "ImageProcessor"
    size: Size
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = _BILINEAR
    keep_aspect_ratio: bool = False
    ensure_multiple_of: Side = 1
    crop_pct: Fraction | None = None
    do_center_crop: bool = False
    crop_size: Size = Size(224, 224)
    do_pad: bool = False
    pad_size: Size = Size()
    size_divisor: Side = 1
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[Level, Level, Level] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @property
    def antialias(self) -> bool:
        return self.name != "RfDetr"

    @property
    def levels(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and deviation, on the scale of its bytes."""
        means, deviations = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        factor = self.rescale_factor if self.do_rescale else 1
        return [x / factor for x in means], [x / factor for x in deviations]

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and height of the model's input, if they are the same for every image."""
        wide, tall = self.framing(3001, 1000).size, self.framing(1000, 3001).size
        return wide if wide == tall else None

    def at_size(self, side: int) -> Self:
        """With `side` as its shortest edge, if it goes by that; or else as a square's."""
        size = self.size
        if size.shortest_edge:
            longest = size.longest_edge and min(size.longest_edge * side // size.shortest_edge, MAX_SIDE)
            size = Size(shortest_edge=side, longest_edge=longest)
        else:
            size = Size(side, side) if size.exact else Size(max_height=side, max_width=side)
        return replace(self, size=size, pad_size=Size(side, side) if self.pad_size.exact else Size())

    def framing(self, width: int, height: int) -> Framing:
        across, down = (max(side, self.ensure_multiple_of) for side in self._resized(width, height))
        if self.do_center_crop and (crop := self.crop_size.exact):
            return Framing((across, down), (-((across - crop[0]) // 2), -((down - crop[1]) // 2)), crop)
        if self.do_pad and (padded := self.pad_size.exact):
            return Framing((across, down), (0, 0), padded)
        wider, higher = (-side % self.size_divisor * self.do_pad for side in (across, down))
        return Framing((across, down), (wider // 2, higher // 2), (across + wider, down + higher))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """As transformers rounds it."""
        size, multiple = self.size, self.ensure_multiple_of
        if size.exact:
            across, down = size.exact[0] / width, size.exact[1] / height
            if self.keep_aspect_ratio:
                across = down = across if abs(1 - across) < abs(1 - down) else down
            return round(across * width / multiple) * multiple, round(down * height / multiple) * multiple
        if size.max_width and size.max_height:
            scale = min(size.max_width / width, size.max_height / height)
            return int(width * scale), int(height * scale)
        assert size.shortest_edge
        shorter, longer = sorted((width, height))
        edge = (
            min(size.shortest_edge, size.longest_edge * shorter / longer) if size.longest_edge else size.shortest_edge
        )
        if round(edge) == shorter and edge >= 1 and longer <= MAX_SIDE:
            return width, height
        shorter, longer = round(edge), int(edge * longer / shorter)
        return (shorter, longer) if width < height else (longer, shorter)


_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_SQUARE = {"size": 224, "default_to_square": True, "do_center_crop": False}
_CROPPED = {"size": 224, "do_center_crop": True}
_DETR = {"size": 800, "max_size": 1333} | _IMAGENET
# The defaults of transformers' classes. Beyond `_COMMON`, a class applies only the settings that it has here.
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": _SQUARE,
    "Beit": _SQUARE | {"resample": _BICUBIC},
    "DeiT": _SQUARE | {"resample": _BICUBIC, "size": 256, "do_center_crop": True},
    "Pvt": _SQUARE | {"resample": _BICUBIC} | _IMAGENET,
    "Segformer": {"size": 512, "default_to_square": True} | _IMAGENET,
    "Siglip": {"resample": _BICUBIC, "size": [224, 224]},
    "ConvNext": {"resample": _BICUBIC, "size": _UNCROPPED_SIDE, "crop_pct": 224 / 256},
    **dict.fromkeys(("Bit", "CLIP"), _CROPPED | {"resample": _BICUBIC} | _CLIP),
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _CROPPED | {"size": 256}),
    **dict.fromkeys(("Detr", "ConditionalDetr", "DeformableDetr", "RfDetr"), _DETR),
    "RTDetr": {"size": [640, 640], "do_normalize": False, "pad_size": {}} | _IMAGENET,
    "DPT": {"resample": _BICUBIC, "size": 384, "default_to_square": True}
    | {"keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": 1},
}
_COMMON = {"size", "default_to_square", "resample", "crop_size", "do_pad", "do_rescale", "rescale_factor"}
_COMMON |= {"do_normalize", "image_mean", "image_std"}
# These are about a training set's annotations, or about Python's objects. Every picture is in RGB already.
_WITHOUT_EFFECT = re.compile(
    r"_.*|(image_processor|feature_extractor)_type|processor_class|auto_map|use_fast|(input_)?data_format|return_.*"
    r"|device|disable_grouping|format"
    r"|do_convert_(rgb|annotations)|(do_)?reduce_labels|pad_and_return_pixel_mask|transformers_version|do_resize"
)
# For a file that names no class.
_BY_MODEL_TYPE = {
    **dict.fromkeys(("vit", "swin", "swinv2"), "ViT"),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2"), "ConvNext"),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), "RTDetr"),
    **dict.fromkeys(("dpt", "depth_anything"), "DPT"),
    "detr": "Detr",
    "rf_detr": "RfDetr",
}


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    given = checkpoint.read_preprocessor("image_processor", dict[str, Any])
    given = {key: value for key, value in given.items() if value is not None}
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    named = named or _BY_MODEL_TYPE.get(str(checkpoint.read_json("config.json").get("model_type")))
    if (name := re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))) not in _CLASSES:
        these = ", ".join(sorted(_CLASSES))
        raise SetupError(f"{checkpoint}: image_processor_type {named!r:.100} is not supported; these are: {these}")
    if given.get("pad_size") == given.get("size") and name != "RTDetr":
        given.pop("pad_size", None)
    applied = _COMMON | _CLASSES[name].keys()
    others = [key for key in given if key not in applied and not _WITHOUT_EFFECT.fullmatch(key)]
    refused = [key for key in others if given[key] is not False] + ["do_resize"] * (not given.get("do_resize", True))
    try:
        if refused and not checkpoint.is_in_a_first_bundle:
            raise ValueError(f"{refused[0]:.100} = {given[refused[0]]!r:.100} is not applied here")
        return _checked(_parsed(name, _CLASSES[name] | {key: given[key] for key in applied & given.keys()}))
    except ValueError as error:
        raise SetupError(f"{checkpoint}: in its image processor's config, {error}") from error


def _parsed(name: str, settings: dict[str, Any]) -> ImageProcessor:
    for key in {"size", "crop_size", "pad_size"} & settings.keys():
        match settings[key]:
            case int(side) if key == "size" and not settings.get("default_to_square"):
                settings[key] = {"shortest_edge": side}
            case int(side):
                settings[key] = {"height": side, "width": side}
            case [height, width]:
                settings[key] = {"height": height, "width": width}
            case dict(sides):
                settings[key] = {name: side for name, side in sides.items() if side is not None}
    for key in {"image_mean", "image_std"} & settings.keys():
        settings[key] = settings[key] if isinstance(settings[key], list) else [settings[key]] * 3
    if "max_size" in settings and isinstance(settings["size"], dict):
        settings["size"] = {"longest_edge": settings["max_size"]} | settings["size"]
    processor = msgspec.convert(settings | {"name": name}, ImageProcessor)
    if not processor.crop_pct:
        return processor
    if not (edge := processor.size.shortest_edge):
        raise ValueError("size must have a shortest_edge")
    if edge >= _UNCROPPED_SIDE:
        return replace(processor, size=Size(edge, edge))
    larger = Size(shortest_edge=min(int(edge / processor.crop_pct), MAX_SIDE))
    return replace(processor, size=larger, do_center_crop=True, crop_size=Size(edge, edge))


def _checked(processor: ImageProcessor) -> ImageProcessor:
    size, crop, padded = processor.size, processor.crop_size.exact, processor.pad_size.exact
    if not (size.exact or size.shortest_edge or (size.max_height and size.max_width)):
        raise ValueError("size must have a height and a width, a shortest_edge, or a max_height and a max_width")
    if processor.name == "DPT" and not size.exact:
        raise ValueError("size must have a height and a width")
    if not processor.antialias and processor.resample != _BILINEAR:
        raise ValueError(f"resample = {processor.resample} is not applied here; only {_BILINEAR} is")
    across, down = zip(*(processor.framing(*each).resized for each in ((9001, 1), (1, 9001))), strict=True)
    if processor.do_center_crop and not (crop and crop[0] <= min(across) and crop[1] <= min(down)):
        raise ValueError("crop_size must have a height and a width that fit in every resized image")
    if processor.do_pad and padded and (padded[0] < max(across) or padded[1] < max(down)):
        raise ValueError("pad_size must have room for every resized image")
    return processor
