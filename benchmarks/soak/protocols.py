"""How a request is sent in each protocol. Each function writes what comes back into its call.

One that `leaves` hangs up early, but only once the node is known to have the request, so that a trace is due.
"""

import asyncio
import base64
import contextlib
import contextvars
import functools
import hashlib
import json
import queue
import random
import re
from dataclasses import dataclass
from unittest import mock

import aiohttp
import grpc
import httpx
import msgpack
import numpy as np
import zenoh
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from benchmarks.soak.ledger import Call
from benchmarks.soak.stage import PATIENCE_S
from substrate import AsyncClient, SubstrateError
from tests.support.speakers import settings

# These differ between two answers to one request. Usage is counted apart.
_VOLATILE = {"id", "created", "created_at", "completed_at", "usage"}
_LEROBOT_CODES = {"timeout": "budget_exceeded", "busy": "model_unavailable"}
_SDK_CALL = contextvars.ContextVar("call")


class RefusalError(Exception):
    """Its argument is the API's code."""


@dataclass
class Line:
    """One call's way to its node."""

    call: Call
    leaves: bool
    draw: random.Random
    secret: str
    url: str
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel
    methods: dict  # gRPC's descriptors, by name
    sdk: AsyncClient
    lerobot_address: str

    @property
    def headers(self):
        budget = {"substrate-budget-ms": str(self.call.budget_ms)} if self.call.budget_ms else {}
        return {"authorization": f"Bearer {self.secret}", "x-request-id": self.call.id} | budget

    def take(self, piece):
        """Whether to read on."""
        self.call.answer += piece
        if self.leaves and piece and self.draw.random() < 0.3:
            self.call.ending = "left"
        return self.call.ending != "left"


async def post(line, path, body, content_type="application/json"):
    headers = line.headers | {"content-type": content_type}
    if line.leaves:
        await _post_and_leave(line, path, body, headers)
        return
    async with line.http.post(line.url + path, data=body, headers=headers) as response:
        await _check(response)
        line.call.answer, line.call.tokens = _spelled(await response.json()), _tokens(response.headers)


async def events(line, path, body, content_type="application/json"):
    headers = line.headers | {"content-type": content_type}
    async with line.http.post(line.url + path, data=body, headers=headers) as response:
        await _check(response)
        async for row in response.content:
            if not row.startswith(b"data: {"):
                continue
            if error := (event := json.loads(row[6:])).get("error"):
                raise RefusalError(error["code"])
            if usage := event.get("response", event).get("usage"):
                read = usage.get("prompt_tokens", usage.get("input_tokens")) + usage.get("cache_read_input_tokens", 0)
                line.call.tokens = read, usage.get("completion_tokens", usage.get("output_tokens"))
            if not line.take(_piece(event)):
                response.close()
                return


async def rpc(line, name, fields):
    """`fields` may be bytes, which are sent as they are."""
    method = line.methods[name]
    message = fields if isinstance(fields, bytes) else GetMessageClass(method.input_type)(**fields).SerializeToString()
    path, read = f"/{method.containing_service.full_name}/{name}", GetMessageClass(method.output_type).FromString
    opener = line.channel.unary_stream if method.server_streaming else line.channel.unary_unary
    running = opener(path, None, read)(message, metadata=tuple(line.headers.items()))
    try:
        if method.server_streaming:
            async for response in running:
                if not line.take(response.samples.hex() if name == "Speak" else response.text):
                    return
        else:
            line.call.answer = _spelled(MessageToDict(await running))
        line.call.tokens = _tokens(dict(tuple(await running.trailing_metadata())))
    except grpc.aio.AioRpcError as error:
        code = error.trailing_metadata().get("substrate-code")
        raise (RefusalError(code) if code else ConnectionError()) from error
    finally:
        running.cancel()


async def sdk(line, name, *arguments, **options):
    def fall_back():
        line.call.ending = "left"
        return ""

    _SDK_CALL.set(line.call)
    options |= {"budget_ms": line.call.budget_ms, "fallback": fall_back} if line.call.budget_ms else {}
    try:
        if name.endswith("stream"):
            async with contextlib.aclosing(getattr(line.sdk, name)(*arguments, **options)) as pieces:
                async for piece in pieces:
                    if not line.take(piece.hex() if isinstance(piece, bytes) else piece):
                        return
        elif (result := await getattr(line.sdk, name)(*arguments, **options)) != "" or line.call.ending != "left":
            line.call.answer = _short(repr((result, getattr(result, "depth", None))))  # which its `repr` leaves out
    except SubstrateError as error:
        is_lost = error.code == "unreachable" or "broke off" in error.message
        raise (ConnectionError() if is_lost else RefusalError(error.code)) from error


def noting_sdk_ids():
    """The SDK makes its own ids and tells nobody, so they are read from its requests."""

    def build(*arguments, **options):
        request = plain(*arguments, **options)
        if "x-request-id" in request.headers:
            _SDK_CALL.get().id = request.headers["x-request-id"]
        return request

    plain = httpx.AsyncClient.build_request
    return mock.patch.object(httpx.AsyncClient, "build_request", functools.wraps(plain)(build))


async def openpi(line, frame):
    """The protocol takes no seed, so of the actions only the shape is known, and that they are numbers."""
    async with line.http.ws_connect(f"{line.url}/v1/openpi/arm", headers=line.headers, autoping=False) as socket:
        await socket.receive()  # the policy's description
        await socket.send_bytes(frame)
        if line.leaves:
            await socket.ping()
        reply = await socket.receive()
    if reply.type == aiohttp.WSMsgType.PONG:
        line.call.ending = "left"
    elif reply.type == aiohttp.WSMsgType.TEXT:
        raise RefusalError(reply.data.partition(":")[0])
    elif reply.type == aiohttp.WSMsgType.BINARY:
        actions = msgpack.unpackb(reply.data)["actions"]
        line.call.answer = _numbers(actions[b"data"], actions[b"dtype"], actions[b"shape"])
    else:
        raise ConnectionError


async def lerobot(line, observation):
    """A session with one observation. This protocol takes no seed either, and its deployment has the budget."""
    line.call.is_request, line.call.budget_ms = False, 1000 * PATIENCE_S / 2
    try:
        actions = (await asyncio.to_thread(_lerobot_session, line, observation))["canonical_actions"]
    except zenoh.ZError as error:
        raise ConnectionError from error
    line.call.answer = _numbers(actions["data"], actions["dtype"], actions["shape"])


async def realtime(line, pieces, prompt):
    """A connection with one turn, which the pause in its audio ends."""
    call, words = line.call, {"transcription": {"prompt": prompt}, "format": {"type": "audio/pcm", "rate": 16000}}
    call.is_request, leaves_at = False, line.leaves and line.draw.choice(("updated", "committed"))
    async with line.http.ws_connect(f"{line.url}/v1/realtime?intent=transcription", headers=line.headers) as socket:
        await socket.send_json({"type": "session.update", "session": settings(**words) | {"model": "speech"}})
        async for message in socket:
            if error := (event := message.json()).get("error"):
                raise RefusalError(error["code"])
            if (kind := event["type"].rpartition(".")[2]) == "committed":
                call.id, call.is_request = event["item_id"], True
            if kind == leaves_at:
                call.ending = "left"
                return
            for piece in pieces if kind == "updated" else ():
                await socket.send_json({"type": "input_audio_buffer.append", "audio": piece})
            if kind == "completed":
                call.answer, usage = event["transcript"], event["usage"]
                call.tokens = usage["input_tokens"], usage["output_tokens"]
                return
    raise ConnectionError


def _lerobot_session(line, observation):
    def envelope(kind, body):
        return msgpack.packb({"version": 1, "message_type": kind, "request_id": "r", "body": body} | ids)

    def body_of(sample):
        if (reply := msgpack.unpackb(sample.payload.to_bytes()))["message_type"] == "error":
            raise RefusalError(_LEROBOT_CODES.get(code := reply["body"]["code"], code))
        ids.update({name: reply[name] for name in ids})
        return reply["body"]

    def ask(kind, **body):
        return body_of(link.get(f"{place}/{kind}", payload=envelope(kind, body), timeout=PATIENCE_S).recv().ok)

    config = {"mode": "client", "connect": {"endpoints": [line.lerobot_address]}}
    config |= {"scouting": {"multicast": {"enabled": False}}, "transport": {"shared_memory": {"enabled": False}}}
    ids, place = {"instance_id": "", "session_id": "", "generation": 0}, "lerobot/inference/v1/deployments/cell"
    with zenoh.open(zenoh.Config.from_json5(json.dumps(config))) as link:
        told = ask("describe")
        place += f"/instances/{ids['instance_id']}"
        terms = {name: told["capabilities"][name] for name in ("features", "action_feature", "action_interval")}
        ask("open", **terms, semantics=told["semantics"], mode="rtc_guided", encoding="raw")
        place += f"/sessions/{ids['session_id']}"
        with link.liveliness().declare_token(f"{place}/alive"):
            heard = queue.SimpleQueue()
            link.declare_subscriber(f"{place}/act", zenoh.handlers.Callback(heard.put, indirect=False))
            ask("control", operation="reset")
            line.call.is_request, observation = True, observation | {"artifact_identity": told["artifact_identity"]}
            link.put(f"{place}/obs", envelope("observation", observation))
            return body_of(heard.get(timeout=2 * PATIENCE_S))


async def _post_and_leave(line, path, body, headers):
    """In the middle of its body, or while it waits for the answer."""

    async def parts():
        continued.set()
        yield body[: len(body) // 2]
        await asyncio.sleep(line.draw.choice((0, 0, 1)))
        yield body[len(body) // 2 :]

    async def send():
        async with line.http.post(line.url + path, data=parts(), headers=headers, expect100=True) as response:
            await response.read()

    continued, sending = asyncio.Event(), asyncio.create_task(send())
    sending.add_done_callback(lambda _: continued.set())
    try:
        await continued.wait()
        if (await asyncio.wait([sending], timeout=line.draw.expovariate(100)))[0]:
            sending.result()
        line.call.ending = "left"
    finally:
        sending.cancel()


async def _check(response):
    if response.status != 200:
        reply = await response.json()
        raise RefusalError(response.headers.get("substrate-code") or reply.get("error", reply)["code"])


def _piece(event):
    """The text or the sound in an event of any API."""
    choice = (event.get("choices") or [event])[0]
    if isinstance(delta := choice.get("delta", choice.get("text") if "index" in choice else ""), dict):
        delta = delta.get("content") or delta.get("text")
    return delta or base64.b64decode(event.get("audio", "")).hex()


def _numbers(data, dtype, shape):
    return f"{np.isfinite(np.frombuffer(data, dtype)).sum()} numbers in {shape}"


def _tokens(headers):
    return tuple(map(int, re.match(r"input_tokens=(\d+), output_tokens=(\d+)", headers["substrate-usage"]).groups()))


def _spelled(reply):
    def lasting(value):
        if isinstance(value, dict):
            return {name: lasting(each) for name, each in value.items() if name not in _VOLATILE}
        return list(map(lasting, value)) if isinstance(value, list) else value

    return _short(json.dumps(lasting(reply), sort_keys=True))


def _short(answer):
    return f"{answer[:80]} {hashlib.sha256(answer.encode()).hexdigest()}"
