"""Puts to `placement` what the list and the heartbeats say, to learn where each model belongs just now.

Models are placed within a pool: the active nodes of one region that are shared, or are dedicated to one tenant.
"""

import math
from collections.abc import Sequence

from substrate.grid.models.placement import Site, Wish, place
from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
from substrate.grid.shared.records import ModelRecord, Records


class Planner:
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

        def site(member: Member) -> Site:
            holds = {name for name, each in member.stock.items() if each.card or not each.failed}
            return Site(member.name, member.beat.free_bytes, holds, member.record.declared)

        return place(list(map(wish, self._records.models.values())), list(map(site, pool)))
