"""Tells from a source which blueprint it has."""

import os

import msgspec

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.models.gguf.checkpoint import is_gguf
from substrate.models.sources import file_of, open_checkpoint, pin
from substrate.registry.blueprints.adapter import AdapterBlueprint
from substrate.registry.blueprints.contract import Blueprint, Sites
from substrate.registry.blueprints.drafted import DraftedBlueprint, blaming_the_draft
from substrate.registry.blueprints.foreign import OnnxBlueprint
from substrate.registry.blueprints.targets import target_for
from substrate.registry.blueprints.voice import VoiceBlueprint
from substrate.registry.bundles.reading import BundleBlueprint


class Source(msgspec.Struct, frozen=True):
    """All that another process needs to build the same files."""

    place: str
    weights: WeightFormat | None = None  # or else its source decides
    threads: int = 1
    base_sites: Sites | None = None  # which makes it an adapter
    newest: bool = True  # whether Hugging Face is asked for a newer revision than the cache has
    capability: int = 0  # of the GPU that will run it; 0 for the processor
    draft: bytes = b""  # the place of a smaller model, as the file system spells it
    batch: bool = False  # whether different requests may share a step of an ONNX file
    base: tuple[bytes, bytes] = b"", b""  # the source of an adapter's base, and its place; spelt as `draft` is
    image_size: int | None = None  # at which a detector sees an image

    def read(self, progress: Progress = silent) -> Blueprint | AdapterBlueprint:
        try:
            blueprint = self._read(progress)
        except OSError as error:
            raise SetupError(f"cannot read {self.place}: {error.strerror}") from error
        if not self.draft:
            return blueprint
        source = msgspec.structs.replace(self, place=os.fsdecode(self.draft), weights=None, draft=b"", image_size=None)
        with blaming_the_draft():
            draft = source.read(progress)
        assert not isinstance(blueprint, AdapterBlueprint) and not isinstance(draft, AdapterBlueprint)
        return DraftedBlueprint(blueprint, draft)

    def _read(self, progress: Progress) -> Blueprint | AdapterBlueprint:
        target, pinned = target_for(self.capability), pin(self.place, self.newest)
        if self.base_sites:
            base_source, base_place = map(os.fsdecode, self.base)
            adapter = open_checkpoint(pinned, progress, self.newest)
            return AdapterBlueprint(adapter, self.base_sites, target.packing, base_source, base_place)
        if voice := VoiceBlueprint.of(file := file_of(pinned, progress), self.threads):
            return voice
        if file and file.suffix.lower() == ".onnx":
            return OnnxBlueprint(file, self.threads, self.batch)
        if file and not is_gguf(file):
            return BundleBlueprint(file, self.threads, progress, target, self.image_size)
        return target.read(open_checkpoint(pinned, progress, self.newest), self.weights, self.threads, self.image_size)
