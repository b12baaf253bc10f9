"""Tells from a source which back end serves it, and shares the memory among all."""

from collections.abc import Sequence
from pathlib import Path

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.models.checkpoint import Checkpoint
from substrate.node.foreign import CONVERTED, ForeignBlueprint
from substrate.node.loading import Blueprint

_SERVER_BYTES = 200 * 2**20  # Python, its libraries and the tokenizers


def read_source(
    source: str, weights: WeightFormat, threads: int, progress: Progress = silent
) -> Blueprint | ForeignBlueprint:
    if source.lower().endswith(".onnx") and not Path(source).expanduser().is_dir():
        return ForeignBlueprint.of_file(source, threads)
    checkpoint = Checkpoint.open(source, progress)
    if kind := CONVERTED.get(str(checkpoint.read_json("config.json").get("model_type"))):
        return ForeignBlueprint.of_checkpoint(checkpoint, kind, threads, progress)
    return Blueprint.of(checkpoint, weights)


def share_memory(blueprints: Sequence[Blueprint | ForeignBlueprint], memory: int) -> list[int]:
    """Each model's pages of cache: equal parts of what the weights leave."""
    needed = _SERVER_BYTES + sum(each.fixed_bytes + each.page_range[0] * each.page_bytes for each in blueprints)
    if needed > memory:
        names = " with ".join(each.source for each in blueprints) or "the server"
        raise SetupError(
            f"{names} needs {needed / 2**30:.2f} GiB of memory, and there is {memory / 2**30:.2f} GiB; "
            "try --weights int4, a smaller model or a higher --memory"
        )
    share = (memory - needed) // max(sum(each.page_range[1] > 0 for each in blueprints), 1)
    return [min(each.page_range[0] + share // each.page_bytes, each.page_range[1]) for each in blueprints]
