"""/v1/embeddings"""

import base64
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.http.context import EXCHANGE, GATE
from substrate.api.http.replies import json_response
from substrate.api.openai.parameters import TextsOrTokens, texts_or_tokens
from substrate.api.texts import MAX_TEXTS, TextParameters
from substrate.core.embedding import EmbedRequest
from substrate.core.errors import RequestError
from substrate.node.call import Call

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "truncation_side": ("right",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "options": ({},),
    **dict.fromkeys(("messages", "normalize", "use_activation"), ()),
}
Unsupported = msgspec.defstruct(
    "UnsupportedEmbedding", [(name, Refused, None) for name in _UNSUPPORTED], bases=(TextParameters,), kw_only=True
)


class EmbeddingParameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None

    def to_request(self) -> EmbedRequest:
        check_supported(self, _UNSUPPORTED)
        if len(inputs := texts_or_tokens(self.input, "input")) > MAX_TEXTS:
            raise RequestError(f"input has {len(inputs)} texts; the limit is {MAX_TEXTS}", param="input")
        return EmbedRequest(self.model, inputs, self.truncate_to, self.dimensions)


async def create(http: web.Request, call: Call) -> web.Response:
    body = await read_call(http, call, EmbeddingParameters)
    answer = await http.app[GATE].infer(call, body.to_request(), http[EXCHANGE].budget(body.budget_ms))

    data: list[msgspec.Raw] = []  # encoded as they come, so that a large batch never holds up the event loop
    async for events in answer:
        for row in (row for vectors in events for row in vectors.rows()):
            spelled = base64.b64encode(row).decode() if body.encoding_format == "base64" else row.cast("f").tolist()
            entry = {"object": "embedding", "index": len(data), "embedding": spelled}
            data.append(msgspec.Raw(msgspec.json.encode(entry)))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.usage.input_tokens)
    return json_response({"object": "list", "model": body.model, "data": data, "usage": usage})
