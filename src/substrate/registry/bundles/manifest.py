"""A bundle is a zip file without compression. `bundle.json` says what it is for, and lists every other member.

Under `checkpoint/` are the small files that the model reads, and under `built/` is all that was built from the rest.
"""

import hashlib
from pathlib import Path
from urllib.parse import quote

import msgspec

from substrate.backends.cpu.libraries import POOL_SOURCE
from substrate.compiler.build import kernel_headers
from substrate.compiler.emit import emit
from substrate.compiler.formats import WeightFormat
from substrate.compiler.pack import PACKING_VERSION
from substrate.convert.conversion import CONVERSION_VERSION
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.foreign import ConvertedBlueprint

NAME = "bundle.json"
FORMAT = 1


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


def fingerprint(blueprint: CompiledBlueprint | ConvertedBlueprint) -> str:
    """The server plans a bundle's programs afresh, and calls them by that plan. This is equal only if that is safe."""
    parts = [str(CONVERSION_VERSION)]
    if isinstance(blueprint, CompiledBlueprint):
        programs = (emit(plan, "portable") for plan in blueprint.plans)
        parts = [str(PACKING_VERSION), POOL_SOURCE.read_text(), *kernel_headers(), *programs]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def member_of(path: Path) -> Member:
    with path.open("rb") as file:
        return Member(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def folder_for_named(source: str) -> str:
    """Where another checkpoint lies that the model's config names."""
    return f"named-{quote(source, safe='')}"
