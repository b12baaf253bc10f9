"""How each family of models spells its thinking and its tool calls. A dialect is only a description: the grammars and
the reading of an answer are made from it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from substrate.core.generation import Conversation
from substrate.core.tools import Tool
from substrate.tasks.generate import histories
from substrate.tasks.generate.grammar.notation import JSON, Notation
from substrate.tasks.generate.sections import Channels

MAX_CALLS = 32  # in one answer
# With one of these, a schema may want properties that it does not list.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "if"}


@dataclass(frozen=True)
class Dialect:
    """The defaults are JSON in tags, as Qwen2.5, Qwen3 and Hermes write it."""

    signs: tuple[str, ...]  # its templates have all of these texts
    not_signs: tuple[str, ...] = ()  # and none of these

    # A call is one of the heads with the tool's name for NAME, then the arguments, and then the tail.
    heads: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    notation: Notation = JSON
    tail: str = "}"
    # In Lark's notation, where SPACE is a little white space: the first call, each further one, and what ends them.
    first: str = 'SPACE? "<tool_call>" SPACE? call SPACE? "</tool_call>"'
    further: str | None = first
    last: str = ""

    opener: str | None = "<tool_call>"  # the grammar takes over once the model has written this, or with None a head
    marks: tuple[str, ...] = "<tool_call>", "</tool_call>"  # which are text here, even if they are control tokens
    ends: tuple[str, ...] = ()  # tokens that end an answer, which not every checkpoint lists
    channels: Channels = field(default_factory=Channels)

    rewrites: tuple[Callable[[Conversation], Conversation], ...] = ()  # for what its templates cannot take
    reasoning_field: str = "reasoning_content"  # of a message, for the template
    efforts: Mapping[str, str] = field(default_factory=dict)  # for each one that the model does not know, the nearest
    is_taught: bool = False  # the model was not trained on it, so the prompt explains it

    def openers(self, names: Sequence[str]) -> list[str]:
        if self.channels.calls:  # a header opens a call, and no text can
            return []
        return [self.opener] if self.opener else [head for name in names for head in self._heads(name)]

    def grammar(self, names: Sequence[str], parallel: bool) -> str:
        """In Lark's notation. `s0` is the first tool's arguments."""
        further = f"({self.further}){{0,{MAX_CALLS - 1}}}" if parallel and self.further else ""
        tail = json.dumps(self.tail) if self.tail else ""
        calls = " | ".join(f"HEAD{at} s{at} {tail}" for at in range(len(names)))
        heads = (f"HEAD{at}: {' | '.join(map(json.dumps, self._heads(name)))}" for at, name in enumerate(names))
        return "\n".join([f"start: {self.first} {further} {self.last}", f"call: {calls}", *heads])

    @property
    def head_pattern(self) -> str:
        """Finds a call up to its arguments. The group that matches is the tool's name."""
        heads = "|".join(re.escape(head).replace("NAME", r"([\w.:-]+)") for head in self.heads)
        return f"(?:{heads})(?={re.escape(self.notation.opening)})"

    def adapt(self, conversation: Conversation) -> Conversation:
        for rewrite in self.rewrites:
            conversation = rewrite(conversation)
        return conversation

    def echoes(self, tool: Tool) -> set[str]:
        """The names in a call that are no arguments, but copied from the tool's definition.

        A model that was never trained to call often goes on after its arguments with `"type": "string"`.
        """
        schema = json.loads(tool.parameters or "{}") if self.is_taught else {}
        listed, required = schema.get("properties"), schema.get("required")
        if not listed or not isinstance(listed, dict) or schema.keys() & _OPEN_ENDED:
            return set()
        keywords = {keyword for each in (schema, *listed.values()) if isinstance(each, dict) for keyword in each}
        arguments = {*listed, *map(str, required if isinstance(required, list) else ())}
        return (keywords | {"name", "description", "parameters", "arguments"}) - arguments

    def _heads(self, name: str) -> list[str]:
        return [head.replace("NAME", name) for head in self.heads]


HERMES = Dialect(signs=("<tool_call>", "arguments"), not_signs=("<function=", "<arg_"))

# Qwen3-Coder's.
QWEN_XML = Dialect(
    signs=("<tool_call>", "<function=", "<parameter="),
    heads=("<function=NAME",),
    notation=Notation(
        opening=">\n",
        closing="</function>",
        separator="",
        before_name="<parameter=",
        after_name=">\n",
        not_in_names=">",
        after_value="\n</parameter>\n",
    ),
    tail="",
    rewrites=(histories.with_objects_for_arguments,),
)

# The same calls. These templates refuse a second system message, and Qwen3.8's also an effort that it does not know.
QWEN_3_5 = replace(
    QWEN_XML,
    signs=(*QWEN_XML.signs, "System message must be at the beginning"),
    rewrites=(histories.with_one_system_message, *QWEN_XML.rewrites),
)
QWEN_3_8 = replace(
    QWEN_3_5,
    signs=(*QWEN_XML.signs, "Unexpected reasoning effort", "xhigh"),
    efforts={"none": "low", "minimal": "low", "high": "xhigh", "max": "xhigh"},
)

GEMMA_4 = Dialect(
    signs=("<|tool_call>", '<|"|>'),
    heads=("call:NAME",),
    notation=Notation(separator=",", after_name=":", not_in_names=":{}<", quote='<|"|>', keeps_order=False),
    tail="",
    first='SPACE? "<|tool_call>" call "<tool_call|>"',
    further='SPACE? "<|tool_call>" call "<tool_call|>"',
    opener="<|tool_call>",
    marks=("<|tool_call>", "<tool_call|>", '<|"|>'),
    ends=("<turn|>", "<|tool_response>"),
    channels=Channels(sign="<|channel>", thinking="<|channel>thought", closing="<channel|>"),
    rewrites=(histories.with_objects_for_arguments,),
)

# gpt-oss's. Its template names a call's tool before the channel, and the format's description after it.
HARMONY = Dialect(
    signs=("<|channel|>", "<|message|>", "<|call|>"),
    heads=tuple(
        f"{address}{kind}<|message|>"
        for address in ("<|channel|>commentary to=functions.NAME", " to=functions.NAME<|channel|>commentary")
        for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
    ),
    tail="",
    first="call",
    further=None,
    marks=("<|channel|>", "<|constrain|>", "<|message|>"),
    ends=("<|call|>", "<|return|>"),
    channels=Channels(
        sign="<|channel|>",
        thinking="<|channel|>analysis<|message|>",
        closing="<|end|>",
        between="<|start|>assistant",
        text=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        preamble=("<|channel|>commentary<|message|>",),
        calls=("<|channel|>commentary to", " to"),
    ),
    rewrites=(
        histories.with_one_system_message,
        histories.with_preambles_as_thinking,
        histories.with_one_call_at_a_time,
        histories.with_descriptions,
        histories.with_texts_for_defaults,
    ),
    reasoning_field="thinking",
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)

# Nemo's: a control token and a list.
MISTRAL = Dialect(
    signs=("[TOOL_CALLS]",),
    not_signs=("[ARGS]",),
    first='SPACE? "[TOOL_CALLS]" SPACE? "[" call',
    further='", " call',
    last='"]"',
    opener="[TOOL_CALLS]",
    marks=("[TOOL_CALLS]",),
    rewrites=(histories.with_short_ids,),
)

# From 3.1 on: bare JSON, at the start of an answer.
LLAMA = Dialect(
    signs=("ipython", '"parameters"'),
    heads=tuple(
        f'{{{kind}"name": "NAME", "{key}": '
        for kind in ("", '"type": "function", ')
        for key in ("parameters", "arguments")
    ),
    first="SPACE? call",
    further=None,
    opener=None,
    marks=(),
    rewrites=(histories.with_one_call_at_a_time,),
)

# For a template that knows no tools, or spells them in another way.
TAUGHT = replace(HERMES, rewrites=(histories.with_a_lesson,), is_taught=True)


def dialect_of(template: str) -> Dialect:
    takes_tools = "tool_calls" in template and "tools" in template
    for dialect in (HERMES, QWEN_3_8, QWEN_3_5, QWEN_XML, GEMMA_4, HARMONY, MISTRAL, LLAMA) if takes_tools else ():
        if all(sign in template for sign in dialect.signs) and not any(x in template for x in dialect.not_signs):
            return dialect
    return TAUGHT
