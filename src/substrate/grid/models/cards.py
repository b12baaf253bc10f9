"""The models of the whole Grid, and which nodes may serve each to a tenant."""

from collections import defaultdict
from collections.abc import Collection

from substrate.core.errors import UnavailableError
from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Holding
from substrate.grid.shared.records import Records
from substrate.registry.card import Card

_MAX_REMEMBERED = 10_000


class GridCards:
    """A model whose nodes are lost still exists, or its callers would take the loss for a mistake of their own."""

    def __init__(self, members: Members, records: Records) -> None:
        self._members, self._records, self._changes = members, records, -1
        self._owners: dict[str, str] = {}
        self._cards: dict[str, Card | None] = {}  # the last that was seen
        self._holdings: dict[str, list[tuple[Member, Holding]]] = {}
        self._regions: dict[tuple[str, str], list[list[Member]]] = {}
        members.on_change = self._catch_up  # or the card of a model that moves before anyone asks would never be seen

    @property
    def names(self) -> Collection[str]:
        self._catch_up()
        return self._owners.keys()

    def owner_of(self, name: str) -> str | None:
        self._catch_up()
        return self._owners.get(name)

    def card(self, name: str) -> Card:
        holdings = self.holdings(name)
        if card := self._cards.get(name):
            return card
        if any(member.healthy and not holding.row.error for member, holding in holdings):
            raise UnavailableError(f"model {name!r} is still loading", code="model_loading")
        message = f"no node serves model {name!r} just now; `substrate models list` and `substrate nodes` say why"
        raise UnavailableError(message, code="model_unavailable")

    def holdings(self, name: str) -> list[tuple[Member, Holding]]:
        """Those of healthy nodes come first, and of them those that have the listed revision."""
        self._catch_up()
        return self._holdings.get(name, [])

    def regions(self, name: str, tenant: str) -> list[list[Member]]:
        """The followed nodes for a request, by region. One that is leaving gets only what no other could take."""
        self._catch_up()
        if (found := self._regions.get((name, tenant))) is None:
            if len(self._regions) > _MAX_REMEMBERED:
                self._regions.clear()
            found = self._regions[name, tenant] = self._find_regions(name, tenant)
        return found

    def is_coming(self, name: str, tenant: str) -> bool:
        """Whether a node that the tenant may use is loading it, or is about to."""
        listed, nodes = self._records.models.get(name), self._members.healthy
        return any(
            not holding.row.error
            if (holding := x.stock.get(name))
            else listed and self._records.may_hold(x.record, listed)
            for x in nodes
            if self._may_serve(x, tenant)
        )

    def _may_serve(self, member: Member, tenant: str) -> bool:
        node, allowed = member.record, self._records.regions_for(tenant, self._members.me.record.region)
        return (
            member.healthy and member.beat.state != "faulty" and node.region in allowed and node.tenant in ("", tenant)
        )

    def _find_regions(self, name: str, tenant: str) -> list[list[Member]]:
        here, listed = self._members.me.record.region, self._records.models.get(name)
        regions, spare = defaultdict(list), []
        for member, holding in sorted(self.holdings(name), key=lambda pair: pair[0].name):
            node, state = member.record, member.beat.state
            if not (holding.card and member.is_linked and self._may_serve(member, tenant)):
                continue
            is_outdated = listed and (holding.failed == listed.revision or not listed.runs_on(node))
            if node.drained or state == "leaving" or is_outdated:
                spare.append(member)
            else:
                regions[node.region].append(member)
        nearest = sorted(regions, key=lambda x: (x != here, min(each.round_trip_ms for each in regions[x])))
        return [regions[region] for region in nearest] or [spare] * bool(spare)

    def _catch_up(self) -> None:
        if self._changes == self._members.changes:
            return
        self._changes, self._regions, listed = self._members.changes, {}, self._records.models
        self._holdings, claims = defaultdict(list), []
        for member in self._members:
            claims += [(False, tenant, name) for name, tenant in member.record.declared.items()]
            for name, holding in member.stock.items():
                self._holdings[name].append((member, holding))
                claims += [(bool(holding.card), holding.row.tenant or "", name)] * member.healthy
        # The nodes that serve it have the last word. Where they disagree, it is private.
        self._owners = {name: tenant for _, tenant, name in sorted(claims)}
        for name, record in listed.items():
            self._owners[name] = record.listing.tenant or ""
            self._holdings[name].sort(key=lambda pair: pair[1].revision != record.revision)
        for holdings in self._holdings.values():
            holdings.sort(key=lambda pair: not pair[0].healthy)
        cards = {name: next((x.card for _, x in self._holdings[name] if x.card), None) for name in self._owners}
        self._cards = {name: card or self._cards.get(name) for name, card in cards.items()}
