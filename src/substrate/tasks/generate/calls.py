"""Reads tool calls as they are written. A grammar has shaped them, so their spelling is known, whatever the dialect."""

import codecs
import re
from collections.abc import Collection, Mapping

from substrate.core.tools import CallPiece, new_call_id

_HEAD = re.compile(r'"name": "([^"]+)", "(?:arguments|parameters)": ')


class CallReader:
    def __init__(self, echoes: Mapping[str, Collection[str]]) -> None:
        """`echoes` has, for some tools, the names of members that are no arguments and are left out."""
        self._decoder, self._echoes = codecs.getincrementaldecoder("utf-8")("replace"), echoes
        self._calls: list[tuple[str, list[str]]] = []
        self._between = ""
        self._held: str | None = None  # a comma and the start of a name, which may be an echo's
        self._in_arguments = self._in_string = self._escaped = self._in_echo = False
        self._depth = 0

    @property
    def whole(self) -> list[tuple[str, str]]:
        """Each call's name and arguments."""
        return [(name, "".join(pieces)) for name, pieces in self._calls]

    def read(self, piece: bytes) -> tuple[CallPiece, ...]:
        text, pieces = self._decoder.decode(piece), []
        while text:
            if self._in_arguments:
                arguments, text = self._split(text)
                self._calls[-1][1].append(arguments)
                pieces += [CallPiece(len(self._calls) - 1, arguments)] if arguments else []
            elif head := _HEAD.search(text := self._between + text):
                self._between, self._in_arguments = "", True
                pieces.append(CallPiece(len(self._calls), "", new_call_id(), head[1]))
                self._calls.append((head[1], []))
                text = text[head.end() :]
            else:
                self._between, text = text, ""
        return tuple(pieces)

    def _split(self, text: str) -> tuple[str, str]:
        """More of the call's arguments, and what follows their end."""
        arguments, echoes = "", self._echoes.get(self._calls[-1][0], ())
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
                self._in_arguments = False
                return arguments, text[at:]
        return arguments, ""
