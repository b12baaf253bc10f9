"""Tells from a checkpoint's config which back end serves it."""

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.foreign import CONVERTED, ConvertedBlueprint


def read_checkpoint(
    checkpoint: Checkpoint, weights: WeightFormat, threads: int, instruction_set: str | None = None
) -> CompiledBlueprint | ConvertedBlueprint:
    return read_foreign(checkpoint, threads) or CompiledBlueprint(checkpoint, weights, instruction_set)


def read_foreign(checkpoint: Checkpoint, threads: int) -> ConvertedBlueprint | None:
    """None if it is for our own compiler."""
    if checkpoint.has(ADAPTER_CONFIG) and not checkpoint.has("config.json"):
        advice = "add it to a server that has its base, with `substrate models add --base` or `base` in a --config file"
        raise SetupError(f"{checkpoint} is an adapter; {advice}")
    if kind := CONVERTED.get(str(checkpoint.read_json("config.json").get("model_type"))):
        return ConvertedBlueprint(checkpoint, kind, threads)
    return None
