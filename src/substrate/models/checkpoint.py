"""A model's files, from a folder or from Hugging Face. Only JSON, text and safetensors are ever parsed."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

import msgspec

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, begin_building, silent
from substrate.core.references import Reference
from substrate.models import hub, picks, quantized
from substrate.models.stored import Stored, list_safetensors

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
POLICY_STEPS = "policy_preprocessor.json"
_TOKENIZER = "tokenizer"  # the folder in which LeRobot saves a policy's
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_POLICY_TOKENIZER = [f"{_TOKENIZER}/{name}" for name in _TOKENIZER_FILES]
_MISTRALS_COPY = "consolidated.safetensors"  # all the weights once more, under the names of Mistral's own library
# Of a file that is read whole. Gemma's tokenizer has 33 MB, and the index of a large mixture of experts under 10.
_MAX_MIB, _MAX_TOKENIZER_MIB = 32, 256
DENSE_FOLDERS = "2_Dense", "3_Dense"  # of the layers that sentence-transformers adds, with weights of their own
_VOCABULARIES = ["vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"]  # from before tokenizer.json
_OWN_GRAPHS = "vit", "detr"  # whose safetensors go before an ONNX file, since we make faster programs of them
_SMALL_FILES = [
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "hf_quant_config.json",
    *_TOKENIZER_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    *(f"{folder}/config.json" for folder in ("1_Pooling", "1_LogitScore", *DENSE_FOLDERS)),
    POLICY_STEPS,
    "policy_postprocessor.json",
    INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    source: str
    folder: Path
    pinned: Reference | None = None  # its repository and commit, if it is on Hugging Face
    newest: bool = field(default=True, kw_only=True)  # or else an earlier download will do, and the hub is not asked
    has_no_spares: ClassVar[bool] = False  # so a tensor that nothing reads shows a variant of its architecture
    is_in_a_first_bundle: ClassVar[bool] = False  # of 0.1.0, so it is read as that release read it

    @staticmethod
    def open(source: str, progress: Progress = silent, newest: bool = True) -> "Checkpoint":
        """Fetches the small files only, so that a model which cannot be served is refused before its weights come."""
        if not source:
            raise SetupError("name a model: a Hugging Face id, or a folder")
        folder = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's raises for an unknown user)
        try:
            if folder.is_dir():
                return Checkpoint(source, folder, newest=newest)
            if folder.exists():
                raise SetupError(f"{source} is a file; name the folder that holds it and its config")
        except OSError as error:
            raise SetupError(f"cannot read {source}: {error.strerror}") from error
        if not (reference := Reference.parse(source)):
            raise SetupError(f"{source} {hub.NO_SOURCE}")
        folder = hub.snapshot(reference, _SMALL_FILES, progress, newest)
        checkpoint = Checkpoint(source, folder, pinned := Reference(reference.id, folder.name), newest=newest)
        reads_text = checkpoint.has("tokenizer_config.json") or checkpoint.has("special_tokens_map.json")
        if reads_text and not checkpoint.has("tokenizer.json"):
            hub.snapshot(pinned, _VOCABULARIES, progress, newest)
        if checkpoint.has(POLICY_STEPS) and f'"{_TOKENIZER}"' in checkpoint.read_text(POLICY_STEPS):
            hub.snapshot(pinned, _POLICY_TOKENIZER, progress, newest)
        return checkpoint

    def __str__(self) -> str:
        return self.source

    @property
    def place(self) -> Path:
        """What another process opens to read the same."""
        return self.folder

    def named_by_config(self, source: str, newest: bool = True) -> "Checkpoint":
        """Another checkpoint that this one builds on. It may lie in this one's folder, as it does in a copy."""
        inside = next((name for name in (folder_for_named(source), source) if source and self.has(name)), None)
        if source == _TOKENIZER and not inside:
            raise SetupError(f"{self}: its folder {_TOKENIZER} is missing; copy all that LeRobot saved")
        return Checkpoint.open(str(self.folder / inside) if inside else source, newest=self.newest and newest)

    def has(self, name: str) -> bool:
        return os.path.exists(self.folder / name)  # noqa: PTH110  (Path's raises for a name that is too long)

    @property
    def has_preprocessor(self) -> bool:
        """Without one, a model that could see is served for text alone."""
        return self.has("preprocessor_config.json") or self.has("processor_config.json")

    def ready_onnx(self) -> str | None:
        """The name of the ONNX file that a vision model is served from, if it brings one."""
        if not picks.vision_kind(config := self.read_json("config.json", optional=True)):
            return None
        weights = "model.safetensors", INDEX
        names = (
            (*weights, *picks.READY_ONNX) if config.get("model_type") in _OWN_GRAPHS else (*picks.READY_ONNX, *weights)
        )
        if self.pinned:
            name = hub.first_of(self.pinned, names)
        else:
            found = [str(x.relative_to(self.folder)) for at in ("", "onnx/") for x in self.folder.glob(f"{at}*.onnx")]
            name = next((x for x in (*names, *found * (len(found) == 1)) if (self.folder / x).is_file()), None)
        return None if name in weights else name

    def fetch_onnx(self, name: str, progress: Progress = silent) -> Path:
        """With the files of weights that lie beside it."""
        if self.pinned:
            hub.fetch_pick(replace(self.pinned, pick=name), progress, lambda _: None)
        return self._file(name)

    def holds(self, tensor: str) -> bool:
        """As far as is known before its weights are downloaded."""
        if self._is_indexed():
            return tensor in self._weight_map()
        path = self.folder / "model.safetensors"
        return not self.pinned and path.is_file() and tensor in list_safetensors(str(self), path)

    def read_text(self, name: str) -> str:
        try:
            return self._small_file(name).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SetupError(f"{self}: cannot read {name}: {error.strerror}") from error
        except UnicodeError as error:
            raise SetupError(f"{self}: {name} is not UTF-8 text") from error

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        if not isinstance(content := self._parse(name), dict):
            raise SetupError(f"{self}: {name} must hold a JSON object")
        return content

    def read_as(self, name: str, shape: type[T], *, optional: bool = False) -> T:
        """A missing file that is `optional` reads as an empty object."""
        try:
            return msgspec.convert({} if optional and not self.has(name) else self._parse(name), shape)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self}: {name}: {error}") from error

    def read_preprocessor(self, part: str, shape: type[T]) -> T:
        """The settings for its images or audio. Newer checkpoints have them as a `part` of the processor's file."""
        if not (settings := self.read_json("processor_config.json", optional=True).get(part)):
            return self.read_as("preprocessor_config.json", shape)
        try:
            return msgspec.convert(settings, shape)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self}: processor_config.json: {error}") from error

    def settings_digest(self) -> str:
        """Of all but the weights that decides an answer: the config, tokenizer, template and a policy's statistics."""
        names = [
            *filter(self.has, self._small_files()),
            *sorted(x.name for x in self.folder.glob("policy_*.safetensors")),
        ]
        return hashlib.sha256(b"\0".join(self._small_file(name).read_bytes() for name in names)).hexdigest()

    def files(self) -> dict[str, Path]:
        """All in its folder that a model may read, by their names there."""
        inner = (each.parent for pattern in ("*/config.json", "*/*/config.json") for each in self.folder.glob(pattern))
        paths = [folder / name for folder in (self.folder, *inner) for name in self._small_files()]
        paths += (self.folder / name for name in self._dense_files())
        paths += (path for path in self.folder.glob("*.safetensors") if path.name != _MISTRALS_COPY)
        return {str(path.relative_to(self.folder)): path for path in paths if path.is_file()}

    def settings_files(self) -> dict[str, Path]:
        """Its config and its tokenizer."""
        names = "config.json", *_TOKENIZER_FILES, *_VOCABULARIES * (not self.has("tokenizer.json"))
        return {name: self.folder / name for name in names if (self.folder / name).is_file()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """For a model whose config lacks its sizes. It downloads the weights if it has to."""
        return {name: tensor.shape for name, tensor in self.stored_tensors(self.weight_files(silent)).items()}

    def weight_files(self, progress: Progress) -> list[Path]:
        """Downloads them if it has to."""
        names = sorted(set(self._weight_map().values())) if self._is_indexed() else ["model.safetensors"]
        return [self.fetch(name, progress) for name in (*names, *self._dense_files())]

    def stored_tensors(self, files: Sequence[Path]) -> dict[str, Stored]:
        """Of its `weight_files`, under transformers' names. Those that are quantised are decoded as they are read."""
        prefixes = {self.folder / name: f"{Path(name).parent}." for name in self._dense_files()}
        listed = ((prefixes.get(path, ""), list_safetensors(str(self), path)) for path in files)
        tensors = {prefix + name: tensor for prefix, own in listed for name, tensor in own.items()}
        return quantized.dequantized(str(self), settings, tensors) if (settings := self._quantization()) else tensors

    def code_bits(self) -> int | None:
        """How precise most of its weights are, if they are quantised: as integers of so many bits."""
        return quantized.code_bits(str(self), settings) if (settings := self._quantization()) else None

    def _quantization(self) -> Any:
        """NVIDIA's Model Optimizer has a file of its own."""
        settings = self.read_json("config.json", optional=True).get("quantization_config")
        return settings or self.read_json("hf_quant_config.json", optional=True)

    def fetch(self, name: str, progress: Progress = silent) -> Path:
        """One of its safetensors files."""
        if name != Path(name).name and name not in self._dense_files():
            raise SetupError(f"{self}: {name} is not in its folder")
        if self.pinned and not self.has(name):
            begin_building()
            hub.fetch_file(self.pinned.id, self.folder.name, name, progress)
        if not self.has(name):
            if picks.has_pickles([path.name for path in self.folder.iterdir()]):
                raise SetupError(f"{self}: {name} is missing, and pickles can run code; {picks.CONVERT_PICKLES}")
            raise SetupError(f"{self}: {name} is missing; weights are read from safetensors files only")
        return self._file(name)

    def _is_indexed(self) -> bool:
        """An index that does not name the model.safetensors beside it is left over from an earlier save."""
        whole = "model.safetensors"
        return self.has(INDEX) and (not self.has(whole) or whole in self._weight_map().values())

    def _small_files(self) -> list[str]:
        return (
            _SMALL_FILES + _POLICY_TOKENIZER * self.has(POLICY_STEPS) + _VOCABULARIES * (not self.has("tokenizer.json"))
        )

    def _dense_files(self) -> list[str]:
        return [f"{folder}/model.safetensors" for folder in DENSE_FOLDERS if self.has(f"{folder}/config.json")]

    def _file(self, name: str) -> Path:
        """A pipe or a device might never end."""
        if ".." in Path(name).parts or "\0" in name:
            raise SetupError(f"{self}: {name!r} is not in its folder")
        if not (path := self.folder / name).is_file() and path.exists():
            raise SetupError(f"{self}: {name!r} is not a plain file")
        return path

    def _small_file(self, name: str) -> Path:
        most_mib = _MAX_TOKENIZER_MIB if Path(name).name == "tokenizer.json" else _MAX_MIB
        if (path := self._file(name)).stat().st_size > most_mib * 2**20:
            raise SetupError(f"{self}: {name} is larger than the limit of {most_mib} MiB")
        return path

    def _parse(self, name: str) -> object:
        """With Python's own parser, since transformers writes NaN and Infinity."""
        try:
            content = json.loads(self.read_text(name))
            json.dumps(content, ensure_ascii=False).encode()  # an escape can spell half a character
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{self}: {name} is not valid JSON: {error}") from error
        return content

    def _weight_map(self) -> dict[str, str]:
        shards = self.read_json(INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and n == Path(n).name for n in shards.values()):
            raise SetupError(f"{self}: the weight_map of {INDEX} must name files in the same folder")
        return shards


def folder_for_named(source: str) -> str:
    """Where a copy or a bundle has another checkpoint that the model's config names."""
    return f"named-{quote(source, safe='', errors='replace')}"


@dataclass(frozen=True)
class Remembered(Checkpoint):
    """It keeps each text that is read from it. So another process can read the same, whatever becomes of the folder."""

    texts: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Remembered":
        return checkpoint if isinstance(checkpoint, Remembered) else Remembered(checkpoint.source, checkpoint.folder)

    @staticmethod
    def unpacked(packed: bytes) -> "Remembered":
        source, texts = msgspec.msgpack.decode(zlib.decompress(packed), type=tuple[str, dict[str, str]])
        return Remembered(source, Path(os.devnull), texts=texts)

    def packed(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode((self.source.encode(errors="replace").decode(), self.texts)), 1)

    def has(self, name: str) -> bool:
        return name in self.texts or super().has(name)

    def read_text(self, name: str) -> str:
        if name not in self.texts:
            self.texts[name] = super().read_text(name)
        return self.texts[name]
