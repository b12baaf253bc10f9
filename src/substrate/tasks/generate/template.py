"""A checkpoint's chat template, rendered as transformers renders it, in an interpreter that cannot reach Python."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import minijinja

from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Content, Conversation, Message
from substrate.core.tools import Tool, ToolCall
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.dialects import Dialect, dialect_of
from substrate.tasks.generate.histories import described
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.tokenizer import BREAK, Escaper

# Instructions for one rendering. The interpreter keeps the GIL, so the front end gives it about 10 ms, and a worker
# about 10 s. Gemma 4's and gpt-oss's templates look over all the messages for each one, and need that for 10,000.
FUEL, WORKERS_FUEL = 1_000_000, 1_200_000_000
# These are structure even where the template does not write them: a dialect or the model itself does.
_USUAL_TAGS = "<think></think><tool_call></tool_call><tool_response></tool_response>"
_NAMES = "default", "tool_use"  # of the templates that a checkpoint may have
_ANSWER_GOES_HERE = f"{BREAK}answer{BREAK}"
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
# Some servers leave the thinking at the start of an answer's text. The prompt may have opened it, or a limit cut it.
_INLINE_THINKING = re.compile(r"(\s*<think>)(.*?)(</think>|\Z)|()(.*?\n)(</think>)(?=\n|\Z)", re.DOTALL)


class OutOfFuelError(RequestError):
    """In the front end it means that a worker must render the conversation. From a worker it reaches the caller."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], owner: str, vocabulary: Vocabulary, content_in_parts: bool) -> None:
        """`sources` is as `find_templates` gives it."""
        self.in_parts = content_in_parts
        self._environment = minijinja.Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            debug=False,  # or an error would quote the messages
            fuel=FUEL,
            filters={"tojson": _to_json},
            tests={"iterable": lambda value: isinstance(value, Iterable)},  # minijinja's own says that none is
            globals={"raise_exception": _refuse, "strftime_now": time.strftime, **vocabulary.special_tokens},
        )
        self.sources, self._dialects = sources, {name: dialect_of(source) for name, source in sources.items()}
        self.dialect = dialect_of(sources.get(self._name_for(has_tools=True), ""))  # in which the model calls
        escaper = vocabulary.escaper("".join([*sources.values(), _USUAL_TAGS, *self.dialect.marks]))
        self._escaper = _ConversationEscaper(escaper)
        try:
            for name, source in sources.items():
                # transformers adds a `generation` block, which marks the answers for training and renders as it is.
                plain = re.sub(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})", r"\1\2with\3", source)
                self._environment.add_template(name, plain)
        except minijinja.TemplateError as error:
            raise SetupError(f"{owner}: its chat template is damaged: {error.message}") from error

    def set_fuel(self, fuel: int) -> None:
        self._environment.fuel = fuel

    def render(self, conversation: Conversation) -> str:
        """The prompt, in which the caller's texts are escaped: only the template's own control tokens will be found."""
        if self._name_for(bool(conversation.tools)) not in self.sources:
            raise RequestError("this model has no chat template; send its prompt to /v1/completions", param="model")
        try:
            conversation = self._escaper.conversation(conversation)
            return self._continued(conversation) if conversation.continue_final_message else self._fill(conversation)
        except RecursionError:
            _refuse("a tool or a call is nested too deeply")
        except minijinja.TemplateError as error:
            if error.kind == "OutOfFuel":
                message = "the model's chat template takes too long over these messages; send fewer"
                raise OutOfFuelError(message, param="messages") from None
            _refuse(error.message)
        except (TypeError, ValueError) as error:  # it misused one of the functions above
            _refuse(str(error))

    def _name_for(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self.sources else "default"

    def _fill(self, conversation: Conversation) -> str:
        dialect = self._dialects[name := self._name_for(bool(conversation.tools))]
        adapted = dialect.adapt(conversation)
        if name == "tool_use":  # it needs them, even if its way to call is unknown and ours has to be taught
            adapted = replace(adapted, tools=adapted.tools or conversation.tools)
        return self._environment.render_template(name, **self._variables(adapted, dialect))

    def _continued(self, conversation: Conversation) -> str:
        """Up to the end of the last message's text. If the template trims that text, so is the prompt."""
        *earlier, last = conversation.messages
        *parts, end = (last.content,) if isinstance(last.content, str) else last.content
        if last.calls or not isinstance(end, str):
            raise RequestError("only a last message that ends in text can be continued", param="continue_final_message")
        end += _ANSWER_GOES_HERE + " "
        messages = (*earlier, replace(last, content=(*parts, end) if parts else end))
        whole = self._fill(replace(conversation, messages=messages, add_generation_prompt=False))
        prompt, found, rest = whole.rpartition(_ANSWER_GOES_HERE)
        if not found:
            _refuse("it leaves out the last one, which was to be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _variables(self, conversation: Conversation, dialect: Dialect) -> dict[str, Any]:
        tools = [{"type": "function", "function": described(tool)} for tool in conversation.tools]
        variables = {"messages": [self._message(x, dialect) for x in conversation.messages], "tools": tools or None}
        effort = conversation.effort and dialect.efforts.get(conversation.effort, conversation.effort)
        wishes = {"enable_thinking": conversation.thinking, "reasoning_effort": effort}
        given = {name: value for name, value in wishes.items() if value is not None}
        return variables | given | {"add_generation_prompt": conversation.add_generation_prompt}

    def _message(self, message: Message, dialect: Dialect) -> object:
        """Templates tell a field that is missing from one that is empty."""
        more = {"name": message.name, "tool_calls": list(map(_call, message.calls))}
        more |= {"tool_call_id": message.call_id, dialect.reasoning_field: message.reasoning}
        return {"role": message.role, "content": self._content(message)} | {name: x for name, x in more.items() if x}

    def _content(self, message: Message) -> object:
        if isinstance(message.content, str) and not self.in_parts:
            return message.content
        parts = [message.content] if isinstance(message.content, str) else message.content
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


class _ConversationEscaper:
    """Escapes every text that a caller wrote, before a dialect or the template adds its own."""

    def __init__(self, escaper: Escaper) -> None:
        self._text, self._name = escaper.text, escaper.name

    def conversation(self, given: Conversation) -> Conversation:
        messages, tools = tuple(map(self._message, given.messages)), tuple(map(self._tool, given.tools))
        return replace(given, messages=messages, tools=tools)

    def _message(self, given: Message) -> Message:
        return replace(
            given,
            content=self._content(given),
            name=given.name and self._name(given.name),
            calls=tuple(map(self._call, given.calls)),
            call_id=given.call_id and self._name(given.call_id),
            reasoning=given.reasoning and self._text(given.reasoning),
        )

    def _content(self, given: Message) -> Content:
        if not isinstance(text := given.content, str):
            return tuple(self._text(part) if isinstance(part, str) else part for part in text)
        if given.role == "assistant" and not given.reasoning and (found := _INLINE_THINKING.match(text)):
            # These two tags are the model's own, and the template finds the thinking by them.
            opening, thinking, closing = (group for group in found.groups() if group is not None)
            return opening + self._text(thinking) + closing + self._text(text[found.end() :])
        return self._text(text)

    def _tool(self, given: Tool) -> Tool:
        description = given.description and self._text(given.description)
        parameters = given.parameters and self._json(given.parameters)
        return replace(given, name=self._name(given.name), description=description, parameters=parameters)

    def _call(self, given: ToolCall) -> ToolCall:
        arguments = self._json(given.arguments)
        return replace(given, id=self._name(given.id), name=self._name(given.name), arguments=arguments)

    def _json(self, text: str) -> str:
        """Its strings are escaped by their values, since JSON can spell a character in several ways."""

        def escaped(string: re.Match[str]) -> str:
            value = json.loads(string[0]) if "\\" in string[0] else string[0][1:-1]
            safe = self._name(_HALF_CHARACTER.sub("\ufffd", value))
            return string[0] if safe == value else json.dumps(safe, ensure_ascii=string[0].isascii())

        try:
            json.loads(text)
        except ValueError:  # it was cut short, and the template gets it as a text
            return self._text(text)
        return _JSON_STRING.sub(escaped, text)


def _call(call: ToolCall) -> object:
    try:
        arguments = json.loads(call.arguments or "{}")
    except ValueError:  # it was cut short
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def find_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """Its `default`, and its `tool_use` for conversations with tools, as far as it has them. Files go first."""
    files = dict(zip(_NAMES, ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"), strict=True))
    found = {name: checkpoint.read_text(file) for name, file in files.items() if checkpoint.has(file)}
    if "default" in found:
        return found
    settings = checkpoint.read_json("tokenizer_config.json", optional=True)
    given = (settings | checkpoint.read_json("chat_template.json", optional=True)).get("chat_template")
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name in _NAMES if isinstance(source := named.get(name), str)} | found


def _refuse(reason: str) -> NoReturn:
    raise RequestError(
        f"the model's chat template refuses these messages: {reason.replace(BREAK, '')}", param="messages"
    )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
