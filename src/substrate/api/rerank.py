"""/v1/rerank"""

import math
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.exchange import NODE, json_response, read_json
from substrate.api.inference import read_budget
from substrate.api.texts import MAX_TEXTS, TextParameters
from substrate.core.embedding import RerankRequest
from substrate.node.call import Call


class Document(msgspec.Struct):
    text: str


class RerankParameters(TextParameters, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None


async def create(http: web.Request, call: Call) -> web.Response:
    body = await read_json(http, RerankParameters)
    call.model = body.model
    documents = tuple(each if isinstance(each, str) else each.text for each in body.documents)
    request = RerankRequest(body.model, body.query, documents, body.truncate_to)
    answer = await http.app[NODE].infer(call, request, read_budget(http, body.budget_ms))

    logits = [x async for events in answer for vectors in events for x in memoryview(vectors.values).cast("f")]
    results = [
        {"index": index, "relevance_score": 1 / (1 + math.exp(min(-logits[index], 700)))}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    ]
    return json_response(
        {"model": body.model, "results": results, "usage": {"total_tokens": answer.usage.input_tokens}}
    )
