"""One stream of JetStream, whose messages are encrypted. Its readers keep their own place, so NATS keeps none."""

import asyncio
import contextlib
import dataclasses
import json
import math
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError

from substrate.core.errors import SubstrateError
from substrate.core.faults import log, log_fault
from substrate.grid.secret import Key
from substrate.grid.shared.bus import PATIENCE_S, Bus
from substrate.grid.shared.header import check_header

TABLES = "traces", "usage", "audit", "uptime"  # the streams whose messages can be merged in any order
_BATCH, _STORED_BATCH = 64, 16
_STALL_S = 15
_WRONG_LAST_SEQUENCE = (10071, 10164)
_NAME_IN_USE = 10058
_RETRY_S = 0.25
_ELECTION_S = 15.0  # NATS has a new leader well before

Message = tuple[str, bytes]  # its topic, and its data


class OvertakenError(Exception):
    """Another node has written first."""


class Stream:
    def __init__(self, bus: Bus, name: str, check_s: int = 5, **limits: Any) -> None:
        """A reader that hears nothing for `check_s` makes sure that NATS still knows it."""
        self._check_s = check_s
        self._bus, self._limits, self._name = bus, limits, name

    async def open(self) -> tuple[str, int]:
        """Its id, which a stream that is made again does not share, and the number of its last message."""
        with self._bus.reaching():
            await check_header(self._bus)
            info = await self._find_or_create(self._limits)
        return info.config.description or "", info.state.last_seq

    async def publish(self, topic: str, data: bytes, after: int | None = None) -> int:
        """With `after`, only if that is still the last message."""
        key, headers = self._bus.keyring.current, None if after is None else {"Nats-Expected-Last-Sequence": str(after)}
        subject = self._subject(key, key.conceal(topic))
        with self._bus.reaching():
            try:
                encrypted = key.encrypt(subject, topic.encode() + b" " + data)
                return (await self._bus.jetstream.publish(subject, encrypted, PATIENCE_S, headers=headers)).seq
            except APIError as error:
                raise OvertakenError if error.err_code in _WRONG_LAST_SEQUENCE else error from None

    async def purge(self, topic: str) -> None:
        subject = self._subject(key := self._bus.keyring.current, key.conceal(topic))
        with self._bus.reaching():
            await self._bus.jetstream.purge_stream(stream_name(key, self._name), subject=subject)

    async def follow(self, after: int, take: Callable[[list[Message], int], Awaitable[None]]) -> None:
        """Hands on messages in order, with the number of the last. It raises as soon as one may have been lost, and
        returns once the Grid has turned to another key, which has another stream."""
        key, config = self._bus.keyring.current, _reader(after)
        with self._bus.reaching():
            consumer = await self._bus.jetstream.add_consumer(stream_name(key, self._name), config)
            async with contextlib.aclosing(self._pull(key, consumer.name)) as batches:
                async for messages, last in batches:
                    if last and key is self._bus.keyring.current:
                        await take(messages, last)
                    if key is not self._bus.keyring.current:
                        return

    async def absorb(self, other: str, read: Callable[[str, bytes], Message | None]) -> None:
        """Takes the messages and the limits of another stream, and deletes that."""
        jetstream = self._bus.jetstream
        config = (await jetstream.stream_info(other)).config
        limits = {name: getattr(config, name) for name in ("max_age", "max_bytes", "max_msgs_per_subject")}
        if limits["max_bytes"] == -1:  # an earlier try may have lifted it, and been cut short
            limits["max_bytes"] = self._limits.get("max_bytes", -1)
        await jetstream.update_stream(dataclasses.replace(config, max_bytes=-1))  # NATS may not have room for both
        await self._find_or_create(limits)
        async for each in stored(self._bus, other):
            if message := read(each.subject, each.data):
                await self.publish(*message)
        await jetstream.delete_stream(other)

    async def persist(self, work: Callable[[], Awaitable[None]]) -> None:
        """Begins `work` again whenever it fails, and says so once if that lasts though NATS is in reach."""
        since_s = failed_s = -math.inf
        while True:
            try:
                await work()
            except SubstrateError as error:
                quiet_s, failed_s = time.monotonic() - failed_s, time.monotonic()
                since_s = since_s if self._bus.is_up and quiet_s < 3 * PATIENCE_S else failed_s
                if failed_s - since_s > _ELECTION_S:
                    log.warning("the stream of %s is not kept up: %s", self._name, error.message)
                    since_s = math.inf
            except Exception as fault:
                log_fault(f"the stream of {self._name} failed", fault)
                await asyncio.sleep(10)
            await asyncio.sleep(_RETRY_S)

    async def _pull(self, key: Key, consumer: str) -> AsyncGenerator[tuple[list[Message], int]]:
        client, name, delivered = self._bus.client, stream_name(key, self._name), 0
        pull = json.dumps({"batch": _BATCH, "expires": self._check_s * 10**9}).encode()
        replies = await client.subscribe(inbox := client.new_inbox())
        try:
            while True:
                await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{name}.{consumer}", pull, inbox)
                messages, last = list[Message](), 0
                for _ in range(_BATCH):
                    if not (reply := await replies.next_msg(self._check_s + 1)).reply:  # the pull has run out
                        state = (await self._bus.jetstream.consumer_info(name, consumer)).delivered
                        if not state or state.consumer_seq != delivered:
                            raise TimeoutError
                        break
                    if reply.metadata.sequence.consumer != (delivered := delivered + 1):
                        raise TimeoutError
                    last = reply.metadata.sequence.stream
                    if message := decrypted(key, reply.subject, reply.data):
                        messages.append(message)
                    if not replies.pending_msgs:
                        yield messages, last
                        messages, last = [], 0
                yield messages, last
        finally:
            with contextlib.suppress(Exception):
                await replies.unsubscribe()

    async def _find_or_create(self, limits: dict[str, Any]) -> StreamInfo:
        def create(copies: int) -> Awaitable[StreamInfo]:
            config = StreamConfig(name, secrets.token_hex(8), [self._subject(key, "*")], num_replicas=copies, **limits)
            return jetstream.add_stream(config)

        jetstream, name = self._bus.jetstream, stream_name(key := self._bus.keyring.current, self._name)
        with contextlib.suppress(NotFoundError):
            return await jetstream.stream_info(name)
        try:
            return await self._bus.replicated(create)
        except APIError as error:
            if error.err_code != _NAME_IN_USE:
                raise
        return await jetstream.stream_info(name)

    def _subject(self, key: Key, token: str) -> str:
        return f"substrate.{key.id}.{self._name}.{token}"


def stream_name(key: Key, name: str) -> str:
    return f"substrate_{key.id}_{name}"


def decrypted(key: Key, subject: str, encrypted: bytes) -> Message | None:
    topic, _, data = (key.decrypt(subject, encrypted) or b"").partition(b" ")
    return (topic.decode(), data) if topic else None


async def names_of_streams(bus: Bus, prefix: str) -> set[str]:
    """Those of buckets too."""
    found = list[StreamInfo]()
    while page := await bus.jetstream.streams_info(len(found)):
        found += page
    return {name for each in found if (name := each.config.name or "").removeprefix("OBJ_").startswith(prefix)}


async def stored(bus: Bus, stream: str, subject: str | None = None) -> AsyncGenerator[Msg]:
    """The messages that a stream has now. It raises if one is lost on the way."""
    consumer = await bus.jetstream.add_consumer(stream, _reader(0, subject))
    reader, count, delivered = await bus.jetstream.pull_subscribe_bind(consumer.name, stream), consumer.num_pending, 0
    try:
        while count and delivered < count:
            for message in await reader.fetch(min(_STORED_BATCH, count - delivered), _STALL_S):
                if message.metadata.sequence.consumer != (delivered := delivered + 1):
                    raise TimeoutError
                count = min(count, delivered + message.metadata.num_pending) if not subject else count  # some expire
                yield message
    finally:
        with contextlib.suppress(Exception):
            await reader.unsubscribe()


def _reader(after: int, subject: str | None = None) -> ConsumerConfig:
    return ConsumerConfig(
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        filter_subject=subject,
        ack_policy=AckPolicy.NONE,
        inactive_threshold=20,
        num_replicas=1,
        mem_storage=True,
    )
