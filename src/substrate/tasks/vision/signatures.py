"""Fits an image and a kind of work to an ONNX file's inputs and outputs, which have transformers' names."""

from substrate.backends.onnx.messages import Signature
from substrate.core.errors import SetupError
from substrate.core.tensors import TensorSpec
from substrate.tasks.media.pixels import pixel_specs

MASK = "pixel_mask"


def takes_bytes(signature: Signature) -> bool:
    """As a converted DETR does. It gives probabilities too, where other detectors give logits."""
    return [spec.name for spec in signature.inputs] == ["pixels", "means", "deviations"]


def inputs_for(signature: Signature, width: int, height: int) -> list[TensorSpec]:
    """The image comes first."""
    if takes_bytes(signature):
        return pixel_specs(width, height)
    images, masks = ([spec for spec in signature.inputs if (spec.name == MASK) == is_mask] for is_mask in (False, True))
    if len(images) != 1 or images[0].datatype not in ("FP32", "FP16") or any(len(x.shape) != 3 for x in masks):
        found = ", ".join(map(str, signature.inputs)) or "nothing"
        raise SetupError(f"its ONNX file must take one image in floats, and may take a {MASK}; it takes {found}")
    specs = [TensorSpec(images[0].name, images[0].datatype, (1, 3, height, width))]
    for mask in masks:  # some exporters give it a size of its own
        shape = (own if own > 0 else usual for own, usual in zip(mask.shape, (1, height, width), strict=True))
        specs.append(TensorSpec(MASK, mask.datatype, tuple(shape)))
    return specs


def check_size(signature: Signature, size: tuple[int, int] | None) -> None:
    """`size` is a width and a height, or None if those vary."""
    made = inputs_for(signature, *size or (-1, -1))[0]
    taken = next(spec for spec in signature.inputs if spec.name == made.name)
    if len(taken.shape) != 4 or any(n not in (-1, own) for n, own in zip(taken.shape, made.shape, strict=True)):
        sizes = "{} × {}".format(*size) if size else "many sizes"
        raise SetupError(f"its ONNX file takes {taken}, but its image processor or image_size makes images of {sizes}")


def outputs_for(signature: Signature, names: tuple[str, ...]) -> tuple[str, ...]:
    """A file's only output may have any name."""
    own = tuple(spec.name for spec in signature.outputs)
    if takes_bytes(signature) or len(own) == len(names) == 1:
        return own
    if not {*names} <= {*own}:
        raise SetupError(f"its ONNX file must give {' and '.join(names)}; it gives {', '.join(own):.300}")
    return names
