"""Tools, the choice among them, and the answer's format: what chat and responses share, though they nest it apart."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from substrate.core.errors import RequestError
from substrate.core.tools import Tool, ToolChoice
from substrate.registry.defaults import Effort

MAX_TOOLS = 256
MAX_SCHEMA_BYTES = 2**20  # of the answer's, and of all strict tools' together

Mode = Literal["none", "auto", "required"]
Kind = Annotated[str, Meta(max_length=100)]


class Function(msgspec.Struct, kw_only=True):
    name: Annotated[str, Meta(max_length=128)] = ""
    description: str | None = None
    parameters: dict[str, Any] | tuple[()] | None = None  # PHP and Lua write an empty object as a list
    strict: bool | None = None


def check_type(kind: str, param: str) -> None:
    if kind != "function":
        message = f"a tool of type {kind!r} is not supported; only functions are, which the caller runs"
        raise RequestError(message, code="unsupported_parameter", param=param)


def to_tools(functions: Sequence[Function]) -> tuple[Tool, ...]:
    for name, count in Counter(each.name for each in functions).items():
        if not re.fullmatch(r"[\w.:-]+", name, re.ASCII):
            raise RequestError(f"a tool's name is letters, digits and _ - . : and not {name!r}", param="tools")
        if count > 1:
            raise RequestError(f"two tools are named {name}", param="tools")
    tools = [
        Tool(x.name, x.description, _text(x.parameters) if x.parameters else None, bool(x.strict)) for x in functions
    ]
    _check_size(sum(len(tool.parameters or "") for tool in tools if tool.strict), "tools")
    return tuple(tools)


def to_choice(tools: Sequence[Tool], mode: Mode, names: Sequence[str] | None, parallel: bool | None) -> ToolChoice:
    """With `names`, only those."""
    known = [tool.name for tool in tools]
    if unknown := set(names or ()) - set(known):
        raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among the tools", param="tool_choice")
    allowed = () if mode == "none" else tuple(name for name in known if names is None or name in names)
    if mode == "required" and not allowed:
        raise RequestError("tool_choice asks for a call, and there is no tool to call", param="tool_choice")
    return ToolChoice(allowed, mode == "required", parallel is not False)


def to_schema(kind: str, schema: dict[str, Any] | None, param: str) -> str | None:
    if kind == "json_schema" and schema is None:
        raise RequestError("a format of type json_schema needs its `schema`", param=param)
    if kind == "json_object" and schema is not None:  # llama.cpp's way
        kind = "json_schema"
    text = {"text": None, "json_object": '{"type": "object"}'}.get(kind, _text(schema))
    _check_size(len(text or ""), param)
    return text


def wants_thinking(effort: Effort | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


def _text(schema: object) -> str:
    return msgspec.json.encode(schema).decode()


def _check_size(size: int, param: str) -> None:
    if size > MAX_SCHEMA_BYTES:
        message = f"{param} has {size:,} characters of schema; the limit is {MAX_SCHEMA_BYTES:,}"
        raise RequestError(message, code="invalid_schema", param=param)
