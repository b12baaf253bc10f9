"""One stream of JetStream, whose messages are signed. Its readers keep their own place, so NATS keeps none for them."""

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError

from substrate.core.errors import SetupError, SubstrateError
from substrate.core.faults import log, log_fault
from substrate.grid.shared.bus import PATIENCE_S, Bus

FORMAT = 1
_BATCH = 64
_WRONG_LAST_SEQUENCE = (10071, 10164)
_RETRY_S = 0.25
_ELECTION_S = 15.0  # NATS has a new leader well before

Message = tuple[str, bytes]  # its topic, and its data


class OvertakenError(Exception):
    """Another node has written first."""


class Stream:
    def __init__(self, bus: Bus, name: str, check_s: int = 5, **limits: Any) -> None:
        """A reader that hears nothing for `check_s` makes sure that NATS still knows it."""
        self._check_s = check_s
        self._bus, self._limits, self._name, self._prefix = bus, limits, f"substrate_{name}", f"substrate.{name}."

    async def open(self) -> tuple[str, int]:
        """Its id, which a stream that is made again does not share, and the number of its last message."""
        with self._bus.reaching():
            try:
                info = await self._bus.jetstream.stream_info(self._name)
            except NotFoundError:
                info = await self._bus.replicated(self._create)
        match (info.config.description or "").split():
            case ["format", found, *_] if found != str(FORMAT):
                raise SetupError(f"this Grid has format {found}, from a newer Substrate; this one reads {FORMAT}")
            case ["format", _, "id", id, "proof", proof] if self._bus.secret.is_proof(proof, id):
                return id, info.state.last_seq
        advice = "give all nodes the same SUBSTRATE_ADMIN_KEY, or the same SUBSTRATE_GRID_SECRET"
        raise SetupError(f"this Grid was begun with another secret; {advice}")

    async def publish(self, topic: str, data: bytes, after: int | None = None) -> int:
        """With `after`, only if that is still the last message."""
        subject, headers = self._prefix + topic, None if after is None else {"Nats-Expected-Last-Sequence": str(after)}
        with self._bus.reaching():
            try:
                signed = self._bus.secret.sign(subject, data)
                return (await self._bus.jetstream.publish(subject, signed, PATIENCE_S, headers=headers)).seq
            except APIError as error:
                raise OvertakenError if error.err_code in _WRONG_LAST_SEQUENCE else error from None

    async def purge(self, topic: str) -> None:
        with self._bus.reaching():
            await self._bus.jetstream.purge_stream(self._name, subject=self._prefix + topic)

    async def follow(self, after: int, take: Callable[[list[Message], int], Awaitable[None]]) -> None:
        """Hands on messages in order, with the number of the last. It raises as soon as one may have been lost."""
        config = ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=after + 1,
            ack_policy=AckPolicy.NONE,
            inactive_threshold=20,
            num_replicas=1,
            mem_storage=True,
        )
        with self._bus.reaching():
            consumer = await self._bus.jetstream.add_consumer(self._name, config)
            async with contextlib.aclosing(self._pull(consumer.name)) as batches:
                async for messages, last in batches:
                    if last:
                        await take(messages, last)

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
                    log.warning("%s is not kept up: %s", self._name, error.message)
                    since_s = math.inf
            except Exception as fault:
                log_fault(f"{self._name} failed", fault)
                await asyncio.sleep(10)
            await asyncio.sleep(_RETRY_S)

    async def _pull(self, consumer: str) -> AsyncGenerator[tuple[list[Message], int]]:
        client, delivered = self._bus.client, 0
        pull = json.dumps({"batch": _BATCH, "expires": self._check_s * 10**9}).encode()
        replies = await client.subscribe(inbox := client.new_inbox())
        try:
            while True:
                await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._name}.{consumer}", pull, inbox)
                messages, last = list[Message](), 0
                for _ in range(_BATCH):
                    if not (reply := await replies.next_msg(self._check_s + 1)).reply:  # the pull has run out
                        state = (await self._bus.jetstream.consumer_info(self._name, consumer)).delivered
                        if not state or state.consumer_seq != delivered:
                            raise TimeoutError
                        break
                    if reply.metadata.sequence.consumer != (delivered := delivered + 1):
                        raise TimeoutError
                    last = reply.metadata.sequence.stream
                    if data := self._bus.secret.verified(reply.subject, reply.data):
                        messages.append((reply.subject.removeprefix(self._prefix), data))
                    if not replies.pending_msgs:
                        yield messages, last
                        messages, last = [], 0
                yield messages, last
        finally:
            with contextlib.suppress(Exception):
                await replies.unsubscribe()

    async def _create(self, copies: int) -> StreamInfo:
        description = f"format {FORMAT} id {(id := secrets.token_hex(8))} proof {self._bus.secret.proof(id)}"
        config = StreamConfig(self._name, description, [f"{self._prefix}>"], num_replicas=copies, **self._limits)
        return await self._bus.jetstream.add_stream(config)
