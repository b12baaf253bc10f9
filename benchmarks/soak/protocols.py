"""How a request is sent in each protocol. Each function writes what comes back into its call.

One that `leaves` hangs up early, but only once the node is known to have the request, so that a trace is due.
"""

import asyncio
import contextlib
import contextvars
import functools
import json
import random
import re
from dataclasses import dataclass
from unittest import mock

import aiohttp
import grpc
import httpx
import msgpack
import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from benchmarks.soak.ledger import Call
from substrate import AsyncClient, SubstrateError

# These differ between two answers to one request. Usage is counted apart.
_VOLATILE = {"id", "created", "created_at", "completed_at", "usage"}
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
                names = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
                line.call.tokens = tuple(usage[f"{name}_tokens"] for name in names)
            choice = (event.get("choices") or [{}])[0]
            if not line.take(event.get("delta") or choice.get("text") or choice.get("delta", {}).get("content") or ""):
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
                if not line.take(response.text):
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
        if name == "stream":
            async with contextlib.aclosing(line.sdk.stream(*arguments, **options)) as pieces:
                async for piece in pieces:
                    if not line.take(piece):
                        return
        elif (result := await getattr(line.sdk, name)(*arguments, **options)) != "" or line.call.ending != "left":
            line.call.answer = repr(result)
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
        finite = np.isfinite(np.frombuffer(actions[b"data"], actions[b"dtype"])).sum()
        line.call.answer = f"{finite} numbers in {actions[b'shape']}"
    else:
        raise ConnectionError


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
        raise RefusalError(response.headers.get("substrate-code") or (await response.json())["error"]["code"])


def _tokens(headers):
    return tuple(map(int, re.match(r"input_tokens=(\d+), output_tokens=(\d+)", headers["substrate-usage"]).groups()))


def _spelled(reply):
    def lasting(value):
        if isinstance(value, dict):
            return {name: lasting(each) for name, each in value.items() if name not in _VOLATILE}
        return list(map(lasting, value)) if isinstance(value, list) else value

    return json.dumps(lasting(reply), sort_keys=True)
