"""A model's files, from a folder or from Hugging Face. Only JSON, templates and safetensors are ever read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from substrate.core.errors import SetupError

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    source: str
    folder: Path
    revision: str | None = None  # the commit on Hugging Face

    @staticmethod
    def open(source: str) -> "Checkpoint":
        """Fetches the small files only, so that a model which cannot be served is refused before its weights come."""
        if (folder := Path(source).expanduser()).is_dir():
            return Checkpoint(source, folder)
        if folder.exists():
            raise SetupError(f"{source} is a file; name the folder that holds config.json and the weights")
        folder = _download(source, None, _SMALL_FILES)
        return Checkpoint(source, folder, revision=folder.name)

    def __str__(self) -> str:
        return self.source

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read_text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SetupError(f"{self}: cannot read {name}: {error.strerror}") from error
        except UnicodeError as error:
            raise SetupError(f"{self}: {name} is not UTF-8 text") from error

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        try:
            content = json.loads(self.read_text(name))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{self}: {name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise SetupError(f"{self}: {name} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Downloads them if it has to."""
        names = self._shards() if self.has(_INDEX) and not self.has("model.safetensors") else ["model.safetensors"]
        if self.revision and not all(map(self.has, names)):
            _download(self.source, self.revision, names)
        for name in names:
            if not self.has(name):
                raise SetupError(f"{self}: {name} is missing; weights are read from safetensors files only")
        return [self.folder / name for name in names]

    def _shards(self) -> list[str]:
        shards = self.read_json(_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and n == Path(n).name for n in shards.values()):
            raise SetupError(f"{self}: the weight_map of {_INDEX} must name files in the same folder")
        return sorted(set(shards.values()))


def _download(source: str, revision: str | None, names: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=names))
    except GatedRepoError as error:
        raise SetupError(f"{source} is gated: accept its terms on huggingface.co and set HF_TOKEN") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise SetupError(f"{source} is neither a folder nor a model on huggingface.co") from error
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"{source} is not a folder, and could not be downloaded: {reason}") from error
