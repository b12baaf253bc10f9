"""What an engine is to a device, this is to an upstream: it admits requests, runs them and keeps deadlines."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from substrate.backends.upstream import wire
from substrate.backends.upstream.client import Upstream
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError, mismatch
from substrate.core.faults import error_for_fault, without_frames
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message, Sampling, join_deltas
from substrate.core.requests import Kind
from substrate.core.shares import Allotments
from substrate.engine.scheduler.jobs import Promise
from substrate.engine.scheduler.latency import LONG_PROMPT
from substrate.engine.scheduler.remote import Flight, Remote
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.tasks.generate.grammar.checks import check_unguided
from substrate.tasks.generate.grammar.grammars import fits
from substrate.tasks.generate.job import SHORTEST_OPEN_ANSWER
from substrate.tasks.resources import in_background

_PROBE_EVERY_MS = 1000  # at most
_PROBE_PATIENCE_S = 10
_LONGEST_OPEN_ANSWER = 4096  # a guess, for spending caps


@dataclass(eq=False)
class _Relayed:
    request: GenerateRequest
    call: Call[Delta]
    flight: Flight
    accepted_ms: float
    pieces: Counter[int] = field(default_factory=Counter)  # by choice; one is taken for a token until it says
    finished: set[int] = field(default_factory=set)
    said: list[Delta] = field(default_factory=list)  # of an answer that is to be checked
    task: asyncio.Task[None] | None = None
    deadline: asyncio.TimerHandle | None = None


class Relay:
    kind: Kind = "generate"
    context = 0  # the upstream refuses what is too long

    def __init__(self, upstream: Upstream, version: str, allotments: Allotments) -> None:
        self.version, self._upstream, self._remote = version, upstream, Remote(allotments)
        self._by_call: dict[Call[Delta], _Relayed] = {}
        self._by_flight: dict[Flight, _Relayed] = {}
        self.error: str | None = None
        self._chats = True  # or it has no chat template
        self._probing: asyncio.Task[None] | None = None
        self._probed_ms = 0.0

    async def warm(self, patience_s: float | None) -> None:
        """Measures a short prompt, a long one and several at once. The first answer may be cold, and is left out."""
        try:
            await self._measure(teaches=False, patience_s=patience_s)
        except RequestError:
            self._chats = False
            await self._measure(teaches=False, patience_s=patience_s)
        await self._measure()
        with contextlib.suppress(SubstrateError):  # its context may be tiny, or its queue short
            await self._measure(words=LONG_PROMPT)
        await asyncio.gather(*(self._measure() for _ in range(4)), return_exceptions=True)

    async def submit(self, call: Call[Any], request: GenerateRequest) -> None:
        choices, given = len(request.prompts) * request.n, request.max_tokens
        needed, most = (SHORTEST_OPEN_ANSWER, _LONGEST_OPEN_ANSWER) if given is None else (given, given)
        call.hold_tokens(choices * needed, choices * most, wire.estimate_tokens(request))
        call.on_leaving.append(lambda: self.cancel(call))
        self._admit(request, call)

    def _admit(self, request: GenerateRequest, call: Call[Delta], teaches: bool = True) -> None:
        """Accepts the request, or raises why not."""
        budget, now, promise = call.budget, now_ms(), None
        due_ms = promises.last_moment_ms(call)
        if budget.promised:
            outputs = 1 if budget.streamed else request.max_tokens or max(call.expected_outputs, SHORTEST_OPEN_ANSWER)
            promise = Promise(call.arrived_ms, due_ms, outputs, 0, budget.token_budget_ms)
        choices, prompt_tokens = len(request.prompts) * request.n, wire.estimate_tokens(request)
        flight = Flight(choices, prompt_tokens, promise, call.key.tenant, teaches=teaches)
        verdict = self._remote.admit(now, flight)
        call.predicted_ms = verdict.predicted_ms
        if verdict.refusal:
            if self._remote.idle and not self._probing and now - self._probed_ms > _PROBE_EVERY_MS:
                self._probed_ms, self._probing = now, asyncio.create_task(self._probe())
            raise promises.refusal(verdict, call)
        self._by_call[call] = self._by_flight[flight] = relayed = _Relayed(request, call, flight, now)
        if due_ms is not None:
            relayed.deadline = asyncio.get_running_loop().call_later((due_ms - now) / 1000, self._expire, relayed)
        self._send([flight] if promise else self._remote.take_sendable(now))

    def cancel(self, call: Call[Delta], error: SubstrateError | None = None) -> None:
        call.end(error)
        if not (relayed := self._by_call.pop(call, None)):
            return
        del self._by_flight[relayed.flight]
        for pending in (relayed.task, relayed.deadline):
            if pending:
                pending.cancel()
        self._remote.end(now := now_ms(), relayed.flight)
        self._send(self._remote.take_sendable(now))

    def _send(self, flights: Sequence[Flight]) -> None:
        for relayed in map(self._by_flight.__getitem__, flights):
            relayed.call.has_begun, relayed.call.usage.input_tokens = True, relayed.flight.prompt_tokens
            relayed.task = asyncio.create_task(self._run(relayed))

    async def _run(self, relayed: _Relayed) -> None:
        call, since_ms = relayed.call, now_ms()
        call.queue_ms = since_ms - relayed.accepted_ms
        error: SubstrateError | None = None
        try:
            async with contextlib.aclosing(self._upstream.generate(relayed.request, call.key.tenant)) as events:
                async for deltas, counts in events:
                    call.compute_ms = call.device_ms = now_ms() - since_ms
                    await _check_endings(relayed, deltas)
                    self._take(relayed, deltas, counts)
                    if call.backlogged:
                        relayed.flight.teaches, caught_up = False, asyncio.Event()
                        call.on_caught_up = caught_up.set
                        await caught_up.wait()
            if len(relayed.finished) < relayed.flight.choices:
                error = wire.failure("broke off its answer")
        except SubstrateError as failure:
            error = None if len(relayed.finished) == relayed.flight.choices else without_frames(failure)
        except Exception as fault:
            error = error_for_fault("a request to an upstream failed", fault)
        relayed.task = None
        self.error = error.message if error and error.code == "upstream_failed" else None
        self.cancel(call, error)

    def _take(self, relayed: _Relayed, deltas: Sequence[Delta], counts: wire.Counts | None) -> None:
        call, flight, usage = relayed.call, relayed.flight, relayed.call.usage
        for delta in deltas:
            if not 0 <= delta.choice < flight.choices:
                raise wire.failure("sent a choice that nobody asked for")
            relayed.pieces[delta.choice] += bool(delta.text or delta.scores or delta.calls or not delta.finish_reason)
            relayed.finished.update([delta.choice] if delta.finish_reason else [])
            usage.output_tokens = max(usage.output_tokens, relayed.pieces.total())
            call.emit(delta)
        if counts:
            details = counts.prompt_tokens_details
            usage.input_tokens = _credible(counts.prompt_tokens) or usage.input_tokens
            usage.output_tokens = _credible(counts.completion_tokens) or usage.output_tokens
            usage.cached_tokens = _credible(details.cached_tokens if details else 0)
        if deltas or flight.first_ms:
            is_first = flight.first_ms is None
            self._remote.note_outputs(now := now_ms(), flight, max(usage.output_tokens / flight.choices, 1))
            self._send(self._remote.take_sendable(now) if is_first else ())

    def _expire(self, relayed: _Relayed) -> None:
        """A stream that has begun is never dropped, and text without `max_tokens` is sent as far as it has come."""
        call, unfinished = relayed.call, sorted(set(range(relayed.flight.choices)) - relayed.finished)
        if call.budget.streamed and call.first_token_ms:
            return
        if any(relayed.request.must_be_whole or relayed.pieces[x] < SHORTEST_OPEN_ANSWER for x in unfinished):
            self.cancel(call, promises.missed(call.budget))
            return
        for choice in unfinished:
            call.emit(Delta(choice, "", (), "length", is_cut=True))
        self.cancel(call)

    async def _probe(self) -> None:
        """Or an upstream that has recovered would be refused for ever."""
        with contextlib.suppress(SubstrateError):
            for words in (0, LONG_PROMPT):
                await self._measure(words, patience_s=_PROBE_PATIENCE_S)
        self._probing = None

    async def _measure(self, words: int = 0, teaches: bool = True, patience_s: float | None = None) -> None:
        text = f"{secrets.token_hex(2)} {'the ' * words}Count from 1 to 50: 1, 2, 3,"  # which no cache has
        prompt = Conversation((Message("user", text),)) if self._chats else text
        request = GenerateRequest("", (prompt,), Sampling(temperature=0), max_tokens=SHORTEST_OPEN_ANSWER)
        self._admit(request, call := Call[Delta](), teaches)
        try:
            async with asyncio.timeout(patience_s):
                async for _ in call:
                    pass
        except TimeoutError:
            raise wire.failure(f"has not answered for {patience_s:g} s") from None
        finally:
            self.cancel(call)


async def _check_endings(relayed: _Relayed, deltas: Sequence[Delta]) -> None:
    """An upstream may pass over a schema or a required call, so a choice's end waits until it is seen to fit."""
    request = relayed.request
    if not (request.is_shaped or request.tool_choice.names):
        return
    relayed.said += deltas
    ended = {delta.choice for delta in deltas if delta.finish_reason in ("stop", "tool_calls")}
    for whole in join_deltas(delta for delta in relayed.said if delta.choice in ended) if ended else ():
        await in_background(_check_whole, request, whole)


def _check_whole(request: GenerateRequest, whole: Delta) -> None:
    tools = first.tools if isinstance(first := request.prompts[0], Conversation) else ()
    strict = {tool.name: tool.parameters for tool in tools if tool.strict}
    if request.tool_choice.required and not whole.calls:
        raise mismatch("the upstream's answer", "it has no call, though one was required")
    if request.schema and not whole.calls:
        check_unguided("the upstream's answer", request.schema, whole.text)
    if request.constraint and not request.echo and not fits(request.constraint, whole.text):
        raise mismatch("the upstream's answer", f"it does not keep to {request.constraint.param}")
    for call in whole.calls:
        if call.name not in request.tool_choice.names:
            raise mismatch("the upstream's call", "it is of a tool that was not offered")
        if schema := strict.get(call.name):
            check_unguided(f"the upstream's call of {call.name}", schema, call.arguments)


def _credible(tokens: int | None) -> int:
    return tokens if tokens and 0 < tokens < 2**31 else 0
