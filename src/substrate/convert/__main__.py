"""The converter's process. It writes the ONNX file to its standard output; or why it cannot, with status 1."""

import contextlib
import json
import sys
from pathlib import Path

from safetensors.torch import load_file
from torch.onnx import OnnxExporterError

from substrate.convert import auto, detr, sam2

_EXPORTS = {"detector": detr.detector, "image encoder": sam2.image_encoder, "mask decoder": sam2.mask_decoder}


def main(part: str, size: str, folder: str, *files: str) -> int:
    try:
        config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
        weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
        with contextlib.redirect_stdout(sys.stderr):
            if part in auto.TASKS:
                file = auto.graph(part, config, weights, *json.loads(size))
            else:
                file = _EXPORTS[part](config, weights)
    except Exception as error:
        sys.stdout.write(_reason(error))
        return 1
    sys.stdout.buffer.write(file)
    return 0


def _reason(error: BaseException) -> str:
    """The exporter wraps it in a page of advice for PyTorch's developers."""
    if isinstance(error, OnnxExporterError) and error.__cause__:
        return _reason(error.__cause__)
    return " ".join(str(error).split()) or type(error).__name__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
