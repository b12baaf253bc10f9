"""Keys' rate limits in a Grid that is too large for each node to hear of every other's use in heartbeats.

One node tallies each key. The others tell it what they have let the key use, and it answers with the sum. They do so
once that is a 600th of a minute's allowance, so a key costs its node about ten messages a second, however many use it.
When a key passes to another node, they also tell that one the sum that they knew.
"""

import asyncio
from collections import defaultdict

from substrate.accounts.accounts import Accounts
from substrate.accounts.limits import Allowance
from substrate.core.clock import now_ms
from substrate.grid.peers import codec
from substrate.grid.peers.member import BEAT_MS
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Levels, Used
from substrate.grid.shared.bus import Bus, topic_for

_PARTS = 600


class Rates:
    def __init__(self, bus: Bus, members: Members, accounts: Accounts) -> None:
        self._bus, self._members, self._accounts = bus, members, accounts
        self._untold: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # by key: requests and tokens
        self._due, self._tallies = set[str](), defaultdict[str, Allowance](Allowance)
        self._told: dict[str, str] = {}  # by key: the run of the node that was last told of it
        self._outbox = asyncio.Queue[tuple[str, Used | Levels]]()
        bus.listen(_topic(members.me.name), lambda data: self._take(codec.decode(data)))

    def note_use(self, id: str, requests: int, tokens: int) -> None:
        is_new, untold, key = id not in self._untold, self._untold[id], self._accounts.register.keys.get(id)
        untold[:] = untold[0] + requests, untold[1] + tokens
        limits = (key.requests_per_minute, key.tokens_per_minute) if key else (None, None)
        if is_new or any(limit and abs(used) * _PARTS >= limit for used, limit in zip(untold, limits, strict=True)):
            if not self._due:
                asyncio.get_running_loop().call_later(BEAT_MS / 1000, self._report)
            self._due.add(id)

    async def run(self) -> None:
        while True:
            await self._send(*await self._outbox.get())

    async def flush(self) -> None:
        self._report()
        while not self._outbox.empty():
            await self._send(*self._outbox.get_nowait())

    async def _send(self, node: str, message: Used | Levels) -> None:
        if node == self._members.me.name:
            self._take(message)
        else:
            await self._bus.tell(_topic(node), codec.encode(message))

    def _report(self) -> None:
        used, known, keys = defaultdict(list), defaultdict(list), self._accounts.register.keys
        while self._due:
            requests, tokens = self._untold[id := self._due.pop()]
            keeper = self._members.keeper_of(id).record
            used[keeper.name].append((id, requests, tokens))
            if id in keys and self._told.get(id) != keeper.run:
                known[keeper.name].append((id, *self._accounts.allowances[id].add(now_ms(), keys[id], 0, 0)))
            self._untold[id], self._told[id] = [0, 0], keeper.run
        for node in used:
            self._outbox.put_nowait((node, Used(self._members.me.name, used[node], known[node])))

    def _take(self, message: Used | Levels) -> None:
        keys, now = self._accounts.register.keys, now_ms()
        if isinstance(message, Used):
            sums = {id: self._tallies[id].add(now, keys[id], *used) for id, *used in message.keys if id in keys}
            for id, requests, tokens in message.known:
                if id in sums:
                    sums[id] = max(sums[id][0], requests), max(sums[id][1], tokens)
                    self._tallies[id].set(now, *sums[id])
            self._outbox.put_nowait((message.node, Levels([(id, *each) for id, each in sums.items()])))
            return
        for id, requests, tokens in message.keys:
            self._accounts.allowances[id].set(now, requests + self._untold[id][0], tokens + self._untold[id][1])


def _topic(node: str) -> str:
    return f"rates.{topic_for(node)}"
