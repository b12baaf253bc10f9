"""Reads a checkpoint's weights as float32, a few rows at a time if need be, on the host or on a device."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.graph.ops import Weight
from substrate.models.checkpoint import Checkpoint
from substrate.models.stored import FLOAT_TYPES, LARGEST, Floats, Stored, checked, widened

_OF_AN_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<module>gate|up|down)_proj\.(?P<part>\w+)")
# The names that a language model's head may have, by that of the embeddings which it may be tied to.
_HEADS = {
    "model.embed_tokens.weight": ["lm_head.weight"],
    "language_model.model.embed_tokens.weight": ["language_model.lm_head.weight", "lm_head.weight"],
}


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a weight is stored: in the tensor of this name and shape, in every `step`th row from `first` on."""

    name: str
    shape: tuple[int, ...]
    first: int = 0
    step: int = 1
    expert: int | None = None  # in a tensor that holds them all
    is_transposed: bool = False


class Tensors:
    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Weight], progress: Progress = silent) -> None:
        """Checks that every needed weight is there, in its shape and in a float type."""
        self._checkpoint = checkpoint
        self.files = checkpoint.weight_files(progress)
        self._stored = found = checkpoint.stored_tensors(self.files)
        self._places: dict[Weight, _Place] = {}
        self._tied = _tied_heads(needed, found)
        is_quantized = checkpoint.code_bits() is not None
        for weight in needed:
            if not (place := _place_of(weight, found, is_quantized) or self._tied.get(weight)):
                raise SetupError(f"{checkpoint}: tensor {weight.name} is missing")
            self._places[weight] = place
            shape, dtype = found[place.name].shape, found[place.name].dtype
            if shape != place.shape and (shape, place.shape) != ((), (1,)):
                raise SetupError(f"{checkpoint}: {place.name} has shape {shape}; config.json implies {place.shape}")
            if dtype not in FLOAT_TYPES:
                raise SetupError(f"{checkpoint}: {weight.name} is {dtype}; weights must be BF16, F16 or F32")
        # Spare tensors are common and harmless, but one in a layer that nothing uses shows a wrong config.
        names = {place.name for place in self._places.values()}
        layers, kinds = {None, *map(_layer_of, names)}, {re.sub(r"\d+", "N", name) for name in names}
        for name in found:
            if re.sub(r"\d+", "N", name) in kinds and _layer_of(name) not in layers:
                raise SetupError(f"{checkpoint}: it holds {name}, but config.json has fewer layers")
            if checkpoint.has_no_spares and name not in names:
                raise SetupError(f"{checkpoint}: it holds {name}, which its architecture here would pass over")

    def read(self, weight: Weight, start: int = 0, rows: int | None = None) -> NDArray[np.float32]:
        return self.read_with(widened, weight, start, rows)

    def read_slabs(self, weight: Weight, rows: int) -> Iterator[NDArray[np.float32]]:
        """So many rows at a time."""
        return (self.read(weight, start, rows) for start in range(0, weight.shape[0], rows))

    def read_with(
        self, widen: Callable[[NDArray[Any]], Floats], weight: Weight, start: int, rows: int | None
    ) -> Floats:
        """`widen` gets the rows in their stored type, with bfloat16 as uint16. They are checked where it puts them."""

        def read(name: str) -> Any:
            stored = _rows_of(self._stored[name], place, place.first + weight.outputs(start, end) * place.step)
            if weight.stored == "limit":
                stored = widened(stored).clip(-LARGEST / 2, LARGEST / 2)
            flat = np.moveaxis(stored, 1, -1).reshape(len(stored), -1) if stored.ndim > 2 else stored
            return checked(self._checkpoint, name, widen(flat))

        end = weight.shape[0] if rows is None else min(start + rows, weight.shape[0])
        place = self._places[weight]
        values: Floats = read(place.name)
        head = self._tied.get(weight, place).name
        if head != place.name and (read(head) != values).any():
            raise SetupError(
                f"{self._checkpoint}: config.json ties {head} to {place.name}, but they differ; "
                "set tie_word_embeddings to false"
            )
        return values


def _tied_heads(needed: Sequence[Weight], found: Mapping[str, Stored]) -> dict[Weight, _Place]:
    """A tied head may be stored all the same: in place of the embeddings, or beside them. Tuning can set it apart."""
    names = {weight.name for weight in needed}
    return {
        weight: _Place(head, weight.shape)
        for weight in needed
        if names.isdisjoint(heads := _HEADS.get(weight.name, ()))
        for head in heads
        if head in found and found[head].shape == weight.shape and found[head].dtype in FLOAT_TYPES
    }


def _rows_of(tensor: Stored, place: _Place, numbers: NDArray[np.intp]) -> NDArray[Any]:
    covering = slice(int(numbers[0]), int(numbers[-1]) + 1)
    own = slice(None) if place.is_transposed else covering
    rows = tensor.read(own if place.expert is None else (place.expert, own))
    rows = rows[:, covering].T if place.is_transposed else rows
    return np.ascontiguousarray(rows if len(rows) == len(numbers) else rows[numbers - numbers[0]])


def _place_of(weight: Weight, found: Mapping[str, Stored], is_quantized: bool) -> _Place | None:
    shape = weight.whole.shape
    if not (name := _found_as(weight.name, found)):
        return _place_among_experts(weight, found, is_quantized)
    if weight.stored == "stacked":
        each = shape[0] // (count := max((*found[name].shape[:1], 1))) or 1
        return _Place(name, (count, each, *shape[1:]), -(weight.first // each) * each, expert=weight.first // each)
    return _Place(name, shape[::-1], is_transposed=True) if weight.stored == "transposed" else _Place(name, shape)


def _place_among_experts(weight: Weight, found: Mapping[str, Stored], is_quantized: bool) -> _Place | None:
    """transformers can also save all of a layer's experts in two tensors, with each gate before its up. gpt-oss, whose
    experts have biases, has a row of each in turn, and its matrices are transposed unless they are quantised."""
    if not (parts := _OF_AN_EXPERT.fullmatch(weight.name)):
        return None
    (outputs, *inputs), expert, paired = weight.shape, int(parts["index"]), parts["module"] != "down"
    stem = f"{parts['experts']}.{'gate_up' if paired else 'down'}_proj"
    if not (name := _found_as(stem if inputs else f"{stem}_bias", found)):
        return None
    alternates, is_up = bool(_found_as(f"{stem}_bias", found)), parts["module"] == "up"
    own, is_transposed = (outputs * (1 + paired), *inputs), alternates and bool(inputs) and not is_quantized
    shape = max((expert + 1, *found[name].shape[:1])), *(own[::-1] if is_transposed else own)
    first, step = (int(is_up), 1 + paired) if alternates else (outputs * is_up, 1)
    return _Place(name, shape, first, step, expert, is_transposed)


def _found_as(name: str, found: Mapping[str, Stored]) -> str | None:
    return name if name in found else next((each for each in spellings(name) if each in found), None)


def _layer_of(name: str) -> str | None:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else None


def spellings(name: str) -> list[str]:
    """A model saved without its head lacks the first part of each name, early BERTs name a norm's two otherwise, and
    transformers has moved the parts of one that also sees."""
    early = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    moved = name.replace("language_model.model.", "model.language_model.")
    within = re.sub(r"^model\.", "model.language_model.", name)
    flat = name.replace("vision_tower.vision_model.", "vision_tower.")
    return [
        name,
        early,
        moved,
        within,
        flat,
        f"model.{name}",
        f"model.{flat}",
        *(x.partition(".")[2] for x in (name, early)),
    ]
