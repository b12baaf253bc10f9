"""The sections of an answer, and the tokens with which a model goes from one to the next.

A header is a few fixed tokens, so it needs no grammar: once the model has begun one, all other tokens are banned. A
limit on thinking works in the same way, by leaving only the token that closes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Section = Literal["thinking", "preamble", "text", "calls"]


@dataclass(frozen=True, slots=True)
class Channels:
    """How a family spells them. With no headers for text, whatever is not thinking is text, and calls begin in it."""

    sign: str = "think>"  # that a template has if its model uses them
    thinking: str = "<think>"  # the header, which begins with a token of its own
    closing: str = "</think>"  # one token
    between: str = ""  # after that, and before the next header
    text: tuple[str, ...] = ()
    preamble: tuple[str, ...] = ()  # text that calls may follow
    calls: tuple[str, ...] = ()  # how their headers begin; the rest is the grammar's


@dataclass(frozen=True, slots=True)
class Header:
    tokens: tuple[int, ...]
    section: Section
    text: bytes = b""  # of one that begins a call


@dataclass(frozen=True, slots=True)
class Outline:
    """The ways through its sections that one request leaves open."""

    section: Section | None = "text"  # in which the prompt ends; None if a header must come first
    first: tuple[Header, ...] = ()  # that the answer may begin with
    later: tuple[Header, ...] = ()  # of which one follows a closing; without any, text does
    closing: int | None = None
    most_thinking: int | None = None  # tokens
    not_first: tuple[int, ...] = ()  # tokens with which it would begin to think, though it was asked not to
    width: int = 0  # of the vocabulary


class Sections:
    """One choice's place in an outline. Its tokens alone decide that, so another node can retrace it."""

    def __init__(self, outline: Outline) -> None:
        self.section, self.has_ended = outline.section, False
        self._outline, self._not_first = outline, outline.not_first
        self._headers, self._written = outline.first, 0  # those that it may be writing, and their tokens so far
        self._thought = 0

    @property
    def required(self) -> Sequence[int]:
        """The tokens of which the next must be one, if it is not free."""
        most, closing = self._outline.most_thinking, self._outline.closing
        if self.section == "thinking" and closing is not None and most is not None and self._thought >= most:
            return (closing,)
        return self.offered if self.section is None else ()

    @property
    def offered(self) -> Sequence[int]:
        """The tokens that would begin a header, or go on with one."""
        return sorted({header.tokens[self._written] for header in self._headers}) if self._headers else ()

    @property
    def banned(self) -> Sequence[range]:
        if required := self.required:
            gaps = map(range, [0, *(token + 1 for token in required)], [*required, self._outline.width])
            return [gap for gap in gaps if gap]
        return [range(token, token + 1) for token in self._not_first]

    def take(self, token: int | None) -> Header | Literal["content", "structure"]:
        """What the token is. If it completes a header or a closing after which a section begins, that header."""
        self._not_first = ()
        self._headers = tuple(each for each in self._headers if each.tokens[self._written] == token)
        if self._headers:
            self.section, self._written = None, self._written + 1
            if whole := next((each for each in self._headers if len(each.tokens) == self._written), None):
                self.section, self._headers = whole.section, ()
            return whole or "structure"
        if token is not None and token == self._outline.closing:
            if self.section == "thinking" and not self._outline.later:
                self.section = "text"
                return Header((token,), "text")
            if self.section in ("thinking", "preamble"):
                self.section, self._headers, self._written = None, self._outline.later, 0
                return "structure"
            if self._outline.later:
                self.has_ended = True
                return "structure"
        self._thought += self.section == "thinking"
        return "content"
