"""The fields of a request for a response."""

import dataclasses
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from substrate.api.openai.chat import TemplateOptions
from substrate.api.openai.parameters import (
    MAX_TOOLS,
    Function,
    Mode,
    Parameters,
    TypeName,
    check_images,
    check_type,
    thinking_limit,
    to_choice,
    to_schema,
    to_tools,
    wants_thinking,
)
from substrate.api.openai.responses.items import Item, full_name, needs_storage, to_messages
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest
from substrate.core.tools import Tool, ToolChoice
from substrate.registry.defaults import Effort, ThinkingBudget

_STORED = {
    "previous_response_id": "send the earlier items in `input`",
    "conversation": "send the earlier items in `input`",
    "prompt": "send its text in `instructions`",
    "background": "wait for the response, or stream it",
    "store": "leave it out, or set it to false",
}


class ResponseFunction(Function, kw_only=True):
    type: TypeName


class ResponseTool(ResponseFunction, kw_only=True):
    """A function, or a namespace of some."""

    tools: Annotated[list[ResponseFunction], Meta(max_length=MAX_TOOLS)] | msgspec.UnsetType = msgspec.UNSET

    def to_functions(self) -> list[ResponseFunction]:
        """A model knows no namespaces. It reads the description of one with its first function."""
        if self.type != "namespace":
            check_type(self.type, "tools")
            return [self]
        functions = []
        for at, each in enumerate(self.tools or ()):
            check_type(each.type, "tools")
            description = "\n".join(filter(None, (None if at else self.description, each.description)))
            functions.append(replace(each, name=full_name(self.name, each.name), description=description or None))
        return functions


class ResponseToolChoice(msgspec.Struct, omit_defaults=True):
    type: TypeName
    name: Annotated[str, Meta(max_length=128)] = ""
    namespace: Annotated[str, Meta(max_length=128)] | None = None
    mode: Mode | None = None
    tools: Annotated[list["ResponseToolChoice"], Meta(max_length=MAX_TOOLS)] | None = None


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
    honoured = ("thinking_token_budget",)

    input: str | Annotated[list[Item], Meta(max_length=10_000)] | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Mode | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    # Chat's names, which its callers bring along, and under which a model has its defaults.
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget | None = None
    chat_template_kwargs: TemplateOptions | None = None
    # Each of these is refused, unless it asks for nothing.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    truncation: Any = None
    top_logprobs: Any = None
    context_management: Any = None
    logprobs: Any = None
    echo: Any = None
    messages: Any = None

    @property
    def effort(self) -> Effort | None:
        return (self.reasoning and self.reasoning.effort) or self.reasoning_effort

    @property
    def wants_json(self) -> bool:
        return bool(self.text and self.text.format and self.text.format.type != "text")

    @property
    def places(self) -> dict[str, tuple[str, str]]:
        """The namespace and the name of each function that has both, by its full name."""
        return {full_name(x.name, y.name): (x.name, y.name) for x in self.tools or () for y in x.tools or ()}

    def to_request(self) -> GenerateRequest:
        self._check_supported()
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not items:
            raise RequestError("input must be a text, or a list of items", param="input")
        functions = [each for tool in self.tools or () for each in tool.to_functions()]
        if len(functions) > MAX_TOOLS:
            raise RequestError(f"there are {len(functions)} functions; the limit is {MAX_TOOLS}", param="tools")
        choice = self._choice(offered := to_tools(functions))
        thinking = (self.chat_template_kwargs or TemplateOptions()).enable_thinking
        thinking = wants_thinking(self.effort) if thinking is None else thinking
        conversation = Conversation(
            to_messages(self.instructions, items),
            offered if choice.names else (),
            thinking,
            effort=self.effort,
            thinking_budget=thinking_limit(self.thinking_token_budget),
        )
        request = self.generation((), self.max_output_tokens or self.max_completion_tokens or self.max_tokens, None)
        wanted = self.text.format if self.text else None
        schema = to_schema(wanted.type, wanted.schema, "text") if wanted else None
        request = dataclasses.replace(request, prompts=(conversation,), tool_choice=choice, schema=schema)
        check_images(request, "input")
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
            "logprobs": self.logprobs,
            "echo": self.echo,
            "messages": self.messages,
            "n": self.n not in (None, 1),
        }
        for name in filter(asked.get, asked):
            raise RequestError(
                f"this {name} is not supported here; leave it out", code="unsupported_parameter", param=name
            )

    def _choice(self, offered: tuple[Tool, ...]) -> ToolChoice:
        if not isinstance(given := self.tool_choice or "auto", ResponseToolChoice):
            return to_choice(offered, given, None, self.parallel_tool_calls)
        known, places = {tool.name for tool in offered}, self.places

        def names_of(named: ResponseToolChoice) -> list[str]:
            if named.type == "namespace":
                return [name for name, place in places.items() if place[0] == named.name] or [named.name]
            check_type(named.type, "tool_choice")
            if (full := full_name(named.namespace, named.name)) in known:
                return [full]
            return [name for name, place in places.items() if place[1] == full] or [full]

        if given.type == "allowed_tools":
            names = [name for each in given.tools or () for name in names_of(each)]
            return to_choice(offered, given.mode or "auto", names, self.parallel_tool_calls)
        return to_choice(offered, "required", names_of(given), parallel=False)
