"""An open-loop HTTP client that takes as little of the processor as it can, since it shares the servers' cores."""

import asyncio
import json
import math
import random
import re
import time
from dataclasses import dataclass

import httpx

from benchmarks.servers import check_understood
from tests.support.servers import KEY

WORDS = "the red pallet of boxes came in on dock three and went to line two by truck".split()  # noqa: SIM905
_LENGTH, _ID = re.compile(rb"(?i)\ncontent-length: (\d+)"), re.compile(rb"(?i)\nx-request-id: (\S+)")


def embedding(tokens, **fields):
    return {"model": "embed", "input": " ".join(random.choices(WORDS[3:], k=tokens - 2))} | fields


def post(path, body, authorization):
    head, text = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: {authorization}\r\n", json.dumps(body)
    return f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode()


def arrivals(rate, seconds):
    """The times of a Poisson process."""
    times, at_s = [], 0.0
    while (at_s := at_s + random.expovariate(rate)) < seconds:
        times.append(at_s)
    return times


@dataclass(slots=True)
class Reply:
    due_s: float  # when its request was to leave, so that a client that falls behind hides nothing
    sent_s: float
    ended_s: float = math.inf
    status: int = 0  # if the connection was lost
    head: bytes = b""

    @property
    def ms(self):
        return (self.ended_s - self.due_s) * 1000

    @property
    def id(self):
        return (found := _ID.search(self.head)) and found[1].decode()


class _Connection(asyncio.Protocol):
    def __init__(self, idle):
        self.idle, self.future = idle, None

    def connection_made(self, transport):
        self.transport = transport

    def send(self, request, due_s, future):
        now_s = time.perf_counter()
        self.reply, self.future, self.tail, self.left = Reply(min(due_s, now_s), now_s), future, b"", math.inf
        self.transport.write(request)

    def data_received(self, data):
        reply = self.reply
        if not reply.head:
            head, ended, data = (self.tail + data).partition(b"\r\n\r\n")
            if not ended:
                self.tail = head
                return
            reply.head, reply.status, self.tail = head, int(head[9:12]), b""
            self.left = int(length[1]) if (length := _LENGTH.search(head)) else math.inf
        self.left, self.tail = self.left - len(data), (self.tail + data[-7:])[-7:]
        if not self.left or (self.left == math.inf and self.tail == b"\r\n0\r\n\r\n"):
            self._end()
            if b"\nconnection: close" not in reply.head.lower() and not self.transport.get_write_buffer_size():
                self.idle.append(self)

    def connection_lost(self, _):
        if self in self.idle:
            self.idle.remove(self)
        if self.future:
            self.reply.status = 0
            self._end()

    def _end(self):
        self.reply.ended_s, future, self.future = time.perf_counter(), self.future, None
        future.set_result(self.reply)


class Pool:
    """Connections to one server. So many are opened beforehand, as a fleet's would be, and more when all are busy."""

    def __init__(self, url, connections=1):
        self._url, self._connections, self._idle, self._opened, self._opening = httpx.URL(url), connections, [], [], []

    async def __aenter__(self):
        self._idle += [await self._open() for _ in range(self._connections)]
        return self

    async def __aexit__(self, *_):
        for connection in self._opened:
            connection.transport.abort()

    def ask(self, request, due_s=math.inf):
        """Sends it now, and returns the future of its reply."""
        future = asyncio.get_running_loop().create_future()
        if self._idle:
            self._idle.pop().send(request, due_s, future)
        else:
            self._opening.append(asyncio.create_task(self._ask_anew(request, min(due_s, time.perf_counter()), future)))
        return future

    async def _ask_anew(self, request, due_s, future):
        try:
            (await self._open()).send(request, due_s, future)
        except OSError:
            future.set_result(Reply(due_s, due_s))

    async def _open(self):
        loop, url = asyncio.get_running_loop(), self._url
        self._opened.append((await loop.create_connection(lambda: _Connection(self._idle), url.host, url.port))[1])
        return self._opened[-1]


async def send(timed):
    """Takes the second at which each request is to leave, its pool and its bytes. Returns their replies."""
    started_s, futures = time.perf_counter(), []
    for at_s, pool, request in timed:
        if (wait_s := started_s + at_s - time.perf_counter()) > 0:
            await asyncio.sleep(wait_s)
        futures.append(pool.ask(request, started_s + at_s))
    replies = [await future for future in futures]
    for reply in replies:
        check_understood(reply.status)
    return replies


async def offer(urls, rate, seconds, tokens, budget_ms):
    """Poisson arrivals of embeddings, at each address in turn. Returns each one's status and milliseconds."""
    fields, pools = {"budget_ms": budget_ms, "encoding_format": "base64"}, [Pool(url) for url in urls]
    timed = [
        (at_s, pools[n % len(pools)], post("/v1/embeddings", embedding(tokens, **fields), f"Bearer {KEY}"))
        for n, at_s in enumerate(arrivals(rate, seconds))
    ]
    replies = await send(timed)
    for pool in pools:
        await pool.__aexit__()
    return [(reply.status, reply.ms) for reply in replies]
