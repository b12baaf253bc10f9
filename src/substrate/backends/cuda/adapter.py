"""An adapter, loaded: a copy on the card of its file for each program of its base."""

from collections.abc import Mapping
from pathlib import Path

import torch

from substrate.backends.cpu.memory import MappedFile
from substrate.backends.cuda.card import Card
from substrate.backends.cuda.room import loading


class CudaAdapter:
    def __init__(self, card: Card, files: Mapping[str, Path]) -> None:
        """`files` go by the `site_layout` of their programs, and so do `copies`."""
        self._card, self._files = card, {layout: MappedFile(path) for layout, path in files.items()}
        self.copies: dict[str, torch.Tensor] = {}

    def load(self) -> None:
        for file in self._files.values():
            file.load()
        with loading(self._card, sum(len(file.bytes) for file in self._files.values())):
            self.copies = {key: torch.tensor(file.bytes, device=self._card.where) for key, file in self._files.items()}

    def unload(self) -> None:
        self.copies = {}
        self._card.trim()
