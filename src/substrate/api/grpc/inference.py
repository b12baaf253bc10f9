"""substrate.v1.Inference. Its messages are checked by the types that check bodies over HTTP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from substrate.api.calls import CallParameters, check_supported, checked_metadata, encode_reply, read_request
from substrate.api.decoding import checked
from substrate.api.grpc.messages import Heavy, class_named, fields_of, opened
from substrate.api.grpc.methods import Method, Rpc
from substrate.api.openai.audio import AudioParameters
from substrate.api.openai.embeddings import EmbeddingParameters, encode_vectors
from substrate.api.openai.parameters import Parameters, thinking_limit, wants_thinking
from substrate.api.openai.speech import SpeechParameters
from substrate.api.rest import classify
from substrate.api.rest.act import ActParameters
from substrate.api.rest.rerank import RerankParameters, ranked
from substrate.api.rest.vision import DepthParameters, DetectParameters, SegmentParameters, weight_of
from substrate.core.budget import Budget
from substrate.core.classification import Classification
from substrate.core.embedding import Vectors
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message
from substrate.core.requests import Image, Request, Usage
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.core.vision import Box, DepthMap, Mask
from substrate.frontend.call import Call
from substrate.ipc.parcels import remote
from substrate.registry.defaults import Effort, ThinkingBudget

_Read = tuple[Any, Request[Any]]  # checked parameters, and the request that they make

_SIDES = "left", "top", "right", "bottom"
_SLOWER = 2  # protobuf builds a message of labels more slowly than their JSON is written


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""
    images: list[bytes] = []


class _GenerateParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    honoured = ("thinking_token_budget",)

    messages: Annotated[list[_Message], Meta(max_length=10_000)] = []  # noqa: RUF012  (msgspec copies it)
    prompt: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget | None = None
    detail: Literal["auto", "low", "high"] = "auto"

    def to_request(self) -> GenerateRequest:
        if bool(self.messages) == (self.prompt is not None):
            raise RequestError("give either messages or a prompt", param="messages")
        if self.prompt is not None:
            check_supported(self, {"thinking_token_budget": (-1,)})
        return self.generation((self._conversation() if self.prompt is None else self.prompt,), self.max_tokens, None)

    def _conversation(self) -> Conversation:
        def content(message: _Message) -> str | tuple[str | Image, ...]:
            images = [Image(file, self.detail) for file in message.images]
            return (*images, message.content) if images else message.content

        return Conversation(
            tuple(Message(message.role, content(message)) for message in self.messages),
            thinking=wants_thinking(self.reasoning_effort),
            effort=self.reasoning_effort,
            thinking_budget=thinking_limit(self.thinking_token_budget),
        )


async def _list_models(rpc: Rpc, _: Any) -> object:
    served = rpc.models.served.values()
    return {"models": [{"name": x.name, "kind": x.kind, "version": x.version} for x in served]}


async def _generate(rpc: Rpc, message: Any) -> object:
    answer = await _start_generation(rpc, message, streamed=False)
    return _generated([delta async for deltas in answer for delta in deltas], rpc)


async def _generate_stream(rpc: Rpc, message: Any) -> None:
    async for deltas in (answer := await _start_generation(rpc, message, streamed=True)):
        if deltas[-1].finish_reason:  # an upstream tells its usage only after that
            await anext(answer, None)
        await rpc.send(**_generated(deltas, rpc))


async def _start_generation(rpc: Rpc, message: Any, streamed: bool) -> Call[Delta]:
    body, request = await _read(rpc, message)
    return await rpc.gate.infer(rpc.call, request, rpc.budget(body.budget_ms, body.token_budget_ms, streamed))


def _generated(deltas: Sequence[Delta], rpc: Rpc) -> dict[str, object]:
    text, reason = "".join(delta.text for delta in deltas), deltas[-1].finish_reason
    return {"text": text, "finish_reason": reason, "usage": _usage(rpc) if reason else None}


async def _embed(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    answer = await rpc.gate.infer(rpc.call, request, rpc.budget(body.budget_ms))
    parts = await encode_vectors(answer, len(request.inputs), _embedded)
    return b"".join([*parts, rpc.response_class(usage=_usage(rpc)).SerializeToString()])


@remote
def _embedded(vectors: Vectors, _: int) -> memoryview:
    """Messages that follow each other are read as one."""
    rows = [{"values": row.cast("f").tolist()} for row in vectors.rows()]
    return memoryview(class_named("substrate.v1.EmbedResponse")(embeddings=rows).SerializeToString())


async def _rerank(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    answer = await rpc.gate.infer(rpc.call, request, rpc.budget(body.budget_ms))
    return {"results": await ranked(answer, body.top_n), "usage": _usage(rpc)}


async def _classify(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    results = await classify.classified(await rpc.gate.infer(rpc.call, request, rpc.budget(body.budget_ms)))
    return await encode_reply(rpc.call, _SLOWER * classify.weight_of(results), _classified, results, rpc.call.usage)


@remote
def _classified(results: list[Classification], usage: Usage) -> bytes:
    response = class_named("substrate.v1.ClassifyResponse")(data=msgspec.to_builtins(results), usage=usage.counts())
    return bytes(response.SerializeToString())


async def _transcribe(rpc: Rpc, message: Any) -> object:
    answer, timestamps = await _start_transcription(rpc, message, streamed=False)
    return _heard([piece async for pieces in answer for piece in pieces], rpc, timestamps)


async def _transcribe_stream(rpc: Rpc, message: Any) -> None:
    answer, timestamps = await _start_transcription(rpc, message, streamed=True)
    async for pieces in answer:
        await rpc.send(**_heard(pieces, rpc, timestamps))


async def _start_transcription(rpc: Rpc, message: Any, streamed: bool) -> tuple[Call[Heard], bool]:
    body, request = await _read(rpc, message)
    return await rpc.gate.infer(rpc.call, request, _speech_budget(rpc, body.budget_ms, streamed)), request.timestamps


def _speech_budget(rpc: Rpc, budget_ms: float | None, streamed: bool) -> Budget:
    if (budget := rpc.budget(budget_ms, streamed=streamed)).token_budget_ms:
        raise RequestError("a pace is not supported for speech", code="unsupported_parameter", param="token_budget_ms")
    return budget


def _heard(pieces: Sequence[Heard], rpc: Rpc, timestamps: bool) -> dict[str, object]:
    segments, last = (each for piece in pieces for each in piece.segments if timestamps), pieces[-1]
    return {
        "text": "".join(piece.text for piece in pieces),
        "segments": [{"start_s": each.start_s, "end_s": each.end_s, "text": each.text} for each in segments],
        "words": [{"start_s": x.start_s, "end_s": x.end_s, "text": x.text} for piece in pieces for x in piece.words],
        "language": last.language,
        "duration_s": last.duration_s,
        "usage": None if last.duration_s is None else _usage(rpc),
    }


async def _speak(rpc: Rpc, message: Any) -> None:
    body, request = await _read(rpc, message)
    async for pieces in await rpc.gate.infer(rpc.call, request, _speech_budget(rpc, body.budget_ms, streamed=True)):
        for piece in pieces:
            await rpc.send(samples=piece.samples, sample_rate=piece.sample_rate)
    await rpc.send(usage=_usage(rpc))


async def _detect(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    objects = await rpc.gate.result(rpc.call, request, rpc.budget(body.budget_ms))
    found = [{"label": each.label, "score": each.score, "box": _box(each.box)} for each in objects]
    return {"objects": found, "usage": _usage(rpc)}


async def _segment(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    masks = await rpc.gate.result(rpc.call, request, rpc.budget(body.budget_ms))
    return await encode_reply(rpc.call, weight_of(masks), _segmented, masks, rpc.call.usage)


@remote
def _segmented(masks: list[Mask], usage: Usage) -> bytes:
    response = class_named("substrate.v1.SegmentResponse")(usage=usage.counts())
    for mask in masks:
        height, width = mask.size
        response.masks.add(score=mask.score, box=_box(mask.box), height=height, width=width, counts=mask.counts)
    return bytes(response.SerializeToString())


async def _depth(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    found = await rpc.gate.result(rpc.call, request, rpc.budget(body.budget_ms))
    return await encode_reply(rpc.call, weight_of(found), _depth_response, found, rpc.call.usage)


@remote
def _depth_response(found: DepthMap, usage: Usage) -> bytes:
    response = class_named("substrate.v1.DepthResponse")(depth=found.depth, usage=usage.counts())
    response.height, response.width = found.size
    return bytes(response.SerializeToString())


async def _act(rpc: Rpc, message: Any) -> object:
    body, request = await _read(rpc, message)
    actions = await rpc.gate.result(rpc.call, request, rpc.budget(body.budget_ms))
    return {"actions": [{"values": action} for action in actions], "usage": _usage(rpc)}


async def _read(rpc: Rpc, message: Any) -> tuple[Any, Any]:
    """The parameters, and the request that they make."""
    is_heavy = isinstance(message, Heavy)
    return await read_request(rpc.call, rpc.models, _skim_message, _read_message, message, rpc.call.kind, is_heavy)


@remote
def _skim_message(message: Any) -> tuple[str | None, dict[str, Any]]:
    return (message := opened(message)).model[:4096] or None, checked_metadata(dict(message.metadata))


@remote
def _read_message(given: Any, kind: str, defaults: dict[str, Any], context: int) -> _Read:
    fields = defaults | fields_of(message := opened(given))
    fields.pop("metadata", None)
    body, request = _READERS[kind](message, fields)
    if isinstance(given, Heavy):
        request.check_size(context)
    return body.without_content() if isinstance(body, CallParameters) else body, request


def _read_plain(shape: Any, _: Any, fields: dict[str, Any], /, **if_empty: object) -> _Read:
    """`if_empty` has the required fields that protobuf leaves out when they are empty."""
    return (body := checked(if_empty | fields, shape)), body.to_request()


def _read_with_image(shape: Any, message: Any, fields: dict[str, Any]) -> _Read:
    fields["image"] = {"shape": fields.pop("shape", []), "data": _file(fields, "image")}
    return _read_plain(shape, message, fields)


def _read_classify(message: Any, fields: dict[str, Any]) -> _Read:
    read = _read_with_image if message.shape or "image" in fields else _read_plain
    return read(classify.ClassifyParameters, message, fields)


def _read_transcribe(message: Any, fields: dict[str, Any]) -> _Read:
    body = checked(fields, AudioParameters)
    options = message.translate, body.language, body.prompt, body.temperature
    times = message.timestamps or message.word_times, message.word_times
    return body, TranscribeRequest(body.model, _file(fields, "audio"), *options, *times)


def _read_segment(message: Any, fields: dict[str, Any]) -> _Read:
    if not message.whole_scene:
        fields["points"] = [[[p.x, p.y, int(not p.outside)] for p in each.points] for each in message.objects]
        fields["boxes"] = [[getattr(box, side) for side in _SIDES] for box in message.boxes]
    elif message.objects or message.boxes:
        raise RequestError("a whole scene takes no objects or boxes", param="whole_scene")
    return _read_with_image(SegmentParameters, message, fields)


def _read_act(message: Any, fields: dict[str, Any]) -> _Read:
    fields["images"] = {each.camera: {"shape": list(each.shape), "data": each.data} for each in message.images}
    fields["noise"] = [list(each.values) for each in message.noise] or None
    fields["previous"] = [list(each.values) for each in message.previous] or None
    if len(fields["images"]) < len(message.images):
        raise RequestError("a camera is given twice", param="images")
    return _read_plain(ActParameters, message, fields, state=[])


def _file(fields: dict[str, Any], name: str) -> bytes:
    if name not in fields:
        raise RequestError(f"send the bytes of a file as `{name}`; it is missing or empty", param=name)
    return bytes(fields[name])


def _box(box: Box) -> object:
    return dict(zip(_SIDES, box, strict=True))


def _usage(rpc: Rpc) -> object:
    return rpc.call.usage.counts()


# For each kind of work, what turns a message and its fields into checked parameters and a request.
_READERS: dict[str, Callable[[Any, dict[str, Any]], _Read]] = {
    "generate": partial(_read_plain, _GenerateParameters),
    "embed": partial(_read_plain, EmbeddingParameters),
    "rerank": partial(_read_plain, RerankParameters, query="", documents=[]),
    "classify": _read_classify,
    "transcribe": _read_transcribe,
    "speak": partial(_read_plain, SpeechParameters, input=""),
    "detect": partial(_read_with_image, DetectParameters),
    "segment": _read_segment,
    "depth": partial(_read_with_image, DepthParameters),
    "act": _read_act,
}

METHODS = {
    "ListModels": Method(_list_models),
    "Generate": Method(_generate, "generate"),
    "GenerateStream": Method(_generate_stream, "generate"),
    "Embed": Method(_embed, "embed"),
    "Rerank": Method(_rerank, "rerank"),
    "Classify": Method(_classify, "classify"),
    "Transcribe": Method(_transcribe, "transcribe"),
    "TranscribeStream": Method(_transcribe_stream, "transcribe"),
    "Speak": Method(_speak, "speak"),
    "Detect": Method(_detect, "detect"),
    "Segment": Method(_segment, "segment"),
    "Depth": Method(_depth, "depth"),
    "Act": Method(_act, "act"),
}
