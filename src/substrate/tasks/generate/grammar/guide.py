"""One choice's way through its grammars, and the mask for its next sample request.

A mask usually takes some tens of microseconds, and is made on the event loop between two steps, so that its choice
stays in the batch. A schema can make it take a thousand times that. So each tenant has an allowance of the loop's time,
and past that its masks are made in a thread, while their choices sit out.
"""

import asyncio
import contextvars
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from substrate.core.clock import now_ms
from substrate.core.errors import RequestError
from substrate.core.shares import SHARE
from substrate.tasks.generate.grammar.matcher import Lexicon, Mask, Matcher
from substrate.tasks.generate.grammar.names import NameTracker
from substrate.tasks.generate.grammar.notation import JSON, Notation
from substrate.tasks.resources import in_background

LOOP_PART = 0.2
_BURST_MS = 6.0
_paid_off_ms = defaultdict[str, float](float)  # by tenant: when the time that it has had is made up for


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str  # as llguidance takes it
    # What must fit its schema, by a strict tool's name or by "" for an answer. With it is the schema to check it
    # against at its end, or None if the grammar enforces it all.
    strict: Mapping[str, str | None]
    echoes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by tool: see `Dialect.echoes`
    spare: str | None = None  # asks the other tools only for their required arguments, in case the first gives up
    # By which calls are read: see `Dialect.head_pattern`, and for each tool `argument_types`.
    head_pattern: str = ""
    notation: Notation = JSON
    types: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    param: str = "response_format"  # that it was made from

    def compile(self, lexicon: Lexicon) -> Matcher:
        for text in filter(None, (self.text, self.spare)):
            if not (fault := (matcher := lexicon.compile(text)).fault):
                return matcher
        message = f"the schema cannot be enforced with this model's tokens: {fault}"
        raise RequestError(message, code="invalid_schema", param=self.param)


class Guide:
    """Where the model may either answer or call, both grammars are live until a token tells them apart."""

    def __init__(
        self, answer: Matcher | None, calls: Matcher | None, spare: str | None, must_call: bool, param: str = ""
    ) -> None:
        """`param` is the answer's."""
        self._param = param
        self.mask: Mask | None = None
        self.pending: asyncio.Future[None] | None = None
        self.names, self._context = NameTracker(), contextvars.copy_context()
        self._calls, self._spare = calls and calls.copy(), spare
        self._taken: list[int] = []
        self._live = [answer.copy()] if answer and not must_call else []
        self._live += [self._calls] if self._calls and (answer or must_call) else []

    @property
    def is_live(self) -> bool:
        return bool(self._live)

    @property
    def has_ended(self) -> bool:
        return self.is_live and all(each.has_ended for each in self._live) and not self._needs_spare

    def take(self, token: int | None, piece: bytes) -> None:
        """None is the answer's end. `piece` is the token's text, if that is JSON."""
        if token is not None and self._live:
            if self._live[1:]:
                self._live = [each for each in self._live if each.allows(token)] or self._live
            for matcher in self._live:
                matcher.take(token)
            self._taken.append(token)
            self.names.read(piece)
        if (error := next(filter(None, (each.error for each in self._live)), None)) and not self._needs_spare:
            message = f"the schema is too complex to follow, or nothing fits it: {error[:200]}"
            raise RequestError(
                message, code="invalid_schema", param="tools" if self._calls and self._calls.error else self._param
            )

    def open_calls(self, text: bytes) -> bool:
        """The model has written what begins a call. False if that cannot be one."""
        if not self._live and self._calls and self._calls.allows(*(tokens := self._calls.lexicon.tokenize(text))):
            self._calls.take(*tokens)
            self._taken += tokens
            self.names.read(text)
        elif not self._calls or self._calls not in self._live:
            return False
        self._live = [self._calls]
        return True

    def choose(self, opening: bytes | None) -> None:
        """A header, which no grammar has read, tells that calls follow and how they begin, or with None the answer."""
        self._live = [] if opening else [each for each in self._live if each is not self._calls]
        if opening:
            self.open_calls(opening)

    def prepare(self) -> None:
        self._make_mask()
        if self._spare and self._calls and self._needs_spare:
            spare, self._spare = self._calls.lexicon.compile(self._spare), None
            if not spare.fault:  # or the next token raises the first error
                self._calls = spare
                self._calls.take(*self._taken)
                self._live = [self._calls]
                self._make_mask()

    def prepare_soon(self) -> None:
        """On the event loop. Until `pending` is None again, nothing else may be called."""
        tenant, started_ms = self._context.run(SHARE.get), now_ms()
        if has_time := _paid_off_ms[tenant] <= started_ms + _BURST_MS / LOOP_PART:
            self._make_mask()
            _paid_off_ms[tenant] = max(_paid_off_ms[tenant], started_ms) + (now_ms() - started_ms) / LOOP_PART
        if not has_time or self._needs_spare:
            self.pending = asyncio.create_task(self._prepare_aside(), context=self._context)

    @property
    def _needs_spare(self) -> bool:
        return bool(self._spare and self._calls and self._live == [self._calls] and self._calls.error)

    def _make_mask(self) -> None:
        mask = functools.reduce(np.bitwise_or, [each.mask() for each in self._live])
        self.mask = self.names.without_repeats(mask, self._live[0].lexicon.closers)

    async def _prepare_aside(self) -> None:
        try:
            await in_background(self.prepare)
        finally:
            self.pending = None
