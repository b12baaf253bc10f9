"""Turns a call's arguments from a family's notation into JSON, as they are written. A grammar has shaped them."""

import json
import re
from collections.abc import Collection, Generator, Mapping
from typing import NoReturn, TypeVar

from substrate.tasks.generate.grammar.notation import PYTHON_WORDS, Notation
from substrate.tasks.generate.grammar.schemas import TYPES, types_of

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields when it needs more text

_QUOTED_NAME = re.compile(r'"(?:[^"\\]|\\.)*"')
_WORD = re.compile(r"[^,\]}]+(?=[,\]}])")
_STARTS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}
_WORDS = *PYTHON_WORDS, *PYTHON_WORDS.values()


class Translator:
    def __init__(self, notation: Notation, types: Mapping[str, Collection[str]]) -> None:
        """`types` has those that each argument may have, and under "" those of one that is not listed."""
        self._notation, self._types = notation, types
        self._text, self._json = "", list[str]()
        self._reading = self._arguments()

    def read(self, text: str) -> tuple[str, str | None]:
        """More of the JSON. Once that is whole, also the text that follows it."""
        self._text += text
        is_whole = next(self._reading, True)
        written, self._json = "".join(self._json), []
        return written, self._text if is_whole else None

    def _arguments(self) -> Reading[None]:
        notation = self._notation
        yield from self._take(notation.opening)
        self._json.append("{")
        closings, is_first, name = [notation.closing], True, ""
        while closings:
            if (yield from self._take(closings[-1])):
                self._json.append("]" if closings.pop() == "]" else "}")
                is_first = False
                continue
            if not is_first:
                yield from self._take(notation.separator)
                self._json.append(", ")
            is_first = False
            if closings[-1] != "]":
                name = yield from self._name()
                self._json.append(f"{json.dumps(name, ensure_ascii=False)}: ")
            if not notation.quote:
                yield from self._untyped(self._types.get(name, self._types.get("", TYPES)))
            elif (yield from self._take(notation.quote)):
                yield from self._string(notation.quote)
            elif (bracket := self._text[0]) in "{[":
                self._text, is_first = self._text[1:], True
                self._json.append(bracket)
                closings.append("]" if bracket == "[" else "}")
            else:
                word = yield from self._match(_WORD)
                self._json.append(PYTHON_WORDS.get(word, word))

    def _name(self) -> Reading[str]:
        yield from self._take(self._notation.before_name)
        while not self._text:
            yield
        if self._text[0] == '"':
            name: str = json.loads((yield from self._match(_QUOTED_NAME)))
        else:
            name = yield from self._match(re.compile(f".*?(?={re.escape(self._notation.after_name)})"))
        yield from self._take(self._notation.after_name)
        return name

    def _untyped(self, types: Collection[str]) -> Reading[None]:
        """It waits for as long as the value could be other than a string."""
        end, searched = self._notation.after_value, 0
        starts = "".join(_STARTS.get(each, "") for each in types)
        words = [word + end for word in _WORDS] if {"null", "boolean"} & {*types} else []
        while (at := self._text.find(end, searched)) < 0:
            if self._text[:1] not in starts and not any(word.startswith(self._text) for word in words):
                return (yield from self._string(end))
            searched = max(len(self._text) - len(end), 0)
            yield
        value = PYTHON_WORDS.get(self._text[:at], self._text[:at])
        if not _has_type(value, {*types} - {"string"}):
            return (yield from self._string(end))
        self._json.append(value)
        self._text = self._text[at + len(end) :]

    def _string(self, end: str) -> Reading[None]:
        self._json.append('"')
        while True:
            body, found, rest = self._text.partition(end)
            if not found:
                doubtful = next(size for size in reversed(range(len(end))) if body.endswith(end[:size]))
                body, rest = body[: len(body) - doubtful], end[:doubtful]
            self._text = rest
            self._json.append(json.dumps(body, ensure_ascii=False)[1:-1] + '"' * bool(found))
            if found:
                return
            yield

    def _take(self, expected: str) -> Reading[bool]:
        """Passes over it, if it comes next."""
        while len(self._text) < len(expected) and expected.startswith(self._text):
            yield
        is_next, self._text = self._text.startswith(expected), self._text.removeprefix(expected)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> Reading[str]:
        while not (found := pattern.match(self._text)):
            yield
        self._text = self._text[found.end() :]
        return found[0]


def _has_type(text: str, types: set[str]) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        return text == text.strip() and bool(types & types_of(json.loads(text, parse_constant=refuse)))
    except (ValueError, RecursionError):
        return False
