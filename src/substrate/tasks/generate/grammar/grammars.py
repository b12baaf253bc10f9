"""Compiles a request's grammars. All of it takes a while, and so runs off the event loop."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from substrate.core.errors import RequestError
from substrate.core.tools import Tool, ToolChoice
from substrate.tasks.generate.dialects import Dialect
from substrate.tasks.generate.grammar.checks import check_schema
from substrate.tasks.generate.grammar.limits import MAX_PROBING_S, MAX_TEXT_LENGTH, Allowance, SchemaError
from substrate.tasks.generate.grammar.matcher import Lexicon, Matcher
from substrate.tasks.generate.grammar.rules import grammars_for, scalar_grammar
from substrate.tasks.generate.grammar.schemas import Schema, normalised
from substrate.tasks.generate.grammar.shapes import Probe, Shapes
from substrate.tasks.generate.vocabulary import Vocabulary

_SPACE = "SPACE: /[ \\n]{1,2}/"
_ALONE = "start: SPACE? s0"
_NO_PARAMETERS = '{"additionalProperties": false}'
_MOST_BARE_NAMES = 32  # so that 256 tools with nothing but those still compile


@dataclass(frozen=True, slots=True)
class Grammar:
    matcher: Matcher
    # What must fit its schema, by a strict tool's name or by None for an answer. With it is the schema to check it
    # against at its end, or None if the grammar enforces it all.
    strict: Mapping[str | None, str | None]
    echoes: Mapping[str, Collection[str]] = field(default_factory=dict)  # by tool: see `Dialect.echoes`
    # Makes a matcher that asks the other tools only for their required arguments, in case this one gives up.
    spare: Callable[[], Matcher] | None = None


class Grammars:
    def __init__(self, vocabulary: Vocabulary, dialect: Dialect, never: Collection[int]) -> None:
        """The tokens in `never` are no text, though the tokenizer says that they are."""
        self._vocabulary, self._dialect, self._never = vocabulary, dialect, never
        self.marks = {token: text.encode() for text in dialect.marks if (token := vocabulary.token_for(text))}
        self._lexicon: Lexicon | None = None
        self._indexing = threading.Lock()

    def for_answer(self, text: str, width: int) -> Grammar:
        def compiled(probe: Probe | None) -> Grammar:
            shapes = Shapes(schema, False, replace(allowance), probe)
            return Grammar(self._compile(_ALONE, [shapes], width), {None: _to_check(schema, shapes)})

        with _blaming("the schema", "response_format"):
            schema = normalised(text, allowance := Allowance(), lenient=False)
            with contextlib.suppress(SchemaError):
                return compiled(None)
            return compiled(self._probe(width))

    def for_calls(self, tools: Sequence[Tool], choice: ToolChoice, width: int) -> Grammar:
        """Each try asks less of llguidance than the last, so that only a strict tool can fail."""
        tools = sorted((tool for tool in tools if tool.name in choice.names), key=lambda tool: not tool.strict)
        frame = self._dialect.grammar([tool.name for tool in tools], choice.parallel)
        echoes = {tool.name: self._dialect.echoes(tool) for tool in tools if not tool.strict}

        def compiled(probe: Probe | None, bare: bool) -> Grammar:
            allowance, strict, all_shapes = Allowance(), dict[str | None, str | None](), []
            for tool in tools:
                if tool.strict:
                    with _blaming(f"the parameters of {tool.name}", "tools"):
                        schema = _parameters(tool, allowance)
                        all_shapes.append(shapes := Shapes(schema, False, allowance, probe))
                        strict[tool.name] = _to_check(schema, shapes)
                else:
                    all_shapes.append(_bare(tool) if bare else _lenient(tool, echoes[tool.name], allowance, probe))
            spare = None if bare or tools[-1].strict else lambda: compiled(self._probe(width), True).matcher
            return Grammar(self._compile(frame, all_shapes, width), strict, echoes, spare)

        with contextlib.suppress(SchemaError):
            return compiled(None, bare=False)
        with contextlib.suppress(SchemaError):
            return compiled(probe := self._probe(width), bare=False)
        with _blaming("the tools", "tools"):
            return compiled(probe, bare=True)

    def _probe(self, width: int) -> Probe:
        @functools.cache
        def fault_of(text: str) -> str | None:
            if time.thread_time() > until_s:
                return "there is no time left to try it"
            return _fault_of(self._indexed(width).compile(text))

        until_s = time.thread_time() + MAX_PROBING_S
        return lambda schema: fault_of(json.dumps({"grammars": [scalar_grammar(schema)]}))

    def _compile(self, frame: str, all_shapes: Sequence[Shapes], width: int) -> Matcher:
        grammars = grammars_for(f"{frame}\n{_SPACE}", [shapes.root for shapes in all_shapes])
        if fault := _fault_of(matcher := self._indexed(width).compile(json.dumps({"grammars": grammars}))):
            raise SchemaError(fault)
        return matcher

    def _indexed(self, width: int) -> Lexicon:
        """At the first need, since it takes nearly a kilobyte for each token."""
        with self._indexing:
            if not self._lexicon:
                pieces = [
                    None if x in self._never else self.marks.get(x) or self._vocabulary.text_of(x) for x in range(width)
                ]
                self._lexicon = Lexicon(pieces, [end for end in self._vocabulary.ends if 0 <= end < width])
            return self._lexicon


def _parameters(tool: Tool, allowance: Allowance) -> Schema:
    schema = normalised(tool.parameters or _NO_PARAMETERS, allowance, lenient=not tool.strict)
    # This is how libraries describe a function that takes nothing.
    if schema["$defs"]["0"] in ({"properties": {}}, {"type": ["object"], "properties": {}}):
        schema["additionalProperties"] = False
    return schema | {"type": ["object"]}


def _lenient(tool: Tool, echoes: Collection[str], allowance: Allowance, probe: Probe | None) -> Shapes:
    """One that is past a limit leaves the room that it would have taken to those after it."""
    values, members = allowance.values, allowance.members
    try:
        shapes = Shapes(_parameters(tool, allowance), True, allowance, probe)
    except SchemaError:
        allowance.values, allowance.members = values, members
        return _bare(tool)
    shapes.end_at(echoes)
    return shapes


def _bare(tool: Tool) -> Shapes:
    """Any object that has the required arguments."""
    names = json.loads(tool.parameters or "{}").get("required")
    names = [x for x in names if isinstance(x, str) and len(x) <= MAX_TEXT_LENGTH] if isinstance(names, list) else []
    return Shapes({"type": ["object"], "required": names[:_MOST_BARE_NAMES]}, True, Allowance(), None)


def _to_check(schema: Schema, shapes: Shapes) -> str | None:
    if shapes.is_exact:
        return None
    check_schema(text := json.dumps(schema))
    return text


def _fault_of(matcher: Matcher) -> str | None:
    matcher.mask()  # some faults show only now
    return (error := matcher.error) and error.partition("\n")[0][:300]  # the rest quotes our own rules


@contextlib.contextmanager
def _blaming(what: str, param: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise RequestError(f"{what} cannot be enforced: {error}", code="invalid_schema", param=param) from None
