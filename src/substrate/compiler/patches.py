"""Writes an adapter into the file that one program maps, as its kernels' `adapter` describes it."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from substrate.compiler.cuda.formats import DEPTH
from substrate.compiler.formats import PANEL, STRIPES, round_up
from substrate.compiler.lower import Site
from substrate.compiler.quantize import Bytes, Floats, as_bf16, pack_panels, pack_ranks
from substrate.core.progress import Progress
from substrate.models.lora import Lora
from substrate.store.cache import cached, content_digest

# Raise it whenever an adapter's file would be laid out otherwise. Bundles hold programs that read it.
PATCHES_VERSION = 1
_PATCH = struct.Struct("3q")
_ALIGNMENT = 64

Packing = Callable[[Floats, Floats, int], tuple[Bytes, Bytes]]  # from A, B and a site's bits


def for_the_processor(a: Floats, b: Floats, bits: int) -> tuple[Bytes, Bytes]:
    return _striped(a, bits), pack_panels(b, bits)


def for_a_gpu(a: Floats, b: Floats, bits: int) -> tuple[Bytes, Bytes]:
    a = np.pad(a, [(0, 0), (0, -a.shape[1] % DEPTH)])
    return as_bf16(a), as_bf16(b)


def compile_patches(sites: Sequence[Site], lora: Lora, packing: Packing, progress: Progress) -> Path:
    ingredients = [
        f"{packing.__name__} {PATCHES_VERSION}",
        repr(list(sites)),
        repr(lora.config),
        content_digest(lora.file),
    ]
    return cached("adapters", ingredients, lambda path: _write(sites, lora, packing, path, progress))


def _write(sites: Sequence[Site], lora: Lora, packing: Packing, path: Path, progress: Progress) -> None:
    table = bytearray(round_up(len(sites) * _PATCH.size + 1, _ALIGNMENT))
    with path.open("wb", buffering=2**23) as file:
        file.write(table)
        for index, site in enumerate(sites):
            if site.weight.whole in lora.modules:
                a, b = _balanced(*lora.read(site.weight))
                offsets = []
                for packed in packing(a, b, site.bits):
                    offsets.append(file.tell())
                    file.write(packed.tobytes() + bytes(-packed.nbytes % _ALIGNMENT))
                _PATCH.pack_into(table, index * _PATCH.size, len(a), *offsets)
            progress("packing the adapter", (index + 1) / len(sites))
        file.seek(0)
        file.write(table)


def _balanced(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The same product, with the rank filled to whole panels. B's columns get one length, since they share a scale."""
    lengths, spare = np.linalg.norm(b, axis=0), -len(a) % PANEL
    a, b = a * lengths[:, None], b / np.maximum(lengths, np.float32(1e-30))
    return np.pad(a, [(0, spare), (0, 0)]), np.pad(b, [(0, 0), (0, spare)])


def _striped(a: Floats, bits: int) -> Bytes:
    blocks = pack_ranks(a, bits)
    blocks = np.pad(blocks, [(0, -len(blocks) % STRIPES), (0, 0)])
    return blocks.reshape(-1, STRIPES, blocks.shape[1]).swapaxes(0, 1)
