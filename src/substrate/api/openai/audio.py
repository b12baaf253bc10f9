"""/v1/audio/transcriptions and /v1/audio/translations"""

import html
import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from substrate.api.calls import attach
from substrate.api.decoding import checked
from substrate.api.http.bodies import defaults_for
from substrate.api.http.context import GATE
from substrate.api.http.events import send_events
from substrate.api.http.forms import read_form
from substrate.api.http.replies import json_response
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.transcription import Heard, Segment, TranscribeRequest
from substrate.frontend.call import Call
from substrate.tasks.transcribe.languages import NAMES

_UNSUPPORTED = {
    *("include", "known_speaker_names", "known_speaker_references", "keywords", "languages", "chunking_strategy"),
    *("hotwords", "to_language", "seed", "top_p", "top_k", "min_p", "max_completion_tokens", "use_beam_search"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "watermarking", "vllm_xargs", "token_budget_ms"),
}
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioParameters(Struct):
    model: Annotated[str, Meta(max_length=4096)]
    budget_ms: float | None = None
    language: Annotated[str, Meta(max_length=100)] | None = None
    prompt: str = ""
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0.0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt", "diarized_json"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] | Literal["segment", "word"] = "segment"
    stream: bool = False


class DurationUsage(Struct, tag="duration"):
    seconds: int


class TranscriptSegment(Struct):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptWord(Struct):
    word: str
    start: float
    end: float


class Transcript(Struct):
    """The optional fields are those of `verbose_json`."""

    text: str
    usage: DurationUsage
    task: Literal["transcribe", "translate"] | UnsetType = UNSET
    language: str | UnsetType = UNSET
    duration: float | UnsetType = UNSET
    segments: list[TranscriptSegment] | UnsetType = UNSET
    words: list[TranscriptWord] | UnsetType = UNSET


class TranscriptDelta(Struct, tag="transcript.text.delta"):
    delta: str


class TokenUsage(Struct, tag="tokens"):
    input_tokens: int
    output_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, usage: Usage) -> Self:
        return cls(usage.input_tokens, usage.output_tokens, usage.input_tokens + usage.output_tokens)


class TranscriptDone(Struct, tag="transcript.text.done"):
    text: str
    usage: TokenUsage


async def transcribe(http: web.Request, call: Call[Any], translate: bool = False) -> web.StreamResponse:
    form = await read_form(http)
    call.model = str(form.fields.get("model", ""))
    body = checked({**defaults_for(http, call), **form.fields}, AudioParameters, strict=False)
    attach(call, str(form.fields.get("metadata", "")))
    attach(call, {name[9:-1]: x for name, x in form.fields.items() if name.startswith("metadata[")})  # OpenAI's way
    if not form.file:
        raise RequestError("send the recording as `file`; it is missing or empty", param="file")
    named = {name.partition("[")[0] for name, x in form.fields.items() if (name, x) != ("chunking_strategy", "auto")}
    _check_supported(body, named)
    budget = call.read_budget(body.budget_ms, streamed=body.stream)
    if budget.token_budget_ms:
        raise _unsupported("a pace", "token_budget_ms")
    timestamps = body.response_format not in ("json", "text") or "timestamp_granularities" in named
    word_times = "word" in body.timestamp_granularities
    request = TranscribeRequest(
        body.model, form.file, translate, body.language, body.prompt, body.temperature, timestamps, word_times
    )
    answer = await http.app[GATE].infer(call, request, budget)
    if body.stream:
        return await _stream(http, answer)

    pieces = [piece async for events in answer for piece in events]
    text, segments = "".join(piece.text for piece in pieces), [each for piece in pieces for each in piece.segments]
    if content_type := _TEXT_TYPES.get(body.response_format):
        content = {"srt": srt(segments), "vtt": vtt(segments), "text": text + "\n"}[body.response_format]
        return web.Response(text=content, content_type=content_type)
    language, duration_s = pieces[-1].language or "unknown", pieces[-1].duration_s or 0.0
    reply = Transcript(text, DurationUsage(math.ceil(duration_s)))
    if body.response_format == "verbose_json":
        reply.task, reply.duration = "translate" if translate else "transcribe", duration_s
        reply.language = "english" if translate else NAMES.get(language, language)
    if timestamps:
        reply.segments = [_segment(index, each, body.temperature) for index, each in enumerate(segments)]
    if word_times:
        reply.words = [TranscriptWord(x.text, x.start_s, x.end_s) for piece in pieces for x in piece.words]
    return json_response(reply)


def _check_supported(body: AudioParameters, named: set[str]) -> None:
    if others := sorted(_UNSUPPORTED & named):
        raise _unsupported(others[0], others[0])
    if "word" in body.timestamp_granularities and body.response_format in ("srt", "vtt"):
        raise _unsupported("timing each word of subtitles", "timestamp_granularities")
    if "timestamp_granularities" in named and (body.stream or body.response_format == "text"):
        raise _unsupported("giving times in a stream or in plain text", "timestamp_granularities")
    if body.response_format == "diarized_json":
        raise _unsupported("telling speakers apart", "response_format")
    if body.stream and body.response_format not in ("json", "text"):
        raise _unsupported(f"streaming {body.response_format}", "stream")


def _unsupported(what: str, param: str) -> RequestError:
    return RequestError(f"{what} is not supported for speech; see `{param}`", code="unsupported_parameter", param=param)


async def _stream(http: web.Request, answer: Call[Heard]) -> web.StreamResponse:
    texts: list[str] = []

    def deltas(piece: Heard) -> list[object]:
        texts.append(piece.text)
        return [TranscriptDelta(piece.text)] if piece.text else []

    def done() -> list[object]:
        return [TranscriptDone("".join(texts), TokenUsage.of(answer.usage))]

    return await send_events(http, answer, deltas, done)


def _segment(index: int, segment: Segment, temperature: float) -> TranscriptSegment:
    text = segment.text.encode()
    return TranscriptSegment(
        id=index,
        seek=round(segment.window_s * 100),
        start=segment.start_s,
        end=segment.end_s,
        text=segment.text,
        tokens=list(segment.tokens),
        temperature=temperature,
        avg_logprob=segment.mean_logprob,
        compression_ratio=len(text) / len(zlib.compress(text)),
        no_speech_prob=segment.no_speech,
    )


def srt(segments: Sequence[Segment]) -> str:
    cues = (f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(segments, 1))
    return "".join(cues)


def vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would begin another."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{point}{ms % 1000:03}"

    return f"{clock(segment.start_s)} --> {clock(segment.end_s)}"
