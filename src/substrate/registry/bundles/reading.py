"""Checks a bundle, unpacks it into the cache, and serves it from there."""

import os
import zipfile
from importlib.metadata import version
from pathlib import Path

import msgspec

from substrate.compiler import first_release
from substrate.compiler.build import usable_instruction_sets
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.models.checkpoint import Checkpoint, folder_for_named
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint, Sites
from substrate.registry.blueprints.targets import Target, read_checkpoint
from substrate.registry.blueprints.vision import ReadyBlueprint, VisionBlueprint
from substrate.registry.blueprints.voice import VoiceBlueprint
from substrate.registry.bundles import manifest
from substrate.registry.bundles.manifest import Manifest, Versioned
from substrate.store.cache import cached_folder, content_digest
from substrate.tasks.contract import Model
from substrate.tasks.generate.vocabulary import Vocabulary

_MAX_MANIFEST_BYTES = 2**20
_DAMAGE = KeyError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile  # what zipfile raises for it


class _Bundled(Checkpoint):
    def named_by_config(self, source: str, newest: bool = True) -> Checkpoint:
        return _Bundled(self.source, self.folder / folder_for_named(source))

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.read_as(manifest.SHAPES, dict[str, tuple[int, ...]])


class FirstBundled(_Bundled):
    """In a bundle of format 1, Gemma 3 has its processor's config but no encoder of images."""

    has_preprocessor = False
    is_in_a_first_bundle = True


class BundleBlueprint(Blueprint):
    def __init__(
        self, path: Path, threads: int, progress: Progress, target: Target, image_size: int | None = None
    ) -> None:
        self._path, self.manifest = path, _read_manifest(path)
        if self.manifest.processor and not target.runs_compiled_bundles:
            raise SetupError(f"{path} holds programs for a processor; serve its checkpoint, or use --device cpu")
        self._check_processor()
        self._folder = cached_folder("bundles", [content_digest(path)], lambda folder: self._unpack(folder, progress))
        bundled, sizes = (FirstBundled, first_release.SIZES) if self.manifest.format == 1 else (_Bundled, None)
        checkpoint = bundled(str(path), self._folder / "checkpoint")
        voices = (VoiceBlueprint.of(file, threads) for file in self._folder.glob(f"{manifest.VOICE}/*"))
        self._inner = next(filter(None, voices), None) or read_checkpoint(
            checkpoint, self.manifest.weights, threads, sizes=sizes, image_size=image_size
        )
        self.kind, self.weights, self.context = self._inner.kind, self._inner.weights, self._inner.context
        if not manifest.is_callable(self.manifest, self._inner):
            raise SetupError(
                f"{path} was made by another Substrate ({self.manifest.made_by}), whose programs this one "
                f"({version('substrate-inference')}) cannot run; make it again with `substrate compile --out`"
            )

    @property
    def sites(self) -> Sites:
        return self._inner.sites

    @property
    def text_vocabulary(self) -> Vocabulary | None:
        return self._inner.text_vocabulary

    def footprint(self, built: Built | None = None) -> Footprint:
        return self._inner.footprint(built)

    def build(self, progress: Progress = silent) -> Built:
        if isinstance(self._inner, CompiledBlueprint):
            self._inner.read_task()
        if isinstance(self._inner, ReadyBlueprint | VoiceBlueprint):
            return self._inner.build(progress)
        built = Built(self.manifest.version, {path.name: path for path in (self._folder / "built").iterdir()})
        return self._inner.at_its_size(built) if isinstance(self._inner, VisionBlueprint) else built

    def load(self, built: Built, cache_pages: int) -> Model:
        return self._inner.load(built, cache_pages)

    def _check_processor(self) -> None:
        wanted, machine, usable = self.manifest.processor, os.uname().machine, usable_instruction_sets()
        if wanted and (wanted.machine != machine or wanted.instruction_set not in usable):
            raise SetupError(
                f"{self._path} is for {wanted.machine} with {wanted.instruction_set}, and this processor is {machine} "
                f"with {usable[0]}; make it on such a machine, with `substrate compile --instruction-set {usable[0]}`"
            )

    def _unpack(self, folder: Path, progress: Progress) -> None:
        with zipfile.ZipFile(self._path) as archive:
            for index, (name, member) in enumerate(self.manifest.members.items()):
                progress("checking and unpacking", index / len(self.manifest.members))
                try:
                    entry = archive.getinfo(name)
                    plain = (entry.compress_type, entry.file_size) == (zipfile.ZIP_STORED, member.bytes)
                    whole = plain and manifest.member_of(Path(archive.extract(entry, folder))) == member
                except _DAMAGE:
                    whole = False
                if not whole:
                    raise SetupError(f"{self._path} is damaged: {name} does not match its checksum; copy it again")
        progress("checking and unpacking", 1)


def _read_manifest(path: Path) -> Manifest:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(manifest.NAME).compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile
            with archive.open(manifest.NAME) as file:
                text, names = file.read(_MAX_MANIFEST_BYTES), archive.namelist()
        if (found := msgspec.json.decode(text, type=Versioned).format) > manifest.FORMAT:
            raise SetupError(f"{path} has format {found}, from a newer Substrate; this one reads {manifest.FORMAT}")
        read = msgspec.json.decode(text, type=Manifest)
    except (*_DAMAGE, msgspec.DecodeError) as error:
        raise SetupError(
            f"{path} is a file, but no GGUF file and no whole bundle; name the folder that holds config.json and the "
            "weights, or copy the file again"
        ) from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if unlisted := set(names).difference(read.members, [manifest.NAME]):
        raise SetupError(f"{path} is damaged: {manifest.NAME} does not list {min(unlisted)[:200]!r}; copy it again")
    return read
