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
        count = max(wish.replicas, sum(wish.name in holder.pins for holder in able))
        chosen = able[: int(min(count, len(able)))]
        for holder in chosen:
            free[holder.name] -= 0 if wish.name in holder.holds else wish.bytes
        placed[wish.name] = [holder.name for holder in chosen]
    return placed


def _rank(model: str, holder: Holder, free_bytes: int) -> tuple[bool, bool, int, bytes]:
    holds, lot = model in holder.holds, hashlib.sha256(f"{model}\0{holder.name}".encode()).digest()
    return model not in holder.pins, not holds, 0 if holds else -free_bytes, lot


class Placement:
    """Puts to `place` what the list and the notices say, to learn where each model belongs just now.

    Models are placed within a pool: the active nodes of one region that are shared, or are dedicated to one tenant.
    """

    def __init__(self, members: Members, records: Records) -> None:
        self._members, self._records, self._changes = members, records, -1
        self._active: list[Member] = []
        self._placed: dict[str, dict[str, list[str]]] = {}  # by the tenant of a pool
        self._reckoned: dict[str, int] = {}  # the number of nodes that hold each
        self._spare: dict[str, bool] = {}

    def replicas(self) -> dict[str, int]:
        """What demand calls for, of each model that this node is the first in its pool to hold. It judges by the nodes
        that it follows, and keeps to its word until that is a tenth off."""
        self._catch_up()
        me, wanted = self._members.me, {}
        pool = [x for x in self._members.linked if _pool_of(x) == _pool_of(me)] if self._reckoned else []
        for name, holders in self._reckoned.items():
            busy = [x.beat.busy[name] for x in pool if name in x.beat.busy] or [0]
            count, said = math.ceil(sum(busy) / len(busy) * holders / _BUSY), me.beat.replicas.get(name, 1)
            if (count := count if abs(count - said) > said / 10 else said) > 1:
                wanted[name] = count
        return wanted

    def placed(self) -> dict[str, list[str]]:
        """Each listed model's nodes, in this node's pool."""
        self._catch_up()
        return self._placed_for(self._members.me.record.tenant)

    def is_spare(self, record: ModelRecord, nodes: Sequence[str]) -> bool:
        """It belongs on other nodes, and they serve it by now. If none of this pool takes it, another pool must."""
        self._catch_up()
        if (name := record.name) not in self._spare:
            me = self._members.me
            if not nodes:
                tenant = record.listing.tenant or me.record.tenant
                nodes = self._placed_for(tenant if self._pool(tenant) else "").get(name, [])
            serving = {x.name for x in _serving(self._active, name)}
            self._spare[name] = bool(nodes) and me.name not in nodes and serving.issuperset(nodes)
        return self._spare[name]

    def _catch_up(self) -> None:
        """All here takes time for each node, so it is worked out once for each change."""
        if self._changes == self._members.changes:
            return
        self._changes, self._active, self._placed, self._spare = self._members.changes, self._members.active, {}, {}
        me, listed = self._members.me, self._records.models
        pool = self._pool(me.record.tenant)
        grown = (
            name
            for name in me.stock
            if name in listed and not (listed[name].listing.is_upstream or listed[name].listing.base)
        )
        holders = {name: [x.name for x in _serving(pool, name)] for name in grown}
        self._reckoned = {name: len(nodes) for name, nodes in holders.items() if min(nodes, default="") == me.name}

    def _placed_for(self, tenant: str) -> dict[str, list[str]]:
        if tenant not in self._placed:
            self._placed[tenant] = self._placed_in(self._pool(tenant))
        return self._placed[tenant]

    def _pool(self, tenant: str) -> list[Member]:
        return [x for x in self._active if _pool_of(x) == (self._members.me.record.region, tenant) and x.record.engines]

    def _placed_in(self, pool: Sequence[Member]) -> dict[str, list[str]]:
        if not (pool and self._records.models):
            return {}
        region, tenant = pool[0].record.region, pool[0].record.tenant
        with_own_nodes = {x.record.tenant for x in self._active if x.record.region == region and x.record.engines} - {
            "",
            tenant,
        }

        def wish(record: ModelRecord) -> Wish:
            name, listing = record.name, record.listing
            able = [x for x in pool if self._records.may_hold(x.record, record)]
            able = [] if listing.tenant in with_own_nodes and not listing.base else able
            allowed = {x.name for x in able if name not in x.stock or x.stock[name].failed != record.revision}
            # Two relays would each believe that they had the upstream to themselves.
            replicas = record.replicas or (math.inf if listing.base else 1 if listing.is_upstream else 2)
            replicas = max(replicas, *(x.beat.replicas.get(name, 0) for x in pool))
            return Wish(name, replicas, record.bytes, allowed, listing.base)

        def holder(member: Member) -> Holder:
            holds = {name for name, each in member.stock.items() if each.card or not each.failed}
            return Holder(member.name, member.beat.free_bytes, holds, member.record.declared)

        return place(list(map(wish, self._records.models.values())), list(map(holder, pool)))


def _pool_of(member: Member) -> tuple[str, str]:
    return member.record.region, member.record.tenant


def _serving(members: Sequence[Member], model: str) -> list[Member]:
    return [each for each in members if model in each.stock and each.stock[model].card]
