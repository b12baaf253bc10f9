"""Which nodes hold which models. Nobody leads: every node works this out from the same news, and does its own part.

What is held already stays where it is, so nodes whose news differ for a moment make a spare replica at worst.
"""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
from substrate.grid.shared.records import ModelRecord, Records

_BUSY = 0.7  # a model gets another replica when those that it has are busy with it for more of their time


@dataclass(frozen=True, slots=True)
class Wish:
    name: str
    replicas: float  # at least
    bytes: int
    allowed: Collection[str]  # the nodes that may hold it, and have not failed to
    base: str | None = None
    demand: float = 0.0  # in nodes that it keeps busy


@dataclass(frozen=True, slots=True)
class Holder:
    name: str
    free_bytes: int
    holds: Collection[str] = ()  # or is loading
    pins: Collection[str] = ()


def place(wishes: Sequence[Wish], holders: Sequence[Holder]) -> dict[str, list[str]]:
    """Each model's nodes. The largest choose first, and adapters last, among the nodes of their bases."""
    free, placed = {holder.name: holder.free_bytes for holder in holders}, dict[str, list[str]]()
    for wish in sorted(wishes, key=lambda wish: (wish.base is not None, -wish.bytes, wish.name)):
        able = [holder for holder in holders if holder.name in wish.allowed]
        if wish.base in placed:
            able = [holder for holder in able if holder.name in placed[wish.base]]
        elif wish.base:
            able = [holder for holder in able if wish.base in holder.holds]
        able.sort(key=lambda holder: _rank(wish.name, holder, free[holder.name]))
        count = max(wish.replicas, math.ceil(wish.demand / _BUSY), sum(wish.name in holder.pins for holder in able))
        chosen = able[: int(min(count, len(able)))]
        for holder in chosen:
            free[holder.name] -= 0 if wish.name in holder.holds else wish.bytes
        placed[wish.name] = [holder.name for holder in chosen]
    return placed


def _rank(model: str, holder: Holder, free_bytes: int) -> tuple[bool, bool, int, bytes]:
    holds, lot = model in holder.holds, hashlib.sha256(f"{model}\0{holder.name}".encode()).digest()
    return model not in holder.pins, not holds, 0 if holds else -free_bytes, lot


class Placement:
    """Puts to `place` what the list and the heartbeats say, to learn where each model belongs just now.

    Models are placed within a pool: the active nodes of one region that are shared, or are dedicated to one tenant.
    """

    def __init__(self, members: Members, records: Records) -> None:
        self._members, self._records = members, records

    def placed(self) -> dict[str, list[str]]:
        """Each listed model's nodes, in this node's pool."""
        return self._placed_in(self._pool(self._members.me.record.tenant))

    def is_spare(self, record: ModelRecord, nodes: Sequence[str]) -> bool:
        """It belongs on other nodes, and they serve it by now. If none of this pool takes it, another pool must."""
        me, name = self._members.me, record.name
        if not nodes:
            pool = self._pool(record.listing.tenant or me.record.tenant) or self._pool("")
            nodes = self._placed_in(pool).get(name, [])
        serving = {x.name for x in self._members.active if name in x.stock and x.stock[name].card}
        return bool(nodes) and me.name not in nodes and serving.issuperset(nodes)

    def _pool(self, tenant: str) -> list[Member]:
        region = self._members.me.record.region
        return [x for x in self._members.active if (x.record.region, x.record.tenant) == (region, tenant)]

    def _placed_in(self, pool: Sequence[Member]) -> dict[str, list[str]]:
        if not (pool and self._records.models):
            return {}
        region, tenant = pool[0].record.region, pool[0].record.tenant
        with_own_nodes = {x.record.tenant for x in self._members.active if x.record.region == region} - {"", tenant}

        def wish(record: ModelRecord) -> Wish:
            name, listing = record.name, record.listing
            able = [x for x in pool if self._records.may_hold(x.record, record)]
            able = [] if listing.tenant in with_own_nodes and not listing.base else able
            allowed = {x.name for x in able if name not in x.stock or x.stock[name].failed != record.revision}
            # Two relays would each believe that they had the upstream to themselves.
            replicas = record.replicas or (math.inf if listing.base else 1 if listing.is_upstream else 2)
            demand = 0 if listing.is_upstream else sum(x.beat.busy.get(name, 0) for x in pool)
            return Wish(name, replicas, record.bytes, allowed, listing.base, demand)

        def holder(member: Member) -> Holder:
            holds = {name for name, each in member.stock.items() if each.card or not each.failed}
            return Holder(member.name, member.beat.free_bytes, holds, member.record.declared)

        return place(list(map(wish, self._records.models.values())), list(map(holder, pool)))
