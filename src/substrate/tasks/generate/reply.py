"""Sorts a choice's tokens into its thinking, its text and its tool calls, and keeps the last two to their grammars."""

import asyncio
import codecs
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from substrate.backends.contract import SampleRequest
from substrate.core.errors import mismatch
from substrate.core.tools import CallPiece
from substrate.tasks.generate.calls import CallReader
from substrate.tasks.generate.grammar.guide import Grammar, Guide
from substrate.tasks.generate.grammar.matcher import Lexicon
from substrate.tasks.generate.grammar.names import has_repeats
from substrate.tasks.generate.grammar.notation import JSON
from substrate.tasks.generate.sections import Header, Outline, Sections
from substrate.tasks.generate.spelling import Spelling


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
    outline: Outline
    continues: bool = False  # the prompt ends inside a message, so white space at the start is part of the answer
    is_verbatim: bool = False  # the answer's grammar is not of JSON, and its white space counts

    @property
    def checked_schemas(self) -> dict[str, str]:
        """Those that no grammar enforces in full, by their tool's name. The answer's has none."""
        grammars = filter(None, (self.answer, self.calls))
        return {name: schema for grammar in grammars for name, schema in grammar.strict.items() if schema}

    def lexicon(self, spelling: Spelling) -> Lexicon:
        silent = spelling.controls | self.ends | self.think_tags
        pieces = [self.marks.get(x) or (None if x in silent else spelling.spell(x)) for x in range(spelling.size)]
        return Lexicon(pieces, self.ends)

    def replies(self, lexicon_for: Callable[["Form"], Lexicon]) -> Callable[[], "Reply"]:
        """Compiles its grammars, which takes a while. The result makes the reply of one choice."""
        answer, calls = (each.compile(lexicon_for(self)) if each else None for each in (self.answer, self.calls))
        spare, param = self.calls.spare if self.calls else None, self.answer.param if self.answer else ""
        return lambda: Reply(self, Guide(answer, calls, spare, self.must_call, param))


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


class Reply(PlainReply):
    def __init__(self, form: Form, guide: Guide) -> None:
        self._form, self._guide = form, guide
        self._sections = Sections(form.outline)
        self._calls_are_json = not form.calls or form.calls.notation == JSON
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._has_begun = b"", form.continues  # of the thinking, and then of the text
        self._calls: CallReader | None = None
        self._json = bytearray()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_guided(self) -> bool:
        return self._guide.is_live or bool(self._sections.required)

    @property
    def is_whole(self) -> bool:
        return self._guide.has_ended or self._sections.has_ended

    @property
    def pending(self) -> asyncio.Future[None] | None:
        return self._guide.pending

    def prepare(self, on_the_loop: bool) -> None:
        if self._guide.is_live and self._sections.section not in (None, "thinking"):
            (self._guide.prepare_soon if on_the_loop else self._guide.prepare)()

    def shape(self, request: SampleRequest) -> SampleRequest:
        sections, guide = self._sections, self._guide
        if sections.required:
            return replace(request, banned=sections.banned)
        if sections.section == "thinking":
            return replace(request, banned=[range(x, x + 1) for x in self._form.ends]) if guide.is_live else request
        if (mask := guide.mask) is not None:
            for token in sections.offered:
                mask[token // 32] |= 1 << token % 32
        return replace(request, banned=sections.banned, allowed=mask)

    def add(self, token: int | None, piece: bytes) -> Parts:
        was_thinking = self._sections.section == "thinking"
        if (taken := self._sections.take(token)) != "content":
            if was_thinking:
                self._held, self._has_begun, self.held_back = b"", False, 0
            parts = self._begin(taken) if isinstance(taken, Header) else Parts()
            return replace(parts, reasoning="") if was_thinking else parts
        if was_thinking:
            self._hold(piece)
            return Parts(reasoning=self._decoder.decode(self._release(len(self._held.rstrip()))))
        if token is not None and (self._form.openers or self._guide.is_live):
            piece = self._form.marks.get(token, piece)
        is_json = self._calls_are_json if self._calls else not self._form.is_verbatim
        self._guide.take(token, piece if is_json else b"")
        if self._calls:
            return Parts(calls=self._calls.read(piece))
        if self._form.answer and is_json:
            self._json += piece
        self._has_begun |= self._form.is_verbatim
        self._hold(piece)
        start, is_whole = self._find_opener()
        if is_whole and self._form.calls and self._guide.open_calls(opened := self._held[start:]):
            text, self._calls, self.held_back = self._held[:start].rstrip(), CallReader(self._form.calls), 0
            self._held = b""
            return Parts(text, calls=self._calls.read(opened))
        if is_whole or not self._form.openers:
            return Parts(self._release(len(self._held)))
        return Parts(self._release(len(self._held[:start].rstrip())))

    def rest(self) -> bytes:
        return b"" if self._sections.section == "thinking" or self._form.must_call else self._release(len(self._held))

    def check_whole(self, is_stopped: bool) -> None:
        form, written = self._form, []
        if self._calls and form.calls:
            written = [(f"a call of {name}", text) for name, text in self._calls.whole if name in form.calls.strict]
        elif form.answer and not form.must_call:
            if is_stopped:
                raise mismatch("the answer", "a `stop` string ended it before it was whole; leave `stop` out")
            written = [("the answer", self._json.decode(errors="replace"))]
        for what, text in written:
            if (self._guide.names.has_repeated or not self._calls_are_json) and has_repeats(text):
                raise mismatch(what, "an object in it has a name twice")

    def _begin(self, header: Header) -> Parts:
        if header.section == "thinking":
            self._has_begun = False
            return Parts(reasoning="")
        if header.section == "calls" and self._form.calls:
            self._guide.choose(header.text)
            self._calls = CallReader(self._form.calls)
            return Parts(calls=self._calls.read(header.text))
        if self._form.outline.later:
            self._guide.choose(None)
        return Parts(b"\n\n" if self._has_begun else b"")  # after a preamble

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
