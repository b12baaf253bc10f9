"""/v1/rerank"""

from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.http.bodies import read_call
from substrate.api.http.context import EXCHANGE, GATE
from substrate.api.http.replies import json_response
from substrate.api.texts import MAX_TEXTS, TextParameters
from substrate.core.embedding import RerankRequest, Vectors, rank
from substrate.node.answer import Answer
from substrate.node.call import Call


class Document(msgspec.Struct):
    text: str


class RerankParameters(TextParameters, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None

    def to_request(self) -> RerankRequest:
        documents = tuple(each if isinstance(each, str) else each.text for each in self.documents)
        return RerankRequest(self.model, self.query, documents, self.truncate_to)


async def create(http: web.Request, call: Call) -> web.Response:
    body = await read_call(http, call, RerankParameters)
    answer = await http.app[GATE].infer(call, request := body.to_request(), http[EXCHANGE].budget(body.budget_ms))
    results = await ranked(answer, body.top_n)
    if body.return_documents:
        results = [each | {"document": {"text": request.documents[each["index"]]}} for each in results]
    usage = {"total_tokens": answer.usage.input_tokens}
    return json_response({"model": body.model, "results": results, "usage": usage})


async def ranked(answer: Answer[Vectors], top_n: int | None) -> list[dict[str, Any]]:
    return rank([part async for parts in answer for part in parts])[:top_n]
