"""All the nodes that the register lists, this one too, and the heartbeats between them."""

import asyncio
import contextlib
import math
import ssl
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
import msgspec

from substrate.accounts.accounts import Accounts
from substrate.core.errors import SubstrateError
from substrate.grid.peers import codec
from substrate.grid.peers.member import TICK_MS, Member, Peer
from substrate.grid.peers.messages import Beat
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.records import NodeRecord, Records


class Members:
    def __init__(self, own: NodeRecord, records: Records, bus: Bus, accounts: Accounts) -> None:
        self.me, self.peers = Member(own), dict[str, Peer]()
        self.me.healthy = True
        self.changes = 0  # rises with all that could change who may serve what
        self.on_change: Callable[[], None] = lambda: None  # of what a node holds, or of its health
        self.has_namesake = False
        self._records, self._bus, self._accounts = records, bus, accounts
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._session: aiohttp.ClientSession | None = None
        records.on_change = self._note_record

    def __iter__(self) -> Iterator[Member]:
        return iter([self.me, *self.peers.values()])

    @property
    def healthy(self) -> list[Member]:
        return [each for each in self if each.healthy]

    @property
    def active(self) -> list[Member]:
        """Those that may be given models."""
        return [x for x in self.healthy if not x.record.drained and x.beat.state in ("loading", "ready")]

    @property
    def regions(self) -> set[str]:
        return {each.record.region for each in self}

    @property
    def lost_ms(self) -> float:
        """When a node was last lost."""
        return max((each.lost_ms for each in self.peers.values()), default=-math.inf)

    def note_change(self) -> None:
        self.changes += 1
        self.on_change()

    def hear(self, data: bytes) -> None:
        beat: Beat = codec.decode(data)
        if peer := self.peers.get(beat.name):
            peer.hear(beat)
        self.has_namesake |= beat.name == self.me.name and beat.run != self.me.record.run

    async def ask_all(self, message: object, patience_s: float | None = None) -> dict[str, Any]:
        """Each one's answer, or None for one that is lost or late."""

        async def ask(member: Member) -> None:
            with contextlib.suppress(SubstrateError, TimeoutError):
                answers[member.name] = await asyncio.wait_for(member.ask(message), patience_s)

        answers = dict.fromkeys(each.name for each in self)
        await asyncio.gather(*map(ask, self.healthy))
        return answers

    async def run(self, tls: ssl.SSLContext) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls)) as self._session:
            try:
                self._note_record("node")
                while True:
                    await asyncio.sleep(TICK_MS / 1000)
                    for peer in self.peers.values():
                        peer.tick()
            finally:
                self._session = None
                await asyncio.gather(*(x for x in self._tasks.values() if x.cancel()), return_exceptions=True)

    def _note_record(self, kind: str) -> None:
        self.changes += kind in ("node", "model", "tenant")
        if kind != "node" or not self._session:
            return
        listed, me = self._records.nodes, self.me
        if own := listed.get(me.name):
            terms = own if own.run == me.record.run else me.record
            me.record = msgspec.structs.replace(terms, drained=own.drained, tenant=terms.tenant or own.tenant)
        for name in self.peers.keys() - listed.keys():
            del self.peers[name]
            self._tasks.pop(name).cancel()
        for name in listed.keys() - {me.name}:
            if name not in self.peers:
                self.peers[name] = peer = Peer(listed[name], self.note_change, self._accounts.note_use_elsewhere)
                self._tasks[name] = asyncio.create_task(peer.run(self._session, self._bus.secret))
            self.peers[name].record = listed[name]
