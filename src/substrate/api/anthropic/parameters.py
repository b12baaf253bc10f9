"""The fields of a request for a message, or for the count of its tokens."""

import dataclasses
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from substrate.api.anthropic.blocks import Block, Turn, to_messages
from substrate.api.calls import Refused, check_supported
from substrate.api.openai.parameters import (
    MAX_TOOLS,
    Function,
    Parameters,
    TypeName,
    check_continuable,
    check_images,
    check_type,
    thinking_limit,
    to_choice,
    to_schema,
    to_tools,
    wants_thinking,
)
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest, Message
from substrate.core.tokenizing import TokenizeRequest
from substrate.core.tools import Tool, ToolChoice
from substrate.registry.defaults import Effort, Stop, ThinkingBudget

# Fields that need Anthropic's own servers, and those of other routes, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("container", "compaction", "resumption", "thread", "response_format"), ()),
    **dict.fromkeys(("mcp_servers", "fallbacks"), ([],)),
    "inference_geo": ("global",),
    "n": (1,),
}
Name = Annotated[str, Meta(max_length=128)]


class MessageTool(Struct):
    name: Name = ""
    type: TypeName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    def to_function(self) -> Function:
        check_type("function" if self.type in (None, "custom") else self.type or "", "tools")
        if self.input_schema is None:
            raise RequestError("a tool needs its `name` and `input_schema`", param="tools")
        examples = (f"For example: {msgspec.json.encode(each).decode()}" for each in self.input_examples or ())
        description = "\n".join(filter(None, (self.description, *examples))) or None
        return Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class MessageToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name = ""
    disable_parallel_tool_use: bool | None = None

    def among(self, tools: tuple[Tool, ...]) -> ToolChoice:
        if self.type == "tool":
            return to_choice(tools, "required", [self.name], parallel=False)
        return to_choice(
            tools, "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: ThinkingBudget | None = None
    display: TypeName | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Refused = None


class ContextEdit(Struct):
    type: TypeName


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class MessageParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    honoured = "system", "stop_sequences", "thinking", "thinking_token_budget"

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=10_000)]
    system: str | list[Block] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=64)] | None = None
    tools: Annotated[list[MessageTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessageToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its place while it was in beta
    context_management: ContextManagement | None = None
    # Chat's names, under which a model has its defaults.
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget | None = None
    container: Refused = None
    compaction: Refused = None
    resumption: Refused = None
    thread: Refused = None
    mcp_servers: Refused = None
    fallbacks: Refused = None
    inference_geo: Refused = None

    @property
    def answer_format(self) -> OutputFormat | None:
        return (self.output_config and self.output_config.format) or self.output_format

    @property
    def wants_json(self) -> bool:
        return bool(self.answer_format)

    def to_request(self) -> GenerateRequest:
        check_supported(self, _UNSUPPORTED)
        if self.output_config and self.output_config.task_budget is not None:
            message = "task_budget is not supported; leave it out"
            raise RequestError(message, code="unsupported_parameter", param="output_config")
        for edit in (self.context_management and self.context_management.edits) or ():
            if not edit.type.startswith("clear_thinking"):  # which a model's own template sees to
                message = f"the edit {edit.type!r} is not supported; shorten the messages yourself"
                raise RequestError(message, code="unsupported_parameter", param="context_management")
        offered = to_tools([each.to_function() for each in self.tools or ()])
        choice = (self.tool_choice or MessageToolChoice("auto")).among(offered)
        conversation, request = self._conversation(offered if choice.names else ()), self.generation((), None, None)
        request = dataclasses.replace(
            request,
            prompts=(conversation,),
            max_tokens=self.max_tokens,
            yields_to_context=True,  # every request must have a limit, so clients send a large one
            stop=request.stop if self.stop_sequences is None else tuple(filter(None, self.stop_sequences)),
            schema=to_schema("json_schema", wanted.schema, "output_config") if (wanted := self.answer_format) else None,
            tool_choice=choice,
        )
        check_images(request, "messages")
        if conversation.continue_final_message:
            check_continuable(request, "messages")
        return request

    def _conversation(self, tools: tuple[Tool, ...]) -> Conversation:
        """A model thinks only if it is asked to, since callers take the first block for the text."""
        messages, thinking = to_messages(self.system, self.messages), self.thinking
        if messages[1:] and messages[-1] == Message("assistant", ""):
            messages = messages[:-1]
        is_prefilled = messages[-1].role == "assistant"
        if is_prefilled and messages[-1].calls:
            raise RequestError("a tool_use block needs its tool_result in the next message", param="messages")
        budget = thinking.budget_tokens if thinking else None
        return Conversation(
            messages,
            tools,
            thinking.type != "disabled" if thinking else bool(wants_thinking(self.reasoning_effort)),
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            effort=(self.output_config and self.output_config.effort) or self.reasoning_effort,
            thinking_budget=thinking_limit(self.thinking_token_budget if budget is None else budget),
        )


class CountParameters(MessageParameters, kw_only=True):  # type: ignore[call-arg]
    def to_request(self) -> TokenizeRequest:  # type: ignore[override]
        return TokenizeRequest(self.model, MessageParameters.to_request(self).prompts[0])
