"""One request's way through other nodes, at the node that it entered: past refusals and losses, within its budget."""

import asyncio
import dataclasses
import math
import secrets
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import SUPERSEDED, BudgetError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, without_frames
from substrate.core.generation import GenerateRequest
from substrate.core.requests import Request
from substrate.core.speaking import Spoken
from substrate.core.versions import are_one_model
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.grid.peers.calls import LostError, Replies
from substrate.grid.peers.member import Member
from substrate.grid.peers.messages import Accepted, Output, Work

_PASSING = {"shutting_down", "model_loading", "model_not_found", "model_unavailable", "unavailable", LostError.code}
ELSEWHERE = {"budget_unmeetable", "overloaded", *_PASSING}  # errors after which another node is worth a try
_MAX_LOSSES = 4  # or a request that kills its node would go on to kill them all
REPAIR_MS = 60_000  # a request without a deadline waits so long for its model to be served again
_FINDING = "the way to a node that holds the model"
_WAY_MS = 1.0  # beside the wire's own time


class Forwarding:
    def __init__(
        self,
        call: Call[Any],
        request: Request[Any],
        route: Callable[[], Iterator[Member]],
        is_coming: Callable[[], bool],
        note_accepted: Callable[[Member], None],
    ) -> None:
        self._call, self._budget = call, call.budget
        self._route, self._is_coming, self._note_accepted = route, is_coming, note_accepted
        if isinstance(request, GenerateRequest) and self._budget.streamed and request.sampling.seed is None:
            sampling = dataclasses.replace(request.sampling, seed=secrets.randbits(31))
            request = dataclasses.replace(request, sampling=sampling)  # so that any node would draw the same
        self._request, self._deadline = request, asyncio.timeout(None)
        self._accepted = self._lightened = False
        self._sent: dict[int, list[tuple[str, int | None]]] = defaultdict(list)  # by choice: each text and token

    async def run(self, nodes: Iterator[Member], refusal: SubstrateError | None) -> None:
        call, error = self._call, None
        call.expected_outputs = 0  # the other node makes its own forecast, and cuts the answer before this deadline
        try:
            async with self._deadline:
                if due_ms := promises.last_moment_ms(call):
                    self._deadline.reschedule(asyncio.get_running_loop().time() + (due_ms - now_ms()) / 1000)
                error = await self._travel(nodes, refusal)
        except asyncio.CancelledError:  # its caller has left; the task would keep this error, and so the prompt
            return
        except TimeoutError:
            error = promises.missed(self._budget) if self._accepted else promises.spent(_FINDING, self._budget)
        except SubstrateError as final:
            error = without_frames(final)
        except Exception as fault:
            error = error_for_fault("a request could not be passed on", fault)
        if error and error.code == "budget_unmeetable" and self._accepted and self._budget.budget_ms:
            error = promises.missed(self._budget)  # the node that had promised it was lost
        if error and error.code == SUPERSEDED:  # which it can be only before its first step
            call.has_begun = False
        if isinstance(error, BudgetError) and error.predicted_ms:
            call.predicted_ms = error.predicted_ms
        call.end(error)

    async def _travel(self, nodes: Iterator[Member], refusal: SubstrateError | None) -> SubstrateError | None:
        losses, waiting_since_ms = 0, now_ms()
        while True:
            for member in nodes:
                try:
                    await self._send_to(member)
                    return None
                except LostError:
                    if (losses := losses + 1) >= _MAX_LOSSES:
                        raise
                    waiting_since_ms = now_ms()
                    break
                except SubstrateError as error:
                    if error.code not in ELSEWHERE:
                        raise
                    refusal = min(filter(None, (refusal, without_frames(error))), key=_hopelessness)
            else:
                if self._sent and refusal and refusal.code == "budget_unmeetable":
                    self._budget = Budget(streamed=True)  # a stream that has begun is never dropped
                elif not self._may_wait(refusal, waiting_since_ms):
                    return refusal if refusal and refusal.code not in _PASSING else self._no_node()
                await asyncio.sleep(0.1)
            nodes, refusal = self._route(), None

    def _may_wait(self, refusal: SubstrateError | None, since_ms: float) -> bool:
        if self._sent:
            return now_ms() - since_ms < REPAIR_MS
        if self._budget.budget_ms or (refusal and refusal.code not in _PASSING):
            return False
        return now_ms() - since_ms < REPAIR_MS and bool(refusal or self._is_coming())

    def _no_node(self) -> SubstrateError:
        message = f"no node that this tenant may use serves model {self._request.model!r} just now"
        return UnavailableError(message, code="model_unavailable")

    async def _send_to(self, member: Member) -> None:
        key, call, budget, repeats = self._call.key, self._call, self._budget, self._repeats()
        spent_ms = now_ms() - call.arrived_ms + member.round_trip_ms + _WAY_MS
        if self._sent:
            budget, spent_ms = Budget(None, budget.token_budget_ms, streamed=True), 0
        elif budget.budget_ms and spent_ms >= budget.budget_ms:
            raise promises.spent(_FINDING, budget)
        member.requests += 1
        with member.call(Work(key.tenant, key.role, self._to_send(bool(repeats)), budget, spent_ms)) as replies:
            self._note(member, await replies.next())
            while not replies.ended:
                self._take(await replies.next(), repeats)
                if call.backlogged and not replies.ended:
                    await self._wait_for_reader(replies)

    def _repeats(self) -> dict[int, deque[str]]:
        """What another node will say again, if it cannot simply go on from the tokens that were sent."""
        request = self._request
        plain = isinstance(request, GenerateRequest) and not request.echo and request.alternatives is None
        if plain and all(token is not None for sent in self._sent.values() for _, token in sent):
            return {}
        return {choice: deque(text for text, _ in sent) for choice, sent in self._sent.items()}

    def _to_send(self, from_the_start: bool) -> Request[Any]:
        request = self._request
        if not (self._sent and isinstance(request, GenerateRequest)):
            return request
        request = (self._lightened and request.lighter()) or request
        choices = () if from_the_start else range(len(request.prompts) * request.n)
        return dataclasses.replace(request, resumed=tuple(tuple(x or 0 for _, x in self._sent[n]) for n in choices))

    def _note(self, member: Member, accepted: Accepted) -> None:
        call = self._call
        if not self._sent:
            call.hold_tokens(*accepted.held)
            call.version, self._lightened = accepted.version, accepted.lightened
            call.predicted_ms, call.estimate = accepted.predicted_ms, accepted.estimate
            call.usage.input_tokens = accepted.held[2]
        elif not are_one_model(accepted.version, call.version):
            raise UnavailableError(
                "the stream's node was lost, and its model has been swapped since", code="stream_lost"
            )
        call.node, self._accepted, call.has_begun = member.name, True, True
        self._note_accepted(member)

    def _take(self, output: Output, repeats: dict[int, deque[str]]) -> None:
        call, usage = self._call, self._call.usage
        call.queue_ms, call.compute_ms, call.device_ms = output.queue_ms, output.compute_ms, output.device_ms
        call.busy_ms = output.busy_ms
        usage.input_tokens, usage.output_tokens = output.usage.input_tokens, output.usage.output_tokens
        usage.cached_tokens = output.usage.cached_tokens if not self._sent else usage.cached_tokens
        if not self._budget.streamed:
            call.first_token_ms = min(output.first_token_ms or math.inf, now_ms() - call.arrived_ms)
        for event in output.events:
            if self._budget.streamed:
                if said := repeats.get(choice := getattr(event, "choice", 0)):
                    if said.popleft() != _text_of(event):
                        message = "the stream's node was lost, and another does not give the same answer"
                        raise UnavailableError(message, code="stream_lost")
                    continue
                self._sent[choice].append((_text_of(event), getattr(event, "token", None)))
            call.emit(event)
        if self._sent and self._deadline.when() and not self._deadline.expired():
            self._deadline.reschedule(None)

    async def _wait_for_reader(self, replies: Replies) -> None:
        self._call.on_caught_up = (caught_up := asyncio.Event()).set
        replies.hold(True)
        await caught_up.wait()
        replies.hold(False)


def _text_of(event: Any) -> str:
    """What another node must say again. A digest stands in for a sound."""
    return str(zlib.crc32(event.samples)) if isinstance(event, Spoken) else str(event.text)


def _hopelessness(error: SubstrateError) -> tuple[bool, float]:
    """Of several refusals, the caller hears the one that came closest."""
    return error.code in _PASSING, getattr(error, "predicted_ms", None) or math.inf
