"""An adapter, loaded: a mapped file for each program of its base."""

from collections.abc import Mapping
from pathlib import Path

from substrate.backends.cpu.memory import MappedFile
from substrate.ipc.parcels import remote


@remote
class CpuAdapter:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` go by the `site_layout` of their programs."""
        self.files = {layout: MappedFile(path) for layout, path in files.items()}

    def load(self) -> None:
        for file in self.files.values():
            file.load()

    def unload(self) -> None:
        for file in self.files.values():
            file.unload()
