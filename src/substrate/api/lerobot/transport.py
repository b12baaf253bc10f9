"""A deployment's Zenoh session. Each has its own, so nothing is routed from one deployment to another."""

import asyncio
import base64
import contextlib
import functools
import json
import re
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import zenoh

from substrate.api.lerobot import messages
from substrate.api.lerobot.deployment import SEGMENT, Deployment
from substrate.api.lerobot.messages import Envelope
from substrate.api.lerobot.sessions import MAX_SESSIONS, Sessions
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SetupError, SubstrateError
from substrate.core.faults import as_error
from substrate.frontend.gate import Gate

Pems = tuple[bytes, bytes, bytes | None]

_MAX_UNANSWERED = 2 * MAX_SESSIONS  # messages; further ones are dropped, as Zenoh drops them when a link is full
_MAX_QUERY_BYTES = 2**18
_ANSWERED_ON = {"obs": "act", "language/request": "language/result"}


@contextlib.asynccontextmanager
async def serving_lerobot(gate: Gate, name: str, deployment: Deployment, pems: Pems | None) -> AsyncIterator[None]:
    sessions = Sessions(gate, name, deployment)
    keys = _Keys(name, sessions.instance)
    try:
        link = await asyncio.to_thread(zenoh.open, _config(deployment, keys, pems))
    except zenoh.ZError as error:
        reason = re.sub(r" at /\S+\.rs:\d+\.?", "", str(error))
        raise SetupError(f"lerobot.{name}: cannot listen on {deployment.listen}: {reason}") from None
    endpoint = _Endpoint(link, sessions, keys)
    try:
        yield
    finally:
        await endpoint.close()


class _Keys:
    def __init__(self, name: str, instance: str) -> None:
        deployment = f"lerobot/inference/v1/deployments/{name}"
        instance = f"{deployment}/instances/{instance}"
        self.alive, self.robots_alive = f"{instance}/alive", f"{instance}/sessions/*/alive"
        self.queries = [f"{deployment}/describe", f"{instance}/open", f"{instance}/sessions/*/control"]
        self.requests = [f"{instance}/sessions/*/{topic}" for topic in _ANSWERED_ON]
        self.answers = [f"{instance}/sessions/*/{topic}" for topic in _ANSWERED_ON.values()]
        self.of_a_session = re.compile(f"{re.escape(instance)}/sessions/([^/]+)")
        self.of_a_request = re.compile(f"({re.escape(instance)}/sessions/{SEGMENT})/({'|'.join(_ANSWERED_ON)})")


def _config(deployment: Deployment, keys: _Keys, pems: Pems | None) -> zenoh.Config:
    """Zenoh would route between robots. Its access control lets pass only what goes between a robot and us."""
    passing = {
        "ingress": {
            "query": keys.queries,
            "put": keys.requests,
            "declare_subscriber": keys.answers,
            "liveliness_token": [keys.robots_alive],
            "declare_liveliness_subscriber": [keys.alive],
            "liveliness_query": [keys.alive],
        },
        "egress": {
            "reply": keys.queries,
            "put": keys.answers,
            "declare_queryable": keys.queries,
            "declare_subscriber": keys.requests,
            "liveliness_token": [keys.alive],
            "declare_liveliness_subscriber": [keys.robots_alive],
            "liveliness_query": [keys.robots_alive],
        },
    }
    rules = [
        {"id": f"{flow} {message}", "permission": "allow", "flows": [flow], "messages": [message], "key_exprs": each}
        for flow, allowed in passing.items()
        for message, each in allowed.items()
    ]
    robots = {"id": "robots"} | ({"cert_common_names": deployment.certificates} if deployment.is_tls else {})
    link: dict[str, Any] = {"rx": {"max_message_size": messages.MAX_BYTES + 2**16}}
    if deployment.is_tls:
        assert pems
        names = "listen_certificate", "listen_private_key", "root_ca_certificate"
        files = {f"{name}_base64": base64.b64encode(pem or b"").decode() for name, pem in zip(names, pems, strict=True)}
        link["tls"] = files | {"enable_mtls": True, "close_link_on_expiration": True}
    config = {
        "mode": "peer",
        "listen": {"endpoints": [deployment.listen], "exit_on_failure": True},
        "connect": {"endpoints": []},
        "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
        "adminspace": {"enabled": False},
        "transport": {"link": link, "shared_memory": {"enabled": False}},
        "access_control": {
            "enabled": True,
            "default_permission": "deny",
            "rules": rules,
            "subjects": [robots],
            "policies": [{"rules": [rule["id"] for rule in rules], "subjects": ["robots"]}],
        },
    }
    return zenoh.Config.from_json5(json.dumps(config))


class _Endpoint:
    """Zenoh's threads unpack a message, and the event loop answers it. Sending may wait, so a thread does that."""

    def __init__(self, link: zenoh.Session, sessions: Sessions, keys: _Keys) -> None:
        self._link, self._sessions, self._keys, self._loop = link, sessions, keys, asyncio.get_running_loop()
        self._room, self._sender = threading.Semaphore(_MAX_UNANSWERED), ThreadPoolExecutor(1, "substrate-lerobot")
        self._tasks: set[asyncio.Task[None]] = set()
        direct = functools.partial(zenoh.handlers.Callback, indirect=False)
        self._declared: list[Any] = [
            *(link.declare_subscriber(key, direct(self._on_sample)) for key in keys.requests),
            link.liveliness().declare_subscriber(keys.robots_alive, direct(self._on_presence)),
            *(link.declare_queryable(key, direct(self._on_query), complete=True) for key in keys.queries),
            link.liveliness().declare_token(keys.alive),
        ]

    async def close(self) -> None:
        for each in self._declared:
            await asyncio.to_thread(each.undeclare)
        for task in self._tasks:
            task.cancel()
        await asyncio.to_thread(self._sender.shutdown)
        await asyncio.to_thread(self._link.close)

    def _on_presence(self, sample: zenoh.Sample) -> None:
        session_id, is_present = str(sample.key_expr).split("/")[-2], sample.kind == zenoh.SampleKind.PUT
        self._loop.call_soon_threadsafe(self._sessions.note_presence, session_id, is_present)

    def _on_sample(self, sample: zenoh.Sample) -> None:
        if found := self._keys.of_a_request.fullmatch(str(sample.key_expr)):
            send = functools.partial(self._link.put, f"{found[1]}/{_ANSWERED_ON[found[2]]}", express=True)
            self._take(found[0], sample.payload, messages.MAX_BYTES, send)

    def _on_query(self, query: zenoh.Query) -> None:
        def send(answer: bytes) -> None:
            with query:  # whose end tells the robot that no more replies will come
                query.reply(query.key_expr, answer)

        self._take(str(query.key_expr), query.payload or zenoh.ZBytes(b""), _MAX_QUERY_BYTES, send)

    def _take(self, key: str, payload: zenoh.ZBytes, most_bytes: int, send: Callable[[bytes], None]) -> None:
        arrived_ms = now_ms()
        if len(payload) > most_bytes or not self._room.acquire(blocking=False):
            return
        sent: Envelope | SubstrateError
        try:
            sent = messages.decode(payload.to_bytes())
            if (found := self._keys.of_a_session.match(key)) and found[1] != sent.session_id:
                raise RequestError("the message is not of the session that its key names")
        except Exception as fault:
            sent = as_error(fault)
        self._loop.call_soon_threadsafe(self._start, send, key.rpartition("/")[2], sent, len(payload), arrived_ms)

    def _start(self, send: Callable[[bytes], None], *arguments: Any) -> None:
        async def answer() -> None:
            reply = messages.encode(await self._sessions.answer(*arguments))
            with contextlib.suppress(zenoh.ZError):  # the robot has gone
                await self._loop.run_in_executor(self._sender, send, reply)

        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._room.release())
