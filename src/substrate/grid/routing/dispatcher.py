"""The one call that every protocol makes, in a Grid: the request is served here, or forwarded to another node."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import SubstrateError, UnavailableError
from substrate.core.faults import without_frames
from substrate.core.generation import Conversation, GenerateRequest
from substrate.core.requests import Event, Request
from substrate.core.versions import are_one_model
from substrate.frontend.call import Call
from substrate.frontend.node import Node
from substrate.grid.models.cards import GridCards
from substrate.grid.peers.calls import Replies
from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Reserve
from substrate.grid.routing.forwarding import ELSEWHERE, REPAIR_MS, Forwarding
from substrate.grid.routing.router import Gist, Router, prefixes_of

_UNREADY = {"loading": "the server is loading its models", "leaving": "the server is shutting down"}


class Dispatcher:
    def __init__(self, node: Node, members: Members, cards: GridCards) -> None:
        self._node, self._members, self.cards = node, members, cards
        self._router = Router(members.me, random.Random())

    @property
    def unready(self) -> str | None:
        me = self._members.me
        return (
            self._node.unready or _UNREADY.get(me.beat.state) or ("the node is drained" if me.record.drained else None)
        )

    def check(self, call: Call[Any], request: Request[Event], budget: Budget) -> None:
        call.open(self.cards, request, budget)
        self._node.check_open()

    async def infer(self, call: Call[Any], request: Request[Event], budget: Budget) -> None:
        """Another node's refusal comes as the answer's error."""
        self.check(call, request, budget)
        me, gist, refusal = self._members.me, _gist_of(call.key.tenant, request), None

        def route() -> Iterator[Member]:
            me.requests = self._node.request_count
            nodes = self._router.route(gist, self.cards.regions(request.model, call.key.tenant))
            home = self._reserved_for(call)
            return itertools.chain([home], (x for x in nodes if x is not home)) if home else nodes

        def is_coming() -> bool:
            was_lost = now_ms() - self._members.lost_ms < REPAIR_MS  # and may be starting again
            return was_lost or self.cards.is_coming(request.model, call.key.tenant)

        def note_accepted(member: Member) -> None:
            self._router.note_sent(gist, member)
            if member is not me:
                self._members.widths.note(pool := (request.model, member.record.region, member.record.tenant), 1)
                call.on_leaving.append(functools.partial(self._members.widths.note, pool, -1))

        def leave() -> None:
            if forwarded:
                forwarded.cancel()
            member = self._members.peers.get(call.node or "", me)
            if call.delivered and call.compute_ms and not call.error and request.model in member.stock:
                self._router.learn(request.model, call.compute_ms, member.step_ms(request.model))

        forwarded = None
        call.on_leaving.append(leave)
        if (first := next(nodes := route(), None)) is me:
            try:
                await self._node.infer(call, request, budget)
                note_accepted(me)
                return
            except SubstrateError as error:
                if error.code not in ELSEWHERE or not (first := next(nodes, None)):
                    raise
                refusal = without_frames(error)
        forwarding = Forwarding(call, request, route, is_coming, note_accepted)
        forwarded = asyncio.create_task(forwarding.run(itertools.chain([first] if first else [], nodes), refusal))

    async def reserve(self, call: Call[Any], request: Request[Any], budget: Budget, every_ms: float) -> None:
        """At the first node that has room. Calls with the same `reserved_at` go there first."""
        self.check(call, request, budget)
        me, key = self._members.me, call.key
        me.requests, message = self._node.request_count, f"no node serves model {request.model!r} just now"
        refusal: SubstrateError = UnavailableError(message, code="model_unavailable")
        for member in self._router.route(Gist(request.model), self.cards.regions(request.model, key.tenant)):
            try:
                with contextlib.ExitStack() as held:
                    if member is me:
                        (here := Call[Any]()).key, here.allowance = key, call.allowance
                        held.enter_context(self._node.attend(here))
                        await self._node.reserve(here, request, budget, every_ms)
                        news: Call[Any] | Replies = here
                    else:
                        news = held.enter_context(member.call(Reserve(key.tenant, key.role, request, budget, every_ms)))
                        await news.next()
                    held.callback(asyncio.create_task(_end_with(news, call)).cancel)
                    call.on_leaving.append(held.pop_all().close)
                    call.reserved_at = member.name
                    return
            except SubstrateError as error:
                if error.code not in ELSEWHERE:
                    raise
                refusal = without_frames(error)
        try:
            raise refusal
        finally:
            del refusal  # or it would be in a cycle with this frame

    def is_reserved(self, call: Call[Any]) -> bool:
        if call.has_ended or not self._reserved_for(call):
            return False
        return are_one_model(self.cards.card(call.model or "").version, call.version)

    def _reserved_for(self, call: Call[Any]) -> Member | None:
        regions = self.cards.regions(call.model or "", call.key.tenant) if call.reserved_at else ()
        return next((each for nodes in regions for each in nodes if each.name == call.reserved_at), None)


async def _end_with(reservation: Call[Any] | Replies, call: Call[Any]) -> None:
    """The only news of a reservation that was made is its loss."""
    try:
        await (reservation.next() if isinstance(reservation, Replies) else anext(reservation, None))
    except SubstrateError as error:
        call.end(without_frames(error))


def _gist_of(tenant: str, request: Request[Any]) -> Gist:
    scope = f"{tenant}\0{request.model}"
    if not isinstance(request, GenerateRequest):
        sender = request.camera_or_robot
        digest = sender and hashlib.sha256(f"{scope}\0{sender}".encode(errors="replace")).digest()
        return Gist(request.model, sender=digest or None)
    if isinstance(prompt := request.prompts[0], Conversation):
        parts = (x for m in prompt.messages for x in ((m.content,) if isinstance(m.content, str) else m.content))
        prompt = "\0".join(x if isinstance(x, str) else repr(x.source[-1000:]) for x in parts)
    return Gist(request.model, prefixes_of(scope, prompt if isinstance(prompt, str) else str(prompt[:4096])))
