"""A smaller model with the same vocabulary, or a model's own head, which drafts a choice's next tokens step by step.

It has a cache of its own. Only true tokens advance a sequence there: a draft's row is written past its end,
and is written again once the token is known.
"""

import math
from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, SampledToken, Span
from substrate.core.errors import SetupError, SubstrateError
from substrate.engine.contract import Job
from substrate.engine.decoder import Decoder, DecoderBatch, DecoderJob
from substrate.engine.sampler import Sampler
from substrate.engine.scheduler.jobs import Demand, Draft
from substrate.tasks.generate.proposers import Odds, PromptLookup, Proposer

# How often a draft is right, by the fifth that the draft model's own probability for it lies in; and then in all.
_DRAFT_ODDS = 0.25, 0.45, 0.6, 0.75, 0.95, 0.7
_IN_ALL = len(_DRAFT_ODDS) - 1
_SURE_LOOKUP = 0.6  # which is free, and so goes before a draft
_LEAST_HORIZON = 64
_HIDDEN_ROWS = 256  # the latest, that wait for a head to read them; each is tens of kilobytes


class Drafter(Decoder):
    def __init__(self, program: Program, tokens: int) -> None:
        """`tokens` is how many the larger model can look up."""
        super().__init__(program)
        self.tokens = tokens
        self._claims: dict[Drafting, int] = {}

    def drafting(self, tokens: list[int], scope: bytes, sampler: Sampler, final_length: int) -> "Drafting":
        return (HeadDrafting if self.program.limits.needs_features else Drafting)(
            self, tokens, scope, sampler, final_length
        )

    def claim(self, drafting: "Drafting", length: int) -> bool:
        """The scheduler holds no pages here, so whoever comes first has them."""
        self._claims.pop(drafting, None)
        pages = self.queue.pages_for(length)
        longest = min(self.context, self.program.limits.longrope_threshold or self.context)
        if fits := 0 < length < longest and pages + sum(self._claims.values()) <= self.program.cache_pages:
            self._claims[drafting] = pages
        return fits

    def batch(self, turns: Items[tuple[Any, int]]) -> DecoderBatch:
        """Of choices, for each of which its proposer runs; or of probes."""
        batch = super().batch([(getattr(job, "proposer", job), rows) for job, rows in turns])
        return _DraftBatch(batch.step, batch.spans)


@dataclass(frozen=True, slots=True)
class _DraftBatch(DecoderBatch):
    def commit(self) -> dict[Job, SubstrateError]:
        """A failed draft costs a choice only its drafts. A failed probe stops the load."""
        failures: dict[Job, SubstrateError] = {}
        for job, error in DecoderBatch.commit(self).items():
            if isinstance(job, Drafting):
                job.give_up()
            else:
                failures[job] = SetupError(f"the draft: {error.message}", param="draft")
        return failures


class Drafting(Proposer, DecoderJob):
    """One choice's side of it."""

    def __init__(self, drafter: Drafter, tokens: list[int], scope: bytes, sampler: Sampler, final_length: int) -> None:
        """`tokens` is the choice's own list, which grows."""
        super().__init__()
        self._drafter, self._sampler, self._lookup = drafter, sampler, PromptLookup(tokens)
        self._tokens, self._sequence = tokens, drafter.sequence(tokens, scope=scope)
        self._first_length, self._final_length, self._most = len(tokens), final_length, 0
        self._kinds: list[int] = []  # of each token that the draft model made
        self._odds, self._has_failed = Odds(_DRAFT_ODDS), False

    @property
    def offer(self) -> Draft | None:
        if len(self.draft_tokens) >= self._most:
            return None
        chance = self._odds.of(_IN_ALL) * (self.chances[-1] if self.chances else 1)
        length = len(self._tokens)  # an answer is taken to go on for about as long again
        horizon = min(max(length - self._first_length, _LEAST_HORIZON), self._final_length - length)
        return Draft(self._drafter.queue, self.demand(), chance, horizon)

    def note(self, token: int) -> None:
        self._lookup.note(token)
        if self._kinds:
            hit = self.draft_tokens[-len(self._kinds)] == token
            for kind in self._kinds.pop(0), _IN_ALL:
                self._odds.learn(kind, hit)
            self._kinds = self._kinds if hit else []

    def renew(self, most: int, could_repeat: bool = False) -> None:
        sequence, lookup = self._sequence, self._lookup
        lookup.renew(most)
        self._most, self._kinds = 0, []
        if self._has_failed or not self._drafter.claim(self, len(sequence.tokens) + most):
            sequence.release()
        elif not lookup.chances or lookup.chances[0] < _SURE_LOOKUP:
            self.draft_tokens, self.chances, self._most = [], (), most
            if not sequence.computed:
                sequence.skip_cached(len(sequence.tokens) - 1)
            return
        self.draft_tokens, self.chances = lookup.draft_tokens, lookup.chances

    def release(self) -> None:
        self.draft_tokens, self.chances, self._kinds, self._most = [], (), [], 0
        self._sequence.release()
        self._drafter.claim(self, 0)

    def give_up(self) -> None:
        self._has_failed = True
        self.release()

    def demand(self) -> Demand:
        """A recurrent state stays before the draft tokens, so it goes through them all again."""
        length, drafted = len(self._sequence.tokens), len(self.draft_tokens)
        rows = drafted if self._drafter.program.limits.state_pages else min(drafted, 1)
        return Demand(rows or length - self._sequence.computed, length + drafted)

    def span(self, rows: int) -> Span:
        sequence, demand, drafted = self._sequence, self.demand(), len(self.draft_tokens)
        start = demand.length - demand.rows
        tokens = (self.draft_tokens[-demand.rows :] if drafted else sequence.tokens[start : start + rows])[:rows]
        sequence.make_room(drafted or len(tokens))
        # With the model's own random number, the two agree more often than by chance.
        request = replace(
            self._sampler.request(len(tokens) - 1, len(self._tokens) + drafted), biases=(), alternatives=0
        )
        known = self._drafter.program.limits.tokens  # two models may pad one vocabulary differently
        span = Span(
            [token % known for token in tokens], start, sequence.pages, [request] * (len(tokens) == demand.rows)
        )
        return replace(span, recurrence=sequence.recurrence(0 if drafted else len(tokens)))

    def commit(self, span: Span, sampled: Items[SampledToken]) -> None:
        if not self.draft_tokens:
            self._sequence.advance(len(span.tokens), publish=span.features is None)
        for each in sampled:
            self._kinds.append(kind := min(int(math.exp(each.logprob) * _IN_ALL), _IN_ALL - 1))
            self.draft_tokens.append(each.token % self._drafter.tokens)
            self.chances += (self._odds.of(kind) * (self.chances[-1] if self.chances else 1),)


class HeadDrafting(Drafting):
    """Each row of a head's sequence is one of the model's hidden rows, with the token that followed it. It has only
    those that this choice computed, so it may begin in the middle. A draft token takes the head's own hidden row."""

    def __init__(self, drafter: Drafter, tokens: list[int], scope: bytes, sampler: Sampler, final_length: int) -> None:
        super().__init__(drafter, tokens, scope, sampler, final_length)
        self._sequence = drafter.sequence([])
        self._waiting = deque[tuple[int, NDArray[np.float32]]](maxlen=_HIDDEN_ROWS)
        self._end, self._last = 0, np.zeros((0, 0), np.float32)

    def take_hidden(self, position: int, rows: NDArray[np.float32]) -> None:
        if position != self._end:
            self._waiting.clear()
        own = map(np.copy, rows)  # a view would keep the whole step's rows
        self._waiting.extend(zip(self._tokens[position + 1 : position + 1 + len(rows)], own, strict=False))
        self._end = position + len(rows)

    def renew(self, most: int, could_repeat: bool = False) -> None:
        self._sequence.tokens[self._sequence.computed :] = [token for token, _ in self._waiting]
        super().renew(most if self._waiting else 0)

    def span(self, rows: int) -> Span:
        span, waiting = super().span(rows), [row for _, row in self._waiting]
        return replace(span, features=self._last if self.draft_tokens else np.stack(waiting[: len(span.tokens)]))

    def commit_hidden(self, span: Span, hidden: NDArray[np.float32]) -> None:
        self._last = hidden[-1:].copy()
        for _ in range(0 if self.draft_tokens else len(span.tokens)):
            self._waiting.popleft()
