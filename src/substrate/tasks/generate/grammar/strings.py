"""Writes the terminals of strings that have no escapes, for which llguidance cannot compile a schema by itself."""

import json
import re
from collections.abc import Iterator

from substrate.tasks.generate.grammar.schemas import Schema

_ANYTHING = "(?s:.*)"
_ATOM = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def raw_string(schema: Schema, opening: str, closing: str) -> str:
    """A string that fits a scalar's schema. It is one terminal with its ends, since the lexer never looks ahead."""
    without_closing = f"~(/{_ANYTHING}/ {literal(closing.rstrip())} /{_ANYTHING}/)"
    body = " & ".join([*(conditions(schema) or [f"/{_ANYTHING}/"]), without_closing])
    return f"{literal(opening) if opening else ''} ({body}) {literal(closing)}"


def conditions(schema: Schema) -> list[str]:
    """Terminals that the string must all match."""
    found = [f"/{regex}/" for rule in schema.get("allOf", ()) for regex in _regexes(rule)]
    if "enum" in schema:
        found.append(f"({' | '.join(literal(each) for each in schema['enum'] if isinstance(each, str))})")
    return found


def _regexes(rule: Schema) -> Iterator[str]:
    if "minLength" in rule or "maxLength" in rule:
        yield f"(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})"
    if "pattern" in rule and (regex := _whole(rule["pattern"])):
        yield regex


def _whole(pattern: str) -> str | None:
    """A regex for all of a text in which the pattern is found. None if it has an anchor inside a group."""
    branches, depth = [list[str]()], 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    for atoms in branches:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else [_ANYTHING, *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, _ANYTHING]
        if {"^", "$"} & {*atoms}:
            return None
    return in_lark("|".join(f"(?:{''.join(atoms)})" for atoms in branches))


def in_lark(regex: str) -> str:
    """A slash or a line's end would close the regex there."""
    return re.sub(r"\\?([/\n\r])|\\.", lambda found: f"\\x{ord(found[1]):02X}" if found[1] else found[0], regex)
