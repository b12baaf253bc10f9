"""A node's engines, and which of them a model goes to."""

import os
from collections.abc import Sequence
from pathlib import Path

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.core.machine import usable_memory
from substrate.engine.process import EngineProcess
from substrate.models.gguf.checkpoint import is_gguf
from substrate.registry.listing import Listing
from substrate.registry.memory import MemoryBudget


class Devices:
    def __init__(self, engines: Sequence[EngineProcess], memory: int | None, weights: WeightFormat | None) -> None:
        """A GPU's engine must have started. `memory` is that GPU's, if there is one."""
        self.engines, self.weights = engines, weights  # for a model that names none
        self._gpus = [each for each in engines if each.device.is_gpu]
        self._processors = [each for each in engines if not each.device.is_gpu]
        self.budgets: dict[EngineProcess, MemoryBudget] = {}  # the one that takes models by default comes first
        for gpu in self._gpus:
            free = gpu.hardware.free_bytes
            self.budgets[gpu] = MemoryBudget(min(memory or free * 9 // 10, free))
        if self._processors:
            own = (None if self._gpus else memory) or usable_memory() * 9 // 10
            self.budgets |= dict.fromkeys(self._processors, MemoryBudget(own, len(self._processors)))

    def for_compiled(self, listing: Listing, place: str) -> list[EngineProcess]:
        """A GPU; or else every group of cores, each with a cache of its own, since they share the mapped weights."""
        is_bundle = os.path.isfile(place) and not is_gguf(Path(place))  # noqa: PTH113  (Path's may raise)
        return self._named(listing) or (self._processors if is_bundle else []) or self._gpus or self._processors

    def for_foreign(self, listing: Listing) -> EngineProcess:
        """Only one, since each would need a process with a copy of the weights."""
        return (self._named(listing) or self._processors or self._gpus)[-1]

    def _named(self, listing: Listing) -> list[EngineProcess]:
        named = [x for x in self.engines if listing.device in (x.device.name, x.device.name.partition(":")[0])]
        if listing.device and not named:
            known = ", ".join(each.device.name for each in self.engines)
            raise SetupError(f"this server has no device {listing.device[:100]!r}; it has: {known}", param="device")
        return named
