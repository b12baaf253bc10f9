"""A node as another sees it: what it holds, how loaded it is, and whether it still answers."""

import asyncio
import contextlib
import errno
import functools
import math
from collections.abc import Callable
from typing import Any

import aiohttp

from substrate.core.clock import now_ms
from substrate.core.errors import SubstrateError
from substrate.core.faults import log, log_fault
from substrate.grid.peers import codec
from substrate.grid.peers.calls import Caller, LostError, Replies
from substrate.grid.peers.link import Link, dial
from substrate.grid.peers.messages import Beat, Hello, Notice, Stock
from substrate.grid.secret import Keyring
from substrate.grid.shared.records import NodeRecord

BEAT_MS = 200
# Silence is counted in ticks, and not by the clock, so a node that was frozen itself blames nobody when it wakes.
TICK_MS = 100
_ASK_TICKS = 4  # it is then asked directly, which is also how beats travel while NATS is down
LOST_TICKS = 8
_ROUND_TRIP_EVERY_MS = 5000, 60_000  # at first, and at last: a node that alone holds a model is followed by all
_LINGER_MS = 2000  # of a link that was made for one call, since an admin's change takes several


class Member:
    def __init__(self, record: NodeRecord) -> None:
        self.record, self.name = record, record.name
        self.beat = Beat(name=record.name, run="")
        self.caller: Caller | None = None
        self.stock: Stock = {}
        self.healthy, self.round_trip_ms, self.requests = False, 0.0, 0
        self._replied_ms = -math.inf

    @property
    def is_linked(self) -> bool:
        return self.healthy and self.caller is not None

    async def reach(self) -> None:
        """Before a `call` to a node that may not be followed."""

    def step_ms(self, model: str) -> float:
        return self.beat.step_ms.get(self.stock[model].row.base or model, 1.0)

    def load_ms(self, model: str) -> float:
        return 0.0 if (holding := self.stock[model]).row.resident else holding.load_ms

    def note_load(self, requests: int) -> None:
        self.requests, self._replied_ms = requests, now_ms()

    def call(self, message: object) -> Replies:
        if not self.caller:
            raise LostError(f"the node {self.name} cannot be reached")
        return self.caller.ask(message)

    async def ask(self, message: object) -> Any:
        await self.reach()
        with self.call(message) as replies:
            return await replies.next()


class Peer(Member):
    """While it is followed, it is healthy if there is a link to it, and that is dropped when it falls silent. At other
    times, its notice says."""

    def __init__(
        self,
        record: NodeRecord,
        on_change: Callable[["Peer"], None],
        on_use: Callable[[str, int, int], None],
        start: Callable[["Peer"], None],
    ) -> None:
        """`start` has `run` called, unless it runs."""
        super().__init__(record)
        self.lost_ms, self.heard_ms, self.trouble = -math.inf, -math.inf, "it has not been tried yet"
        self.notice: Notice | None = None
        self.tried, self._stirred = asyncio.Event(), asyncio.Event()
        self._on_change, self._on_use, self._start = functools.partial(on_change, self), on_use, start
        self._link: Link | None = None
        self._reading: asyncio.Task[None] | None = None
        self._greeting: asyncio.Task[None] | None = None
        self._is_running = self._has_greeted = False
        self._silence = self._heard = self._beatless = 0
        self._counted: dict[str, int] = {}  # by run: the last beat whose use is counted
        self._stock_number, self._timed_ms, self._linked_ms, self._needed_ms = -1, 0.0, 0.0, -math.inf

    @property
    def is_linked(self) -> bool:
        return self._has_greeted

    @property
    def is_in_use(self) -> bool:
        return bool(self.caller and self.caller.calls) or now_ms() - self._needed_ms < _LINGER_MS

    async def reach(self) -> None:
        self._needed_ms = now_ms()
        while self.healthy and not self.caller:  # again, if a link that was being closed has ended meanwhile
            self._start(self)
            await self.tried.wait()

    def read(self, notice: Notice) -> None:
        self.notice = notice
        if not self._has_greeted:
            self.stock = notice.stock
            self.beat = notice.beat if notice.beat.run != self.beat.run else max(self.beat, notice.beat, key=_number)
        if not self._is_running:
            self._believe(notice)
        self._stirred.set()
        self._on_change()

    def hear(self, beat: Beat) -> None:
        """Through NATS. That says nothing of the link, so it does not count while a call waits."""
        self.heard_ms = now_ms()
        if not self.caller:
            self._stirred.set()
            self._take(beat)
        elif beat.run == self.beat.run:
            self._silence *= bool(self.caller.calls)
            self._take(beat)

    def tick(self) -> None:
        if not (self._link and self._reading):
            return
        self._silence, self._heard = (self._silence + 1) * (self._link.heard == self._heard), self._link.heard
        self._beatless += 1  # without NATS, a link that is never silent brings no beat unasked
        every_ms = min(max(self._timed_ms - self._linked_ms, _ROUND_TRIP_EVERY_MS[0]), _ROUND_TRIP_EVERY_MS[1])
        if self._silence >= LOST_TICKS + self.round_trip_ms / TICK_MS:
            self.trouble = "it has fallen silent"
            self._reading.cancel()
        elif self._silence >= _ASK_TICKS - 1 or self._beatless >= _ASK_TICKS or now_ms() - self._timed_ms > every_ms:
            self._greet_soon()

    async def greet(self) -> None:
        asked_ms, caller = now_ms(), self.caller
        with contextlib.suppress(SubstrateError), self.call(Hello(self._stock_number)) as replies:
            beat, stock = await replies.next()
            if self.caller is not caller:  # the link has gone since it answered
                return
            self._timed_ms, took_ms = now_ms(), now_ms() - asked_ms
            # A busy event loop is not distance, so the estimate falls at once and rises slowly.
            self.round_trip_ms = min(took_ms, self.round_trip_ms * 1.2 + 0.05) if self._has_greeted else took_ms
            if stock is not None:
                self.stock, self._stock_number = stock, beat.stock
            self._take(beat)
            if not self._has_greeted:
                if not self.healthy:
                    log.info("the node %s is in reach", self.name)
                self.healthy, self._has_greeted, self._timed_ms, self._linked_ms = True, True, 0.0, now_ms()
                self.tried.set()
            if stock is not None:
                self._on_change()

    async def run(self, session: aiohttp.ClientSession, keyring: Keyring, own_name: str) -> None:
        """Keeps a link to it, until this is cancelled."""
        self._is_running = True
        try:
            await self._keep_dialling(session, keyring, own_name)
        finally:
            self._is_running = False
            self.tried.set()
            self.tried = asyncio.Event()
            if notice := self.notice:
                self._believe(notice)
                if notice.beat.run == self.beat.run:  # one that came while it was linked may say more than the link did
                    self.stock = notice.stock if notice.beat.stock > self._stock_number else self.stock
                    self.beat = max(self.beat, notice.beat, key=_number)
                self._on_change()

    def _believe(self, notice: Notice) -> None:
        if self.healthy and notice.is_lost:
            self.lost_ms = now_ms()
        self.healthy, self.trouble = not notice.is_lost, "the nodes that watch it have lost it"

    def _note_loss(self) -> None:
        if self.healthy:
            self.healthy, self.lost_ms = False, now_ms()
            if self.beat.state not in ("leaving", "loading"):
                log.warning("the node %s is lost: %s", self.name, self.trouble)
            self._on_change()

    async def _keep_dialling(self, session: aiohttp.ClientSession, keyring: Keyring, own_name: str) -> None:
        warned_run = ""
        while True:
            was_heard = self._stirred.is_set()
            try:
                async with dial(session, keyring.current, own_name, self.name, self.record.url) as link:
                    await self._keep(link)
            except (aiohttp.ClientError, OSError, SubstrateError) as error:
                reason = "nothing listens there" if getattr(error, "errno", 0) == errno.ECONNREFUSED else str(error)
                self.trouble = trouble = f"{self.record.url}: {reason or 'no answer'}"
                if was_heard and self.beat.state == "ready" and warned_run != self.beat.run:
                    log.warning("the node %s runs, but is out of reach at %s; see --advertise", self.name, trouble)
                    warned_run = self.beat.run
            except Exception as fault:
                log_fault(f"the link to {self.name} failed", fault)
            self._note_loss()
            if not self.tried.is_set():  # until now it has filled a place among those that are followed
                self.tried.set()
                self._on_change()
            self._stirred.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stirred.wait()

    async def _keep(self, link: Link) -> None:
        self._link, self.caller = link, (caller := Caller(link.send, self.note_load))
        self._silence, self._heard, self._stock_number, self.trouble = 0, 0, -1, "it has hung up"
        self._reading = reading = asyncio.create_task(link.run(caller.receive, codec.decode))
        self._greeting = asyncio.create_task(self.greet())
        try:
            await asyncio.wait([reading])
            if not reading.cancelled():
                reading.result()
            self._note_loss()
        finally:
            reading.cancel()
            self._link = self.caller = None
            self._has_greeted = False
            if self.healthy:  # it was this node that hung up, so a call must wait for the next link
                self.tried.clear()
            self._on_change()
            caller.close(self.name)

    def _greet_soon(self) -> None:
        if not self._greeting or self._greeting.done():
            self._greeting = asyncio.create_task(self.greet())

    def _take(self, beat: Beat) -> None:
        self._beatless = 0
        self._count_use(beat)
        before = self.beat
        if beat.run == before.run and beat.number <= before.number:
            return
        self.beat = beat
        if now_ms() - self._replied_ms > BEAT_MS:  # a reply comes by the link, and may have overtaken this beat
            self.requests = beat.requests
        if self.caller and beat.stock != self._stock_number:
            self._greet_soon()
        if lasting(beat) != lasting(before):
            self._on_change()

    def _count_use(self, beat: Beat) -> None:
        """`self.beat` cannot say what is counted: it may be from a notice, which has a number but no use."""
        counted = self._counted.get(beat.run, 0)
        for number, key, requests, tokens in beat.used:
            if number > counted:
                self._on_use(key, requests, tokens)
        self._counted[beat.run] = max(counted, beat.number)


def lasting(beat: Beat) -> object:
    """What of it seldom changes, and bears on which node holds or gets what."""
    return beat.state, beat.free_bytes, beat.replicas


def _number(beat: Beat) -> int:
    return beat.number
