"""substrate compile"""

import json as json_module
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from substrate.cli.profile import print_profiles
from substrate.cli.progress import ProgressDisplay, configure_logging
from substrate.compiler.build import best_instruction_set
from substrate.compiler.emit import emit
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint
from substrate.node.blueprints.checkpoints import read_checkpoint
from substrate.node.blueprints.compiled import CompiledBlueprint
from substrate.node.bundles.writing import write_bundle


def compile_model(
    source: str,
    /,
    *,
    weights: WeightFormat = "int8",
    out: Path | None = None,
    instruction_set: Literal["amx", "avx512", "avx2", "neon", "portable"] | None = None,
    show_c: bool = False,
    profile: bool = False,
    json: bool = False,
) -> None:
    """Compile or convert a model into the cache, so that serving it starts at once; or into a bundle.

    Parameters
    ----------
    source
        A Hugging Face id or a folder.
    weights
        The number format of the weights.
    out
        Write a bundle here: one file, which a machine with no network and no compiler can serve.
    instruction_set
        That of the machine which will serve it. By default, this one's best.
    show_c
        Print the generated C, and build nothing.
    profile
        Time each phase in a few typical steps, beside what this machine's memory and arithmetic allow.
    json
        Print the result as JSON.
    """
    configure_logging()
    progress, target = ProgressDisplay(source), instruction_set or best_instruction_set()
    if Path(source).expanduser().is_file() and source.lower().endswith(".onnx"):
        raise SetupError(f"{source} is run by ONNX Runtime as it is, so there is nothing to compile or bundle")
    if profile and (out or show_c):
        raise SetupError("--profile goes with neither --out nor --show-c")
    if out and not show_c:
        manifest = write_bundle(source, weights, target, out := out.expanduser(), progress)
        facts = {"bundle": str(out), "bytes": out.stat().st_size, "version": manifest.version}
        facts |= msgspec.to_builtins(manifest.processor) or {}
        return print(json_module.dumps(facts) if json else _lines([facts]))
    blueprint = read_checkpoint(Checkpoint.open(source, progress), weights, 1, target)
    if show_c:
        if not isinstance(blueprint, CompiledBlueprint):
            raise SetupError(f"{source} is run by ONNX Runtime, so there is no C to show")
        return print("\n".join(emit(plan, target) for plan in blueprint.plans), end="")
    if profile:
        if not isinstance(blueprint, CompiledBlueprint):
            raise SetupError(f"{source} is run by ONNX Runtime, so it has no phases to profile")
        return print_profiles(blueprint.compile(progress), target, json)
    files = blueprint.build(progress).files
    programs: list[Mapping[str, object]] = [{"program": str(file)} for file in files.values()]
    if isinstance(blueprint, CompiledBlueprint):
        programs = [
            {
                "program": str(files[f"program-{index}"]),
                "instruction_set": target,
                "phases": len(plan.phases),
                "weights": str(files[f"weights-{index}"]),
                "weights_bytes": plan.weights_bytes,
            }
            for index, plan in enumerate(blueprint.plans)
        ]
    return print(json_module.dumps({"kind": blueprint.kind, "programs": programs}) if json else _lines(programs))


def _lines(groups: Sequence[Mapping[str, object]]) -> str:
    return "\n\n".join("\n".join(f"{name}: {value}" for name, value in facts.items()) for facts in groups)
