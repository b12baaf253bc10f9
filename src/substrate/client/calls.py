"""Each call of the SDK as what it sends and how it reads the reply. Both clients share all of it."""

import base64
import json
import math
import secrets
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar
from urllib.parse import urlencode

from substrate.client.media import Media, audio_file, camera_image, image_url
from substrate.client.vision import DepthMap, Mask
from substrate.client.wire import SoundReader, check_whole
from substrate.core.acting import PLAYBACK, Actions
from substrate.core.classification import Classification, Entity, ScoredLabel
from substrate.core.errors import RequestError
from substrate.core.requests import ROUTES
from substrate.core.transcription import Word
from substrate.core.vision import Detection

R = TypeVar("R")

Input = str | Sequence[Mapping[str, Any]]
Metadata = Mapping[str, Any]

_MAX_HEADER_BYTES = 8000


class GenerateOptions(TypedDict, total=False):
    images: Media | Sequence[Media] | None
    detail: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    structured_outputs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None
    thinking_token_budget: int | None


class EmbedOptions(TypedDict, total=False):
    truncate: bool | None
    dimensions: int | None
    prompt_name: str | None


class ClassifyOptions(TypedDict, total=False):
    image: Media
    top_k: int | None
    truncate: bool | None
    camera: str | None


class TranscribeOptions(TypedDict, total=False):
    sample_rate: int | None
    language: str | None
    prompt: str | None
    translate: bool


class ListenOptions(TypedDict, total=False):
    language: str | None
    prompt: str | None
    silence_ms: int | None


class SpeakOptions(TypedDict, total=False):
    voice: str | None
    speed: float | None
    response_format: str | None


class SegmentOptions(TypedDict, total=False):
    points: Iterable[Any] | None
    boxes: Iterable[Sequence[float] | Detection] | None
    points_per_side: int | None
    camera: str | None


class ActOptions(TypedDict, total=False):
    seed: int | None
    noise: Iterable[Iterable[float]] | None
    robot: str | None
    previous: Iterable[Iterable[float]] | None
    delay: int


class Chunk(list[list[float]]):
    """Actions, with how their policy means them to be run."""

    n_action_steps: int | None = None
    real_time_chunking = False
    max_delay = 0
    temporal_ensemble_coeff: float | None = None


class Ranked(NamedTuple):
    """A document's place in the list that was sent, and its relevance from 0 to 1."""

    index: int  # type: ignore[assignment]
    relevance_score: float


@dataclass(frozen=True, slots=True)
class PreparedRequest(Generic[R]):
    model: str
    path: str
    body: bytes
    read: Callable[[Any], R]  # from the reply's JSON
    content_type: str = "application/json"
    wants_json: bool = False  # so a text that is cut short is no answer


def generate(model: str, input: Input, options: GenerateOptions, *, stream: bool) -> PreparedRequest[str]:
    _check_keywords(options, GenerateOptions.__optional_keys__)
    fields: dict[str, Any] = dict(options)
    messages = [{"role": "user", "content": input}] if isinstance(input, str) else list(input)
    images, detail = fields.pop("images", None), fields.pop("detail", None)
    if images is not None:
        messages = _with_images(messages, images if isinstance(images, list | tuple) else [images], detail)
    body = _json(model=model, messages=messages, stream=stream, **fields)
    wants_json = dict(fields.get("response_format") or {}).get("type", "text") != "text"
    wants_json |= bool(fields.get("structured_outputs"))

    def read(reply: Any) -> str:
        check_whole(choice := reply["choices"][0], wants_json)
        return str(choice["message"]["content"])

    return PreparedRequest(model, ROUTES["generate"], body, read, wants_json=wants_json)


def tokenize(model: str, input: Input) -> PreparedRequest[list[int]]:
    body = _json(model=model, prompt=input) if isinstance(input, str) else _json(model=model, messages=list(input))
    return PreparedRequest(model, "/tokenize", body, lambda reply: list(reply["tokens"]))


def detokenize(model: str, tokens: Iterable[int]) -> PreparedRequest[str]:
    return PreparedRequest(model, "/detokenize", _json(model=model, tokens=list(tokens)), lambda x: str(x["prompt"]))


def embed(model: str, input: str | Iterable[str], options: EmbedOptions) -> PreparedRequest[Any]:
    def read(reply: Any) -> Any:
        files = (base64.b64decode(item["embedding"]) for item in reply["data"])
        vectors = [list(struct.unpack(f"<{len(file) // 4}f", file[: len(file) // 4 * 4])) for file in files]
        return vectors[0] if isinstance(input, str) else vectors

    _check_keywords(options, EmbedOptions.__optional_keys__)
    texts = input if isinstance(input, str) else list(input)
    body = _json(model=model, input=texts, **options, encoding_format="base64")
    return PreparedRequest(model, ROUTES["embed"], body, read)


def rerank(
    model: str, query: str, documents: Iterable[str], top_n: int | None, truncate: bool | None, instruction: str | None
) -> PreparedRequest[list[Ranked]]:
    def read(reply: Any) -> list[Ranked]:
        return [Ranked(result["index"], result["relevance_score"]) for result in reply["results"]]

    if isinstance(documents, str):
        raise TypeError("documents must be a list of texts, not one text")
    body = _json(
        model=model, query=query, documents=list(documents), top_n=top_n, truncate=truncate, instruction=instruction
    )
    return PreparedRequest(model, ROUTES["rerank"], body, read)


def classify(model: str, input: str | Iterable[str] | None, options: ClassifyOptions) -> PreparedRequest[Any]:
    def read_row(row: Any) -> Classification:
        top = [ScoredLabel(each["label"], each["score"]) for each in row["top"]]
        entities = [Entity(x["label"], x["score"], x["start"], x["end"], x["text"]) for x in row.get("entities", ())]
        return Classification(
            row["label"], row["probs"], top, row["num_classes"], entities if "entities" in row else None
        )

    def read(reply: Any) -> Any:
        return list(map(read_row, reply["data"])) if isinstance(texts, list) else read_row(reply["data"][0])

    _check_keywords(options, ClassifyOptions.__optional_keys__)
    texts = list(input) if isinstance(input, Iterable) and not isinstance(input, str) else input
    if texts is not None and not all(isinstance(x, str) for x in (texts if isinstance(texts, list) else [texts])):
        raise TypeError("input takes a text or a list of texts; give an image as image=")
    fields: dict[str, Any] = dict(options)
    if (image := options.get("image")) is not None:
        fields["image"] = camera_image(image, "image")
    return PreparedRequest(model, ROUTES["classify"], _json(model=model, input=texts, **fields), read)


def transcribe(model: str, audio: Media, word_times: bool, options: TranscribeOptions) -> PreparedRequest[Any]:
    def read(reply: Any) -> Any:
        return [Word(x["word"], x["start"], x["end"]) for x in reply["words"]] if word_times else str(reply["text"])

    _check_keywords(options, TranscribeOptions.__optional_keys__)
    fields = {"model": model, "language": options.get("language"), "prompt": options.get("prompt")}
    fields["timestamp_granularities"] = "word" if word_times else None
    parts = {f'name="{name}"': _utf8(value) for name, value in fields.items() if value}
    parts['name="file"; filename="audio"'] = audio_file(audio, options.get("sample_rate"))
    border = secrets.token_hex(16)
    heads = (f"\r\n--{border}\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() for names in parts)
    pieces = [piece for pair in zip(heads, parts.values(), strict=True) for piece in pair]
    body = b"".join([pieces[0].lstrip(), *pieces[1:], f"\r\n--{border}--\r\n".encode()])
    path = "/v1/audio/translations" if options.get("translate") else ROUTES["transcribe"]
    return PreparedRequest(model, path, body, read, f"multipart/form-data; boundary={border}")


def listen(
    model: str, sample_rate: int, detect_turns: bool, budget_ms: float | None, options: ListenOptions
) -> PreparedRequest[str]:
    """Its body is the first message of a WebSocket."""
    _check_keywords(options, ListenOptions.__optional_keys__)
    detection = {"type": "server_vad", "silence_duration_ms": options.get("silence_ms")}
    settings = {
        "format": {"type": "audio/pcm", "rate": int(sample_rate)},
        "transcription": {"language": options.get("language"), "prompt": options.get("prompt")},
        "turn_detection": detection if detect_turns else None,
    }
    query = urlencode({"model": _utf8(model)} | ({"budget_ms": float(budget_ms)} if budget_ms else {}))
    body = _json(type="session.update", session={"type": "transcription", "audio": {"input": settings}})
    return PreparedRequest(model, f"/v1/realtime?{query}", body, str)


def speak(model: str, input: str, options: SpeakOptions) -> PreparedRequest[bytes]:
    """Its reply is read by a `sound_reader`."""
    _check_keywords(options, SpeakOptions.__optional_keys__)
    fields = {"response_format": "wav"} | {name: value for name, value in options.items() if value is not None}
    return PreparedRequest(model, ROUTES["speak"], _json(model=model, input=input, **fields), bytes)


def sound_reader(options: SpeakOptions) -> SoundReader:
    return SoundReader(2 if options.get("response_format") == "pcm" else 1)


def detect(model: str, image: Media, threshold: float | None, camera: str | None) -> PreparedRequest[list[Detection]]:
    def read(reply: Any) -> list[Detection]:
        return [Detection(each["label"], each["score"], tuple(each["box"])) for each in reply["objects"]]

    body = _json(model=model, image=camera_image(image, "image"), threshold=threshold, camera=camera)
    return PreparedRequest(model, ROUTES["detect"], body, read)


def segment(model: str, image: Media, options: SegmentOptions) -> PreparedRequest[list[Mask]]:
    def read(reply: Any) -> list[Mask]:
        return [Mask(each["score"], tuple(each["box"]), tuple(each["size"]), each["counts"]) for each in reply["masks"]]

    _check_keywords(options, SegmentOptions.__optional_keys__)
    fields = {name: _plain(value) for name, value in options.items()}
    body = _json(model=model, image=camera_image(image, "image"), **fields)
    return PreparedRequest(model, ROUTES["segment"], body, read)


def depth(model: str, image: Media, camera: str | None) -> PreparedRequest[DepthMap]:
    def read(reply: Any) -> DepthMap:
        return DepthMap(tuple(reply["size"]), base64.b64decode(reply["depth"]))

    body = _json(model=model, image=camera_image(image, "image"), camera=camera)
    return PreparedRequest(model, ROUTES["depth"], body, read)


def act(
    model: str, task: str | None, state: Iterable[float], images: Mapping[str, Media], options: ActOptions
) -> PreparedRequest[Actions]:
    _check_keywords(options, ActOptions.__optional_keys__)
    if not all(map(math.isfinite, values := _plain(state))):
        raise RequestError("the state has a value that is not finite", param="state")
    cameras = {camera: camera_image(image, f"images.{camera}") for camera, image in images.items()}
    body = _json(
        model=model, task=task or "", state=values, images=cameras, **{k: _plain(v) for k, v in options.items()}
    )

    def read(reply: Any) -> Actions:
        chunk = Chunk(list(map(float, action)) for action in reply["actions"])
        vars(chunk).update({name: reply[name] for name in PLAYBACK if reply.get(name) is not None})
        return chunk

    return PreparedRequest(model, ROUTES["act"], body, read)


def metadata_header(metadata: Metadata | None) -> dict[str, str]:
    if not metadata:
        return {}
    try:
        text = json.dumps(dict(metadata), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise RequestError(f"metadata cannot be sent as a JSON object: {error}", param="metadata") from None
    if len(text) > _MAX_HEADER_BYTES:
        raise RequestError(f"metadata is {len(text)} bytes of JSON; the limit is {_MAX_HEADER_BYTES}", param="metadata")
    return {"Substrate-Metadata": text}


def _plain(value: Any) -> Any:
    """Lists and numbers, from arrays, generators and detections too."""
    if hasattr(value, "tolist"):
        return value.tolist()
    value = value.box if isinstance(value, Detection) else value
    return list(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _with_images(messages: list[Any], images: Sequence[Media], detail: str | None) -> list[Any]:
    """They go before the text of the user's last message."""
    if (last := max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=None)) is None:
        raise RequestError("images need a message of the user's to go with", param="images")
    content = messages[last].get("content") or []
    parts = [
        {"type": "image_url", "image_url": {"url": image_url(image, "images"), "detail": detail}} for image in images
    ]
    parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*messages[:last], {**messages[last], "content": parts}, *messages[last + 1 :]]


def _check_keywords(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def _json(**body: object) -> bytes:
    if isinstance(image := body.get("image"), dict):  # json would take longer over its base64 than all else does
        head = _json(**{name: value for name, value in body.items() if name != "image"})
        shape, data = json.dumps(image["shape"]).encode(), image["data"].encode()
        return b'%s, "image": {"shape": %s, "data": "%s"}}' % (head[:-1], shape, data)
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
    except ValueError as error:
        raise RequestError(f"the request cannot be sent as JSON: {error}") from None
    return _utf8(text)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise RequestError("the input is not UTF-8 text", param="input") from None
