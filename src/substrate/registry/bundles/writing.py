"""Builds a checkpoint or a voice into a bundle."""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import msgspec
from safetensors.numpy import save_file

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.models.checkpoint import Checkpoint, folder_for_named
from substrate.models.sources import file_of, open_checkpoint, pin, reference_in
from substrate.models.stored import Stored
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.targets import read_checkpoint
from substrate.registry.blueprints.vision import ReadyBlueprint
from substrate.registry.blueprints.voice import VoiceBlueprint
from substrate.registry.bundles import manifest
from substrate.registry.bundles.manifest import Manifest, Processor
from substrate.store.cache import cached


@dataclass(frozen=True)
class _Watched(Checkpoint):
    """Notes each file that a model reads or looks for, so that no kind of model has to list its own."""

    plain: Checkpoint = field(kw_only=True)  # which reads the weights, since a bundle has them packed
    prefix: str = field(kw_only=True)
    seen: dict[str, Path] = field(kw_only=True)

    @staticmethod
    def of(plain: Checkpoint, prefix: str, seen: dict[str, Path]) -> "_Watched":
        return _Watched(plain.source, plain.folder, plain.pinned, plain=plain, prefix=prefix, seen=seen)

    def named_by_config(self, source: str, newest: bool = True) -> Checkpoint:
        named = super().named_by_config(source, newest)
        return _Watched.of(named, f"{self.prefix}/{folder_for_named(source)}", self.seen)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.plain.tensor_shapes()
        text = msgspec.json.encode(shapes)
        self.seen[f"{self.prefix}/{manifest.SHAPES}"] = cached("shapes", [text.decode()], lambda x: x.write_bytes(text))
        return shapes

    def holds(self, tensor: str) -> bool:
        """Whoever serves the bundle could not tell, and must build the same graphs."""
        return False

    def weight_files(self, progress: Progress) -> list[Path]:
        return self.plain.weight_files(progress)

    def stored_tensors(self, files: Sequence[Path]) -> dict[str, Stored]:
        return self.plain.stored_tensors(files)

    def code_bits(self) -> int | None:
        return self.plain.code_bits()

    def has(self, name: str) -> bool:
        if (self.folder / name).is_file():
            self.seen[f"{self.prefix}/{name}"] = self.folder / name
        return super().has(name)

    def read_text(self, name: str) -> str:
        self.has(name)
        return super().read_text(name)


def write_bundle(
    source: str, weights: WeightFormat | None, instruction_set: str, out: Path, progress: Progress
) -> Manifest:
    files: dict[str, Path] = {}
    blueprint: manifest.Bundleable
    if voice := VoiceBlueprint.of(file_of(pinned := pin(source), progress)):
        blueprint, within, name = voice, manifest.VOICE, pinned if reference_in(source) else Path(source).name
    else:
        plain = open_checkpoint(pinned, progress)
        blueprint = read_checkpoint(_Watched.of(plain, "checkpoint", files), weights, 1, instruction_set)
        within = "checkpoint" if isinstance(blueprint, ReadyBlueprint) else "built"
        name = plain.source if reference_in(source) else plain.place.resolve().name
    built = blueprint.build(progress)
    files |= {f"{within}/{name}": path for name, path in built.files.items()}
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".bundle-") as folder:
            processor = None
            if isinstance(blueprint, CompiledBlueprint):
                processor = Processor(os.uname().machine, instruction_set)
                if others := blueprint.network.other_weights:
                    tensors = Tensors(plain, others)
                    files["checkpoint/model.safetensors"] = path = Path(folder, "others")
                    save_file({weight.name: tensors.read(weight) for weight in others}, path)
            written = Manifest(
                format=manifest.FORMAT,
                made_by=version("substrate-inference"),
                source=name,
                version=built.version,
                weights=blueprint.weights or "int8",
                processor=processor,
                fingerprint=manifest.fingerprint(blueprint),
                members={name: manifest.member_of(path) for name, path in files.items()},
            )
            _write_zip(whole := Path(folder, "bundle"), written, files)
            whole.replace(out)
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror}") from error
    return written


def _write_zip(path: Path, written: Manifest, files: dict[str, Path]) -> None:
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        archive.writestr(manifest.NAME, msgspec.json.format(msgspec.json.encode(written)))
        for name, file in files.items():
            archive.write(file, name)
