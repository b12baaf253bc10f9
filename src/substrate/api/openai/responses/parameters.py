"""The fields of a request for a response."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from substrate.api.openai import tools as shared
from substrate.api.openai.parameters import Parameters, check_images
from substrate.api.openai.responses.items import Item, needs_storage, to_messages
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest
from substrate.core.tools import Tool, ToolChoice
from substrate.node.defaults import Effort

_STORED = {
    "previous_response_id": "send the earlier items in `input`",
    "conversation": "send the earlier items in `input`",
    "prompt": "send its text in `instructions`",
    "background": "wait for the response, or stream it",
    "store": "leave it out, or set it to false",
}


class ResponseTool(shared.Function, kw_only=True):
    type: shared.Kind


class ResponseToolChoice(msgspec.Struct, omit_defaults=True):
    type: shared.Kind
    name: Annotated[str, Meta(max_length=128)] = ""
    mode: shared.Mode | None = None
    tools: Annotated[list["ResponseToolChoice"], Meta(max_length=shared.MAX_TOOLS)] | None = None


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class Text(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class Reasoning(msgspec.Struct):
    effort: Effort | None = None
    mode: str | None = None


class ResponseParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    input: str | Annotated[list[Item], Meta(max_length=10_000)] | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=shared.MAX_TOOLS)] | None = None
    tool_choice: shared.Mode | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    # Each of these is refused, unless it asks for nothing.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    truncation: Any = None
    top_logprobs: Any = None
    context_management: Any = None

    @property
    def effort(self) -> Effort | None:
        return self.reasoning.effort if self.reasoning else None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Two of them have other names here."""
        own = {"max_output_tokens": defaults.get("max_tokens")}
        body: Self = Parameters.with_defaults(self, {**defaults, **own})
        if self.effort or not (effort := defaults.get("reasoning_effort")):
            return body
        return replace(body, reasoning=replace(self.reasoning or Reasoning(), effort=effort))

    def to_generation(self) -> GenerateRequest:
        self._check_supported()
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not items:
            raise RequestError("input must be a text, or a list of items", param="input")
        for tool in self.tools or ():
            shared.check_type(tool.type, "tools")
        choice = self._choice(offered := shared.to_tools(self.tools or ()))
        thinking = shared.wants_thinking(self.effort)
        conversation = Conversation(to_messages(self.instructions, items), offered if choice.names else (), thinking)
        request, wanted = self.to_request((), self.max_output_tokens, None), self.text.format if self.text else None
        schema = shared.to_schema(wanted.type, wanted.schema, "text") if wanted else None
        check_images(
            request := dataclasses.replace(request, prompts=(conversation,), tool_choice=choice, schema=schema), "input"
        )
        return request

    def _check_supported(self) -> None:
        for name, advice in _STORED.items():
            if getattr(self, name):
                raise needs_storage(name, advice, name)
        asked = {
            "truncation": self.truncation not in (None, "disabled"),
            "top_logprobs": self.top_logprobs,
            "include": "message.output_text.logprobs" in (self.include or ()),
            "context_management": self.context_management,
            "text.verbosity": self.text and self.text.verbosity not in (None, "medium"),
            "reasoning.mode": self.reasoning and self.reasoning.mode not in (None, "standard"),
            "response_format": self.response_format,
            "n": self.n not in (None, 1),
        }
        for name in filter(asked.get, asked):
            raise RequestError(
                f"this {name} is not supported here; leave it out", code="unsupported_parameter", param=name
            )

    def _choice(self, offered: tuple[Tool, ...]) -> ToolChoice:
        if not isinstance(given := self.tool_choice or "auto", ResponseToolChoice):
            return shared.to_choice(offered, given, None, self.parallel_tool_calls)
        if given.type == "allowed_tools":
            names = [each.name for each in given.tools or ()]
            return shared.to_choice(offered, given.mode or "auto", names, self.parallel_tool_calls)
        shared.check_type(given.type, "tool_choice")
        return shared.to_choice(offered, "required", [given.name], parallel=False)
