"""All the nodes that the register lists, this one too, and the links to those that it follows."""

import asyncio
import contextlib
import math
import ssl
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import aiohttp
import msgspec

from substrate.accounts.accounts import Accounts
from substrate.core.errors import SubstrateError
from substrate.grid.peers import codec, following
from substrate.grid.peers.following import Known, Widths, ring_from, score
from substrate.grid.peers.member import BEAT_MS, TICK_MS, Member, Peer
from substrate.grid.peers.messages import Beat, Notice
from substrate.grid.shared.bus import Bus, topic_for
from substrate.grid.shared.records import NodeRecord, Records


def beats_of(name: str) -> str:
    return f"beats.{topic_for(name)}"


class Members:
    def __init__(self, own: NodeRecord, records: Records, bus: Bus, accounts: Accounts) -> None:
        self.me, self.peers = Member(own), dict[str, Peer]()
        self.me.healthy = True
        self.changes = 0  # rises with all that could change who may serve what
        self.on_change: Callable[[], None] = lambda: None  # soon after
        self.has_namesake, self.lost_ms, self.widths = False, -math.inf, Widths()
        self.followed, self.watched = set[str](), set[str]()
        self._records, self._bus, self._accounts = records, bus, accounts
        self._tasks: dict[Peer, asyncio.Task[None]] = {}
        self._notices: dict[str, Notice] = {}  # which may come before their nodes' records
        self._session: aiohttp.ClientSession | None = None
        self._chosen_for: object = None
        self._ring: list[tuple[bytes, Member]] = []
        self._surveying: asyncio.Task[None] | None = None
        records.on_change = self._note_record
        bus.listen(beats_of(own.name), self._hear)

    def __iter__(self) -> Iterator[Member]:
        return iter([self.me, *self.peers.values()])

    @property
    def is_large(self) -> bool:
        """Or each node follows all."""
        return len(self.peers) > following.NEIGHBOURS

    @property
    def healthy(self) -> list[Member]:
        return [each for each in self if each.healthy]

    @property
    def linked(self) -> list[Member]:
        return [self.me, *(each for each in self._tasks if each.is_linked)]

    @property
    def active(self) -> list[Member]:
        """Those that may be given models."""
        return [x for x in self.healthy if not x.record.drained and x.beat.state in ("loading", "ready")]

    @property
    def regions(self) -> set[str]:
        return {each.record.region for each in self}

    def keeper_of(self, name: str, region: str | None = None) -> Member:
        """The healthy node on which all agree for it; with a region, one there that has a device."""
        nodes = (each for each in ring_from(self._ring, name) if each.healthy)
        return next((x for x in nodes if not region or (x.record.region == region and x.record.engines)), self.me)

    def note_change(self, peer: Peer | None = None) -> None:
        self.changes += 1
        self.lost_ms = max(self.lost_ms, peer.lost_ms) if peer else self.lost_ms

    def read(self, notice: Notice) -> None:
        self._notices[name := notice.beat.name] = notice
        if peer := self.peers.get(name):
            peer.read(notice)

    async def ask_all(
        self, message: object, patience_s: float | None = None, only: Iterable[Member] | None = None
    ) -> dict[str, Any]:
        """Each one's answer, or None for one that is lost or late. It makes links, so it is for admins' rare calls."""

        async def ask(member: Member) -> None:
            with contextlib.suppress(SubstrateError, TimeoutError):
                answers[member.name] = await asyncio.wait_for(member.ask(message), patience_s)

        answers = dict.fromkeys(each.name for each in self)
        await asyncio.gather(*map(ask, self.healthy if only is None else only))
        return answers

    async def look(self, names: Collection[str], at_all: bool = False) -> None:
        """Learns what these nodes hold: from those that it follows or may come to, unless it is to look `at_all`."""

        async def greet(peer: Peer) -> None:
            await peer.reach()
            await peer.greet()

        peers = sorted((self.peers[x] for x in {*names} & self.peers.keys()), key=lambda x: score(self.me.name, x.name))
        await asyncio.gather(*(greet(x) for n, x in enumerate(peers) if at_all or x.caller or n < following.NEAR))
        self._choose()

    async def try_followed(self) -> None:
        self._choose()
        await asyncio.gather(*(self.peers[name].tried.wait() for name in self.followed))

    async def survey(self) -> None:
        """Hears a heartbeat of every node, for an admin who lists them."""

        async def listen() -> None:
            self._bus.listen("beats.*", self._hear)
            await asyncio.sleep(2 * BEAT_MS / 1000)
            self._bus.listen("beats.*", None)

        if self.is_large:
            if not self._surveying or self._surveying.done():
                self._surveying = asyncio.create_task(listen())
            await asyncio.shield(self._surveying)

    async def run(self, tls: ssl.SSLContext) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls)) as self._session:
            try:
                self._note_record("node")
                while True:
                    self.widths.tick()
                    self._choose()
                    for peer in list(self._tasks):
                        peer.tick() if peer.name in self.followed or peer.is_in_use else self._stop(peer)
                    await asyncio.sleep(TICK_MS / 1000)
            finally:
                self._session = None
                await asyncio.gather(*(x for x in self._tasks.values() if x.cancel()), return_exceptions=True)

    def _hear(self, data: bytes) -> None:
        beat: Beat = codec.decode(data)
        if peer := self.peers.get(beat.name):
            peer.hear(beat)
        self.has_namesake |= beat.name == self.me.name and beat.run != self.me.record.run

    def _choose(self) -> None:
        """Only after a change, since this takes time for each node."""
        if self._chosen_for == (self.changes, self.widths.by_pool):
            return
        self._chosen_for, me = (self.changes, dict(self.widths.by_pool)), self.me.record
        self._ring = sorted(((score(each.name), each) for each in self), key=lambda each: each[0])
        others = list(map(_known, self.peers.values()))
        self.followed, self.watched = following.choose(me.name, me.region, others, self.widths.by_pool)
        for name in self.followed:
            self._start(self.peers[name])
        self.on_change()

    def _start(self, peer: Peer) -> None:
        def note_end(_: object) -> None:
            del self._tasks[peer]
            self._bus.listen(beats_of(peer.name), None)
            self._chosen_for = None  # it may have been wanted again while it ended
            if peer.is_in_use:
                self._start(peer)

        if peer not in self._tasks and self._session:
            self._bus.listen(beats_of(peer.name), self._hear)
            self._tasks[peer] = asyncio.create_task(peer.run(self._session, self._bus.keyring, self.me.name))
            self._tasks[peer].add_done_callback(note_end)

    def _stop(self, peer: Peer) -> None:
        if (task := self._tasks.get(peer)) and not task.cancelling():
            task.cancel()

    def _note_record(self, kind: str, name: str | None = None) -> None:
        self.changes += kind in ("node", "model", "tenant")
        if kind != "node" or not self._session:
            return
        listed, me = self._records.nodes, self.me
        for each in [name] if name else listed:
            if not (record := listed.get(each)):
                self._notices.pop(each, None)
                if gone := self.peers.pop(each, None):
                    self._stop(gone)
            elif each == me.name:
                terms = record if record.run == me.record.run else me.record
                me.record = msgspec.structs.replace(terms, drained=record.drained, tenant=terms.tenant or record.tenant)
            elif peer := self.peers.get(each):
                peer.record = record
            else:
                self.peers[each] = peer = Peer(record, self.note_change, self._accounts.note_use_elsewhere, self._start)
                if notice := self._notices.get(each):
                    peer.read(notice)
        if not self.is_large:
            self._choose()


def _known(peer: Peer) -> Known:
    node, is_leaving = peer.record, peer.record.drained or peer.beat.state in ("leaving", "faulty")
    spare = {name: is_leaving or not each.card or bool(each.failed) for name, each in peer.stock.items()}
    spare = spare if peer.notice or peer.is_linked else dict.fromkeys(node.declared, False)
    pools = [((name, node.region, node.tenant), is_spare) for name, is_spare in spare.items()]
    is_given_up = not peer.healthy and bool(peer.notice and peer.notice.is_lost)
    return Known(peer.name, pools, peer.healthy or not peer.tried.is_set(), is_given_up)
