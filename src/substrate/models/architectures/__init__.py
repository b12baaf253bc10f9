"""One file for each architecture, named after its `model_type` (LeRobot's `type`), so this folder is the registry.
A hyphen in that name is an underscore here.

Each has a `Config`, which config.json is checked against, and `build(config, checkpoint)`, which gives its network.
"""

import importlib
import pkgutil

import msgspec

from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint
from substrate.models.network import OTHER_WAYS, Network

_HEADS = "1_Pooling", "1_LogitScore"  # sentence-transformers' folders, of which config.json tells nothing


def build_network(checkpoint: Checkpoint) -> Network:
    config = checkpoint.read_json("config.json")
    model_type = config.get("model_type") or config.get("type")
    known = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if (name := str(model_type).replace("-", "_")) not in known:
        these = f"{', '.join(known)}, act, sam2, and those that classify images, detect objects or estimate depth"
        raise SetupError(
            f"{checkpoint}: architecture {model_type!r} is not supported; these are: {these}. {OTHER_WAYS}"
        )
    architecture = importlib.import_module(f"{__name__}.{name}")
    try:
        network: Network = architecture.build(msgspec.convert(config, architecture.Config), checkpoint)
    except ValueError as error:
        raise SetupError(f"{checkpoint}: config.json: {error}") from error
    if network.kind == "generate" and (head := next((x for x in _HEADS if checkpoint.has(f"{x}/config.json")), None)):
        raise SetupError(
            f"{checkpoint}: it embeds or ranks texts, as its {head} shows, and {model_type} is served only to "
            "write them; of the language models, a qwen3 with its modules.json can do that"
        )
    return network
