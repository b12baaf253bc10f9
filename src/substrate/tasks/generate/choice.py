"""One choice of one prompt: the job that goes through its prompt, and then makes a token at each step."""

import asyncio
import dataclasses
from collections.abc import Sequence as Items

from substrate.backends.contract import SampledToken, SampleRequest, Span
from substrate.core.errors import UnavailableError
from substrate.core.generation import Conversation, Delta, FinishReason, GenerateRequest, TokenScore
from substrate.engine.contract import Job
from substrate.engine.sampler import Sampler
from substrate.engine.scheduler.jobs import Demand
from substrate.engine.sequence import Sequence
from substrate.tasks.contract import Caller
from substrate.tasks.generate.drafter import Drafter, Drafting
from substrate.tasks.generate.proposers import MAX_DRAFT_TOKENS, PromptLookup, Proposer
from substrate.tasks.generate.reply import Form, PlainReply, Reply
from substrate.tasks.generate.transcript import Transcript
from substrate.tasks.generate.vocabulary import Vocabulary

# Without `max_tokens`, a budget and a key's limits must cover at least this many tokens.
SHORTEST_OPEN_ANSWER = 16


class Choice(Job):
    def __init__(
        self,
        index: int,
        request: GenerateRequest,
        sequence: Sequence,
        context: int,
        vocabulary: Vocabulary,
        form: Form | None,
        caller: Caller[Delta],
        drafter: Drafter | None = None,
    ) -> None:
        self._index, self._request, self._sequence = index, request, sequence
        self._vocabulary, self._emit, self._usage = vocabulary, caller.emit, caller.usage
        self._prompt = request.prompts[index // request.n]
        self._prompt_length = len(sequence.tokens)
        self._final_length = context if request.max_tokens is None else self._prompt_length + request.max_tokens
        self._sampler = Sampler(request.sampling, index % request.n, sequence.tokens, request.alternatives)
        self.proposer = Proposer()
        if caller.speculates and drafter:
            self.proposer = Drafting(drafter, sequence.tokens, caller.scope, self._sampler, self._final_length)
        elif caller.speculates:
            self.proposer = PromptLookup(sequence.tokens)
        self._transcript, self._reply = Transcript(request.stop), Reply(form) if form else PlainReply()
        # A control token adds no text, so a stop string that spells one has to be found as the token.
        self._ends = {*map(vocabulary.token_for, request.stop), *(() if request.ignore_eos else vocabulary.ends)}
        self._ended, self._caller, self._form = False, caller, form
        # To echo a prompt with its log-probabilities, each of its rows scores the token that follows.
        self._scoring = request.echo and request.alternatives is not None
        self._prompt_scores = [self._score(sequence.tokens[0], None)] if self._scoring else []
        self._counts_cached = index % request.n == 0
        if request.resumed:
            self._retrace(request.resumed[index])
        self._prepare(on_the_loop=False)

    @property
    def pending(self) -> asyncio.Future[None] | None:
        return self._reply.pending

    def demand(self) -> Demand | None:
        if self._ended:
            return None
        length, proposer = len(self._sequence.tokens), self.proposer
        rows = length - self._sequence.computed
        return Demand(rows, length, self._scoring, draft_chances=proposer.chances, draft=proposer.offer)

    @property
    def tokens_to_write(self) -> tuple[int, int]:
        return self.outputs

    @property
    def outputs(self) -> tuple[int, int]:
        most = max(self._final_length - self._prompt_length, 1)
        return (min(most, SHORTEST_OPEN_ANSWER) if self._request.max_tokens is None else most), most

    def use_cache(self) -> None:
        if self._sequence.computed < self._first_drawn:
            skipped = self._sequence.skip_cached(self._first_drawn)
            self._usage.cached_tokens += skipped if self._counts_cached else 0

    def cut_short(self) -> bool:
        has_enough = len(self._sequence.tokens) - self._prompt_length >= self.outputs[0]
        if has_enough and not (self._ended or self._request.must_be_whole):
            self._ended = True
            text, scores = self._transcript.add(self._reply.rest(), None, last=True)
            self._emit(Delta(self._index, text, scores, "length", is_cut=True))
        return self._ended

    def release(self) -> None:
        self._sequence.release()
        self.proposer.release()
        self._counts_cached = False  # finding its own pages again is no saving

    def span(self, rows: int) -> Span:
        self.use_cache()
        sequence = self._sequence
        start, end = sequence.computed, min(sequence.computed + rows, len(sequence.tokens))
        sequence.make_room(end - start)
        drawn = range(max(start, self._first_drawn), end)
        draws = [self._draw(position - start, position + 1) for position in drawn]
        guesses = self.proposer.draft_tokens[: rows - 1]  # it has some only when one row is left
        draws += [self._sampler.draw(row, end + row) for row in range(1, len(guesses) + 1)]
        return Span(sequence.tokens[start:end] + guesses, start, sequence.pages, draws)

    def commit(self, span: Span, picks: Items[SampledToken]) -> None:
        sequence = self._sequence
        sequence.advance(known := min(len(span.tokens), len(sequence.tokens) - span.position))
        for draw, pick in zip(span.draws, picks, strict=False):
            if draw.row >= known:
                if span.tokens[draw.row] != sequence.tokens[-1] or not self._may_draft:
                    break
                sequence.advance(1)
            if draw.given is not None:
                self._prompt_scores.append(self._score(pick.token, pick))
                continue
            if self._request.echo and len(self._sequence.tokens) == self._prompt_length:
                self._echo()
            if not self._ended:
                self._send(self._append(pick.token, pick))
                self._prepare(on_the_loop=True)
        length = len(sequence.tokens)
        if self._may_draft and sequence.computed == length - 1 >= self._prompt_length:
            self.proposer.renew(min(sequence.rows_to_spare(), self._final_length - length - 1, MAX_DRAFT_TOKENS))
        else:
            self.proposer.release()

    @property
    def _may_draft(self) -> bool:
        """A penalty or a grammar makes each draw depend on the one before."""
        return not (self._ended or self._sampler.penalises or self._reply.is_guided)

    @property
    def _first_drawn(self) -> int:
        """The first row whose logits are still needed."""
        return len(self._prompt_scores if self._scoring else self._sequence.tokens) - 1

    def _draw(self, row: int, position: int) -> SampleRequest:
        if position == len(self._sequence.tokens):
            return self._reply.shape(self._sampler.draw(row, position))
        request = self._request
        return SampleRequest(
            row, request.sampling, given=self._sequence.tokens[position], alternatives=request.alternatives
        )

    def _prepare(self, on_the_loop: bool) -> None:
        if not self._ended:
            self._reply.prepare(on_the_loop)

    def _send(self, delta: Delta) -> None:
        is_whole = delta.finish_reason in ("stop", "tool_calls")
        if is_whole and self._form and (checks := self._reply.checks(self._transcript.stopped)):
            self._form.endings.hold(delta, checks, self._caller)
        else:
            self._emit(delta)

    def _echo(self) -> None:
        text = self._prompt if isinstance(self._prompt, str) else self._vocabulary.decode(self._sequence.tokens)
        self._scoring, self._ended = False, self._request.max_tokens == 0
        # A control token is part of the echo where the caller spelled it, and not where the tokenizer added it.
        rest = memoryview(text.encode())
        for index, score in enumerate(self._prompt_scores):
            if not score.in_text and rest[: len(score.token)] == score.token:
                score = self._prompt_scores[index] = dataclasses.replace(score, in_text=True)
            rest = rest[len(score.token) * score.in_text :]
        self._emit(Delta(self._index, text, tuple(self._prompt_scores), "length" if self._ended else None))

    def _retrace(self, tokens: Items[int]) -> None:
        """Leaves it as if it had drawn them itself: with their penalties, and any part of a stop string held back."""
        if self._request.max_tokens is None and self._prompt_length + len(tokens) >= self._final_length:
            raise UnavailableError("this node's memory allows too short a context to go on with the answer")
        for token in tokens:
            self._append(token, None)

    def _append(self, token: int, pick: SampledToken | None) -> Delta:
        tokens = self._sequence.tokens
        is_new_message = isinstance(self._prompt, Conversation) and not self._prompt.continue_final_message
        opens_message = is_new_message and len(tokens) == self._prompt_length
        tokens.append(token)
        self._sampler.note(token)
        self.proposer.note(token)
        self._usage.output_tokens += 1

        reply = self._reply
        if is_end := token in (self._vocabulary.ends if reply.is_guided else self._ends):
            parts, score = reply.add(None, b""), None
        else:
            parts = reply.add(token, self._vocabulary.output(token, first=opens_message))
            score = None if self._request.alternatives is None else self._score(token, pick)
        finish: FinishReason | None = "length" if len(tokens) == self._final_length else None
        if is_end or reply.is_whole:
            finish = "tool_calls" if reply.has_calls else "stop"
        piece = parts.text + reply.rest() if finish else parts.text
        text, scores = self._transcript.add(piece, score, last=bool(finish or parts.calls))
        finish = "stop" if self._transcript.stopped else finish
        self._ended = finish is not None
        held_back = 0 if finish else self._transcript.held_back + reply.held_back
        return Delta(self._index, text, scores, finish, held_back, token, parts.reasoning, parts.calls)

    def _score(self, token: int, pick: SampledToken | None) -> TokenScore:
        spell = self._vocabulary.spell
        alternatives = tuple((spell(other), logprob) for other, logprob in pick.alternatives) if pick else ()
        in_text = not self._vocabulary.is_control(token)
        return TokenScore(spell(token), pick.logprob if pick else None, alternatives, in_text)
