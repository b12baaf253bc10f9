"""Changes the secret of a running Grid.

Each key has streams and buckets of its own. Once every listed node has the new key, a record in the register turns all
of them to it. What the old key's hold is then copied, and they are deleted whole, since NATS's files would keep the
bytes of single messages. Every step can be done again, by any node.
"""

import asyncio
import contextlib

from substrate.accounts.record_store import Records as Changes
from substrate.core.errors import SubstrateError
from substrate.core.faults import log
from substrate.grid.models.bucket import Bucket, bucket_name
from substrate.grid.peers.members import Members
from substrate.grid.secret import DamagedFileError
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.header import check_header, write_header
from substrate.grid.shared.record_store import SharedRecordStore
from substrate.grid.shared.records import KeyInUse, Records
from substrate.grid.shared.stream import TABLES, Stream, decrypted, names_of_streams, stream_name

_EVERY_S = 0.5


class Rotation:
    def __init__(self, bus: Bus, record_store: SharedRecordStore, records: Records, members: Members) -> None:
        self._bus, self._record_store, self._records, self._members = bus, record_store, records, members
        self._old, self._new, self._said = bus.keyring.keys[-1], bus.keyring.newest, ""

    async def run(self) -> None:
        if self._old is self._new:
            return
        while True:
            try:
                with self._bus.reaching():
                    if await self._step():
                        break
            except SubstrateError as error:
                self._say(error.message)
            await asyncio.sleep(_EVERY_S)
        log.info("the Grid's secret is changed; start the nodes without SUBSTRATE_GRID_OLD_SECRET")

    async def _step(self) -> bool:
        """Whether nothing of the old key is left."""
        bus, members, region = self._bus, self._members, self._members.me.record.region
        able = [each for each in members.healthy if self._old.id in each.record.keys]
        leads = all(members.me.name <= each.name for each in able)
        if bus.keyring.current is self._old:
            if lacking := self._lacking():
                self._say(f"it waits for {', '.join(lacking[:10])} to start with the new one, or to be removed")
            elif leads:
                await self._record_store.change(self._turn)
            return False
        await check_header(bus)
        if not (left := await names_of_streams(bus, f"substrate_{self._old.id}_")):
            return not bus.keyring.find(self._old.id) or await self._finish(left)
        if leads and bus.keyring.find(self._old.id):
            await write_header(bus, self._old, self._new)
        if all(members.me.name <= each.name for each in able if each.record.region == region):
            await self._move_bucket(region)  # so private weights stay in their region
        if not leads:
            return False
        known = members.regions | {each.region for each in self._records.models.values()}
        for deserted in known - members.regions:
            await self._move_bucket(deserted)
        if awaited := [each for each in sorted(known) if f"OBJ_{bucket_name(self._old, each)}" in left]:
            self._say(f"it waits for a node in each of {', '.join(awaited)} to encrypt the models' files anew")
            return False
        return await self._finish(left)

    def _lacking(self) -> list[str]:
        return sorted(name for name, node in self._records.nodes.items() if self._new.id not in node.keys)

    def _turn(self) -> Changes:
        return {} if self._lacking() else {("secret", "grid"): KeyInUse(self._new.id)}

    async def _move_bucket(self, region: str) -> None:
        bus = self._bus
        if not (old := await Bucket.find(bus, self._old, region)):
            return
        before = await bus.jetstream.stream_info(old.stream)
        new = await Bucket.open(bus, self._new, region, before.cluster.name if before.cluster else None)
        for digest in await old.files():
            if await new.size_of(digest) is None:
                with contextlib.suppress(DamagedFileError):  # the nodes that hold its model put it there again
                    async with old.get(digest) as chunks:
                        await new.put(digest, chunks)
        await asyncio.sleep(_EVERY_S)
        if (await bus.jetstream.stream_info(old.stream)).state.last_seq == before.state.last_seq:  # or an add goes on
            await bus.jetstream.delete_stream(old.stream)

    async def _finish(self, left: set[str]) -> bool:
        """The register is filled from the nodes' own copies, as after a loss of NATS's files."""
        bus, old = self._bus, self._old
        await self._record_store.carry_over()
        for table in (each for each in TABLES if stream_name(old, each) in left):
            await Stream(bus, table).absorb(stream_name(old, table), lambda *message: decrypted(old, *message))
        await write_header(bus, self._new)
        for name in await names_of_streams(bus, f"substrate_{old.id}_"):
            await bus.jetstream.delete_stream(name)
        return False

    def _say(self, state: str) -> None:
        if state != self._said:
            log.info("the Grid's secret is being changed: %s", state)
        self._said = state
