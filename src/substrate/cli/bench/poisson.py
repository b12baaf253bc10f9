"""Open-loop load: requests leave at their own random times, however the server is doing, as a fleet's do."""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import aiohttp

from substrate.cli.bench.load import Workload, open_session
from substrate.core.errors import SubstrateError

# A refusal is of use only if it leaves the caller its time.
PROMPT_REFUSAL_MS = 20.0


@dataclass(frozen=True)
class Offer:
    """Times count from when the request was due to leave, so a client that falls behind hides nothing."""

    at_s: float
    outcome: Literal["on time", "refused", "missed"]
    latency_ms: float
    server_ms: dict[str, float]  # its Server-Timing


async def open_loop(
    mix: Sequence[tuple[Workload, float]], rate: float, duration_s: float, most_in_flight: int | None = None
) -> list[Offer]:
    """`mix` has workloads with their budgets. `most_in_flight` stands for a proxy that refuses past that many."""
    in_flight = 0

    async def offer(at_s: float) -> Offer:
        nonlocal in_flight
        if in_flight == most_in_flight:
            return Offer(at_s, "refused", 0, {})
        in_flight += 1
        try:
            return await _offer(session, *random.choice(mix), started, at_s)
        finally:
            in_flight -= 1

    async with open_session(mix[0][0]) as session:
        started, at_s, offers = time.perf_counter(), 0.0, []
        while (at_s := at_s + random.expovariate(rate)) < duration_s:
            await asyncio.sleep(started + at_s - time.perf_counter())
            # A timer may fire a little early, and such a request is timed from when it really left.
            offers.append(asyncio.create_task(offer(min(at_s, time.perf_counter() - started))))
        return await asyncio.gather(*offers)


async def _offer(
    session: aiohttp.ClientSession, workload: Workload, budget_ms: float, started: float, at_s: float
) -> Offer:
    due, status, timing = started + at_s, None, ""
    headers = {"Substrate-Budget-Ms": str(budget_ms)}
    try:
        async with (
            asyncio.timeout(due + budget_ms / 1000 - time.perf_counter()),  # the caller hangs up
            session.post(f"{workload.url}/v1/completions", json=workload.body(), headers=headers) as response,
        ):
            body = await response.read()
            status, timing = response.status, response.headers.get("Server-Timing", "")
    except (TimeoutError, aiohttp.ClientError):
        pass
    latency_ms = (time.perf_counter() - due) * 1000
    if status and 400 <= status < 500 and status != 429:
        raise SubstrateError(f"{workload.url} answered {status}: {body[:300].decode(errors='replace')}")
    server_ms = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", timing)}
    if status == 200 and latency_ms <= budget_ms:
        return Offer(at_s, "on time", latency_ms, server_ms)
    refused = status in (429, 503) and latency_ms <= PROMPT_REFUSAL_MS
    return Offer(at_s, "refused" if refused else "missed", latency_ms, server_ms)
