"""The one call that every protocol makes, in a Grid: the request is served here, or forwarded to another node."""

import asyncio
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import SubstrateError
from substrate.core.faults import without_frames
from substrate.core.generation import Conversation, GenerateRequest
from substrate.core.requests import Event, Request
from substrate.frontend.call import Call
from substrate.frontend.node import Node
from substrate.grid.models.cards import GridCards
from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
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
            return self._router.route(gist, self.cards.regions(request.model, call.key.tenant))

        def is_coming() -> bool:
            was_lost = now_ms() - self._members.lost_ms < REPAIR_MS  # and may be starting again
            return was_lost or self.cards.is_coming(request.model, call.key.tenant)

        def note_accepted(member: Member) -> None:
            self._router.note_sent(gist, member)

        def leave() -> None:
            if forwarded:
                forwarded.cancel()
            member = self._members.peers.get(call.node or "", me)
            if call.delivered and not call.error and request.model in member.stock:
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
        forwarding = Forwarding(call, self._to_forward(request), route, is_coming, note_accepted)
        forwarded = asyncio.create_task(forwarding.run(itertools.chain([first] if first else [], nodes), refusal))

    def _to_forward(self, request: Request[Any]) -> Request[Any]:
        """Without what only an upstream needs, since a node that is not upgraded yet refuses an unknown field."""
        if isinstance(request, GenerateRequest) and self.cards.card(request.model).context:  # an upstream has none
            return dataclasses.replace(request, chosen=())
        return request


def _gist_of(tenant: str, request: Request[Any]) -> Gist:
    scope = f"{tenant}\0{request.model}"
    if not isinstance(request, GenerateRequest):
        line = request.line and hashlib.sha256(f"{scope}\0{request.line}".encode(errors="replace")).digest()
        return Gist(request.model, line=line or None)
    if isinstance(prompt := request.prompts[0], Conversation):
        parts = (x for m in prompt.messages for x in ((m.content,) if isinstance(m.content, str) else m.content))
        prompt = "\0".join(x if isinstance(x, str) else repr(x.source[-1000:]) for x in parts)
    return Gist(request.model, prefixes_of(scope, prompt if isinstance(prompt, str) else str(prompt[:4096])))
