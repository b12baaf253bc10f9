"""The Grid's list of models, as an admin reads and changes it at any node.

One node loads a new model on trial, and only then is it listed. So one that cannot be loaded changes nothing.
"""

import contextlib
import secrets
from collections.abc import Collection
from dataclasses import replace

import msgspec
from msgspec import structs

from substrate.accounts.record_store import Records as Changes
from substrate.accounts.record_store import RecordStore
from substrate.compiler.formats import NEEDS_FP8
from substrate.core.errors import RequestError, SetupError, SubstrateError
from substrate.core.threads import in_thread
from substrate.grid.models.artifacts import Artifacts, files_for
from substrate.grid.models.cards import GridCards
from substrate.grid.peers.member import Member
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Look, Settle, Trial, Tried
from substrate.grid.shared.records import ModelRecord, Records
from substrate.registry.admin import Row, row_for
from substrate.registry.card import no_such_model
from substrate.registry.catalog import check_no_adapters, load_cancelled
from substrate.registry.defaults import Defaults
from substrate.registry.listing import Listing
from substrate.registry.places import Places
from substrate.store.cache import content_digest

# Failures that another node may not have.
_OF_THE_NODE = "insufficient_memory", "storage_failed", "node_lost", "model_unavailable"


class GridModelAdmin:
    def __init__(
        self, record_store: RecordStore, records: Records, members: Members, cards: GridCards, artifacts: Artifacts
    ) -> None:
        self._record_store, self._records, self._members, self._cards = record_store, records, members, cards
        self._artifacts = artifacts
        self._wanted: dict[str, str] = {}  # the name of each revision that this node is adding, until it is cancelled

    def rows(self) -> dict[str, Row]:
        return {name: self._row(name) for name in self._cards.names}

    async def put(self, name: str, listing: Listing, replicas: int | None, places: Places | None = None) -> Row:
        """`places` are those of a model that this node had before it joined."""
        self._wanted[revision := secrets.token_hex(8)] = name
        try:
            return await self._put(name, revision, listing, replicas, places)
        finally:
            self._wanted.pop(revision, None)

    def is_changing(self, name: str) -> bool:
        return name in self._wanted.values() or any(x.row.progress for _, x in self._cards.holdings(name))

    def cancel(self, name: str) -> None:
        """What was asked of this node is not listed, however far its trial has come."""
        self._wanted = {revision: other for revision, other in self._wanted.items() if other != name}

    async def _put(
        self, name: str, revision: str, listing: Listing, replicas: int | None, places: Places | None
    ) -> Row:
        await self._record_store.change(dict)  # which says at once if NATS is down
        old, here = self._records.models.get(name), self._members.me.record.region
        listing = self._inheriting(name, listing)
        stays = listing.tenant or listing.is_upstream  # in the region that it was first added in
        regions = self._records.regions_for(listing.tenant or "", old.region if old and stays else here)
        try:
            files, main, drafts_main, commit = await in_thread(
                lambda: files_for(listing, places or Places.of(listing), bool(places) or here in regions)
            )
            digests = await in_thread(lambda: {file: content_digest(path) for file, path in files.items()})
        except OSError as error:
            raise SetupError(f"cannot read {listing.source}: {error.strerror}") from error
        record = ModelRecord(
            name=name,
            revision=revision,
            listing=listing,
            region=here if here in regions else min(regions),
            replicas=replicas or (old.replicas if old else None),
            files=digests,
            main=main,
            drafts_main=drafts_main,
            commit=commit,
        )
        first, *others = self._nodes_for(record)
        tester = None

        def check_wanted() -> None:
            if revision not in self._wanted:
                raise load_cancelled(name)

        def decide() -> Changes:
            nonlocal old
            check_wanted()
            old = self._records.models.get(name)
            return {("model", name): record}

        try:
            await self._artifacts.upload(files, digests, first.record.region)
            check_wanted()
            tester, tried = await self._try(record, [first, *others])
            record = structs.replace(record, weights=tried.weights, bytes=tried.bytes)
            await self._record_store.change(decide)
        except SubstrateError:
            with contextlib.suppress(SubstrateError):
                if tester:
                    await tester.ask(Settle(name))
            await self._release(digests.values())
            raise
        await self._settle(name, old)
        row, behind = self._row(name), self._behind(record)
        reasons = [row.error, *(f"{node}: it does not have this version yet" for node in behind)]
        return replace(row, error="; ".join(filter(None, reasons)) or None)

    async def remove(self, name: str) -> None:
        old = None

        def decide() -> Changes:
            nonlocal old
            old = self._records.models.get(name)
            if name not in self._cards.names:
                raise no_such_model(name, self._cards.names)
            check_no_adapters(name, [other for other, row in self.rows().items() if row.base == name])
            return {("model", name): None} | {
                ("node", node.name): structs.replace(
                    node, declared={x: y for x, y in node.declared.items() if x != name}
                )
                for node in self._records.nodes.values()
                if name in node.declared
            }

        await self._record_store.change(decide)
        await self._settle(name, old)

    def _inheriting(self, name: str, listing: Listing) -> Listing:
        """A swap keeps what it does not mention, so that it cannot make a private model public by an oversight."""
        if name not in self._cards.names:
            return listing
        old = self._row(name)
        if listing.tenant is None:
            listing = structs.replace(listing, tenant=old.tenant)
        return listing.inheriting(old.pinned or None, old.idle, msgspec.convert(old.defaults, Defaults | None))

    def _nodes_for(self, record: ModelRecord) -> list[Member]:
        """For its trial. One that holds the old version comes first, since it can tell whether the new one fits in."""
        base, me = record.listing.base, self._members.me
        able = [x for x in self._members.active if self._records.may_hold(x.record, record) and x.beat.state == "ready"]
        able = [x for x in able if base in x.stock] or able
        if record.needs_fp8 and not any(x.record.has_fp8 for x in self._members):
            raise SetupError(f"{NEEDS_FP8}, and no node has one; use int8, int4 or bf16", param="weights")
        if not able:
            message = f"no node that may hold {record.name} is ready; see `substrate nodes`, and the tenant's regions"
            raise RequestError(message, status=409, code="conflict")
        own = record.listing.tenant or ""
        return sorted(
            able,
            key=lambda x: (
                record.name not in x.stock,
                x.record.tenant != own,
                x.record.region != me.record.region,
                -x.beat.free_bytes,
            ),
        )[:3]

    async def _try(self, record: ModelRecord, nodes: list[Member]) -> tuple[Member, Tried]:
        first, *others = nodes
        try:
            tried: Tried = await first.ask(Trial(msgspec.json.encode(record)))
        except SubstrateError as error:
            if others and error.code in _OF_THE_NODE:
                return await self._try(record, others)
            raise
        finally:
            await self._members.ask_all(Look([first.name]))
        return first, tried

    async def _settle(self, name: str, old: ModelRecord | None) -> None:
        """On return, each node that could has made the change, and all have seen what the holders hold."""
        before = [member.name for member, _ in self._cards.holdings(name)]
        await self._members.ask_all(Settle(name))
        await self._members.look(self._members.peers, at_all=True)
        await self._members.ask_all(Look([*before, *(member.name for member, _ in self._cards.holdings(name))]))
        await self._release(old.files.values() if old else ())

    def _behind(self, record: ModelRecord) -> list[str]:
        """The nodes that could run it but serve another revision, and have no error of their own to show for that."""
        if not (listed := self._records.models.get(record.name)) or listed.revision != record.revision:
            return []  # a later change has replaced it
        held = ((member, x) for member, x in self._cards.holdings(record.name) if member.healthy and x.card)
        others = (member for member, x in held if x.revision != record.revision and not x.row.error)
        return [member.name for member in others if record.runs_on(member.record)]

    async def _release(self, digests: Collection[str]) -> None:
        needed = {digest for record in self._records.models.values() for digest in record.files.values()}
        await self._artifacts.delete({*digests} - needed, self._members.regions)

    def _row(self, name: str) -> Row:
        record, holdings = self._records.models.get(name), self._cards.holdings(name)
        rows = {member.name: holding.row for member, holding in holdings if member.healthy}
        known = next((x.row for _, x in holdings if x.card), next((x.row for _, x in holdings), Row(name=name)))
        nodes = tuple(sorted(node for node, row in rows.items() if row.resident))
        return replace(
            row_for(name, record.listing) if record else known,
            kind=known.kind,
            version=known.version,
            commit=record.commit if record else known.commit,
            weights=known.weights,
            tenant=self._cards.owner_of(name) or None,
            resident=bool(nodes),
            nodes=nodes,
            replicas=record.replicas if record else None,
            progress=next((row.progress for row in rows.values() if row.progress), None),
            error="; ".join(f"{node}: {row.error}" for node, row in rows.items() if row.error) or None,
            upstream_error=next((row.upstream_error for row in rows.values() if row.upstream_error), None),
            declared=any(name in node.declared for node in self._records.nodes.values()),
        )
