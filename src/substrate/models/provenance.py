"""Refuses an adapter whose own files show that it was trained on other weights than those of the base it is given.

PEFT leaves two kinds of evidence: copies of some of the base's tensors, and the name or path that the base had.
"""

import contextlib
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.core.progress import silent
from substrate.core.references import Reference
from substrate.models import hub
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.models.lora import MERGE_IT, TIED_HEADS, Lora
from substrate.models.stored import FLOAT_TYPES, Stored, checked, list_safetensors
from substrate.models.tensors import spellings

_READ_AT_ONCE = 2**21  # values
_SAMPLED_ROWS = 8  # of a layer, all of which full training changes
# Words in a model's id that tell how its weights are stored or who uploaded them, and words that tell of tuning.
_OF_A_COPY = re.compile(r"meta|hf|unsloth|bnb|awq|gptq|safetensors|\d+bit|(int|fp|bf|nf)\d+")
_OF_TUNING = {"instruct", "it", "chat"}


class StoredWeights:
    """A checkpoint's float tensors, under each name that transformers may have for them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.files = checkpoint, checkpoint.weight_files(silent)
        stored = {
            name: tensor
            for path in self.files
            for name, tensor in list_safetensors(str(checkpoint), path).items()
            if tensor.dtype in FLOAT_TYPES
        }
        self._places = {other: stored[name] for name in stored for other in spellings(name) if "." in other} | stored
        if embedding := next((stored[name] for name in stored if name.endswith("embed_tokens.weight")), None):
            head = next((stored[name] for each in TIED_HEADS if (name := f"{each}.weight") in stored), embedding)
            self._places |= {f"{each}.weight": head for each in TIED_HEADS}

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return place.shape if (place := self._find(name)) else None

    def read(self, name: str, rows: slice) -> NDArray[np.float32]:
        place = self._find(name)
        assert place
        return checked(self.checkpoint, name, place.floats(rows))

    def _find(self, name: str) -> Stored | None:
        return next((self._places[each] for each in spellings(name) if each in self._places), None)


def checkpoint_at(source: str, place: str) -> Checkpoint | None:
    """A folder, or an id that Hugging Face's cache has. Nothing is downloaded, then or later."""
    if os.path.isdir(place):  # noqa: PTH112  (Path's raises for a name that is too long)
        return Checkpoint(source, Path(place))
    folder = hub.cached_folder(reference) if (reference := Reference.parse(place)) and not reference.pick else None
    return Checkpoint(source, folder) if folder and (folder / "config.json").exists() else None


def check_copies(lora: Lora, base: StoredWeights) -> None:
    """A copy that equals the base's tensor changes nothing, so the adapter is served without it."""
    for name, (original, shape) in lora.copies.items():
        if not (ours := base.shape_of(original)):
            raise lora.misfit(name, f"is a tensor that the base does not have; {MERGE_IT}")
        if shape != ours:
            raise lora.misfit(name, f"has shape {shape}, and the base's has {ours}; if tokens were added, {MERGE_IT}")
        step = max(_READ_AT_ONCE // max(int(np.prod(shape[1:])), 1), 1)
        for rows in (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)):
            if not _are_equal(lora.read_tensor(name, rows), base.read(original, rows)):
                causes = "differs from the base's, so either it was trained too, or the adapter is for another base"
                raise lora.misfit(name, f"{causes}; if it was trained, {MERGE_IT}")


def check_named_base(lora: Lora, base: Checkpoint) -> None:
    """By the weights, if this machine has those of the named base."""
    config = lora.checkpoint.read_json(ADAPTER_CONFIG)
    named, revision = config.get("base_model_name_or_path"), str(config.get("revision") or "") or None
    if not (isinstance(named, str) and named.isprintable()) or (named == base.source and not revision):
        return
    is_same = None
    with contextlib.suppress(SetupError, OSError):  # a checkpoint that cannot be read shows nothing
        # A relative path counted from a folder that is not known.
        place = f"{named}@{revision}" if revision and named[:1] != "/" else named
        if (named[:1] == "/" or not os.path.lexists(named)) and (found := checkpoint_at(named, place)):
            is_same = found.folder.samefile(base.folder) or _have_the_same_layers(lora, found, base)
    if is_same is None:
        is_same = os.path.lexists(base.source) or not are_other_models(named, base.source)
    if not is_same:
        raise SetupError(
            f"{lora.checkpoint} was trained on {named[:300]}, and its base {base} has other weights; serve that one as "
            f"its base, or if it is meant for this one, set base_model_name_or_path to null in {ADAPTER_CONFIG}"
        )


def are_other_models(one: str, other: str) -> bool:
    """By two ids on Hugging Face. Anyone may upload a copy under a new name, so most pairs of ids show nothing."""

    def words(id: str) -> set[str]:
        found = re.findall(r"[a-z0-9.]+", id.lower().partition("/")[2])
        return {word for word in found if not _OF_A_COPY.fullmatch(word)} - {"base", "pt"}

    if not all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", id) for id in (one, other)):
        return False
    differing, has_one_owner = words(one) ^ words(other), one.lower().split("/")[0] == other.lower().split("/")[0]
    return bool(differing) and (has_one_owner or (len(differing) == 1 and differing <= _OF_TUNING))


def _have_the_same_layers(lora: Lora, one: Checkpoint, other: Checkpoint) -> bool | None:
    """None if none of those that the adapter changes can be compared, as in a checkpoint that is quantised."""
    first, second = StoredWeights(one), StoredWeights(other)
    verdicts = [
        _are_equal(first.read(name, rows := slice(min(_SAMPLED_ROWS, shape[0]))), second.read(name, rows))
        for name in {layer.name for layer in lora.modules}
        if (shape := first.shape_of(name)) and shape == second.shape_of(name)
    ]
    return all(verdicts) if verdicts else None


def _are_equal(one: NDArray[np.float32], other: NDArray[np.float32]) -> bool:
    """But for rounding, since training often loads a base as bfloat16 or float16."""
    return np.allclose(one, other, rtol=2**-7, atol=2**-24)
