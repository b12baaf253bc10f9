"""Delivers to an MQTT broker, with QoS 1.

It uses Paho itself. aiomqtt drops the reason in an acknowledgement, so a result that the broker had refused would be
erased as delivered.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode
from yarl import URL

from substrate.bridge.destination import CONNECT_S, REPLY_S, DeliveryError, why_unreached
from substrate.bridge.outbox import Delivery
from substrate.bridge.routes import Route
from substrate.bridge.topics import fill_topic

_OTHER_VERSION = 132


class Broker:
    def __init__(self, route: Route) -> None:
        self._route, self._thread = route, ThreadPoolExecutor(1, "mqtt")  # its own, which a dead host may hold up
        self._connection: _Connection | None = None

    async def send(self, delivery: Delivery) -> None:
        if not self._connection or self._connection.has_ended:
            self._connection = _Connection(self._route, self._thread)
        await self._connection.publish(fill_topic(self._route.topic or "", delivery.body), delivery.body)

    async def close(self) -> None:
        if self._connection:
            self._connection.end("the route was closed")
        self._thread.shutdown(wait=False)


class _Connection:
    """It is never made again, so Paho keeps nothing to send later: the outbox does that."""

    def __init__(self, route: Route, thread: ThreadPoolExecutor) -> None:
        self.has_ended, self._reason = False, ""
        self._loop, self._thread, self._greeted = asyncio.get_running_loop(), thread, asyncio.Event()
        self._acks: dict[int, asyncio.Future[str | None]] = {}  # each with why it is a refusal, if it is one
        protocol = MQTTv311 if route.mqtt_version == "3.1.1" else MQTTv5
        # A broker need take only ids of 1 to 23 letters and digits, and ends a connection whose id another has.
        id = f"substrate{secrets.token_hex(7)}"
        self._client = client = Client(CallbackAPIVersion.VERSION2, id, protocol=protocol, reconnect_on_failure=False)
        client.on_connect = lambda _, __, ___, reason, terms: self._tell(self._note_greeting, reason, terms)
        client.on_publish = lambda _, __, number, reason, ___: self._tell(self._note_ack, number, reason)
        client.on_disconnect = lambda _, __, ___, why, ____: self._tell(self.end, f"the broker hung up: {why}")
        thread.submit(self._connect, URL(route.url))

    async def publish(self, topic: str, body: bytes) -> None:
        was_sent, refusal = False, None
        try:
            await asyncio.wait_for(self._greeted.wait(), 2 * CONNECT_S)
            async with asyncio.timeout(REPLY_S), contextlib.nullcontext() if self.has_ended else self._in_flight:
                if was_sent := not self.has_ended:
                    self._acks[self._client.publish(topic, body, qos=1).mid] = ack = self._loop.create_future()
                    if not (refusal := await ack):
                        return
        except TimeoutError:
            self.end("the broker does not answer")
        raise DeliveryError(
            refusal or self._reason, ("unclear" if self.has_ended else "result") if was_sent else "connection"
        )

    def end(self, reason: str) -> None:
        if not self.has_ended:
            self.has_ended, self._reason = True, reason
            self._greeted.set()
            for number in list(self._acks):
                self._settle(number, reason)
            self._thread.submit(self._disconnect)

    def _connect(self, url: URL) -> None:
        client, port = self._client, url.port or (8883 if url.scheme == "mqtts" else 1883)
        client.connect_timeout = CONNECT_S
        client.username_pw_set(url.user, url.password)
        try:
            if url.scheme == "mqtts":
                client.tls_set_context()
            client.connect(url.raw_host or "", port, keepalive=int(REPLY_S))
            client.loop_start()
        except OSError as error:
            self._tell(self.end, why_unreached(url.host, port, error))

    def _disconnect(self) -> None:
        """Paho closes its last sockets only when it is freed, which a cycle through its callbacks would put off."""
        self._client.on_connect = self._client.on_publish = self._client.on_disconnect = None
        self._client.disconnect()

    def _tell(self, listener: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(listener, *arguments)

    def _note_greeting(self, reason: ReasonCode, terms: Any) -> None:
        if reason.is_failure:
            self.end(f"the broker refused to connect: {reason}" + "; see mqtt_version" * (reason == _OTHER_VERSION))
        self._in_flight = asyncio.Semaphore(getattr(terms, "ReceiveMaximum", 2**16))
        self._greeted.set()

    def _note_ack(self, number: int, reason: ReasonCode) -> None:
        self._settle(number, f"the broker refused a result: {reason}" if reason.is_failure else None)

    def _settle(self, number: int, refusal: str | None) -> None:
        if (ack := self._acks.pop(number, None)) and not ack.done():
            ack.set_result(refusal)
