"""Reads a checkpoint's weights as float32, a few rows at a time if need be, on the host or on a device."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.graph.ops import Weight
from substrate.models.checkpoint import Checkpoint

# Far above any trained weight, and low enough that squares and their sums stay finite in float32.
LARGEST = 1e15
FLOAT_TYPES = ("BF16", "F16", "F32")
# Each read parses its file's header again, and that is long where there are thousands of experts.
_SLABS_IN_A_READ = 8
_OF_AN_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<module>gate|up|down)_proj\.weight")
# The names that a language model's head may have, by that of the embeddings which it may be tied to.
_HEADS = {
    "model.embed_tokens.weight": ["lm_head.weight"],
    "language_model.model.embed_tokens.weight": ["language_model.lm_head.weight", "lm_head.weight"],
}

Found = dict[str, tuple[tuple[int, ...], str]]  # each tensor's shape and type
Floats = TypeVar("Floats")  # an array of float32, of NumPy's or of a library with the same operators


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a weight is stored: in the tensor of this name and shape, from row `first` on."""

    name: str
    shape: tuple[int, ...]
    first: int
    expert: int | None = None  # in a tensor that holds them all


class Tensors:
    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Weight], progress: Progress = silent) -> None:
        """Checks that every needed weight is there, in its shape and in a float type."""
        self._checkpoint = checkpoint
        self.files = checkpoint.weight_files(progress)
        self._homes: dict[str, Path] = {}
        found: Found = {}
        for path in self.files:
            found |= (own := list_tensors(checkpoint, path))
            self._homes |= dict.fromkeys(own, path)
        self._places: dict[Weight, _Place] = {}
        self._tied = _tied_heads(needed, found)
        for weight in needed:
            if not (place := _place_of(weight, found) or self._tied.get(weight)):
                raise SetupError(f"{checkpoint}: tensor {weight.name} is missing")
            self._places[weight] = place
            shape, dtype = found[place.name]
            if shape != place.shape:
                raise SetupError(f"{checkpoint}: {place.name} has shape {shape}; config.json implies {place.shape}")
            if dtype not in FLOAT_TYPES:
                raise SetupError(f"{checkpoint}: {weight.name} is {dtype}; weights must be BF16, F16 or F32")
        # Spare tensors are common and harmless, but one in a layer that nothing uses shows a wrong config.
        names = {place.name for place in self._places.values()}
        layers, kinds = {None, *map(_layer_of, names)}, {re.sub(r"\d+", "N", name) for name in names}
        for name in found:
            if re.sub(r"\d+", "N", name) in kinds and _layer_of(name) not in layers:
                raise SetupError(f"{checkpoint}: it holds {name}, but config.json has fewer layers")

    def read(self, weight: Weight, start: int = 0, rows: int | None = None) -> NDArray[np.float32]:
        return self.read_with(_widened, weight, start, rows)

    def read_slabs(self, weight: Weight, rows: int) -> Iterator[NDArray[np.float32]]:
        """So many rows at a time."""
        for start in range(0, weight.shape[0], rows * _SLABS_IN_A_READ):
            read = self.read(weight, start, rows * _SLABS_IN_A_READ)
            yield from np.split(read, range(rows, len(read), rows))

    def read_with(
        self, widen: Callable[[NDArray[Any]], Floats], weight: Weight, start: int, rows: int | None
    ) -> Floats:
        """`widen` gets the rows in their stored type, with bfloat16 as uint16. They are checked where it puts them."""

        def read(name: str) -> Any:
            stored, _ = _read_stored(self._checkpoint, self._homes[name], name, index)
            flat = np.moveaxis(stored, 1, -1).reshape(len(stored), -1) if stored.ndim > 2 else stored
            return _checked(self._checkpoint, name, widen(flat))

        end = weight.shape[0] if rows is None else min(start + rows, weight.shape[0])
        place = self._places[weight]
        own = slice(place.first + start, place.first + end)
        index = own if place.expert is None else (place.expert, own)
        values: Floats = read(place.name)
        head = self._tied.get(weight, place).name
        if head != place.name and (read(head) != values).any():
            raise SetupError(
                f"{self._checkpoint}: config.json ties {head} to {place.name}, but they differ; "
                "set tie_word_embeddings to false"
            )
        return values


def _tied_heads(needed: Sequence[Weight], found: Found) -> dict[Weight, _Place]:
    """A tied head may be stored all the same: in place of the embeddings, or beside them. Tuning can set it apart."""
    names = {weight.name for weight in needed}
    return {
        weight: _Place(head, weight.shape, 0)
        for weight in needed
        if names.isdisjoint(heads := _HEADS.get(weight.name, ()))
        for head in heads
        if head in found and found[head][0] == weight.shape and found[head][1] in FLOAT_TYPES
    }


def _place_of(weight: Weight, found: Found) -> _Place | None:
    """transformers can also save all of a layer's experts in two tensors, with each gate before its up."""
    if name := next((name for name in spellings(weight.name) if name in found), None):
        return _Place(name, weight.whole.shape, weight.first)
    if parts := _OF_AN_EXPERT.fullmatch(weight.name):
        (outputs, inputs), expert, paired = weight.shape, int(parts["index"]), parts["module"] != "down"
        if (name := f"{parts['experts']}.{'gate_up' if paired else 'down'}_proj") in found:
            shape = max((expert + 1, *found[name][0][:1])), outputs * (1 + paired), inputs
            return _Place(name, shape, outputs * (parts["module"] == "up"), expert)
    return None


def list_tensors(checkpoint: Checkpoint, path: Path) -> Found:
    with _opened(checkpoint, path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
        return {name: (tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in slices.items()}


def read_tensor(checkpoint: Checkpoint, path: Path, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
    return _checked(checkpoint, name, np.asarray(read_array(checkpoint, path, name, rows), np.float32))


def read_array(checkpoint: Checkpoint, path: Path, name: str, rows: Any = ...) -> NDArray[Any]:
    """In its stored type, except that bfloat16, which NumPy lacks, becomes float32."""
    stored, dtype = _read_stored(checkpoint, path, name, rows)
    return _widened(stored) if dtype == "BF16" else stored


def _read_stored(checkpoint: Checkpoint, path: Path, name: str, rows: Any) -> tuple[NDArray[Any], str]:
    """The rows, with bfloat16 as uint16, and the name of their type."""
    # Opened for each read, so that the pages already read do not stay mapped and count as our memory.
    with _opened(checkpoint, path) as file, path.open("rb") as raw:
        if (dtype := (stored := file.get_slice(name)).get_dtype()) != "BF16":
            return np.asarray(file.get_tensor(name) if rows is ... else stored[rows]), dtype
        header = msgspec.json.decode(raw.read(int.from_bytes(raw.read(8), "little")), type=dict[str, msgspec.Raw])
        start = raw.tell() + msgspec.json.decode(header[name])["data_offsets"][0]
        return np.asarray(np.memmap(raw, "<u2", "r", start, tuple(stored.get_shape()))[rows]), dtype


def _widened(stored: NDArray[Any]) -> NDArray[np.float32]:
    """A bfloat16 is the upper half of a float32."""
    if stored.dtype == np.uint16:
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    return np.asarray(stored, np.float32)


def _checked(checkpoint: Checkpoint, name: str, values: Floats) -> Floats:
    if not abs(cast(Any, values)).max() < LARGEST:
        raise SetupError(f"{checkpoint}: {name} is damaged: it holds NaN, infinite or huge values")
    return values


@contextlib.contextmanager
def _opened(checkpoint: Checkpoint, path: Path) -> Iterator[Any]:
    if path.exists() and not os.access(path, os.R_OK):  # safetensors would call it missing
        raise SetupError(f"{checkpoint}: cannot read {path.name}: permission denied")
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{checkpoint}: {path.name} is damaged ({error}); fetch it again") from error


def _layer_of(name: str) -> str | None:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else None


def spellings(name: str) -> list[str]:
    """A model saved without its head lacks the first part of each name, early BERTs name a norm's two otherwise, and
    transformers has moved the text model within one that also sees."""
    early = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    moved = name.replace("language_model.model.", "model.language_model.")
    return [name, early, moved, name.partition(".")[2], early.partition(".")[2]]
