"""/v1/classify, and /classify as in vLLM"""

from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from substrate.api.calls import Refused, check_supported, encode_reply
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import encode_json, send_parts
from substrate.api.images import CameraName, RawImage, image_of
from substrate.api.texts import MAX_TEXTS, UNSUPPORTED, TextParameters
from substrate.core.classification import Classification, ClassifyRequest, Entity, ScoredLabel
from substrate.core.errors import RequestError
from substrate.frontend.call import Call

_NAMED_SCORE = 8  # spelling one takes as long as so many bare scores
_UNSUPPORTED: dict[str, tuple[object, ...]] = UNSUPPORTED | {
    # vLLM's and TEI's
    **dict.fromkeys(("use_activation", "activation", "softmax"), (True,)),
    "raw_scores": (False,),
    **dict.fromkeys(("messages", "inputs", "images", "task", "instruction"), ()),
    # Those of transformers' pipelines, and of classifiers that take their labels from the request
    "function_to_apply": ("default",),
    "aggregation_strategy": ("first",),
    "ignore_labels": (["O"],),
    "parameters": ({},),
    **dict.fromkeys(("text_pair", "stride", "threshold", "candidate_labels", "labels", "examples", "multi_label"), ()),
}
Unsupported = msgspec.defstruct(
    "UnsupportedClassifying", [(name, Refused, None) for name in _UNSUPPORTED], bases=(TextParameters,), kw_only=True
)


class ClassifyParameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    input: str | Annotated[list[str], Meta(max_length=MAX_TEXTS)] | None = None
    image: str | RawImage | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1, description="How many named labels are in `top`.")] | None = None
    camera: CameraName | None = None

    def to_request(self) -> ClassifyRequest:
        check_supported(self, _UNSUPPORTED)
        top_k = ClassifyRequest.top_k if self.top_k is None else self.top_k
        if self.image is not None:
            if self.input is not None:
                raise RequestError("give input or an image, not both", param="input")
            return ClassifyRequest(self.model, image=image_of(self.image), top_k=top_k, camera=self.camera or None)
        if self.input is None or self.input == []:
            raise RequestError("give one text or several as input, or an image", param="input")
        if self.camera:
            raise RequestError("camera is for an image, and not for texts", param="camera")
        texts = (self.input,) if isinstance(self.input, str) else tuple(self.input)
        return ClassifyRequest(self.model, texts, None, top_k, self.truncate_to, self.keep_end)


class Classified(Struct):
    """A model that labels tokens gives `entities`, with no `label`, and nothing in `probs` or `top`."""

    index: int
    label: str | None
    probs: list[float]
    num_classes: int
    top: list[ScoredLabel]
    entities: list[Entity] | UnsetType = UNSET


class ClassifyUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ClassifyReply(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Classified]
    usage: ClassifyUsage


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, ClassifyParameters)
    results = await classified(await http.app[GATE].infer(call, request, call.read_budget(body.budget_ms)))
    rows = [
        Classified(index, x.label, x.probs, x.num_classes, x.top, UNSET if x.entities is None else x.entities)
        for index, x in enumerate(results)
    ]
    read, written = call.usage.input_tokens, call.usage.output_tokens
    reply = ClassifyReply(call.id, int(call.time), body.model, rows, ClassifyUsage(read, written, read + written))
    return await send_parts(http, [await encode_reply(call, weight_of(results), encode_json, reply)])


async def classified(answer: Call[list[Classification]]) -> list[Classification]:
    return [each async for events in answer for results in events for each in results]


def weight_of(results: list[Classification]) -> float:
    """Over 1, writing them would take the event loop several milliseconds."""
    return sum(len(x.probs) + _NAMED_SCORE * (len(x.top) + len(x.entities or ())) for x in results) / 2**15
