"""Retained content in a Grid. It stays on the node that its request entered, and never passes through NATS."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from substrate.accounts.contents import Contents
from substrate.accounts.record_store import Records as Changes
from substrate.accounts.record_store import RecordStore
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.traces import Trace
from substrate.grid.peers.calls import Reply
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Erase, Export
from substrate.grid.shared.records import Erasure, Records

_MAX_OWED = 1000  # by one node to one tenant, so that the record fits a message of NATS


class GridContents:
    def __init__(self, own: Contents, record_store: RecordStore, records: Records, members: Members) -> None:
        self._own, self._record_store, self._records, self._members = own, record_store, records, members

    def add(self, trace: Trace, request: object, events: Sequence[Any]) -> None:
        if self._is_allowed_here(trace.tenant):
            self._own.add(trace, request, events)

    async def export(self, tenant: str, since: float | None, until: float | None) -> AsyncIterator[bytes]:
        """Node by node. All must answer, so that a part cannot pass for the whole."""
        if not self._is_allowed_here(tenant):
            message = "this tenant's content may not pass through this node's region"
            raise RequestError(message, status=403, code="region_not_allowed")
        if away := [each.name for each in self._members if not each.healthy]:
            message = (
                f"{', '.join(away[:20])} may keep some of it, and cannot be reached; an admin can remove such a node"
            )
            raise UnavailableError(message, code="node_lost")
        for member in self._members:
            await member.reach()
            with member.call(Export(tenant, since, until)) as replies:
                while page := await replies.next():
                    yield page
                    replies.hold(False)

    async def delete(self, tenant: str, id: str | None = None) -> int:
        """A node that is away deletes its part when it returns."""

        def note_owed() -> Changes:
            owed = {}
            for node in away:
                old = self._records.erasures.get(key := f"{node} {tenant}")
                before = (old.before if old and id else {}) | {id or "": time.time()}
                if len(before) > _MAX_OWED:
                    message = f"the node {node} is away, and owes {_MAX_OWED} deletions; delete all, or try later"
                    raise UnavailableError(message, code="node_lost")
                owed["erasure", key] = Erasure(node=node, tenant=tenant, before=before)
            return owed

        deleted, away = 0, []
        for member in self._members:
            try:
                deleted += await member.ask(Erase(tenant, id))
            except SubstrateError:
                away.append(member.name)
        if away:
            await self._record_store.change(note_owed)
        return deleted

    def owing(self, tenant: str) -> list[str]:
        """The nodes that have still to delete some of its content."""
        return sorted(each.node for each in self._records.erasures.values() if each.tenant == tenant)

    async def send_own(self, asked: Export, reply: Reply) -> None:
        async for page in self._own.export(asked.tenant, asked.since, asked.until):
            reply.may_go_on.clear()
            reply.say(page)
            await reply.may_go_on.wait()

    async def delete_owed(self) -> None:
        def note_done() -> Changes:
            return {("erasure", key): None for key, each in owed.items() if self._records.erasures.get(key) == each}

        owed = {key: each for key, each in self._records.erasures.items() if each.node == self._members.me.name}
        with contextlib.suppress(UnavailableError):
            for each in owed.values():
                for id, before in each.before.items():
                    await self._own.delete(each.tenant, id or None, before)
            if owed:
                await self._record_store.change(note_done)

    def _is_allowed_here(self, tenant: str) -> bool:
        return (here := self._members.me.record.region) in self._records.regions_for(tenant, here)
