"""Takes the GPU's memory. All that a step needs is taken when its model is loaded."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from substrate.backends.cuda.gpu import Gpu
from substrate.core.errors import SetupError, UnavailableError


@contextlib.contextmanager
def loading(gpu: Gpu, size: int) -> Iterator[None]:
    try:
        with gpu.loading():
            yield
    except torch.OutOfMemoryError:
        sizes = f"{size / 2**30:.2f} GiB more; another program may be using it"
        message = f"{gpu.name} has no room for {sizes}, so try a lower --memory, int4 weights or a smaller model"
        raise SetupError(message, code="insufficient_memory") from None


def allocate(gpu: Gpu, size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=gpu.where)


def widen(gpu: Gpu, stored: NDArray[Any]) -> torch.Tensor:
    """Weights travel in their stored type, with bfloat16 as uint16, and become float32 on the GPU."""
    # A mapped file is copied first, so that the driver, which steps need too, never waits for the disk.
    rows = torch.from_numpy(np.require(stored, requirements=["C", "W", "A"]))
    return (rows.view(torch.bfloat16) if stored.dtype == np.uint16 else rows).to(gpu.where).float()


class CrossKVBuffer:
    """One sequence's cross-attention. Its room goes back to `spare` when nothing holds it."""

    def __init__(self, room: torch.Tensor, spare: list[torch.Tensor]) -> None:
        self.address, self.size = room.data_ptr(), len(room)
        weakref.finalize(self, spare.append, room)


class CrossKVBuffers:
    """Those of one model, whose programs share them."""

    def __init__(self, gpu: Gpu, count: int, size: int) -> None:
        self._gpu, self._count, self._size = gpu, count, size
        self._spare: list[torch.Tensor] = []

    def load(self) -> None:
        self._spare += [allocate(self._gpu, self._size) for _ in range(self._count - len(self._spare)) if self._size]

    def unload(self) -> None:
        self._spare = []

    def take(self) -> CrossKVBuffer | None:
        """Past those that were set aside, a new sequence gets one only if the GPU happens to have room."""
        if not self._size:
            return None
        try:
            return CrossKVBuffer(self._spare.pop() if self._spare else allocate(self._gpu, self._size), self._spare)
        except torch.OutOfMemoryError:
            raise UnavailableError(
                "the GPU has no room for another sequence just now", code="overloaded", cause="cache"
            ) from None
