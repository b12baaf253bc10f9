"""substrate compile"""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from substrate.backends.cpu.profile import Profile, profile_program
from substrate.cli.flags import File, Json
from substrate.cli.output import Row, print_result
from substrate.cli.progress import ProgressDisplay, configure_logging
from substrate.compiler.build import best_instruction_set, usable_instruction_sets
from substrate.compiler.emit import emit
from substrate.compiler.formats import WeightFormat
from substrate.compiler.pipeline import Compiled
from substrate.core.errors import SetupError
from substrate.core.machine import usable_threads
from substrate.core.references import without_address
from substrate.models.sources import file_of, open_checkpoint, pin
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.targets import read_checkpoint
from substrate.registry.blueprints.voice import VoiceBlueprint
from substrate.registry.bundles.writing import write_bundle
from substrate.store.pruning import building


def compile_model(
    source: str,
    /,
    *,
    weights: WeightFormat | None = None,
    out: File | None = None,
    instruction_set: Literal["amx", "avx512", "avx2", "neon", "portable"] | None = None,
    show_c: bool = False,
    profile: bool = False,
    json: Json = False,
) -> None:
    """Compile or convert a model into the cache, so that serving it starts at once; or into a bundle.

    Parameters
    ----------
    source
        A Hugging Face id or page, a folder or a GGUF file.
    weights
        The number format of the weights. By default int8, or one bit more than a quantised source has.
    out
        Write a bundle here: one file, which a machine with no network and no compiler can serve.
    instruction_set
        That of the machine which will serve it. By default, this one's best.
    show_c
        Print the generated C, and build nothing.
    profile
        Time each phase in a few typical steps, beside what this machine's memory and arithmetic allow.
    """
    configure_logging()
    source = without_address(source)
    target = instruction_set or best_instruction_set()
    if sum(map(bool, (out, show_c, profile))) > 1:
        raise SetupError("give only one of --out, --show-c and --profile")
    with building():
        _compile(source, weights, target, out, show_c, profile, json)


def _compile(
    source: str, weights: WeightFormat | None, target: str, out: Path | None, show_c: bool, profile: bool, json: bool
) -> None:
    progress = ProgressDisplay(source)
    if out:
        manifest = write_bundle(source, weights, target, out, progress)
        facts = {"bundle": str(out), "bytes": out.stat().st_size, "version": manifest.version}
        facts |= msgspec.to_builtins(manifest.processor) or {}
        return print_result(facts, json, _lines([facts]))
    voice = VoiceBlueprint.of(file_of(pinned := pin(source), progress))
    blueprint = voice or read_checkpoint(open_checkpoint(pinned, progress), weights, 1, target)
    if not (show_c or profile):
        programs = _programs(blueprint, blueprint.build(progress).files, target)
        return print_result({"kind": blueprint.kind, "programs": programs}, json, _lines(programs))
    if not isinstance(blueprint, CompiledBlueprint):
        raise SetupError(f"{source} is run by ONNX Runtime, so it has no C to show and no phases to profile")
    if show_c:
        return print("\n".join(emit(plan, target) for plan in blueprint.plans), end="")
    return _print_profiles(blueprint.compile(progress), target, json)


def _programs(blueprint: object, files: Mapping[str, Path], target: str) -> list[Row]:
    if not isinstance(blueprint, CompiledBlueprint):
        return [{"program": str(file)} for file in files.values()]
    return [
        {
            "program": str(files[f"program-{index}"]),
            "instruction_set": target,
            "phases": len(plan.phases),
            "weights": str(files[f"weights-{index}"]),
            "weights_bytes": plan.weights_bytes,
        }
        for index, plan in enumerate(blueprint.plans)
    ]


def _lines(groups: Sequence[Row]) -> str:
    return "\n\n".join("\n".join(f"{name}: {value}" for name, value in facts.items()) for facts in groups)


def _print_profiles(programs: Sequence[Compiled], instruction_set: str, json: bool) -> None:
    if instruction_set not in (usable := usable_instruction_sets()):
        raise SetupError(f"this processor cannot run {instruction_set}; it has {', '.join(usable)}")
    profiles = [asyncio.run(profile_program(each, instruction_set, usable_threads())) for each in programs]
    if json:
        print(msgspec.json.encode({"instruction_set": instruction_set, "programs": profiles}).decode())
    else:
        headed = (
            f"program {n} of {len(profiles)}, {instruction_set}, {_profile_text(x)}" for n, x in enumerate(profiles, 1)
        )
        print("\n\n".join(headed))


def _profile_text(profile: Profile) -> str:
    integers, floats = profile.integer_products_per_s / 1e9, profile.float_products_per_s / 1e9
    shorts = profile.short_products_per_s / 1e9
    lines = [
        f"{profile.threads} threads",
        f"ceilings: {profile.bytes_per_s / 1e9:.1f} GB/s; multiply-adds a second: "
        f"{integers:.0f} G of 8-bit integers, {shorts:.0f} G of 16-bit, {floats:.0f} G of floats",
    ]
    for step in profile.steps:
        lines += ["", f"{step.step}: {step.ms:.2f} ms", f"{'ms':>10}  of step  {'of its ceiling':<16}  phases"]
        for phase in step.phases:
            ceiling = f"{phase.share_of_ceiling:4.0%} {phase.bound}" if phase.share_of_ceiling else ""
            lines.append(f"{phase.ms:10.3f}  {phase.ms / step.ms:7.1%}  {ceiling:<16}  {phase.phases} of {phase.name}")
        predicted = (f"{each.ms:.2f} ms on {each.threads} threads ({each.speed_up:.1f}×)" for each in step.predicted)
        lines.append(f"a prediction from its tiles' times on one thread, memory aside: {', '.join(predicted)}")
    return "\n".join(lines)
