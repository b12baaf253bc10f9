"""A language model in the engine. Each choice of each prompt is a job, which goes through its prompt and then makes a
token at each step."""

import asyncio
import dataclasses
import threading
from collections.abc import Awaitable, Mapping
from collections.abc import Sequence as Items

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, SampledToken, SampleRequest, Span, TokenFeed
from substrate.core.errors import UnavailableError
from substrate.core.generation import Delta, FinishReason, Sampling, TokenScore
from substrate.engine.contract import EngineModel, Job
from substrate.engine.decoder import Decoder
from substrate.engine.request import EngineRequest
from substrate.engine.sampler import Sampler
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.generate.detokenizer import Detokenizer
from substrate.tasks.generate.drafter import Drafter, Drafting
from substrate.tasks.generate.grammar.matcher import Lexicon
from substrate.tasks.generate.proposers import MAX_DRAFT_TOKENS, PromptLookup, Proposer
from substrate.tasks.generate.reply import Form, PlainReply
from substrate.tasks.generate.spelling import Spelling
from substrate.tasks.resources import in_background

# Without `max_tokens`, a budget and a key's limits must cover at least this many tokens.
SHORTEST_OPEN_ANSWER = 16
_QUICK_TOKENS = 10_000  # making the jobs of more would keep the device waiting
# Offered even past a page's end. Among dozens of streams one is always at such an end, and would stop every run.
_LEAST_REPEATS = 7


@dataclasses.dataclass(eq=False, slots=True)
class ImageTile:
    """The choices of one request share it."""

    start: int  # its positions in the prompt
    end: int
    patch_count: int
    patches: NDArray[np.uint8] | None = None  # until it is encoded
    coordinates: NDArray[np.int32] | None = None  # of those
    rows: NDArray[np.float32] | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Images:
    tiles: list[ImageTile]
    marks: Mapping[int, bytes]  # see `Marks`
    coordinates: NDArray[np.int32] | None = None  # of the prompt's rows; later ones are like its last


@dataclasses.dataclass(frozen=True, slots=True)
class Prompts:
    """A `GenerateRequest`, as tokens."""

    tokens: list[NDArray[np.int32]]
    n: int
    context: int
    max_tokens: int | None
    sampling: Sampling
    seed: str
    stop: tuple[str, ...]
    ends: set[int]  # tokens that end a choice, unless a grammar is being followed
    alternatives: int | None
    echoes: list[str]  # each prompt's text, if that is to be echoed
    opens_message: bool
    must_be_whole: bool
    resumed: tuple[tuple[int, ...], ...]
    scope: bytes
    form: Form | None
    images: Images | None
    min_tokens: int = 0


def outputs_of(prompts: Prompts, length: int) -> tuple[int, int]:
    """For a prompt of this length: the tokens that make an acceptable answer, and the most that it may have."""
    if prompts.max_tokens is not None:
        return max(prompts.max_tokens, 1), max(prompts.max_tokens, 1)
    return min(most := max(prompts.context - length, 1), max(SHORTEST_OPEN_ANSWER, prompts.min_tokens)), most


@remote
class Generator(EngineModel):
    Inputs = Prompts

    def __init__(
        self, programs: Recipe[Items[Program]], spelling: Spelling, draft: Recipe[Items[Program]] | None
    ) -> None:
        self.programs, self.spelling = programs.make(), spelling
        self.decoder = Decoder(self.programs[0])
        heads = [program for program in self.programs[1:] if program.limits.decodes]
        drafting = next(iter(draft.make() if draft else heads), None)
        self.drafter = drafting and Drafter(drafting, self.decoder.program.limits.tokens)
        self.runners = [self.decoder, self.drafter] if self.drafter else [self.decoder]
        self._lexicons: dict[object, Lexicon] = {}
        self._indexing = threading.Lock()

    def jobs(self, inputs: Prompts, request: EngineRequest) -> list["Choice"] | Awaitable[list["Choice"]]:
        def make() -> list[Choice]:
            reply = inputs.form.replies(self._lexicon_for) if inputs.form else PlainReply
            return [self.choice(index, inputs, reply(), request) for index in range(inputs.n * len(inputs.tokens))]

        size = inputs.n * sum(len(tokens) + len(inputs.sampling.logit_bias) + 100 for tokens in inputs.tokens)
        has_grammar = inputs.form and (inputs.form.answer or inputs.form.calls)
        return in_background(make) if has_grammar or inputs.resumed or size > _QUICK_TOKENS else make()

    def choice(self, index: int, prompts: Prompts, reply: PlainReply, request: EngineRequest) -> "Choice":
        return Choice(self, index, prompts, reply, request)

    def _lexicon_for(self, form: Form) -> Lexicon:
        """At the first need, since it takes nearly a kilobyte for each token. An adapter may need another."""
        with self._indexing:
            if (key := (frozenset(form.marks.items()), form.ends, form.think_tags)) not in self._lexicons:
                self._lexicons[key] = form.lexicon(self.spelling)
            return self._lexicons[key]


class Choice(Job):
    def __init__(
        self, model: Generator, index: int, prompts: Prompts, reply: PlainReply, request: EngineRequest
    ) -> None:
        tokens, marks = prompts.tokens[index // prompts.n].tolist(), prompts.images and prompts.images.marks
        self._index, self._prompts, self._reply, self._spelling = index, prompts, reply, model.spelling
        self._sequence = sequence = model.decoder.sequence(list(tokens), marks or None, prompts.scope)
        self._emit, self._usage = request.emit, request.usage
        self._prompt_length = len(tokens)
        self._final_length = prompts.context if prompts.max_tokens is None else len(tokens) + prompts.max_tokens
        self._sampler = Sampler(prompts.sampling, f"{prompts.seed} {index % prompts.n}", tokens, prompts.alternatives)
        self.proposer = Proposer()
        if request.speculates and model.drafter:
            self.proposer = model.drafter.drafting(sequence.tokens, prompts.scope, self._sampler, self._final_length)
        elif request.speculates:
            self.proposer = PromptLookup(tokens)
        self._can_repeat = model.decoder.program.can_repeat and not isinstance(self.proposer, Drafting)
        # A stop string, or the start of a tool call, makes any later step of a run useless.
        self._is_watched = bool(request.terms.streamed or prompts.stop or (prompts.form and prompts.form.calls))
        self._repeats = 0
        self._hidden: NDArray[np.float32] | None = None  # of the step that is being committed
        self._detokenizer, self._ended = Detokenizer(prompts.stop), False
        # To echo a prompt with its log-probabilities, each of its rows scores the token that follows.
        self._scoring = bool(prompts.echoes) and prompts.alternatives is not None
        self._prompt_scores = [self._score(tokens[0], None)] if self._scoring else []
        self._counts_cached = index % prompts.n == 0
        if prompts.resumed:
            self._retrace(prompts.resumed[index])
        self._prepare(on_the_loop=False)

    @property
    def pending(self) -> asyncio.Future[None] | None:
        return self._reply.pending

    def demand(self) -> Demand | None:
        if self._ended:
            return None
        length, proposer = len(self._sequence.tokens), self.proposer
        rows = length - self._sequence.computed
        return Demand(
            rows, length, self._scoring, draft_chances=proposer.chances, draft=proposer.offer, repeats=self._repeats
        )

    @property
    def outputs(self) -> tuple[int, int]:
        return outputs_of(self._prompts, self._prompt_length)

    def use_cache(self) -> None:
        if self._sequence.computed < self._first_sampled:
            skipped = self._sequence.skip_cached(self._first_sampled)
            self._usage.cached_tokens += skipped if self._counts_cached else 0

    def cut_short(self) -> bool:
        has_enough = len(self._sequence.tokens) - self._prompt_length >= self.outputs[0]
        if has_enough and not (self._ended or self._prompts.must_be_whole):
            self._ended = True
            text, scores = self._detokenizer.add(self._reply.rest(), None, last=True)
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
        positions = range(max(start, self._first_sampled), end)
        requests = [self._sample_request(position - start, position + 1) for position in positions]
        drafted = self.proposer.draft_tokens[: rows - 1]  # it has some only when one row is left
        requests += [self._sampler.request(row, end + row) for row in range(1, len(drafted) + 1)]
        recurrence = sequence.recurrence(end - start)
        return Span(sequence.tokens[start:end] + drafted, start, sequence.pages, requests, recurrence=recurrence)

    def commit_hidden(self, span: Span, hidden: NDArray[np.float32]) -> None:
        self._hidden = hidden

    def commit(self, span: Span, sampled: Items[SampledToken]) -> None:
        sequence = self._sequence
        sequence.advance(known := min(len(span.tokens), len(sequence.tokens) - span.position))
        for request, each in zip(span.requests, sampled, strict=False):
            if request.row >= known:
                if span.tokens[request.row] != sequence.tokens[-1] or not self._may_draft:
                    break
                sequence.advance(1)
            if request.given is not None:
                self._prompt_scores.append(self._score(each.token, each))
                continue
            if self._prompts.echoes and len(self._sequence.tokens) == self._prompt_length:
                self._echo()
            if not self._ended:
                self._send(self._append(each.token, each))
                self._prepare(on_the_loop=True)
        if self._hidden is not None:
            self.proposer.take_hidden(span.position, self._hidden[: max(sequence.computed - span.position, 0)])
            self._hidden = None
        self._look_ahead()

    def feed(self, repeats: int) -> TokenFeed:
        self._sequence.make_room(1 + repeats)
        tokens, match = self._sequence.tokens, self.proposer.match
        uniforms = [self._sampler.uniform(len(tokens) + 1 + repeat) for repeat in range(repeats)]
        return TokenFeed(uniforms, self._prompts.ends, tokens if match else (), match, self._is_watched)

    def follow(self, sampled: Items[SampledToken]) -> bool:
        for each in sampled:
            if self._may_draft:
                self._sequence.advance(1)
                self._send(self._append(each.token, each))
                self._prepare(on_the_loop=True)
        self._look_ahead()
        return self._may_draft

    def _look_ahead(self) -> None:
        """Works out how many rows could follow its next one without Python, as drafts or as repeats."""
        sequence, length = self._sequence, len(self._sequence.tokens)
        if self._may_draft and sequence.computed == length - 1 >= self._prompt_length:
            left = self._final_length - length - 1
            self._repeats = min(sequence.rows_to_spare(_LEAST_REPEATS), left) if self._can_repeat else 0
            self.proposer.renew(min(sequence.rows_to_spare(), left, MAX_DRAFT_TOKENS), self._can_repeat)
        else:
            self._repeats = 0
            self.proposer.release()

    @property
    def _may_draft(self) -> bool:
        """Or repeat. A penalty, a grammar or `min_tokens` makes each sample request depend on the tokens before."""
        return not (self._ended or self._sampler.penalises or self._reply.is_guided or self._is_too_short)

    @property
    def _is_too_short(self) -> bool:
        return len(self._sequence.tokens) - self._prompt_length < self._prompts.min_tokens

    @property
    def _first_sampled(self) -> int:
        """The first row whose logits are still needed."""
        return len(self._prompt_scores if self._scoring else self._sequence.tokens) - 1

    def _sample_request(self, row: int, position: int) -> SampleRequest:
        if position == len(self._sequence.tokens):
            request = self._reply.shape(self._sampler.request(row, position))
            if self._is_too_short and not self._reply.is_guided:
                ends = (range(end, end + 1) for end in self._prompts.ends if 0 <= end < self._spelling.size)
                return dataclasses.replace(request, banned=[*request.banned, *ends])
            return request
        prompts = self._prompts
        return SampleRequest(
            row, prompts.sampling, given=self._sequence.tokens[position], alternatives=prompts.alternatives
        )

    def _prepare(self, on_the_loop: bool) -> None:
        if not self._ended:
            self._reply.prepare(on_the_loop)

    def _send(self, delta: Delta) -> None:
        if delta.finish_reason in ("stop", "tool_calls"):
            self._reply.check_whole(self._detokenizer.stopped)
        self._emit(delta)

    def _echo(self) -> None:
        text = self._prompts.echoes[self._index // self._prompts.n]
        self._scoring, self._ended = False, self._prompts.max_tokens == 0
        # A control token is part of the echo where the caller spelled it, and not where the tokenizer added it.
        rest = memoryview(text.encode())
        for index, score in enumerate(self._prompt_scores):
            if not score.in_text and rest[: len(score.token)] == score.token:
                score = self._prompt_scores[index] = dataclasses.replace(score, in_text=True)
            rest = rest[len(score.token) * score.in_text :]
        self._emit(Delta(self._index, text, tuple(self._prompt_scores), "length" if self._ended else None))

    def _retrace(self, tokens: Items[int]) -> None:
        """Leaves it as if it had sampled them itself: with their penalties, and any part of a stop string held back."""
        if self._prompts.max_tokens is None and self._prompt_length + len(tokens) >= self._final_length:
            raise UnavailableError("this node's memory allows too short a context to go on with the answer")
        is_checked = self._prompts.form and self._prompts.form.checked_schemas
        for token in tokens:
            delta = self._append(token, None)
            if is_checked:  # in the front end, which needs the whole answer for that
                self._emit(delta)

    def _append(self, token: int, sampled: SampledToken | None) -> Delta:
        tokens = self._sequence.tokens
        opens_message = self._prompts.opens_message and len(tokens) == self._prompt_length
        may_stop = not self._is_too_short
        tokens.append(token)
        self._sampler.note(token)
        self.proposer.note(token)
        self._usage.output_tokens += 1

        reply = self._reply
        if is_end := token in (
            self._prompts.form.ends if self._prompts.form and reply.is_guided else self._prompts.ends
        ):
            parts, score = reply.add(None, b""), None
        else:
            parts = reply.add(token, self._spelling.output(token, first=opens_message))
            score = None if self._prompts.alternatives is None else self._score(token, sampled)
        finish: FinishReason | None = "length" if len(tokens) == self._final_length else None
        if is_end or reply.is_whole:
            finish = "tool_calls" if reply.has_calls else "stop"
        piece = parts.text + reply.rest() if finish else parts.text
        text, scores = self._detokenizer.add(piece, score, last=bool(finish or parts.calls), may_stop=may_stop)
        finish = "stop" if self._detokenizer.stopped else finish
        self._ended = finish is not None
        held_back = 0 if finish else self._detokenizer.held_back + reply.held_back
        spelled = self._spelling.spell(token).decode(errors="replace") if is_end else None
        stop = self._detokenizer.stop or (spelled if spelled in self._prompts.stop else None)
        return Delta(self._index, text, scores, finish, held_back, token, parts.reasoning, parts.calls, stop=stop)

    def _score(self, token: int, sampled: SampledToken | None) -> TokenScore:
        spell = self._spelling.spell
        alternatives = tuple((spell(other), logprob) for other, logprob in sampled.alternatives) if sampled else ()
        in_text = token not in self._spelling.controls
        return TokenScore(spell(token), sampled.logprob if sampled else None, alternatives, in_text)
