"""One file for each architecture, named after its `model_type`, so this folder is the registry.

Each file has a `Config`, which config.json is checked against, and `build(config)`, which gives the graph.
"""

import importlib
import pkgutil

import msgspec

from substrate.core.errors import SetupError
from substrate.graph.ops import Graph
from substrate.models.checkpoint import Checkpoint


def build_graph(checkpoint: Checkpoint) -> Graph:
    config = checkpoint.read_json("config.json")
    known = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if (model_type := config.get("model_type")) not in known:
        raise SetupError(f"{checkpoint}: architecture {model_type!r} is not supported; these are: {', '.join(known)}")
    if config.get("quantization_config"):
        raise SetupError(f"{checkpoint}: its weights are already quantised; name the bf16, f16 or f32 original")
    architecture = importlib.import_module(f"{__name__}.{model_type}")
    try:
        graph: Graph = architecture.build(msgspec.convert(config, architecture.Config))
    except ValueError as error:
        raise SetupError(f"{checkpoint}: config.json: {error}") from error
    return graph
