"""What every node knows of every other: whether it is alive, and what it holds.

A node posts a notice only when that changes, so a Grid at rest sends none. NATS keeps each node's last.
"""

import asyncio
import contextlib
import zlib
from dataclasses import replace

from substrate.core.clock import now_ms
from substrate.grid.peers import codec
from substrate.grid.peers.member import LOST_TICKS, TICK_MS, lasting
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Notice
from substrate.grid.shared.bus import PATIENCE_S, Bus, topic_for
from substrate.grid.shared.stream import Message, Stream

_EVERY_S = 0.5


class Notices:
    def __init__(self, bus: Bus, members: Members) -> None:
        self.stream, self._members = Stream(bus, "nodes", max_msgs_per_subject=1), members
        self._id, self._cursor, self._end = "", 0, 0
        self._has_all = asyncio.Event()
        self._posted: object = None
        self._stock_number, self._stock = -1, members.me.stock

    async def keep_reading(self) -> None:
        await self.stream.persist(self._follow)

    async def keep_posting(self) -> None:
        await self.stream.persist(self._post_changes)

    async def catch_up(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_all.wait(), PATIENCE_S)

    async def _follow(self) -> None:
        id, self._end = await self.stream.open()
        if id != self._id or self._end < self._cursor:  # NATS has lost its files
            self._id, self._cursor, self._posted = id, 0, None
        await self._take([], self._cursor)
        await self.stream.follow(self._cursor, self._take)

    async def _take(self, messages: list[Message], cursor: int) -> None:
        me = self._members.me.record
        for _, data in messages:
            notice: Notice = codec.decode(zlib.decompress(data))
            if notice.beat.name != me.name:
                self._members.read(notice)
            elif (notice.is_lost or notice.beat.run != me.run) and not self._members.has_namesake:
                self._posted = None  # it was taken for lost, and is not
        self._cursor = cursor
        if cursor >= self._end:
            self._has_all.set()

    async def _post_changes(self) -> None:
        members, me = self._members, self._members.me
        self._posted = None  # the last try may have failed
        while True:
            if self._stock_number != me.beat.stock:
                # A load's progress changes all the time, and only a node that follows this one sees it.
                self._stock = {
                    name: replace(
                        x, row=replace(x.row, progress=x.row.progress and replace(x.row.progress, fraction=0))
                    )
                    for name, x in me.stock.items()
                }
                self._stock_number = me.beat.stock
            if self._posted != (news := (lasting(me.beat), self._stock)):
                self._posted = news  # first, since word of its loss may come before NATS's receipt
                await self._post(Notice(replace(me.beat, requests=0, used=()), self._stock))
            for peer in filter(None, map(members.peers.get, list(members.watched))):
                is_silent = now_ms() - peer.heard_ms > LOST_TICKS * TICK_MS and peer.tried.is_set()
                if is_silent and not peer.healthy and peer.notice and not peer.notice.is_lost:
                    await self._post(replace(peer.notice, is_lost=True))
            await asyncio.sleep(_EVERY_S)

    async def _post(self, notice: Notice) -> None:
        await self.stream.publish(topic_for(notice.beat.name), zlib.compress(codec.encode(notice), 1))
