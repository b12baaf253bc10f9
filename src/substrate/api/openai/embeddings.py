"""/v1/embeddings"""

import base64
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.exchange import NODE, json_response, read_json
from substrate.api.inference import read_budget
from substrate.api.openai.parameters import TextsOrTokens, texts_or_tokens
from substrate.api.texts import MAX_TEXTS, TextParameters
from substrate.core.embedding import EmbedRequest
from substrate.core.errors import RequestError
from substrate.node.call import Call


class EmbeddingParameters(TextParameters, kw_only=True):
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None


async def create(http: web.Request, call: Call) -> web.Response:
    body = await read_json(http, EmbeddingParameters)
    call.model = body.model
    if len(inputs := texts_or_tokens(body.input, "input")) > MAX_TEXTS:
        raise RequestError(f"input has {len(inputs)} texts; the limit is {MAX_TEXTS}", param="input")
    request = EmbedRequest(body.model, inputs, body.truncate_to, body.dimensions)
    answer = await http.app[NODE].infer(call, request, read_budget(http, body.budget_ms))

    data: list[msgspec.Raw] = []  # encoded as they come, so that a large batch never holds up the event loop
    async for events in answer:
        for vectors in events:
            for start in range(0, len(vectors.values), 4 * vectors.width):
                values = memoryview(vectors.values)[start : start + 4 * vectors.width]
                spelled = (
                    base64.b64encode(values).decode() if body.encoding_format == "base64" else values.cast("f").tolist()
                )
                data.append(
                    msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": len(data), "embedding": spelled}))
                )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.usage.input_tokens)
    return json_response({"object": "list", "model": body.model, "data": data, "usage": usage})
