"""The register's records in a Grid. A stream orders the changes, and the node's own file is a copy of it."""

import asyncio
import contextlib
import hashlib
import random
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import msgspec

from substrate.accounts.record_store import Records, RecordStore, encode_record, put_record
from substrate.core.errors import UnavailableError
from substrate.grid.secret import Key
from substrate.grid.shared.bus import PATIENCE_S, Bus
from substrate.grid.shared.records import KeyInUse
from substrate.grid.shared.stream import Message, OvertakenError, Stream
from substrate.store.sharing import has_joined, join_stream, set_cursor
from substrate.store.store import Store

Line = tuple[str, str, str | None, int]  # a record's kind, name, JSON and stamp
UNCHANGED = "nothing was changed"
CATCH_UP_S = 15.0  # that a writer waits for another node, whose busy disk may take seconds over one commit

_UNSENT = """SELECT kind, name, body, stamp FROM unsent JOIN register
    ON kind = substr(key, 1, instr(key, ' ') - 1) AND name = substr(key, instr(key, ' ') + 1)
    WHERE stream = 'register' ORDER BY unsent.serial LIMIT 200"""
# Whether this node's record holds against the stream's: a revocation does, and else the later of the two. So the first
# node to refill an emptied NATS cannot undo what was changed while it was away.
_OURS_HOLDS = """SELECT 1 FROM register WHERE kind = ?1 AND name = ?2
    AND (json_extract(body, '$.revoked') IS NOT NULL, stamp) > (json_extract(?3, '$.revoked') IS NOT NULL, ?4)
    AND EXISTS (SELECT 1 FROM unsent WHERE stream = 'register' AND key = ?1 || ' ' || ?2)"""


class _Change(msgspec.Struct):
    """A line as the stream has it: with names, so that a later release can add to it."""

    kind: str
    name: str
    body: str | None
    stamp: int


class SharedRecordStore(RecordStore):
    def __init__(self, bus: Bus, store: Store) -> None:
        super().__init__(store)
        self.announce: Callable[[int, Sequence[Line]], Awaitable[object]] | None = None
        self.may_have_unsent = True
        self._bus, self._stream = bus, Stream(bus, self.name, check_s=1, max_msgs_per_subject=1)
        self._id, self._cursor, self._moved = "", 0, asyncio.Event()
        self._stamp: int = store.read_now(lambda x: x.execute("SELECT max(stamp) FROM register").fetchone()[0]) or 0
        self.follow(self._note_key)

    @property
    def has_a_copy(self) -> bool:
        return self.store.read_now(has_joined)

    async def run(self) -> None:
        await self._stream.persist(self._follow)

    async def change(self, decide: Callable[[], Records]) -> None:
        def stamped() -> list[Line]:
            stamp = max(self._stamp + 1, int(time.time() * 1000))
            return [(kind, name, encode_record(each), stamp) for (kind, name), each in decide().items()]

        await self._write(stamped)

    async def carry_over(self) -> None:
        """Gives the Grid the records that only this node has. Where the Grid's holds, it has replaced ours."""
        while await self._write(lambda: self.store.read_now(lambda x: list(map(tuple, x.execute(_UNSENT))))):
            pass
        self.may_have_unsent = False

    async def hear(self, last: int, lines: Sequence[Line]) -> None:
        """A writer's own word. A revocation holds from now, even if the stream is slow to bring it."""
        for kind, name, body, _ in lines:
            if kind == "key" and body and msgspec.json.decode(body).get("revoked"):
                self._tell(kind, name, body)
        await self._try_to_reach(self._bus.keyring.current, self._id, last)

    async def catch_up(self) -> None:
        """With all that the stream has now, as far as NATS lets it."""
        key = None
        with contextlib.suppress(UnavailableError):
            while key is not self._bus.keyring.current:
                await self._try_to_reach(key := self._bus.keyring.current, *await self._stream.open())

    async def _try_to_reach(self, key: Key, id: str, last: int) -> None:
        until_s = time.monotonic() + CATCH_UP_S
        while self._bus.is_up and time.monotonic() < until_s:
            with contextlib.suppress(UnavailableError):
                await self._reach(key, id, last)
                return

    async def _write(self, decide: Callable[[], Sequence[Line]]) -> Sequence[Line]:
        async with self._changing:
            while True:
                with _adding(UNCHANGED):
                    await self._reach(key := self._bus.keyring.current, *await self._stream.open())
                if key is not self._bus.keyring.current:
                    continue
                lines, last = decide(), self._cursor
                with contextlib.suppress(OvertakenError), _adding("the change may or may not have been made"):
                    for line in lines:
                        topic = hashlib.sha256(msgspec.json.encode(line[:2])).hexdigest()[:32]
                        last = await self._stream.publish(topic, msgspec.json.encode(_Change(*line)), after=last)
                    break
                await asyncio.sleep(random.random() / 50)
        if lines and self.announce:
            await self.announce(last, lines)
        with _adding("the change is made, and this node will have it soon"):
            await self._reach(key, self._id, last)
        return lines

    async def _reach(self, key: Key, id: str, last: int) -> None:
        """The record that turns the Grid from that key is the last of its stream."""
        with self._bus.reaching():
            async with asyncio.timeout(PATIENCE_S) as patience:
                while key is self._bus.keyring.current and (self._id != id or self._cursor < last):
                    self._moved.clear()
                    await self._moved.wait()
                    patience.reschedule(asyncio.get_running_loop().time() + PATIENCE_S)

    def _note_key(self, kind: str, _: str, body: str | None) -> None:
        keyring = self._bus.keyring
        if kind == "secret" and body and msgspec.json.decode(body, type=KeyInUse).id == keyring.newest.id:
            keyring.current = keyring.newest

    async def _follow(self) -> None:
        id, last = await self._stream.open()
        if id != self._id or last < self._cursor:
            self._cursor = await self.store.apply(lambda x: join_stream(x, self.name, id, last, self.keys))
            self._id, self.may_have_unsent = id, True
            self._moved.set()
        await self._stream.follow(self._cursor, self._take_messages)

    async def _take_messages(self, messages: list[Message], cursor: int) -> None:
        lines = [msgspec.structs.astuple(msgspec.json.decode(data, type=_Change)) for _, data in messages]

        def write(database: sqlite3.Connection) -> list[Line]:
            taken = [line for line in lines if not database.execute(_OURS_HOLDS, line).fetchone()]
            for kind, name, body, stamp in taken:
                put_record(database, kind, name, body, stamp)
                database.execute("DELETE FROM unsent WHERE stream = ? AND key = ?", (self.name, f"{kind} {name}"))
            set_cursor(database, self.name, cursor)
            return taken

        try:
            taken = await self.store.apply(write)
        except UnavailableError:  # a full disk must not keep a revocation out
            self.store.put(write)
            taken = lines
        for kind, name, body, stamp in taken:
            self._stamp = max(self._stamp, stamp)
            self._tell(kind, name, body)
        self._cursor = cursor
        self._moved.set()


@contextlib.contextmanager
def _adding(outcome: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{error.message}; {outcome}", code=error.code) from error
