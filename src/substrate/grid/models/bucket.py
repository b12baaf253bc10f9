"""One region's bucket in NATS's object store, under one key. Files are encrypted, and known by concealed digests."""

import asyncio
import contextlib
import functools
import io
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, Self

from nats.js.api import ObjectInfo, ObjectMeta, ObjectMetaOptions, Placement
from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from substrate.grid.secret import FileCipher, Key
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.stream import stored

CHUNK_BYTES = 2**17
_TAG_BYTES, _SALT_BYTES = 16, 32


def bucket_name(key: Key, region: str) -> str:
    return f"substrate_{key.id}_models_{key.conceal(region)}"


class Bucket:
    """Chunks come and go as iterators that block, so only a thread may step them. That is where they are encrypted."""

    def __init__(self, bus: Bus, key: Key, name: str, store: ObjectStore) -> None:
        self._bus, self._key, self._name, self._store, self.stream = bus, key, name, store, f"OBJ_{name}"

    @classmethod
    async def find(cls, bus: Bus, key: Key, region: str) -> Self | None:
        with contextlib.suppress(NotFoundError):
            return cls(bus, key, name := bucket_name(key, region), await bus.jetstream.object_store(name))
        return None

    @classmethod
    async def open(cls, bus: Bus, key: Key, region: str, cluster: str | None = None) -> Self:
        """NATS puts a new one in the cluster that was asked, unless another is named."""
        if found := await cls.find(bus, key, region):
            return found
        name, placement = bucket_name(key, region), Placement(cluster) if cluster else None
        create = functools.partial(bus.jetstream.create_object_store, name, placement=placement)
        return cls(bus, key, name, await bus.replicated(lambda count: create(replicas=count)))

    async def size_of(self, digest: str) -> int | None:
        with contextlib.suppress(NotFoundError):
            return (await self._store.get_info(self._key.conceal(digest))).size or 0
        return None

    async def files(self) -> dict[str, ObjectInfo]:
        """By digest."""
        labels = ((self._label_of(each), each) for each in await objects_in(self._store))
        return {label[_SALT_BYTES:].decode(): each for label, each in labels if label}

    async def put(self, digest: str, chunks: Iterator[bytes]) -> None:
        name, salt = self._key.conceal(digest), os.urandom(_SALT_BYTES)
        label = self._key.encrypt(name, salt + digest.encode()).hex()
        meta = ObjectMeta(name, label, options=ObjectMetaOptions(max_chunk_size=CHUNK_BYTES + _TAG_BYTES))
        await self._store.put(name, _Reader(FileCipher(self._key, digest, salt).encrypt(chunks)), meta)

    @contextlib.asynccontextmanager
    async def get(self, digest: str) -> AsyncIterator[Iterator[bytes]]:
        info = await self._store.get_info(self._key.conceal(digest))
        async with chunks_of(self._bus, info) as chunks:
            yield FileCipher(self._key, digest, self._label_of(info)[:_SALT_BYTES]).decrypt(chunks)

    async def delete(self, digest: str) -> None:
        if await self.size_of(digest) is not None:
            await self._store.delete(self._key.conceal(digest))

    async def loose_chunks(self) -> set[tuple[str, int]]:
        """The subject of each upload that has not ended, and how many chunks it has."""
        info = await self._bus.jetstream.stream_info(self.stream, subjects_filter=f"$O.{self._name}.C.>")
        whole = {_subject_of(each) for each in await objects_in(self._store)}
        return {(subject, count) for subject, count in (info.state.subjects or {}).items() if subject not in whole}

    def _label_of(self, info: ObjectInfo) -> bytes:
        with contextlib.suppress(ValueError):
            return self._key.decrypt(info.name, bytes.fromhex(info.description or "")) or b""
        return b""


async def objects_in(store: ObjectStore) -> list[ObjectInfo]:
    with contextlib.suppress(NotFoundError):
        return await store.list(ignore_deletes=True)
    return []


@contextlib.asynccontextmanager
async def chunks_of(bus: Bus, info: ObjectInfo) -> AsyncIterator[Iterator[bytes]]:
    """As they are stored."""

    async def read() -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(stored(bus, f"OBJ_{info.bucket}", _subject_of(info))) as messages:
            async for message in messages:
                yield message.data

    async def take() -> bytes | None:
        async with taking:
            return await anext(chunks, None)

    loop, chunks, taking = asyncio.get_running_loop(), read(), asyncio.Lock()
    try:
        yield iter(lambda: asyncio.run_coroutine_threadsafe(take(), loop).result(), None)
    finally:
        async with taking:
            await chunks.aclose()


def _subject_of(info: ObjectInfo) -> str:
    return f"$O.{info.bucket}.C.{info.nuid}"


class _Reader(io.BufferedIOBase):
    """NATS's client reads it in a thread, and makes one message of each read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def readinto(self, buffer: Any) -> int:
        chunk = next(self._chunks, b"")
        buffer[: len(chunk)] = chunk
        return len(chunk)
