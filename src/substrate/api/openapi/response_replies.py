"""The replies of /v1/responses, and the events of its stream."""

from typing import Any, Literal, NotRequired, TypedDict

from substrate.api.http.replies import ErrorReply
from substrate.api.openai.responses.parameters import Reasoning, ResponseTool, ResponseToolChoice, TextFormat
from substrate.api.openai.tools import Mode
from substrate.api.openapi.openai_replies import ReasoningTokens

Stage = Literal["in_progress", "completed", "incomplete"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[tuple[()]]
    logprobs: NotRequired[tuple[()]]


class OutputItem(TypedDict):
    """A function_call has `call_id`, `name` and `arguments`, and the others have `content`."""

    id: str
    type: Literal["reasoning", "message", "function_call"]
    status: Stage
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[OutputPart]]
    summary: NotRequired[tuple[()]]
    call_id: NotRequired[str]
    namespace: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str]


class InputTokens(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class Incomplete(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseText(TypedDict):
    format: TextFormat


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Stage
    error: None
    incomplete_details: Incomplete | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    previous_response_id: None
    reasoning: Reasoning | None
    store: bool
    temperature: float
    text: ResponseText
    tool_choice: Mode | ResponseToolChoice
    tools: list[ResponseTool]
    top_p: float
    truncation: Literal["disabled"]


class _Event(TypedDict):
    sequence_number: int


class ResponseEvent(_Event):
    type: Literal["response.created", "response.in_progress", "response.completed", "response.incomplete"]
    response: Response


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _InItem(_Event):
    item_id: str
    output_index: int
    content_index: NotRequired[int]


class PartEvent(_InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputPart


class DeltaEvent(_InItem):
    type: Literal[
        "response.output_text.delta", "response.reasoning_text.delta", "response.function_call_arguments.delta"
    ]
    delta: str
    logprobs: NotRequired[tuple[()]]


class TextEvent(_InItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str
    logprobs: NotRequired[tuple[()]]


class ArgumentsEvent(_InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ErrorEvent(_Event, ErrorReply):
    type: Literal["error"]
    code: str
    message: str
    param: str | None


EVENTS = ResponseEvent, ItemEvent, PartEvent, DeltaEvent, TextEvent, ArgumentsEvent, ErrorEvent
