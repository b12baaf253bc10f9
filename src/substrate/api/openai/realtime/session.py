"""A connection's settings: as `session.update` changes them, and as `session.updated` tells them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from substrate.api.calls import checked_metadata
from substrate.api.decoding import checked
from substrate.core.errors import RequestError
from substrate.core.transcription import TranscribeRequest
from substrate.tasks.transcribe.turns import Codec, VadSettings

S = TypeVar("S", bound=Struct)

CODECS: dict[str, Codec] = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_G711_RATE = 8000
# A setting that is not applied is refused, unless it is null or has one of these values.
_HARMLESS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("include", "keywords", "languages", "tools"), ([],)),
    **dict.fromkeys(("create_response", "interrupt_response"), (False,)),
    "output_modalities": (["text"],),
    "object": ("realtime.transcription_session",),
}


class _Session(Struct):
    type: Literal["transcription", "realtime"] = "transcription"
    id: str | None = None  # so that what the server told can be sent back
    model: Annotated[str, Meta(max_length=4096)] | None = None
    audio: dict[str, Any] | None = None
    budget_ms: float | None = None
    metadata: dict[str, Any] | None = None


class _Audio(Struct):
    input: dict[str, Any] | None = None


class _Input(Struct):
    format: dict[str, Any] | None = None
    transcription: dict[str, Any] | None = None
    turn_detection: dict[str, Any] | None = None


class _Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000] | None = None


class _Transcription(Struct):
    model: Annotated[str, Meta(max_length=4096)] | None = None
    language: Annotated[str, Meta(max_length=100)] | None = None
    prompt: str | None = None


class _Detection(Struct):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=5000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    budget_ms: float | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    format: str = "audio/pcm"
    rate: int = 24000
    detection: VadSettings | None = field(default_factory=VadSettings)

    def updated(self, given: Mapping[str, Any]) -> "Session":
        """What is left out stays as it is."""
        top = _part(given, _Session, "session")
        audio = _part(top.audio, _Audio, "session.audio").input or {}
        parts = _part(audio, _Input, path := "session.audio.input")
        words = _part(parts.transcription, _Transcription, f"{path}.transcription")
        changes: dict[str, Any] = {"model": words.model or top.model or self.model}
        changes |= {
            name: getattr(words, name) for name in ("language", "prompt") if name in (parts.transcription or ())
        }
        if "budget_ms" in given:
            changes["budget_ms"] = top.budget_ms
        if "metadata" in given:
            changes["metadata"] = checked_metadata(top.metadata)
        if parts.format is not None:
            format = _part(parts.format, _Format, f"{path}.format")
            if format.type != "audio/pcm" and format.rate not in (None, _G711_RATE):
                raise RequestError(f"{format.type} always has a rate of {_G711_RATE}", param=f"{path}.format.rate")
            changes |= {"format": format.type, "rate": format.rate or (24000 if format.type == "audio/pcm" else 8000)}
        if parts.turn_detection is not None:
            if parts.turn_detection.get("type") == "semantic_vad":
                raise _unsupported(f"{path}.turn_detection.type", "semantic_vad is not supported; use server_vad")
            vad = _part(parts.turn_detection, _Detection, f"{path}.turn_detection")
            named = {
                x.name: value for x in dataclasses.fields(VadSettings) if (value := getattr(vad, x.name)) is not None
            }
            changes["detection"] = dataclasses.replace(self.detection or VadSettings(), **named)
        elif "turn_detection" in audio:
            changes["detection"] = None
        return dataclasses.replace(self, **changes)

    def request_for(self, audio: bytes, defaults: Mapping[str, Any]) -> TranscribeRequest:
        return TranscribeRequest(
            self.model or "",
            audio,
            language=self.language or defaults.get("language"),
            prompt=defaults.get("prompt", "") if self.prompt is None else self.prompt,
            temperature=defaults.get("temperature", 0.0),
        )

    def told(self) -> dict[str, Any]:
        audio = {
            "format": {"type": self.format} | ({"rate": self.rate} if self.format == "audio/pcm" else {}),
            "transcription": {"model": self.model, "language": self.language, "prompt": self.prompt},
            "turn_detection": self.detection and {"type": "server_vad"} | dataclasses.asdict(self.detection),
            "noise_reduction": None,
        }
        names = {"type": "transcription", "object": "realtime.transcription_session", "id": self.id}
        return names | {"audio": {"input": audio}, "budget_ms": self.budget_ms, "metadata": self.metadata}


def _part(given: Mapping[str, Any] | None, shape: type[S], path: str) -> S:
    for name, value in (given or {}).items():
        if name not in shape.__struct_fields__ and value is not None and value not in _HARMLESS.get(name, ()):
            raise _unsupported(param := f"{path}.{name[:100]}", f"{param} is not supported; leave it out")
    try:
        return checked(given or {}, shape)
    except RequestError as error:
        raise RequestError(f"in {path}: {error.message}", code="invalid_value", param=f"{path}.{error.param}") from None


def _unsupported(param: str, message: str) -> RequestError:
    return RequestError(message, code="unsupported_parameter", param=param)
