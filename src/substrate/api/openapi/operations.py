"""The description of every route, by its method and path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from substrate.accounts.audit import Entry
from substrate.accounts.meter import GROUPS, Interval
from substrate.accounts.records import TenantTerms
from substrate.api.admin.accounts import (
    DeletedPrice,
    KeyChanges,
    KeyRow,
    MadeKey,
    NewKey,
    NewPrice,
    PriceRow,
    TenantRow,
)
from substrate.api.admin.models import Listings, ModelTerms
from substrate.api.admin.nodes import NodeRow, Nodes, NodeTerms
from substrate.api.admin.routes import DeclaredRoute, Routes
from substrate.api.anthropic.output import MESSAGE_EVENTS, MessageReply
from substrate.api.anthropic.parameters import CountParameters, MessageParameters
from substrate.api.anthropic.routes import TokenCount
from substrate.api.http.queries import MAX_PAGE
from substrate.api.http.replies import ErrorReply, PlainErrorReply
from substrate.api.open_inference.bodies import Body, InferReply
from substrate.api.open_inference.protocol import ModelConfig, ModelMetadata, ServerMetadata
from substrate.api.open_inference.rest import JSON_LENGTH, Live, ModelReady, Ready
from substrate.api.openai.audio import AudioParameters, Transcript, TranscriptDelta, TranscriptDone
from substrate.api.openai.chat import ChatChunk, ChatCompletion, ChatParameters
from substrate.api.openai.completions import Completion, CompletionParameters
from substrate.api.openai.embeddings import EmbeddingParameters, Embeddings
from substrate.api.openai.models import Model, Models
from substrate.api.openai.responses.output import RESPONSE_EVENTS, Response
from substrate.api.openai.responses.parameters import ResponseParameters
from substrate.api.openai.speech import SpeechDelta, SpeechDone, SpeechParameters
from substrate.api.rest.act import ActParameters, ActReply
from substrate.api.rest.classify import ClassifyParameters, ClassifyReply
from substrate.api.rest.health import Health
from substrate.api.rest.rerank import CohereParameters, CohereReply, RerankParameters, RerankReply
from substrate.api.rest.retention import DeletedContents, Retention, RetentionTerms
from substrate.api.rest.tokenize import (
    DetokenizeParameters,
    DetokenizeReply,
    TokenizeParameters,
    TokenizeReply,
    TokenizerInfo,
)
from substrate.api.rest.traces import Accepted, FallbackReports, ReportRow
from substrate.api.rest.usage import OwnKey, UsageRow
from substrate.api.rest.vision import (
    DepthParameters,
    DepthReply,
    DetectParameters,
    DetectReply,
    SegmentParameters,
    SegmentReply,
)
from substrate.api.rows import Deleted, Page, Records, RecordsPage, Rows
from substrate.api.status.page import Status
from substrate.bridge.outbox import Refused
from substrate.bridge.routes import RouteTerms
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.traces import Cause, Outcome, Trace
from substrate.evaluation.blocks import NAMES
from substrate.evaluation.capacity import Capacity
from substrate.registry.admin import Row
from substrate.tasks.speak.sound import ENCODINGS

JSON = "application/json"
EVENTS = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Operation:
    id: str  # which a generated client names its method by
    summary: str
    reply: Any = None  # in JSON; a tuple of types is any one of them
    body: Any = None
    body_type: str = JSON
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, Any] = field(default_factory=dict)
    events: Any = None  # the data of each, if it can stream
    named_events: bool = False  # which have an error of their own, and no [DONE] after them
    other_types: Sequence[str] = ()  # of a reply that is neither JSON nor events
    statuses: Mapping[str, tuple[str, Any]] = field(default_factory=dict)  # any others, with their meaning and reply
    shown_as: str | None = None  # one method and path that stands for a route which matches many


class AudioForm(AudioParameters, kw_only=True):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    metadata: Annotated[str, Meta(description="A JSON object.")] = ""
    # Without the values that are read only to be refused by name.
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Literal["segment"] = "segment"


def _text(description: str, *examples: str) -> Any:
    return Annotated[str, Meta(description=description, examples=[*examples])]


_TIME = _text("Seconds since 1970, a time in ISO 8601, or how long ago.", "15m")
_TIMES = {"since": _TIME, "until": _TIME}
_TENANT = {"tenant": str}
_OWN = {"tenant": _text("The key's own; any other is refused.")}
_PAGE = {"limit": Annotated[int, Meta(ge=1, le=MAX_PAGE)], "after": _text("The last id of the page before.")}
_TRACES = {
    **dict.fromkeys(NAMES, str),
    "outcome": Outcome,
    "cause": Cause,
    "on_time": bool,
    "fell_back": bool,
    **_TIMES,
}
_REPORT = _TRACES | {"by": _text(f"Any of {','.join(NAMES)}.", "model,node"), "period": _text("Of one row.", "1h")}
_USAGE = {
    **dict.fromkeys(GROUPS, str),
    **_TIMES,
    "by": _text(f"Any of {','.join(GROUPS)}.", "tenant,key"),
    "period": Interval,
    "format": Literal["json", "csv"],
}
_PACE = Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS, description="The pace of a stream; without one, a 400.")]
_SPEAKER = {
    "model": _text("Without it, session.update must name one."),
    "intent": Literal["transcription"],
    "budget_ms": Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS, description="From the end of each turn.")],
    "metadata": _text("A JSON object, which goes with each turn's result."),
}
_ROBOT = {
    "budget_ms": Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)],
    "prompt": _text("The observation's key for the task. Each camera's name is such a parameter too."),
    "state": _text("Its keys for the state, with commas between them."),
}


def _generation(id: str, summary: str, reply: type, body: type, events: Any, named: bool = False) -> Operation:
    headers = {"Substrate-Token-Budget-Ms": _PACE}
    return Operation(id, summary, reply, body, headers=headers, events=events, named_events=named)


def _speech(id: str, summary: str) -> Operation:
    events, texts = (TranscriptDelta, TranscriptDone), ["text/plain", "text/vtt"]
    return Operation(id, summary, Transcript, AudioForm, "multipart/form-data", events=events, other_types=texts)


def _probe(id: str, summary: str, reply: type) -> Operation:
    return Operation(id, summary, reply, statuses={"503": ("It is not.", (reply, PlainErrorReply))})


def _console(id: str, *types: str) -> Operation:
    return Operation(id, "A file of the web console", other_types=types, statuses={"304": ("Unchanged.", None)})


def _extension(name: str, shown_as: str) -> Operation:
    statuses = {"501": ("As for every route of this extension.", PlainErrorReply)}
    return Operation(
        f"triton_{name}", "An extension of Triton's, which is refused", statuses=statuses, shown_as=shown_as
    )


def _stored_response(id: str) -> Operation:
    return Operation(id, "A stored response, of which there is none", statuses={"404": ("Always.", ErrorReply)})


def _tensor_model(path: str, suffix: str) -> dict[str, Operation]:
    return {
        f"GET {path}": Operation(f"get_tensor_model{suffix}", "An ONNX model's tensors", ModelMetadata),
        f"GET {path}/config": Operation(f"get_config{suffix}", "Its tensors, in Triton's words", ModelConfig),
        f"GET {path}/ready": _probe(f"is_model_ready{suffix}", "Whether a model is ready", ModelReady),
        f"POST {path}/infer": Operation(
            f"infer{suffix}",
            "Run an ONNX model on tensors",
            InferReply,
            Body,
            headers={JSON_LENGTH: Annotated[int, Meta(ge=0, description="If the bytes of tensors follow the JSON.")]},
            other_types=["application/octet-stream"],
        ),
    }


OPERATIONS = {
    "POST /v1/chat/completions": _generation(
        "create_chat", "Answer a conversation", ChatCompletion, ChatParameters, ChatChunk
    ),
    "POST /v1/completions": _generation("complete", "Continue a text", Completion, CompletionParameters, Completion),
    "POST /v1/responses": _generation(
        "create_response",
        "Answer a list of items",
        Response,
        ResponseParameters,
        RESPONSE_EVENTS,
        named=True,
    ),
    "GET /v1/responses/{id}": _stored_response("get_response"),
    "POST /v1/responses/{id}": _stored_response("change_response"),
    "DELETE /v1/responses/{id}": _stored_response("delete_response"),
    "POST /v1/messages": _generation(
        "create_message", "Answer in Anthropic's form", MessageReply, MessageParameters, MESSAGE_EVENTS, named=True
    ),
    "POST /v1/messages/count_tokens": Operation(
        "count_tokens", "The length of its prompt", TokenCount, CountParameters
    ),
    "POST /tokenize": Operation("tokenize", "The tokens of a text or of messages", TokenizeReply, TokenizeParameters),
    "POST /detokenize": Operation("detokenize", "The text of tokens", DetokenizeReply, DetokenizeParameters),
    "GET /tokenizer_info": Operation(
        "get_tokenizer", "A tokenizer's special tokens and template", TokenizerInfo, query={"model": str}
    ),
    "POST /v1/embeddings": Operation("embed", "A vector for each text", Embeddings, EmbeddingParameters),
    "POST /v1/rerank": Operation("rerank", "Order documents by relevance", RerankReply, RerankParameters),
    "POST /v2/rerank": Operation("rerank_as_cohere", "The same, in Cohere's form", CohereReply, CohereParameters),
    "POST /v1/classify": Operation("classify", "The labels of texts or an image", ClassifyReply, ClassifyParameters),
    "POST /classify": Operation("classify_as_vllm", "The same, at vLLM's path", ClassifyReply, ClassifyParameters),
    "POST /v1/audio/transcriptions": _speech("transcribe", "The words in a recording"),
    "POST /v1/audio/translations": _speech("translate", "The words in a recording, in English"),
    "POST /v1/audio/speech": Operation(
        "speak",
        "Say a text aloud",
        body=SpeechParameters,
        events=(SpeechDelta, SpeechDone),
        other_types=[each.media_type for each in ENCODINGS.values()],
    ),
    "POST /v1/vision/detect": Operation("detect", "The boxes in an image", DetectReply, DetectParameters),
    "POST /v1/vision/segment": Operation("segment", "The masks in an image", SegmentReply, SegmentParameters),
    "POST /v1/vision/depth": Operation("depth", "The depth of each pixel", DepthReply, DepthParameters),
    "POST /v1/act": Operation("act", "A robot's next actions", ActReply, ActParameters),
    "GET /v1/realtime": Operation(
        "connect_speaker",
        "A WebSocket for OpenAI's realtime transcription",
        query=_SPEAKER,
        statuses={"101": ("Events in JSON follow.", None)},
    ),
    "GET /v1/openpi/{model}": Operation(
        "connect_robot",
        "A WebSocket for openpi's policy protocol",
        query=_ROBOT,
        statuses={"101": ("Frames of msgpack follow.", None)},
    ),
    "GET /v1/models": Operation("list_models", "The models that this key may use", Models),
    "GET /v1/models/{name}": Operation("get_model", "One model", Model),
    # The Open Inference Protocol
    "GET /v2": Operation("get_server", "The server's name and extensions", ServerMetadata),
    "GET /v2/health/live": _probe("is_server_live", "Whether the server is alive", Live),
    "GET /v2/health/ready": _probe("is_server_ready", "Whether the server is ready", Ready),
    **_tensor_model("/v2/models/{name}", ""),
    **_tensor_model("/v2/models/{name}/versions/{version}", "_of_version"),
    "* /v2/{extension}{rest}": _extension("repository", "POST /v2/repository/index"),
    "* /v2/models/{name}{extension}": _extension("statistics", "GET /v2/models/{name}/stats"),
    "* /v2/models/{name}/{extension}/setting": _extension("trace", "GET /v2/models/{name}/trace/setting"),
    "POST /v2/models/{name}/{extension}": _extension("generate", "POST /v2/models/{name}/generate"),
    # A tenant's records
    "GET /v1/key": Operation("get_own_key", "The key that asks", OwnKey),
    "GET /v1/traces": Operation("list_traces", "Traces, newest first", RecordsPage[Trace], query=_TRACES | _PAGE),
    "GET /v1/traces/{id}": Operation("get_trace", "One trace", Trace, query=_TENANT),
    "POST /v1/traces/fallbacks": Operation(
        "report_fallbacks", "Report that a caller did without answers", Accepted, FallbackReports
    ),
    "GET /v1/report": Operation("get_report", "Whether budgets were kept", Records[ReportRow], query=_REPORT),
    "GET /v1/capacity": Operation(
        "get_capacity", "What more nodes or longer budgets would keep", Capacity, query=_TIMES
    ),
    "GET /v1/usage": Operation(
        "get_usage", "Tokens and their cost", Records[UsageRow], query=_USAGE, other_types=["text/csv"]
    ),
    "GET /v1/retention": Operation("get_retention", "For how long content is kept", Retention, query=_OWN),
    "PUT /v1/retention": Operation(
        "set_retention", "Keep content for a time, or none", Retention, RetentionTerms, query=_OWN
    ),
    "GET /v1/contents": Operation(
        "export_contents", "The content that is kept", query=_TIMES | _OWN, other_types=["application/x-ndjson"]
    ),
    "DELETE /v1/contents": Operation("delete_contents", "Delete all the content", DeletedContents, query=_OWN),
    "DELETE /v1/contents/{id}": Operation(
        "delete_content", "Delete one request's content", DeletedContents, query=_OWN
    ),
    # Administration
    "GET /v1/admin/models": Operation("list_listings", "Every model and its source", Listings),
    "PUT /v1/admin/models/{name}": Operation("put_model", "Add or swap a model", Row, ModelTerms),
    "DELETE /v1/admin/models/{name}": Operation("delete_model", "Remove a model", Deleted),
    "DELETE /v1/admin/loads/{name}": Operation("cancel_load", "Cancel an add or a swap", Deleted),
    "DELETE /v1/admin/failures/{name}": Operation("dismiss_failure", "Forget a failed add or swap", Deleted),
    "GET /v1/admin/nodes": Operation("list_nodes", "The nodes", Nodes),
    "PATCH /v1/admin/nodes/{name}": Operation("change_node", "Change a node's given terms", NodeRow, NodeTerms),
    "DELETE /v1/admin/nodes/{name}": Operation("remove_node", "Take a node out of the Grid", Deleted),
    "GET /v1/admin/keys": Operation("list_keys", "The keys", Rows[KeyRow], query=_TENANT),
    "POST /v1/admin/keys": Operation("add_key", "Make a key, and its tenant if that is new", MadeKey, NewKey),
    "PATCH /v1/admin/keys/{id}": Operation("change_key", "Change a key's given terms", KeyRow, KeyChanges),
    "DELETE /v1/admin/keys/{id}": Operation("revoke_key", "Revoke a key", KeyRow),
    "GET /v1/admin/tenants": Operation("list_tenants", "The tenants", Rows[TenantRow]),
    "PATCH /v1/admin/tenants/{name}": Operation(
        "change_tenant", "Change a tenant's given terms", TenantRow, TenantTerms
    ),
    "DELETE /v1/admin/tenants/{name}": Operation("delete_tenant", "Delete a tenant, and revoke its keys", Deleted),
    "GET /v1/admin/prices": Operation("list_prices", "The prices", Rows[PriceRow]),
    "PUT /v1/admin/prices/{model}": Operation("put_price", "Set a model's price", PriceRow, NewPrice),
    "DELETE /v1/admin/prices/{model}": Operation("delete_price", "Remove a model's price", DeletedPrice),
    "GET /v1/admin/routes": Operation("list_routes", "The bridge's routes and their backlogs", Routes),
    "PUT /v1/admin/routes/{name}": Operation("put_route", "Send results somewhere", DeclaredRoute, RouteTerms),
    "DELETE /v1/admin/routes/{name}": Operation("delete_route", "Remove a route of the bridge", Deleted),
    "POST /v1/admin/routes/{name}/secret": Operation("renew_secret", "Give a webhook a new secret", DeclaredRoute),
    "GET /v1/admin/routes/{name}/refused": Operation(
        "list_refused", "The results that a destination did not take", Page[Refused], query={"limit": _PAGE["limit"]}
    ),
    "DELETE /v1/admin/routes/{name}/refused": Operation(
        "discard_refused", "Discard one of those, or all", Deleted, query={"id": str}
    ),
    "GET /v1/admin/audit": Operation("list_audit", "The audit log", Page[Entry], query=_TIMES | _PAGE),
    # The server itself
    "GET /healthz": Operation("is_alive", "Whether the process works", Health),
    "GET /readyz": Operation("is_ready", "Whether it should get requests", Health),
    "GET /status": Operation(
        "get_status", "Uptime", Status, query={"format": Literal["json", "html"]}, other_types=["text/html"]
    ),
    "GET /metrics": Operation("get_metrics", "Metrics for Prometheus", other_types=["text/plain"]),
    "GET /openapi.json": Operation("get_openapi", "This document", dict[str, Any]),
    "GET /console": _console("get_console", "text/html"),
    "GET /console/{file}": _console("get_console_file", "text/html", "text/css", "text/javascript", "image/svg+xml"),
}
