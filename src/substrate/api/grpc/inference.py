"""substrate.v1.Inference. Its messages are checked by the types that check bodies over HTTP."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from substrate.api.calls import attach
from substrate.api.decoding import checked
from substrate.api.grpc.messages import fields_of
from substrate.api.grpc.methods import Method, Rpc
from substrate.api.openai.audio import AudioParameters
from substrate.api.openai.embeddings import EmbeddingParameters
from substrate.api.openai.parameters import Parameters, wants_thinking
from substrate.api.rest.act import ActParameters
from substrate.api.rest.rerank import RerankParameters, ranked
from substrate.api.rest.vision import DetectParameters, SegmentParameters
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Delta, Message
from substrate.core.requests import Image
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.core.vision import Box
from substrate.frontend.call import Call
from substrate.registry.defaults import Effort

_SIDES = "left", "top", "right", "bottom"


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""
    images: list[bytes] = []


class _GenerateParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    messages: Annotated[list[_Message], Meta(max_length=10_000)] = []  # noqa: RUF012  (msgspec copies it)
    prompt: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Effort | None = None  # only from the model's defaults
    detail: Literal["auto", "low", "high"] = "auto"

    def conversation(self) -> Conversation:
        def content(message: _Message) -> str | tuple[str | Image, ...]:
            images = [Image(file, self.detail) for file in message.images]
            return (*images, message.content) if images else message.content

        return Conversation(
            tuple(Message(message.role, content(message)) for message in self.messages),
            thinking=wants_thinking(self.reasoning_effort),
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
    body = checked(_fields(rpc, message), _GenerateParameters)
    if bool(body.messages) == (body.prompt is not None):
        raise RequestError("give either messages or a prompt", param="messages")
    request = body.to_request((body.conversation() if body.prompt is None else body.prompt,), body.max_tokens, None)
    return await rpc.gate.infer(rpc.call, request, rpc.budget(body.budget_ms, body.token_budget_ms, streamed))


def _generated(deltas: Sequence[Delta], rpc: Rpc) -> dict[str, object]:
    text, reason = "".join(delta.text for delta in deltas), deltas[-1].finish_reason
    return {"text": text, "finish_reason": reason, "usage": _usage(rpc) if reason else None}


async def _embed(rpc: Rpc, message: Any) -> object:
    body, response = checked(_fields(rpc, message), EmbeddingParameters), rpc.response_class()
    async for events in await rpc.gate.infer(rpc.call, body.to_request(), rpc.budget(body.budget_ms)):
        for values in (row for vectors in events for row in vectors.rows()):
            response.embeddings.add(values=values.cast("f").tolist())
    response.MergeFrom(rpc.response_class(usage=_usage(rpc)))
    return response


async def _rerank(rpc: Rpc, message: Any) -> object:
    body = checked({"query": "", "documents": []} | _fields(rpc, message), RerankParameters)
    answer = await rpc.gate.infer(rpc.call, body.to_request(), rpc.budget(body.budget_ms))
    return {"results": await ranked(answer, body.top_n), "usage": _usage(rpc)}


async def _transcribe(rpc: Rpc, message: Any) -> object:
    answer = await _start_transcription(rpc, message, streamed=False)
    return _heard([piece async for pieces in answer for piece in pieces], rpc, message.timestamps)


async def _transcribe_stream(rpc: Rpc, message: Any) -> None:
    async for pieces in await _start_transcription(rpc, message, streamed=True):
        await rpc.send(**_heard(pieces, rpc, message.timestamps))


async def _start_transcription(rpc: Rpc, message: Any, streamed: bool) -> Call[Heard]:
    body = checked(fields := _fields(rpc, message), AudioParameters)
    if (budget := rpc.budget(body.budget_ms, streamed=streamed)).token_budget_ms:
        raise RequestError("a pace is not supported for speech", code="unsupported_parameter", param="token_budget_ms")
    options = message.translate, body.language, body.prompt, body.temperature, message.timestamps
    return await rpc.gate.infer(rpc.call, TranscribeRequest(body.model, _file(fields, "audio"), *options), budget)


def _heard(pieces: Sequence[Heard], rpc: Rpc, timestamps: bool) -> dict[str, object]:
    segments, last = (each for piece in pieces for each in piece.segments if timestamps), pieces[-1]
    return {
        "text": "".join(piece.text for piece in pieces),
        "segments": [{"start_s": each.start_s, "end_s": each.end_s, "text": each.text} for each in segments],
        "language": last.language,
        "duration_s": last.duration_s,
        "usage": None if last.duration_s is None else _usage(rpc),
    }


async def _detect(rpc: Rpc, message: Any) -> object:
    body = checked((fields := _fields(rpc, message)) | {"image": ""}, DetectParameters)
    objects = await rpc.gate.result(rpc.call, body.to_request(_file(fields, "image")), rpc.budget(body.budget_ms))
    found = [{"label": each.label, "score": each.score, "box": _box(each.box)} for each in objects]
    return {"objects": found, "usage": _usage(rpc)}


async def _segment(rpc: Rpc, message: Any) -> object:
    fields = _fields(rpc, message)
    if not message.whole_scene:
        fields["points"] = [[[p.x, p.y, int(not p.outside)] for p in each.points] for each in message.objects]
        fields["boxes"] = [[getattr(box, side) for side in _SIDES] for box in message.boxes]
    elif message.objects or message.boxes:
        raise RequestError("a whole scene takes no objects or boxes", param="whole_scene")
    body, response = checked(fields | {"image": ""}, SegmentParameters), rpc.response_class()
    for mask in await rpc.gate.result(rpc.call, body.to_request(_file(fields, "image")), rpc.budget(body.budget_ms)):
        height, width = mask.size
        response.masks.add(score=mask.score, box=_box(mask.box), height=height, width=width, counts=mask.counts)
    response.MergeFrom(rpc.response_class(usage=_usage(rpc)))
    return response


async def _act(rpc: Rpc, message: Any) -> object:
    fields = {"task": "", "state": []} | _fields(rpc, message)
    images = {each.camera: {"shape": list(each.shape), "data": each.data} for each in message.images}
    if len(images) < len(message.images):
        raise RequestError("a camera is given twice", param="images")
    body = checked(fields | {"images": images, "noise": [list(x.values) for x in message.noise] or None}, ActParameters)
    actions = await rpc.gate.result(rpc.call, body.to_request(), rpc.budget(body.budget_ms))
    return {"actions": [{"values": action} for action in actions], "usage": _usage(rpc)}


def _fields(rpc: Rpc, message: Any) -> dict[str, Any]:
    rpc.call.model = message.model or None
    attach(rpc.call, (fields := fields_of(message)).pop("metadata", None))
    return {**rpc.models.defaults(message.model, rpc.call.kind), **fields}


def _file(fields: dict[str, Any], name: str) -> bytes:
    if name not in fields:
        raise RequestError(f"send the bytes of a file as `{name}`; it is missing or empty", param=name)
    return bytes(fields[name])


def _box(box: Box) -> object:
    return dict(zip(_SIDES, box, strict=True))


def _usage(rpc: Rpc) -> object:
    return rpc.call.usage.counts()


METHODS = {
    "ListModels": Method(_list_models),
    "Generate": Method(_generate, "generate"),
    "GenerateStream": Method(_generate_stream, "generate"),
    "Embed": Method(_embed, "embed"),
    "Rerank": Method(_rerank, "rerank"),
    "Transcribe": Method(_transcribe, "transcribe"),
    "TranscribeStream": Method(_transcribe_stream, "transcribe"),
    "Detect": Method(_detect, "detect"),
    "Segment": Method(_segment, "segment"),
    "Act": Method(_act, "act"),
}
