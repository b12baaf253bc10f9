"""Gives the ONNX file for one part of a checkpoint: from the cache, or else from a converter's process."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from substrate.core.children import NO_TELEMETRY
from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.models.checkpoint import Checkpoint
from substrate.store.cache import cached, content_digest

Part = Literal[
    "detector", "image encoder", "mask decoder", "image classifier", "object detector", "depth estimator", "policy"
]
InputSize = tuple[int, int, bool]  # a width and a height, and whether every image has them

# Raise it whenever the same checkpoint would become another graph.
CONVERSION_VERSION = 1
_NEEDED = ("torch", "transformers", "onnx", "onnxscript")


def convert(checkpoint: Checkpoint, part: Part, progress: Progress, size: InputSize | None = None) -> Path:
    """DETR, whose part is the "detector", and SAM's parts have graphs of their own, and take no `size`."""
    weights = checkpoint.weight_files(progress)

    def make(path: Path) -> None:
        if not all(map(find_spec, _NEEDED)):
            advice = 'in Substrate\'s folder, run: pip install ".[server,convert]"'
            raise SetupError(f"{checkpoint} is converted once, which needs the `convert` extra; {advice}")
        progress(f"converting the {part}", 0)
        command = [sys.executable, "-P", "-m", __package__, part, json.dumps(size)]
        command += map(str, [checkpoint.folder, *weights])
        # Its result comes through a pipe: a converter that outlives a killed server must not write into the cache.
        with (
            path.open("wb") as file,
            subprocess.Popen(
                command,
                env=os.environ | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as process,
        ):
            assert process.stdout
            shutil.copyfileobj(process.stdout, file)
        if process.returncode:
            reason = path.read_text(errors="replace")[:600] if process.returncode == 1 else ""
            raise SetupError(f"{checkpoint} cannot be converted: {reason or f'status {process.returncode}'}")
        progress(f"converting the {part}", 1)

    ingredients = [str(CONVERSION_VERSION), part, checkpoint.read_text("config.json"), *map(content_digest, weights)]
    return cached("conversions", ingredients + [json.dumps(size)] * bool(size), make)
