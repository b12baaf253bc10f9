"""/v1/embeddings"""

import base64
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import json_response
from substrate.api.openai.parameters import TextsOrTokens, texts_or_tokens
from substrate.api.texts import MAX_TEXTS, UNSUPPORTED, TextParameters
from substrate.core.embedding import EmbedRequest
from substrate.core.errors import RequestError
from substrate.frontend.call import Call

_UNSUPPORTED: dict[str, tuple[object, ...]] = UNSUPPORTED | {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    **dict.fromkeys(("embedding_type", "embedding_types", "output_dtype"), ("float", ["float"])),
    **dict.fromkeys(("late_chunking", "return_multivector", "return_tokenized_input"), (False,)),
    **dict.fromkeys(("messages", "inputs", "images", "input_type", "task", "max_tokens"), ()),
}
Unsupported = msgspec.defstruct(
    "UnsupportedEmbedding", [(name, Refused, None) for name in _UNSUPPORTED], bases=(TextParameters,), kw_only=True
)


class EmbeddingParameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    output_dimension: Annotated[int, Meta(ge=1)] | None = None  # Cohere's
    prompt_name: Annotated[str, Meta(max_length=1000)] | None = None  # TEI's
    normalize: bool | None = None  # TEI's
    normalized: bool | None = None  # Jina's
    use_activation: bool | None = None  # vLLM's

    def to_request(self) -> EmbedRequest:
        check_supported(self, _UNSUPPORTED)
        if len(inputs := texts_or_tokens(self.input, "input")) > MAX_TEXTS:
            raise RequestError(f"input has {len(inputs)} texts; the limit is {MAX_TEXTS}", param="input")
        normalized = next((x for x in (self.normalize, self.normalized, self.use_activation) if x is not None), None)
        dimensions = self.dimensions or self.output_dimension
        return EmbedRequest(
            self.model, inputs, self.truncate_to, dimensions, self.keep_end, normalized, self.prompt_name
        )


class Embedding(msgspec.Struct, tag_field="object", tag="embedding"):
    """In base64, it is little-endian float32."""

    index: int
    embedding: list[float] | str


class EmbeddingUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(msgspec.Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


async def create(http: web.Request, call: Call[Any]) -> web.Response:
    body = await read_call(http, call, EmbeddingParameters)
    answer = await http.app[GATE].infer(call, body.to_request(), call.read_budget(body.budget_ms))

    data: list[Any] = []  # encoded as they come, so that a large batch never holds up the event loop
    async for events in answer:
        for row in (row for vectors in events for row in vectors.rows()):
            spelled = base64.b64encode(row).decode() if body.encoding_format == "base64" else row.cast("f").tolist()
            data.append(msgspec.Raw(msgspec.json.encode(Embedding(len(data), spelled))))
    tokens = answer.usage.input_tokens
    return json_response(Embeddings(body.model, data, EmbeddingUsage(tokens, tokens)))
