"""/v1/embeddings"""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import send_parts
from substrate.api.openai.parameters import TextsOrTokens, texts_or_tokens
from substrate.api.texts import MAX_TEXTS, UNSUPPORTED, TextParameters
from substrate.core.embedding import MANY_TEXTS, EmbedRequest, Vectors
from substrate.core.errors import RequestError
from substrate.frontend.call import Call
from substrate.ipc.parcels import remote
from substrate.ipc.turns import take_turn
from substrate.registry.defaults import PromptName
from substrate.tasks.resources import in_worker

_ROWS_IN_A_TURN = 16
_UNSUPPORTED: dict[str, tuple[object, ...]] = UNSUPPORTED | {
    "instruction": ("",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    **dict.fromkeys(("embedding_type", "embedding_types", "output_dtype"), ("float", ["float"])),
    **dict.fromkeys(("late_chunking", "return_multivector", "return_tokenized_input"), (False,)),
    **dict.fromkeys(("messages", "inputs", "images", "task", "max_tokens"), ()),
}
Unsupported = msgspec.defstruct(
    "UnsupportedEmbedding", [(name, Refused, None) for name in _UNSUPPORTED], bases=(TextParameters,), kw_only=True
)


class EmbeddingParameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    output_dimension: Annotated[int, Meta(ge=1)] | None = None  # Cohere's
    prompt_name: PromptName | None = None  # TEI's
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = (
        None  # Voyage's and others'
    )
    normalize: bool | None = None  # TEI's
    normalized: bool | None = None  # Jina's
    use_activation: bool | None = None  # vLLM's

    def to_request(self) -> EmbedRequest:
        check_supported(self, _UNSUPPORTED)
        if len(inputs := texts_or_tokens(self.input, "input")) > MAX_TEXTS:
            raise RequestError(f"input has {len(inputs)} texts; the limit is {MAX_TEXTS}", param="input")
        normalized = next((x for x in (self.normalize, self.normalized, self.use_activation) if x is not None), None)
        dimensions = self.output_dimension or self.dimensions  # the alias wins, over a model's default too
        prompt = ("query" if "query" in self.input_type else "document") if self.input_type else self.prompt_name
        return EmbedRequest(self.model, inputs, self.truncate_to, dimensions, self.keep_end, normalized, prompt)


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


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, EmbeddingParameters)
    answer = await http.app[GATE].infer(call, request, call.read_budget(body.budget_ms))
    parts = await encode_vectors(
        answer, len(request.inputs), _as_base64 if body.encoding_format == "base64" else _as_floats
    )
    tokens = answer.usage.input_tokens
    before, _, after = msgspec.json.encode(Embeddings(body.model, [], EmbeddingUsage(tokens, tokens))).rpartition(b"[")
    return await send_parts(http, [before, b"[", parts[0][1:], *parts[1:], after])


async def encode_vectors(
    answer: Call[Vectors], count: int, encode: Callable[[Vectors, int], memoryview]
) -> list[memoryview]:
    """Vectors are encoded as they come, while the next are computed. `encode` is also told the first one's index."""
    parts, first, waiting, is_many = list[memoryview](), 0, bytearray(), count > MANY_TEXTS
    rows = MANY_TEXTS if is_many else _ROWS_IN_A_TURN
    async for events in answer:
        waiting += b"".join(vectors.values for vectors in events)
        while 0 < (size := 4 * events[0].width * min(rows, count - first)) <= len(waiting):
            if parts:
                await take_turn()
            some, waiting[:size] = Vectors(bytes(waiting[:size]), events[0].width), b""
            parts.append(await in_worker(encode, some, first, offload=is_many))
            answer.hold_bytes(len(parts[-1]))
            first += rows
    return parts


@remote
def _as_floats(vectors: Vectors, first: int) -> memoryview:
    return _listed([row.cast("f").tolist() for row in vectors.rows()], first)


@remote
def _as_base64(vectors: Vectors, first: int) -> memoryview:
    return _listed([base64.b64encode(row).decode() for row in vectors.rows()], first)


def _listed(rows: list[Any], first: int) -> memoryview:
    """Each after a comma."""
    return memoryview(b"".join(b"," + msgspec.json.encode(Embedding(*each)) for each in enumerate(rows, first)))
