"""Rewrites a conversation into what a family's chat template can take."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from substrate.core.generation import Conversation, Message, join_content
from substrate.core.tools import Tool, ToolCall


def described(tool: Tool) -> dict[str, object]:
    fields = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "null")}
    return {name: value for name, value in fields.items() if value is not None}


def with_descriptions(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=tuple(replace(x, description=x.description or "") for x in conversation.tools))


def with_texts_for_defaults(conversation: Conversation) -> Conversation:
    """For a template that fails on any other default of an argument with an `enum` or a `oneOf`."""

    def spelt(tool: Tool) -> Tool:
        schema = json.loads(tool.parameters or "null")
        listed = schema.get("properties") if isinstance(schema, dict) else None
        for each in listed.values() if isinstance(listed, dict) else ():
            has_choices = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
            if has_choices and not isinstance(each.get("default", ""), str):
                each["default"] = json.dumps(each["default"], ensure_ascii=False)
        return replace(tool, parameters=tool.parameters and json.dumps(schema))

    return replace(conversation, tools=tuple(map(spelt, conversation.tools)))


def with_short_ids(conversation: Conversation) -> Conversation:
    """Of nine letters and digits."""

    def short(id: str) -> str:
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    messages = (
        replace(x, calls=tuple(replace(y, id=short(y.id)) for y in x.calls), call_id=x.call_id and short(x.call_id))
        for x in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))


def with_objects_for_arguments(conversation: Conversation) -> Conversation:
    """A call that was cut short has no arguments that a template could go through."""

    def whole(call: ToolCall) -> ToolCall:
        try:
            is_object = isinstance(json.loads(call.arguments), dict)
        except ValueError:
            is_object = False
        return call if is_object else replace(call, arguments="{}")

    messages = (replace(x, calls=tuple(map(whole, x.calls))) for x in conversation.messages)
    return replace(conversation, messages=tuple(messages))


def with_one_system_message(conversation: Conversation) -> Conversation:
    """At the start, for a template that would leave out or refuse any other."""
    system = [each for each in conversation.messages if each.role == "system"]
    others = tuple(each for each in conversation.messages if each.role != "system")
    return replace(conversation, messages=(_joined(system), *others)) if system else conversation


def with_preambles_as_thinking(conversation: Conversation) -> Conversation:
    """For a template that takes either thinking or a text before a call."""

    def moved(message: Message) -> Message:
        if message.calls and message.reasoning and message.content and isinstance(message.content, str):
            return replace(message, content="", reasoning=f"{message.reasoning}\n{message.content}")
        return message

    return replace(conversation, messages=tuple(map(moved, conversation.messages)))


def with_one_call_at_a_time(conversation: Conversation) -> Conversation:
    """Each call goes just before its result. What the message said and thought stays before the first."""

    def messages() -> Iterator[Message]:
        calling, waiting = Message("assistant", ""), dict[str | None, ToolCall]()
        for message in (*conversation.messages, None):
            is_result = message and message.role == "tool"
            for id in [message.call_id] if message and is_result else [*waiting]:
                if call := waiting.pop(id, None):
                    yield replace(calling, calls=(call,))
                    calling = replace(calling, content="", reasoning=None)
            if message and message.calls:
                calling, waiting = message, {call.id: call for call in message.calls}
            elif message:
                yield message

    return replace(conversation, messages=tuple(messages()))


def with_a_lesson(conversation: Conversation) -> Conversation:
    """The prompt itself lists the tools and explains the tags. Calls and their results become plain text."""
    first_role = "system" if conversation.messages[0].role == "system" else "user"  # some templates take no system
    turns = [[Message(first_role, _lesson(conversation.tools))]] if conversation.tools else []
    may_join = bool(turns)  # many templates take only roles that alternate
    for given in conversation.messages:
        message = _as_plain_text(given)
        if turns and turns[-1][-1].role == message.role and (may_join or message is not given):
            turns[-1].append(message)
        else:
            turns.append([message])
        may_join = message is not given
    return replace(conversation, messages=tuple(map(_joined, turns)), tools=())


def _lesson(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps(described(tool), ensure_ascii=False) for tool in tools)
    return (
        f"These functions are at your service:\n{listed}\n"
        'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. '
        "Its result will come in <tool_response> tags."
    )


def _joined(turn: Sequence[Message]) -> Message:
    return replace(turn[-1], content=join_content(*(each.content for each in turn))) if turn[1:] else turn[0]


def _as_plain_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", join_content("<tool_response>", message.content, "</tool_response>"))
    calls = [
        f'<tool_call>{{"name": "{x.name}", "arguments": {x.arguments or "{}"}}}</tool_call>' for x in message.calls
    ]
    return replace(message, content=join_content(message.content, *calls), calls=()) if calls else message
