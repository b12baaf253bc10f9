"""What a node computes with: its device, its memory, and how it uses them unless a model says otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from substrate.backends.contract import Device, Loadable
from substrate.backends.cpu.device import CpuDevice
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.registry.blueprints.targets import target_for
from substrate.registry.machine import usable_memory


@dataclass(frozen=True)
class Means:
    device: Device
    threads: int
    memory: int  # of the card, if there is one
    weights: WeightFormat = "int8"  # for a model that names none
    capability: int = 0  # of that card
    device_name: str = ""
    speculates: bool = True

    def open_adapter(self, files: Mapping[str, Path]) -> Loadable:
        return target_for(self.capability).open_adapter(files)


def on_the_processor(threads: int, memory: int | None, weights: WeightFormat) -> Means:
    return Means(CpuDevice(threads), threads, memory or usable_memory() * 9 // 10, weights, 0, f"{threads} threads")


def on_the_card(threads: int, memory: int | None, weights: WeightFormat) -> Means:
    try:
        from substrate.backends.cuda import card, device
    except ModuleNotFoundError as error:
        advice = 'install the project with `pip install ".[server,cuda]"`'
        raise SetupError(f"--device cuda needs {error.name}; {advice}") from error
    own = card.the_card()
    return Means(device.CudaDevice(), threads, memory or own.free_bytes() * 9 // 10, weights, own.capability, own.name)
