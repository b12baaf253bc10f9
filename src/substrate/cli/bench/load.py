"""Sends completions to any OpenAI-compatible server, and times them as a caller sees them."""

import asyncio
import random
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from substrate.client.tls import context_from_environment
from substrate.core.errors import SubstrateError, UnavailableError

# Each of these is one token, with its leading space, in every common vocabulary.
_TEXT = """
the of and to in is that it for on with as at by from this have not are but they which one all there when we can
more will if about up out so what time some into only other new could two may first then any like now over our
even most made after also many before must through back years where much your way well down should because each
just those people how too little state good very make world still own see work long get here between both life
"""
_WORDS = _TEXT.split()


@dataclass(frozen=True)
class Workload:
    url: str
    headers: dict[str, str]
    model: str
    prompt_tokens: int
    max_tokens: int

    def body(self) -> dict[str, object]:
        """The prompt is different every time, so that no cache answers it."""
        prompt = " ".join(random.choices(_WORDS, k=self.prompt_tokens))
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }


@dataclass(frozen=True)
class Sample:
    """Times are from the moment the request was due to be sent."""

    first_token_s: float
    total_s: float
    input_tokens: int
    output_tokens: int


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    usage: _Usage | None = None
    error: object = None


def open_session(workload: Workload) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
    connector, cookies = aiohttp.TCPConnector(limit=0, ssl=context_from_environment()), aiohttp.DummyCookieJar()
    return aiohttp.ClientSession(headers=workload.headers, timeout=timeout, connector=connector, cookie_jar=cookies)


async def closed_loop(workload: Workload, streams: int, requests: int) -> tuple[list[Sample], float]:
    """Keeps `streams` requests in flight. Returns the samples, and the seconds that all of them took."""
    turns, samples = iter(range(requests)), []

    async def caller() -> None:
        for _ in turns:
            samples.append(await stream_one(session, workload))

    async with open_session(workload) as session:
        started = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(streams)))
        return samples, time.perf_counter() - started


async def stream_one(session: aiohttp.ClientSession, workload: Workload) -> Sample:
    body = workload.body() | {"stream": True, "stream_options": {"include_usage": True}}
    started, first_token_s, usage = time.perf_counter(), 0.0, None
    try:
        async with session.post(f"{workload.url}/v1/completions", json=body) as response:
            if response.status != 200:
                raise SubstrateError(f"{workload.url} answered {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    first_token_s = first_token_s or time.perf_counter() - started
                    chunk = msgspec.json.decode(line[5:], type=_Chunk)
                    if chunk.error:
                        raise SubstrateError(f"{workload.url} failed in mid-stream: {chunk.error}")
                    usage = chunk.usage or usage
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise UnavailableError(f"cannot read from {workload.url}: {error}") from error
    if not usage:
        raise SubstrateError(f"{workload.url} sent no usage, so its tokens cannot be counted")
    return Sample(first_token_s, time.perf_counter() - started, usage.prompt_tokens, usage.completion_tokens)
