"""Tells from a source which blueprint it has."""

import os
from pathlib import Path

import msgspec

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.adapter import AdapterBlueprint
from substrate.registry.blueprints.contract import Blueprint, Sites
from substrate.registry.blueprints.drafted import DraftedBlueprint, blaming_the_draft
from substrate.registry.blueprints.foreign import OnnxBlueprint
from substrate.registry.blueprints.targets import target_for
from substrate.registry.bundles.reading import BundleBlueprint
from substrate.registry.listing import is_onnx_file


class Source(msgspec.Struct, frozen=True):
    """All that another process needs to build the same files."""

    place: str
    weights: WeightFormat = "int8"
    threads: int = 1
    base_sites: Sites | None = None  # which makes it an adapter
    newest: bool = True  # whether Hugging Face is asked for a newer revision than the cache has
    capability: int = 0  # of the GPU that will run it; 0 for the processor
    draft: bytes = b""  # the place of a smaller model, as the file system spells it
    batch: bool = False  # whether different requests may share a step of an ONNX file
    base: bytes = b""  # the place of an adapter's base, spelt as `draft` is

    def read(self, progress: Progress = silent) -> Blueprint | AdapterBlueprint:
        try:
            blueprint = self._read(progress)
        except OSError as error:
            raise SetupError(f"cannot read {self.place}: {error.strerror}") from error
        if not self.draft:
            return blueprint
        source = msgspec.structs.replace(self, place=os.fsdecode(self.draft), weights="int8", draft=b"")
        with blaming_the_draft():
            draft = source.read(progress)
        assert not isinstance(blueprint, AdapterBlueprint) and not isinstance(draft, AdapterBlueprint)
        return DraftedBlueprint(blueprint, draft)

    def _read(self, progress: Progress) -> Blueprint | AdapterBlueprint:
        path = Path(os.path.expanduser(self.place))  # noqa: PTH111  (Path's raises for an unknown user)
        target = target_for(self.capability)
        if self.base_sites:
            return AdapterBlueprint(self._open(progress), self.base_sites, target.packing, os.fsdecode(self.base))
        if is_onnx_file(self.place):
            return OnnxBlueprint(path, self.threads, self.batch)
        if path.is_file():
            return BundleBlueprint(path, self.threads, progress, target)
        return target.read(self._open(progress), self.weights, self.threads)

    def _open(self, progress: Progress) -> Checkpoint:
        return Checkpoint.open(self.place, progress, self.newest)
