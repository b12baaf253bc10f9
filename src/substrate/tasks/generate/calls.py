"""Reads tool calls as they are written. A grammar has shaped them, so their spelling is known in any dialect."""

import codecs
import re
from collections.abc import Collection

from substrate.core.tools import CallPiece, new_call_id
from substrate.tasks.generate.arguments import Translator
from substrate.tasks.generate.grammar.guide import Grammar
from substrate.tasks.generate.grammar.notation import JSON


class CallReader:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._head = grammar, re.compile(grammar.head_pattern)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._calls: list[tuple[str, list[str]]] = []
        self._between = ""
        self._arguments: _JsonArguments | Translator | None = None  # that are being written

    @property
    def whole(self) -> list[tuple[str, str]]:
        """Each call's name and arguments."""
        return [(name, "".join(pieces)) for name, pieces in self._calls]

    def read(self, piece: bytes) -> tuple[CallPiece, ...]:
        text, pieces = self._decoder.decode(piece), []
        while text:
            if self._arguments:
                arguments, rest = self._arguments.read(text)
                self._calls[-1][1].append(arguments)
                pieces += [CallPiece(len(self._calls) - 1, arguments)] if arguments else []
                text, self._arguments = rest or "", self._arguments if rest is None else None
            elif head := self._head.search(text := self._between + text):
                name = head[head.lastindex or 0]
                self._between, self._arguments = "", self._arguments_of(name)
                pieces.append(CallPiece(len(self._calls), "", new_call_id(), name))
                self._calls.append((name, []))
                text = text[head.end() :]
            else:
                self._between, text = text, ""
        return tuple(pieces)

    def _arguments_of(self, name: str) -> "_JsonArguments | Translator":
        if (grammar := self._grammar).notation == JSON:
            return _JsonArguments(grammar.echoes.get(name, ()))
        return Translator(grammar.notation, grammar.types.get(name, {}))


class _JsonArguments:
    def __init__(self, echoes: Collection[str]) -> None:
        """`echoes` has the names of members that are no arguments and are left out."""
        self._echoes = echoes
        self._held: str | None = None  # a comma and the start of a name, which may be an echo's
        self._in_string = self._escaped = self._in_echo = False
        self._depth = 0

    def read(self, text: str) -> tuple[str, str | None]:
        """More of them. Once they are whole, also the text that follows."""
        arguments, echoes = "", self._echoes
        for at, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            else:
                if echoes and self._depth == 1 and character in ",}":
                    self._in_echo, self._held = False, "" if character == "," else None
                self._in_string = character == '"'
                self._depth += (character in "{[") - (character in "]}")
            if self._held is None:
                arguments += "" if self._in_echo else character
            elif character == '"' and not self._in_string:
                self._in_echo = self._held.removeprefix(', "') in echoes
                arguments, self._held = arguments + ("" if self._in_echo else f'{self._held}"'), None
            else:
                self._held += character
            if not self._depth:
                return arguments, text[at:]
        return arguments, None
