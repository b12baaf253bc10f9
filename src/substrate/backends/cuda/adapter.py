"""An adapter, loaded: a copy on the GPU of its file for each program of its base."""

from collections.abc import Mapping
from pathlib import Path

import torch

from substrate.backends.cpu.memory import MappedFile
from substrate.backends.cuda.gpu import Gpu
from substrate.backends.cuda.room import loading


class CudaAdapter:
    def __init__(self, gpu: Gpu, files: Mapping[str, Path]) -> None:
        """`files` go by the `site_layout` of their programs, and so do `copies`."""
        self._gpu, self._files = gpu, {layout: MappedFile(path) for layout, path in files.items()}
        self.copies: dict[str, torch.Tensor] = {}

    def load(self) -> None:
        for file in self._files.values():
            file.load()
        with loading(self._gpu, sum(len(file.bytes) for file in self._files.values())):
            self.copies = {key: torch.tensor(file.bytes, device=self._gpu.where) for key, file in self._files.items()}

    def unload(self) -> None:
        self.copies = {}
        self._gpu.trim()
