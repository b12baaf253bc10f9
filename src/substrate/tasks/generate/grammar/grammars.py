"""Writes a request's grammars, and tries them. All of it takes a while, and so runs off the event loop."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from substrate.core.errors import RequestError
from substrate.core.generation import Constraint
from substrate.core.tools import Tool, ToolChoice
from substrate.tasks.generate.dialects import Dialect
from substrate.tasks.generate.grammar.checks import check_schema
from substrate.tasks.generate.grammar.guide import Grammar
from substrate.tasks.generate.grammar.limits import MAX_PROBING_S, MAX_TEXT_LENGTH, SchemaCounts, SchemaError
from substrate.tasks.generate.grammar.matcher import Lexicon
from substrate.tasks.generate.grammar.notation import JSON, Notation
from substrate.tasks.generate.grammar.patterns import portable
from substrate.tasks.generate.grammar.rules import grammars_for, scalar_grammar
from substrate.tasks.generate.grammar.schemas import Schema, normalised
from substrate.tasks.generate.grammar.shapes import Probe, Shapes, argument_types
from substrate.tasks.generate.grammar.strings import in_lark, literal

_SPACE = "SPACE: /[ \\n]{1,2}/"
_ALONE = "start: SPACE? s0"
_NO_PARAMETERS = '{"additionalProperties": false}'
_END = 255  # no text in UTF-8 has this byte
_MOST_BARE_NAMES = 32  # so that 256 tools with nothing but those still compile
_IN_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # llguidance's own take those of every script


def answer_grammar(text: str) -> Grammar:
    def compiled(probe: Probe | None) -> Grammar:
        shapes = Shapes(schema, False, replace(counts), probe)
        return Grammar(_tried(_written(_ALONE, [shapes], JSON)), {"": _to_check(schema, shapes.is_exact)})

    with _blaming("the schema", "response_format"):
        schema = normalised(text, counts := SchemaCounts(), lenient=False)
        with contextlib.suppress(SchemaError):
            return compiled(None)
        return compiled(_probe())


def constraint_grammar(constraint: Constraint) -> Grammar:
    if constraint.regex:
        regex = re.sub(r"\\.", lambda escape: _IN_ASCII.get(escape[0], escape[0]), portable(constraint.regex))
        terminal = f"/{in_lark(regex)}/"
    else:
        terminal = " | ".join(map(literal, constraint.choices))
    with _blaming("the regex" if constraint.regex else "the choices", constraint.param):
        text = json.dumps({"grammars": [{"lark_grammar": f"start: TEXT\nTEXT: {terminal}"}]})
        return Grammar(_tried(text), {}, param=constraint.param)


def fits(constraint: Constraint, text: str) -> bool:
    """Whether a text that was written without our grammar keeps to it. Unlike `re`, this never backtracks."""
    return constraint_grammar(constraint).compile(_bytes()).allows(*text.encode(), _END)


def calls_grammar(dialect: Dialect, tools: Sequence[Tool], choice: ToolChoice) -> Grammar:
    """Each try asks less of llguidance than the last, so that only a strict tool can fail."""
    tools = sorted((tool for tool in tools if tool.name in choice.names), key=lambda tool: not tool.strict)
    frame, notation = dialect.grammar([tool.name for tool in tools], choice.parallel), dialect.notation
    lenient = [tool for tool in tools if not tool.strict]
    echoes = {tool.name: tuple(dialect.echoes(tool)) for tool in lenient}

    def compiled(probe: Probe | None, bare: bool) -> Grammar:
        counts, strict, exact = SchemaCounts(), dict[str, str | None](), []
        for tool in tools[: len(tools) - len(lenient)]:
            with _blaming(f"the parameters of {tool.name}", "tools"):
                schema = _parameters(tool, counts)
                exact.append(shapes := Shapes(schema, False, counts, probe))
                # Without JSON's quotes and escapes, a grammar cannot tell every value from a string that spells it.
                strict[tool.name] = _to_check(schema, shapes.is_exact and notation == JSON)
        all_shapes, spare = [*exact, *map(_bare, lenient)], None
        if lenient and not bare:
            spare = _written(frame, all_shapes, notation)
            all_shapes = [*exact, *(_lenient(tool, echoes[tool.name], counts, probe) for tool in lenient)]
        untyped = zip(tools, all_shapes, strict=True) if notation.after_value else ()
        types = {tool.name: argument_types(shapes.root) for tool, shapes in untyped}
        text = _tried(_written(frame, all_shapes, notation))
        return Grammar(text, strict, echoes, spare, dialect.head_pattern, notation, types, "tools")

    with contextlib.suppress(SchemaError):
        return compiled(None, bare=False)
    with contextlib.suppress(SchemaError):
        return compiled(probe := _probe(), bare=False)
    with _blaming("the tools", "tools"):
        return compiled(probe, bare=True)


def _probe() -> Probe:
    @functools.cache
    def fault_of(text: str) -> str | None:
        return "there is no time left to try it" if time.thread_time() > until_s else _bytes().compile(text).fault

    until_s = time.thread_time() + MAX_PROBING_S
    return lambda schema: fault_of(json.dumps({"grammars": [scalar_grammar(schema)]}))


def _written(frame: str, all_shapes: Sequence[Shapes], notation: Notation) -> str:
    roots = [shapes.root for shapes in all_shapes]
    return json.dumps({"grammars": grammars_for(f"{frame}\n{_SPACE}", roots, notation)})


def _tried(text: str) -> str:
    if fault := _bytes().compile(text).fault:
        raise SchemaError(fault)
    return text


@functools.cache
def _bytes() -> Lexicon:
    """A grammar's faults show with single bytes for tokens too, so only the engine need index a whole vocabulary."""
    return Lexicon([bytes([byte]) for byte in range(256)], ends=[_END])


def _parameters(tool: Tool, counts: SchemaCounts) -> Schema:
    schema = normalised(tool.parameters or _NO_PARAMETERS, counts, lenient=not tool.strict)
    # This is how libraries describe a function that takes nothing.
    if schema["$defs"]["0"] in ({"properties": {}}, {"type": ["object"], "properties": {}}):
        schema["additionalProperties"] = False
    return schema | {"type": ["object"]}


def _lenient(tool: Tool, echoes: Collection[str], counts: SchemaCounts, probe: Probe | None) -> Shapes:
    """One that is past a limit leaves the room that it would have taken to those after it."""
    values, members = counts.values, counts.members
    try:
        shapes = Shapes(_parameters(tool, counts), True, counts, probe)
    except SchemaError:
        counts.values, counts.members = values, members
        return _bare(tool)
    shapes.end_at(echoes)
    return shapes


def _bare(tool: Tool) -> Shapes:
    """Any object that has the required arguments."""
    names = json.loads(tool.parameters or "{}").get("required")
    names = [x for x in names if isinstance(x, str) and len(x) <= MAX_TEXT_LENGTH] if isinstance(names, list) else []
    return Shapes({"type": ["object"], "required": names[:_MOST_BARE_NAMES]}, True, SchemaCounts(), None)


def _to_check(schema: Schema, is_exact: bool) -> str | None:
    if is_exact:
        return None
    check_schema(text := json.dumps(schema))
    return text


@contextlib.contextmanager
def _blaming(what: str, param: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise RequestError(f"{what} cannot be enforced: {error}", code="invalid_schema", param=param) from None
