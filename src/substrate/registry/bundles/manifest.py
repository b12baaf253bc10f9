"""A bundle is a zip file without compression. `bundle.json` says what it is for, and lists every other member.

Under `checkpoint/` are the small files that the model reads, and under `built/` is all that was built from the rest.
A checkpoint's own ONNX file stays with the first. A voice is only its own files, under `voice/`.
"""

import ctypes
import hashlib
from dataclasses import astuple
from pathlib import Path

import msgspec

from substrate.backends.cpu import abi
from substrate.compiler import layout
from substrate.compiler.formats import WeightFormat
from substrate.compiler.patches import PATCHES_VERSION
from substrate.compiler.plan import Plan, row_bytes
from substrate.convert.conversion import CONVERSION_VERSION
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.foreign import ConvertedBlueprint
from substrate.registry.blueprints.voice import VoiceBlueprint

NAME = "bundle.json"
FORMAT = 2
VOICE = "voice"
SHAPES = "shapes.json"  # of a checkpoint's tensors, if its sizes are taken from them
CALLS_VERSION = 1  # rises when a field of the kernels' or the pool's structures changes its meaning
_FIRST_LIMITS = 12  # those that 0.1.0 had

Bundleable = CompiledBlueprint | ConvertedBlueprint | VoiceBlueprint


class Versioned(msgspec.Struct):
    format: int


class Member(msgspec.Struct):
    bytes: int
    sha256: str


class Processor(msgspec.Struct):
    machine: str
    instruction_set: str


class Manifest(Versioned):
    made_by: str  # the release
    source: str
    version: str
    weights: WeightFormat
    processor: Processor | None  # an ONNX file runs on any
    fingerprint: str
    members: dict[str, Member]


def fingerprint(blueprint: Bundleable) -> str:
    """The server plans a bundle's programs afresh, and calls them by that plan. This covers all that those calls rely
    on, and nothing else: the kernels, the pool and the packing may change, since a bundle brings its own. Only adapters
    are packed by the server."""
    if isinstance(blueprint, VoiceBlueprint):
        return VOICE
    if isinstance(blueprint, ConvertedBlueprint):
        return hashlib.sha256(str(CONVERSION_VERSION).encode()).hexdigest()
    structures = [[ctypes.sizeof(field[1]) for field in each._fields_] for each in (*layout.STRUCTURES, abi.Run)]
    facts = CALLS_VERSION, PATCHES_VERSION, structures, list(map(relied_on, blueprint.plans))
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()


def relied_on(plan: Plan) -> object:
    """The sizes of what the server allocates, where it finds the output, and the order of an adapter's parts."""
    output = plan.output and (plan.scratch[plan.output], row_bytes(plan.output), plan.width, plan.output.row_stride)
    sites = [(site.weight.name, site.weight.shape, site.weight.part, site.bits) for site in plan.sites]
    limits = astuple(plan.limits)[:_FIRST_LIMITS] + (plan.limits.state_pages,) * bool(plan.limits.state_pages)
    return limits, plan.weights_bytes, plan.scratch_bytes, plan.page_bytes, output, sites


def is_callable(manifest: Manifest, blueprint: Bundleable) -> bool:
    """Format 1 fingerprinted the text of the kernels, which has changed since. Only 0.1.0 wrote it, and
    tests/release/test_stored.py shows that the server still calls programs as that release did."""
    if manifest.format != 1 or not isinstance(blueprint, CompiledBlueprint):
        return manifest.fingerprint == fingerprint(blueprint)
    packed = [member.bytes for name, member in sorted(manifest.members.items()) if name.startswith("built/weights-")]
    is_as_then = (manifest.made_by, CALLS_VERSION, PATCHES_VERSION) == ("0.1.0", 1, 1)
    return is_as_then and packed == [plan.weights_bytes for plan in blueprint.plans]


def member_of(path: Path) -> Member:
    with path.open("rb") as file:
        return Member(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
