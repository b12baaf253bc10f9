"""substrate compile"""

import json as json_module
from collections.abc import Mapping, Sequence

from substrate.backends.cpu.device import build_pool
from substrate.cli.progress import ProgressDisplay, configure_logging
from substrate.compiler.build import best_instruction_set
from substrate.compiler.emit import emit
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.node.foreign import ForeignBlueprint
from substrate.node.sources import read_source


def compile_model(source: str, /, *, weights: WeightFormat = "int8", show_c: bool = False, json: bool = False) -> None:
    """Compile or convert a model into the cache, so that serving it starts at once.

    Parameters
    ----------
    source
        A Hugging Face id or a folder.
    weights
        The number format of the weights.
    show_c
        Print the generated C, and build nothing.
    json
        Print the result as JSON.
    """
    configure_logging()
    blueprint, instruction_set = read_source(source, weights, 1, ProgressDisplay(source)), best_instruction_set()
    if isinstance(blueprint, ForeignBlueprint):
        if show_c:
            raise SetupError(f"{source} is run by ONNX Runtime, so there is no C to show")
        return _report(blueprint.kind, [{"program": str(file)} for file in blueprint.files], json)
    if show_c:
        print("\n".join(emit(plan, instruction_set) for plan in blueprint.plans), end="")
        return None
    programs = [
        {
            "program": str(compiled.library),
            "instruction_set": instruction_set,
            "phases": len(compiled.plan.phases),
            "weights": str(compiled.weights),
            "weights_bytes": compiled.plan.weights_bytes,
        }
        for compiled in blueprint.compile(ProgressDisplay(source))
    ]
    return _report(blueprint.network.kind, programs, json)


def _report(kind: str, programs: Sequence[Mapping[str, object]], json: bool) -> None:
    build_pool(ProgressDisplay("thread pool"))
    if json:
        print(json_module.dumps({"kind": kind, "programs": programs}))
    else:
        print("\n\n".join("\n".join(f"{name}: {value}" for name, value in facts.items()) for facts in programs))
