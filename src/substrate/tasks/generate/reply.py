"""Sorts a choice's tokens into its thinking, its text and its tool calls, and keeps the last two to their grammars."""

import asyncio
import codecs
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from substrate.backends.contract import SampleRequest
from substrate.core.errors import mismatch
from substrate.core.tools import CallPiece, new_call_id
from substrate.tasks.generate.grammar.guide import Grammar, Guide
from substrate.tasks.generate.grammar.matcher import Lexicon
from substrate.tasks.generate.grammar.names import has_repeats
from substrate.tasks.generate.spelling import Spelling

_CALL_HEAD = re.compile(r'"name": "([^"]+)", "(?:arguments|parameters)": ')


@dataclass(frozen=True, slots=True)
class Form:
    """What the choices of one request have in common."""

    answer: Grammar | None
    calls: Grammar | None
    must_call: bool
    openers: Sequence[bytes]
    opens_anywhere: bool
    marks: Mapping[int, bytes]  # control tokens that are read as text
    ends: frozenset[int]
    think_tags: frozenset[int]  # which are no text, though the tokenizer says that they are
    thinks_from: int | None  # the token with which it may begin to think
    thinks_until: int | None
    is_thinking: bool  # the prompt has begun that already
    unthinking: Sequence[range]  # tokens that may not come first, if it was asked not to think
    continues: bool = False  # the prompt ends inside a message, so white space at the start is part of the answer

    def lexicon(self, spelling: Spelling) -> Lexicon:
        silent = spelling.controls | self.ends | self.think_tags
        pieces = [self.marks.get(x) or (None if x in silent else spelling.spell(x)) for x in range(spelling.size)]
        return Lexicon(pieces, self.ends)

    def replies(self, lexicon_for: Callable[["Form"], Lexicon]) -> Callable[[], "Reply"]:
        """Compiles its grammars, which takes a while. The result makes the reply of one choice."""
        answer, calls = (each.compile(lexicon_for(self)) if each else None for each in (self.answer, self.calls))
        return lambda: Reply(self, Guide(answer, calls, self.calls.spare if self.calls else None, self.must_call))


@dataclass(frozen=True, slots=True)
class Parts:
    text: bytes = b""
    reasoning: str | None = None
    calls: tuple[CallPiece, ...] = ()


class PlainReply:
    """All of it is text, and any token may come next."""

    held_back = 0  # tokens, whose text may yet turn out to open a call

    @property
    def has_calls(self) -> bool:
        return False

    @property
    def is_guided(self) -> bool:
        return False

    @property
    def is_whole(self) -> bool:
        """Its grammar allows nothing more, so no step need be spent on an end token."""
        return False

    @property
    def pending(self) -> asyncio.Future[None] | None:
        return None

    def prepare(self, on_the_loop: bool) -> None:
        """For the next sample request."""

    def shape(self, request: SampleRequest) -> SampleRequest:
        return request

    def add(self, token: int | None, piece: bytes) -> Parts:
        """With no token, the answer has ended."""
        return Parts(piece)

    def rest(self) -> bytes:
        """The text that it still holds, once the answer has ended."""
        return b""

    def check_whole(self, is_stopped: bool) -> None:
        """Raises if an answer that has ended, by itself or at a stop string, cannot fit its schema."""


class CallReader:
    """Reads tool calls as they are written. A grammar has shaped them, so their spelling is known in any dialect."""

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
            elif head := _CALL_HEAD.search(text := self._between + text):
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


class Reply(PlainReply):
    def __init__(self, form: Form, guide: Guide) -> None:
        self._form, self._guide = form, guide
        self._thinks_from, self._is_thinking = form.thinks_from, form.is_thinking
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._has_begun = b"", form.continues  # of the thinking, and then of the text
        self._unthinking = form.unthinking
        self._calls: CallReader | None = None
        self._json = bytearray()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_guided(self) -> bool:
        return self._guide.is_live

    @property
    def is_whole(self) -> bool:
        return self._guide.has_ended

    @property
    def pending(self) -> asyncio.Future[None] | None:
        return self._guide.pending

    def prepare(self, on_the_loop: bool) -> None:
        if self._guide.is_live and not self._is_thinking:
            (self._guide.prepare_soon if on_the_loop else self._guide.prepare)()

    def shape(self, request: SampleRequest) -> SampleRequest:
        if self._unthinking:
            return replace(request, banned=self._unthinking, allowed=self._guide.mask)
        if self._is_thinking:
            return (
                replace(request, banned=[range(x, x + 1) for x in self._form.ends]) if self._guide.is_live else request
            )
        if (mask := self._guide.mask) is not None and (token := self._thinks_from) is not None:
            mask[token // 32] |= 1 << token % 32
        return replace(request, allowed=mask)

    def add(self, token: int | None, piece: bytes) -> Parts:
        begins, self._thinks_from = token is not None and token == self._thinks_from, None
        self._unthinking = ()
        if begins or (self._is_thinking and token == self._form.thinks_until):
            self._is_thinking, self._held, self._has_begun = begins, b"", False
            return Parts(reasoning="")
        if self._is_thinking:
            self._hold(piece)
            return Parts(reasoning=self._decoder.decode(self._release(len(self._held.rstrip()))))
        piece = self._form.marks.get(-1 if token is None else token, piece)
        self._guide.take(token, piece)
        if self._calls:
            return Parts(calls=self._calls.read(piece))
        if self._form.answer:
            self._json += piece
        self._hold(piece)
        start, is_whole = self._find_opener()
        if is_whole and self._form.calls and self._guide.open_calls(opened := self._held[start:]):
            text, self._calls, self.held_back = self._held[:start].rstrip(), CallReader(self._form.calls.echoes), 0
            self._held = b""
            return Parts(text, calls=self._calls.read(opened))
        if is_whole or not self._form.openers:
            return Parts(self._release(len(self._held)))
        return Parts(self._release(len(self._held[:start].rstrip())))

    def rest(self) -> bytes:
        return b"" if self._is_thinking or self._form.must_call else self._release(len(self._held))

    def check_whole(self, is_stopped: bool) -> None:
        form, written = self._form, []
        if self._calls and form.calls:
            written = [(f"a call of {name}", text) for name, text in self._calls.whole if name in form.calls.strict]
        elif form.answer and not form.must_call:
            if is_stopped:
                raise mismatch("the answer", "a `stop` string ended it before its JSON was whole; leave `stop` out")
            written = [("the answer", self._json.decode(errors="replace"))]
        for what, text in written:
            if self._guide.names.has_repeated and has_repeats(text):
                raise mismatch(what, "an object in it has a name twice")

    def _hold(self, piece: bytes) -> None:
        self._held = self._held + piece if self._has_begun else (self._held + piece).lstrip()

    def _release(self, count: int) -> bytes:
        released, self._held = self._held[:count], self._held[count:]
        self._has_begun |= bool(released)
        self.held_back = (1 if released else self.held_back + 1) if self._held else 0
        return released

    def _find_opener(self) -> tuple[int, bool]:
        """Where one begins or may, and whether all of it is there."""
        held, form = self._held, self._form
        after_space = len(held) - len(held.lstrip())  # a model may write thousands of blanks, and all are held
        for start in range(after_space, len(held)) if form.opens_anywhere else () if self._has_begun else (0,):
            for opener in form.openers:
                if held.startswith(opener[: len(held) - start], start):
                    return start, len(held) - start >= len(opener)
        return len(held), False
