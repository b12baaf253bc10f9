"""Encrypts what a Grid of Substrate 0.1.0 has in NATS, which was only signed. If cut short, it can be run again."""

import asyncio
import contextlib
import hmac
import os
import ssl
from collections.abc import Sequence

from nats.js.errors import NotFoundError

from substrate.core.errors import SetupError
from substrate.grid.models.bucket import Bucket, chunks_of, objects_in
from substrate.grid.secret import Keyring
from substrate.grid.shared.bus import PATIENCE_S, Bus
from substrate.grid.shared.header import ANOTHER_SECRET, HEADER, check_header
from substrate.grid.shared.stream import TABLES, Message, Stream, names_of_streams

_BUCKETS = "OBJ_substrate_models_"
_SIGNATURE_BYTES = 32
_LISTEN_S = 1.0  # for five heartbeats


async def upgrade(urls: Sequence[str], tls: ssl.SSLContext, secret: str, old_secret: str = "") -> bool:
    """Returns whether there was anything to do. With `old_secret`, the secret is changed on the way."""
    bus = Bus(urls, tls, Keyring(secret))
    running = asyncio.create_task(bus.run())
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while not bus.is_up:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        with bus.reaching():
            return await _upgrade(bus, hmac.digest(os.fsencode(old_secret or secret), b"substrate grid", "sha256"))
    finally:
        while running.cancel():  # NATS's client may swallow a cancellation
            await asyncio.wait([running], timeout=0.2)


async def _upgrade(bus: Bus, signer: bytes) -> bool:
    def verified(subject: str, signed: bytes) -> Message | None:
        signature, data = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        is_good = hmac.compare_digest(signature, hmac.digest(signer, subject.encode() + b" " + data, "sha256"))
        return (subject.split(".", 2)[2], data) if is_good else None

    jetstream = bus.jetstream
    try:
        description = (await jetstream.stream_info(HEADER)).config.description or ""
    except NotFoundError:
        return False
    match description.split():
        case ["format", "1", "id", id, "proof", proof]:
            if proof != hmac.digest(signer, f"proof\0{id}".encode(), "sha256").hex():
                raise SetupError(ANOTHER_SECRET)
        case _:
            await check_header(bus)
            return False
    heard = await bus.client.subscribe("substrate.>")
    await asyncio.sleep(_LISTEN_S)
    if heard.pending_msgs:
        raise SetupError("nodes of this Grid are still running; stop them all first")
    await heard.unsubscribe()
    for name in await names_of_streams(bus, "substrate_models_"):
        await _move_bucket(bus, name)
    left = await names_of_streams(bus, "substrate_")
    for table in (*TABLES, "register"):  # the last one says which format the Grid has
        if (name := f"substrate_{table}") in left:
            await Stream(bus, table).absorb(name, verified)
    await check_header(bus)
    return True


async def _move_bucket(bus: Bus, stream: str) -> None:
    cluster = (await bus.jetstream.stream_info(stream)).cluster
    new = await Bucket.open(bus, bus.keyring.current, stream.removeprefix(_BUCKETS), cluster.name if cluster else None)
    for info in await objects_in(await bus.jetstream.object_store(stream.removeprefix("OBJ_"))):
        if await new.size_of(info.name) is None:
            async with chunks_of(bus, info) as chunks:
                await new.put(info.name, chunks)
    await bus.jetstream.delete_stream(stream)
