"""Builds a checkpoint into a bundle."""

import os
import tempfile
import zipfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import msgspec
from safetensors.numpy import save_file

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.models.checkpoint import INDEX, Checkpoint
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.targets import read_checkpoint
from substrate.registry.bundles import manifest
from substrate.registry.bundles.manifest import Manifest, Processor


@dataclass(frozen=True)
class _Watched(Checkpoint):
    """Notes each file that a model reads or looks for, so that no kind of model has to list its own."""

    prefix: str = "checkpoint"
    seen: dict[str, Path] = field(default_factory=dict)

    def named_by_config(self, source: str) -> Checkpoint:
        other, prefix = super().named_by_config(source), f"{self.prefix}/{manifest.folder_for_named(source)}"
        return _Watched(other.source, other.folder, other.revision, prefix, self.seen)

    def has(self, name: str) -> bool:
        if (self.folder / name).is_file():
            self.seen[f"{self.prefix}/{name}"] = self.folder / name
        return super().has(name)

    def read_text(self, name: str) -> str:
        self.has(name)
        return super().read_text(name)


def write_bundle(source: str, weights: WeightFormat, instruction_set: str, out: Path, progress: Progress) -> Manifest:
    plain = Checkpoint.open(source, progress)
    checkpoint = _Watched(plain.source, plain.folder, plain.revision)
    blueprint = read_checkpoint(checkpoint, weights, 1, instruction_set)
    built, packed = blueprint.build(progress), {*plain.weight_files(progress), plain.folder / INDEX}
    files = {name: path for name, path in checkpoint.seen.items() if path not in packed}
    files |= {f"built/{name}": path for name, path in built.files.items()}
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
                source=source if plain.revision else plain.folder.resolve().name,
                version=built.version,
                weights=weights,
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
