"""A Piper voice is VOICE.onnx, with its settings beside it in VOICE.onnx.json."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from substrate.core.errors import SetupError

PAD, START, END = "_", "^", "$"
_MAX_CONFIG_BYTES = 2**22
_Id = Annotated[int, Meta(ge=0, lt=2**31)]
_Scale = Annotated[float, Meta(ge=0, le=10)]


class Audio(Struct, frozen=True):
    sample_rate: Annotated[int, Meta(ge=8000, le=96_000)]


class Espeak(Struct, frozen=True):
    voice: Annotated[str, Meta(pattern=r"^\w[\w/+-]{0,38}$")] = "en-us"


class Scales(Struct, frozen=True):
    noise_scale: _Scale = 0.667
    length_scale: Annotated[float, Meta(ge=0.1, le=10)] = 1.0
    noise_w: _Scale = 0.8


class VoiceConfig(Struct, frozen=True):
    audio: Audio
    phoneme_id_map: dict[str, Annotated[list[_Id], Meta(min_length=1, max_length=4)]]
    espeak: Espeak = Espeak()
    inference: Scales = Scales()
    phoneme_type: str = "espeak"
    vowel_clusters: list[list[str]] | None = None  # runs of phonemes that have one id
    num_speakers: int = 1
    speaker_id_map: dict[str, _Id] = {}
    default_speaker_id: _Id = 0


def config_beside(onnx: Path) -> Path | None:
    """None unless the file is a voice. Other ONNX files may have a JSON file of that name too."""
    path = onnx.with_name(f"{onnx.name}.json")
    if onnx.suffix.lower() != ".onnx" or not path.is_file():
        return None
    text = _read(path)
    return path if b'"phoneme_id_map"' in text or b'"espeak"' in text else None


def read_config(path: Path) -> VoiceConfig:
    try:
        config = msgspec.json.decode(_read(path), type=VoiceConfig)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is not the config of a Piper voice: {error}") from None
    if config.phoneme_type != "espeak":
        raise SetupError(f"{path}: its phoneme_type is {config.phoneme_type[:40]!r}, and only espeak is supported")
    if missing := [mark for mark in (PAD, START, END) if mark not in config.phoneme_id_map]:
        raise SetupError(f"{path}: its phoneme_id_map lacks {missing[0]!r}")
    if max([config.default_speaker_id, *config.speaker_id_map.values()]) >= max(config.num_speakers, 1):
        raise SetupError(f"{path}: it names a speaker beyond its num_speakers, {config.num_speakers}")
    return config


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_CONFIG_BYTES)
