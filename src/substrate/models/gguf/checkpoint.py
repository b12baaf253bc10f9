"""A GGUF file as a checkpoint. Its header is translated once, into a folder of the usual small files in the cache."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import msgspec

from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.models.checkpoint import Checkpoint
from substrate.models.gguf.config import check_architecture, settings_of
from substrate.models.gguf.header import MAGIC, GgufError, read_header
from substrate.models.gguf.tensors import ROPE_TENSORS, Entry, code_bits_of, decode, entries_of, stored_of
from substrate.models.gguf.vocabulary import Vocabulary
from substrate.models.picks import parts_of
from substrate.models.stored import Stored
from substrate.store.cache import cached_folder, identity_of

# Raise it whenever the same file would be translated otherwise.
_TRANSLATION_VERSION = 3
_INDEX = "tensors.json"
_MAX_ROPE_FACTORS = 256


class _Index(msgspec.Struct):
    code_bits: int | None
    entries: dict[str, Entry]


def is_gguf(path: Path) -> bool:
    """Ollama keeps such files under their digests, with no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # whoever reads it next says why it cannot be read
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def parts_at(source: str, file: Path) -> list[Path]:
    """`file` may be any part of a split one."""
    parts = [file.with_name(name) for name in parts_of(file.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise SetupError(f"{source}: its part {missing.name} is missing; put all {len(parts)} in one folder")
    return parts


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    parts: tuple[Path, ...] = field(kw_only=True)
    has_no_spares = True

    @staticmethod
    def of(source: str, file: Path) -> "GgufCheckpoint":
        parts = tuple(parts_at(source, file))
        try:
            for part in parts:
                part.open("rb").close()  # or the cache would take the blame
            ingredients = [str(_TRANSLATION_VERSION), *map(identity_of, parts)]
            folder = cached_folder("gguf", ingredients, partial(_translate, source, parts))
        except GgufError as error:
            raise SetupError(f"{source}: {error}") from None
        except OSError as error:
            raise SetupError(f"cannot read {source}: {error.strerror}") from error
        return GgufCheckpoint(source, folder, parts=parts)

    @property
    def place(self) -> Path:
        return self.parts[0]

    def holds(self, tensor: str) -> bool:
        return tensor in self._index.entries

    def files(self) -> dict[str, Path]:
        return {part.name: part for part in self.parts}

    def weight_files(self, progress: Progress) -> list[Path]:
        return list(self.parts)

    def stored_tensors(self, files: Sequence[Path]) -> dict[str, Stored]:
        return {name: stored_of(str(self), self.parts, entry) for name, entry in self._index.entries.items()}

    def code_bits(self) -> int | None:
        return self._index.code_bits

    @cached_property
    def _index(self) -> _Index:
        return msgspec.json.decode((self.folder / _INDEX).read_bytes(), type=_Index)


def _translate(source: str, parts: Sequence[Path], folder: Path) -> None:
    header, read = read_header(parts), partial(decode, source, parts)
    if header.metadata.get("general.type") == "adapter":
        raise GgufError("it is an adapter in GGUF, which is not read; add the PEFT folder that it was made from")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise GgufError("its weights are rotated (prism.hadamard), which is not read; name the original checkpoint")
    architecture = check_architecture(header.metadata.get("general.architecture"))
    ropes = {name: placed for name in ROPE_TENSORS if (placed := header.tensors.get(name))}
    if large := [name for name, x in ropes.items() if len(x.shape) > 1 or x.shape[0] > _MAX_ROPE_FACTORS]:
        raise GgufError(f"{large[0]} cannot have the shape {ropes[large[0]].shape}")
    files = settings_of(header, architecture, {name: read(placed).tolist() for name, placed in ropes.items()})
    entries = entries_of(architecture, header.tensors, files["config.json"], read)

    vocabulary, template = Vocabulary(header.metadata), header.metadata.get("tokenizer.chat_template")
    if for_tools := header.metadata.get("tokenizer.chat_template.tool_use"):
        template = [{"name": "default", "template": template}, {"name": "tool_use", "template": for_tools}]
    files["generation_config.json"]["eos_token_id"] = vocabulary.ends
    files["tokenizer_config.json"] = vocabulary.named | {"chat_template": template}
    files["tokenizer.json"] = vocabulary.description()
    files[_INDEX] = msgspec.to_builtins(_Index(code_bits_of(header.tensors), entries))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
