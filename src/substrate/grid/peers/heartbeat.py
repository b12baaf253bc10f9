"""What this node tells those that follow it, five times a second."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from substrate.bridge.bridge import Bridge
from substrate.frontend.node import Node
from substrate.grid.peers import codec
from substrate.grid.peers.member import BEAT_MS, lasting
from substrate.grid.peers.members import Members, beats_of
from substrate.grid.peers.messages import Beat, State, Stock
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.feed import Feed
from substrate.store.shipping import Shipper

_USED_BEATS = 4  # a key's use is repeated in so many that are sent, since a node may not hear them all
_BUSY_RISE_MS, _BUSY_FALL_MS = 5000, 60_000  # so a model gains a replica quickly, and loses it slowly


class Heartbeat:
    def __init__(
        self,
        node: Node,
        members: Members,
        feeds: Sequence[Feed | Shipper],
        stock: Callable[[], Stock],
        replicas: Callable[[], Mapping[str, int]],
        bridge: Bridge,
    ) -> None:
        self.state: State = "loading"
        self._node, self._members, self._feeds, self._stock = node, members, feeds, stock
        self._replicas, self._bridge = replicas, bridge
        self._using: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._used: deque[list[tuple[int, str, int, int]]] = deque([[]], maxlen=_USED_BEATS)
        self._lately: dict[str, float] = {}
        self._busy: dict[str, float] = {}

    def note_use(self, key: str, requests: int, tokens: int) -> None:
        self._using[key][0] += requests
        self._using[key][1] += tokens

    async def run(self, bus: Bus) -> None:
        while True:
            for engine in self._node.engines:
                engine.refresh()  # for the next beat, since a frozen engine must not hold this one up
            self._sample()
            await self.send(bus)
            await asyncio.sleep(BEAT_MS / 1000)

    async def send(self, bus: Bus) -> None:
        self.renew()
        self._used.append([])
        await bus.tell(beats_of(self._members.me.name), codec.encode(self._members.me.beat))

    def renew(self) -> None:
        node, me = self._node, self._members.me
        state, stock = "faulty" if node.fault and self.state != "leaving" else self.state, self._stock()
        restocked, before = stock != me.stock, lasting(me.beat)
        number, me.stock = me.beat.number + 1, stock
        self._used[-1] += [(number, key, requests, tokens) for key, (requests, tokens) in self._using.items()]
        self._using.clear()
        me.beat = Beat(
            name=me.name,
            run=me.record.run,
            number=number,
            state=state,
            stock=me.beat.stock + restocked,
            requests=node.request_count,
            free_bytes=node.free_bytes,
            is_behind=any(feed.is_behind for feed in self._feeds),
            backlog=self._bridge.waiting,
            step_ms={name: each.step_ms for name, each in node.catalog.served.items() if not each.base},
            busy=self._busy,
            replicas=self._replicas(),
            used=[each for beat in self._used for each in beat],
        )
        if restocked or lasting(me.beat) != before:
            self._members.note_change()

    def _sample(self) -> None:
        served = {name: each for name, each in self._node.catalog.served.items() if not each.base}
        rise, fall = (math.exp(-BEAT_MS / ms) for ms in (_BUSY_RISE_MS, _BUSY_FALL_MS))
        self._lately = {x: self._lately.get(x, 0) * rise + (1 - rise) * bool(served[x].holders) for x in served}
        self._busy = {name: max(part, self._busy.get(name, 0) * fall) for name, part in self._lately.items()}
