"""/v1/rerank, and Cohere's /v2/rerank."""

from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from substrate.api.calls import Refused, check_supported, encode_reply
from substrate.api.decoding import LIGHT_BYTES
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import encode_json, send_parts
from substrate.api.texts import MAX_TEXTS, UNSUPPORTED, TextParameters
from substrate.core.embedding import RerankRequest, Vectors, rank
from substrate.core.errors import RequestError
from substrate.frontend.call import Call
from substrate.registry.defaults import Instruction

Count = Annotated[int, Meta(ge=0)]  # 0 sets no limit

_UNSUPPORTED: dict[str, tuple[object, ...]] = UNSUPPORTED | {
    "rank_fields": (["text"], []),
    "max_chunks_per_doc": (1,),
    **dict.fromkeys(("relevant_spans", "return_embeddings"), (False,)),
    **dict.fromkeys(("activation", "softmax"), (True,)),
}
Unsupported = msgspec.defstruct(
    "UnsupportedReranking", [(name, Refused, None) for name in _UNSUPPORTED], bases=(TextParameters,), kw_only=True
)


class Document(Struct, omit_defaults=True):
    text: str
    image: Refused = None


class RerankParameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MAX_TEXTS)]
    instruction: Instruction | None = None  # vLLM's
    top_n: Count | None = None
    top_k: Count | None = None  # Voyage's
    return_documents: bool | None = None
    return_text: bool | None = None  # TEI's
    raw_scores: bool | None = None  # TEI's
    use_activation: bool | None = None  # vLLM's
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    max_doc_length: Count | None = None  # Jina's

    def to_request(self) -> RerankRequest:
        check_supported(self, _UNSUPPORTED)
        if any(isinstance(each, Document) and each.image for each in self.documents):
            raise RequestError("a document takes text only", code="unsupported_parameter", param="documents")
        documents = tuple(each if isinstance(each, str) else each.text for each in self.documents)
        limits = self.max_tokens_per_query or None, self.max_tokens_per_doc or self.max_doc_length or None
        return RerankRequest(
            self.model, self.query, documents, self.truncate_to, self.keep_end, *limits, self.instruction
        )


class Ranked(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class RerankUsage(Struct):
    total_tokens: int


class RerankReply(Struct):
    model: str
    results: list[Ranked]
    usage: RerankUsage


class CohereVersion(Struct):
    version: str


class CohereTokens(Struct):
    input_tokens: int


class CohereMeta(Struct):
    api_version: CohereVersion
    tokens: CohereTokens


class CohereReply(Struct):
    id: str
    results: list[Ranked]
    meta: CohereMeta


class CohereParameters(RerankParameters, kw_only=True):  # type: ignore[call-arg]
    def to_request(self) -> RerankRequest:
        """Cohere cuts a long document, and its clients have no field that asks for that."""
        body = self if self.truncate is not None else msgspec.structs.replace(self, truncate=True)
        return RerankParameters.to_request(body)


async def create(http: web.Request, call: Call[Any], as_cohere: bool = False) -> web.StreamResponse:
    body, request = await read_call(http, call, CohereParameters if as_cohere else RerankParameters)
    answer = await http.app[GATE].infer(call, request, call.read_budget(body.budget_ms))
    raw = bool(body.raw_scores) or body.use_activation is False
    results = [Ranked(**each) for each in await ranked(answer, body.top_n or body.top_k, raw)]
    for each in results if body.return_documents or body.return_text else ():
        each.document = Document(request.documents[each.index])
    weight = sum(len(each.document.text) for each in results if each.document) / LIGHT_BYTES
    reply: RerankReply | CohereReply = RerankReply(body.model, results, RerankUsage(answer.usage.input_tokens))
    if as_cohere:
        reply = CohereReply(call.id, results, CohereMeta(CohereVersion("2"), CohereTokens(answer.usage.input_tokens)))
    return await send_parts(http, [await encode_reply(call, weight, encode_json, reply)])


async def ranked(answer: Call[Vectors], top_n: int | None, raw: bool = False) -> list[dict[str, Any]]:
    return rank([part async for parts in answer for part in parts], raw)[: top_n or None]
