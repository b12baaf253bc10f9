"""How a family of models spells tool calls, and what its chat template asks of a conversation that has some."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from substrate.core.generation import Conversation, Message, join_content
from substrate.core.tools import Tool

MAX_CALLS = 32  # in one answer
# With one of these, a schema may want properties that it does not list.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "if"}


class Dialect:
    """JSON in tags, as Qwen2.5, Qwen3 and Hermes write it."""

    marks: tuple[str, ...] = "<tool_call>", "</tool_call>"  # which are text here, even if they are control tokens
    opens_anywhere = True  # or only at the start of an answer

    def openers(self, names: Sequence[str]) -> list[str]:
        """Once the model has written one of these, the grammar takes over."""
        return [self.marks[0]]

    def grammar(self, names: Sequence[str], parallel: bool) -> str:
        """In Lark's notation. `s0` is the first tool's parameters, and SPACE a little white space."""
        start = f"start: (SPACE? tagged){{1,{MAX_CALLS if parallel else 1}}}"
        return f'{start}\ntagged: "<tool_call>" SPACE? call SPACE? "</tool_call>"\n{self._call_rule(names)}'

    def adapt(self, conversation: Conversation) -> Conversation:
        return conversation

    def echoes(self, tool: Tool) -> set[str]:
        """The names in a call that are no arguments, but copied from the tool's definition."""
        return set()

    def _heads(self, name: str) -> list[str]:
        return [f'{{"name": "{name}", "arguments": ']

    def _call_rule(self, names: Sequence[str]) -> str:
        calls = (f'({" | ".join(map(json.dumps, self._heads(name)))}) s{at} "}}"' for at, name in enumerate(names))
        return f"call: {' | '.join(calls)}"


class Llama(Dialect):
    """From 3.1 on: bare JSON, and one call a message."""

    marks, opens_anywhere = (), False

    def openers(self, names: Sequence[str]) -> list[str]:
        return [head for name in names for head in self._heads(name)]

    def grammar(self, names: Sequence[str], parallel: bool) -> str:
        return f"start: SPACE? call\n{self._call_rule(names)}"

    def adapt(self, conversation: Conversation) -> Conversation:
        return replace(conversation, messages=tuple(_one_call_at_a_time(conversation.messages)))

    def _heads(self, name: str) -> list[str]:
        kinds, keys = ("", '"type": "function", '), ("parameters", "arguments")
        return [f'{{{kind}"name": "{name}", "{key}": ' for kind in kinds for key in keys]


class Mistral(Dialect):
    """Nemo's: a control token and a list. Its template takes only ids of nine letters and digits."""

    marks = ("[TOOL_CALLS]",)

    def grammar(self, names: Sequence[str], parallel: bool) -> str:
        more = f'(", " call){{0,{MAX_CALLS - 1}}}' * parallel
        return f'start: SPACE? "[TOOL_CALLS]" SPACE? "[" call {more} "]"\n{self._call_rule(names)}'

    def adapt(self, conversation: Conversation) -> Conversation:
        def short(id: str) -> str:
            return hashlib.sha256(id.encode()).hexdigest()[:9]

        messages = (
            replace(x, calls=tuple(replace(y, id=short(y.id)) for y in x.calls), call_id=x.call_id and short(x.call_id))
            for x in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))


class Taught(Dialect):
    """For a template that knows no tools, or spells them in another way: the prompt itself explains the tags."""

    def adapt(self, conversation: Conversation) -> Conversation:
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

    def echoes(self, tool: Tool) -> set[str]:
        """A model that was never trained to call often goes on after its arguments with `"type": "string"`."""
        schema = json.loads(tool.parameters or "{}")
        listed, required = schema.get("properties"), schema.get("required")
        if not listed or not isinstance(listed, dict) or schema.keys() & _OPEN_ENDED:
            return set()
        keywords = {keyword for each in (schema, *listed.values()) if isinstance(each, dict) for keyword in each}
        arguments = {*listed, *map(str, required if isinstance(required, list) else ())}
        return (keywords | {"name", "description", "parameters", "arguments"}) - arguments


def dialect_of(template: str) -> Dialect:
    if "tool_calls" in template and "tools" in template:
        in_xml = "<function=" in template or "<arg_" in template
        if "<tool_call>" in template and "arguments" in template and not in_xml:
            return Dialect()
        if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
            return Mistral()
        if "ipython" in template and '"parameters"' in template:
            return Llama()
    return Taught()


def described(tool: Tool) -> dict[str, object]:
    fields = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "null")}
    return {name: value for name, value in fields.items() if value is not None}


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call goes just before its result."""
    waiting: dict[str | None, Message] = {}
    for message in messages:
        if message.role != "tool":
            yield from waiting.values()
            waiting = {call.id: replace(message, calls=(call,)) for call in message.calls}
        elif call := waiting.pop(message.call_id, None):
            yield call
        if not message.calls:
            yield message
    yield from waiting.values()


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
