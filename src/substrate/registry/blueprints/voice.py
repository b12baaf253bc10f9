"""From a Piper voice's two files to a model that speaks."""

from dataclasses import replace
from pathlib import Path

from substrate.backends.onnx.files import Copy, OnnxFile, digest_of, files_of
from substrate.backends.onnx.memory import POOL_PAGE_BYTES
from substrate.backends.onnx.program import open_programs
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.requests import Kind
from substrate.core.versions import version_of
from substrate.ipc.parcels import recipe
from substrate.models.voices import config_beside, read_config
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint
from substrate.registry.blueprints.foreign import OWN_MIB, check_printable, foreign_footprint
from substrate.store.cache import content_digest
from substrate.tasks.contract import Model
from substrate.tasks.speak.espeak import find_espeak
from substrate.tasks.speak.model import Voice

_ESPEAK_BYTES = 20 * 2**20  # its process outlives an eviction


class VoiceBlueprint(Blueprint):
    kind: Kind = "speak"

    def __init__(self, path: Path, config: Path, threads: int) -> None:
        check_printable(path)
        self._path, self._threads, self._config_path, self._config = path, threads, config, read_config(config)
        self._bytes = sum(each.stat().st_size for each in files_of(path))

    @staticmethod
    def of(file: Path | None, threads: int = 1) -> "VoiceBlueprint | None":
        """None unless the file is a voice."""
        return VoiceBlueprint(file, config, threads) if file and (config := config_beside(file)) else None

    def footprint(self, built: Built | None = None) -> Footprint:
        return replace(foreign_footprint(["voice"], self._bytes), kept_bytes=_ESPEAK_BYTES)

    def build(self, progress: Progress = silent) -> Built:
        files = {str(x.relative_to(self._path.parent)): x for x in (*files_of(self._path), self._config_path)}
        return Built(version_of([content_digest(self._config_path), digest_of(self._path)]), files)

    def load(self, built: Built, cache_pages: int) -> Model:
        find_espeak()
        copy = Copy(self._path)
        if self.build().version != built.version or read_config(self._config_path) != self._config:
            raise SetupError(f"{self._path} changed while it was being read; add it once it is whole")
        files = [(OnnxFile.at(copy.path, self._path), OWN_MIB["voice"] * 2**20)]
        programs = recipe(open_programs, files, self._threads, cache_pages * POOL_PAGE_BYTES, False)
        return Voice(self._config, built.version, programs, copy)
