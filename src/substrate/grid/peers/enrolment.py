"""This node's own record in the register, by which the others know of it."""

import asyncio
import contextlib

from msgspec.structs import replace

from substrate.accounts.record_store import Records as Changes
from substrate.accounts.record_store import RecordStore
from substrate.core.errors import SetupError, SubstrateError
from substrate.grid.models.artifacts import Artifacts
from substrate.grid.peers.member import BEAT_MS
from substrate.grid.peers.members import Members
from substrate.grid.shared.records import NodeRecord, Records


class Enrolment:
    def __init__(
        self, own: NodeRecord, record_store: RecordStore, records: Records, members: Members, artifacts: Artifacts
    ) -> None:
        self._own, self._record_store, self._records = own, record_store, records
        self._members, self._artifacts = members, artifacts
        self._earlier: NodeRecord | None = None  # what it was listed as before this run
        self._has_withdrawn = False

    async def check_name(self) -> None:
        if self._own.name in self._records.nodes:
            await asyncio.sleep(2.5 * BEAT_MS / 1000)
        if self._members.has_namesake:
            raise SetupError(f"--node: a node named {self._own.name} is running in this Grid; give each its own name")

    async def enrol(self) -> None:
        def decide() -> Changes:
            self._earlier = self._records.nodes.get(own.name)
            old = self._earlier or own
            return {("node", own.name): replace(own, drained=old.drained, tenant=own.tenant or old.tenant)}

        own = self._own
        await self._artifacts.open_bucket()
        await self._record_store.change(decide)

    async def renew(self) -> None:
        """If the node started without NATS, or NATS has lost its record."""
        is_taken = self._members.has_namesake and self._own.name in self._records.nodes
        if not (self._is_listed() or is_taken or self._has_withdrawn):
            await self.enrol()

    async def withdraw(self) -> None:
        """A start that fails leaves no node or model behind."""
        self._has_withdrawn = True
        with contextlib.suppress(SubstrateError):
            if self._is_listed():
                await self._record_store.change(lambda: {("node", self._own.name): self._earlier})

    def _is_listed(self) -> bool:
        return bool((listed := self._records.nodes.get(self._own.name)) and listed.run == self._own.run)
