"""What `substrate compile --profile` prints."""

import asyncio
from collections.abc import Sequence

import msgspec

from substrate.backends.cpu.profile import Profile, profile_program
from substrate.compiler.build import usable_instruction_sets
from substrate.compiler.pipeline import Compiled
from substrate.core.errors import SetupError
from substrate.core.machine import usable_threads


def print_profiles(programs: Sequence[Compiled], instruction_set: str, json: bool) -> None:
    if instruction_set not in (usable := usable_instruction_sets()):
        raise SetupError(f"this processor cannot run {instruction_set}; it has {', '.join(usable)}")
    profiles = [asyncio.run(profile_program(each, instruction_set, usable_threads())) for each in programs]
    if json:
        print(msgspec.json.encode({"instruction_set": instruction_set, "programs": profiles}).decode())
    else:
        headed = (f"program {n} of {len(profiles)}, {instruction_set}, {_text(x)}" for n, x in enumerate(profiles, 1))
        print("\n\n".join(headed))


def _text(profile: Profile) -> str:
    integers, floats = profile.integer_products_per_s / 1e9, profile.float_products_per_s / 1e9
    lines = [
        f"{profile.threads} threads",
        f"ceilings: {profile.bytes_per_s / 1e9:.1f} GB/s; multiply-adds a second: "
        f"{integers:.0f} G of integers, {floats:.0f} G of floats",
    ]
    for step in profile.steps:
        lines += ["", f"{step.step}: {step.ms:.2f} ms", f"{'ms':>10}  of step  {'of its ceiling':<16}  phases"]
        for phase in step.phases:
            ceiling = f"{phase.share_of_ceiling:4.0%} {phase.bound}" if phase.share_of_ceiling else ""
            lines.append(f"{phase.ms:10.3f}  {phase.ms / step.ms:7.1%}  {ceiling:<16}  {phase.phases} of {phase.name}")
    return "\n".join(lines)
