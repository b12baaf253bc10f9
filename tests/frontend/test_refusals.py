"""Requests that the front end refuses by itself, without reading them or asking an engine."""

import asyncio
from dataclasses import replace

from substrate.engine.scheduler.scheduler import Scheduler
from substrate.frontend import floods, promises
from substrate.ipc import turns
from substrate.tasks.generate.model import LanguageModel
from tests.support.admin import bearer, new_key, refusal
from tests.support.servers import serving_here

HOPELESS = {"model": "tiny", "prompt": "a" * 200, "max_tokens": 1500, "budget_ms": 0.5}


async def test_a_refusal_stands_for_its_own_tenants_like_requests_only(tiny, monkeypatch):
    prepared, prepare, admit = [], LanguageModel.prepare, Scheduler.admit
    monkeypatch.setattr(LanguageModel, "prepare", lambda *given: prepared.append(0) or prepare(*given))
    monkeypatch.setattr(promises, "LEAST_WAIT_MS", 60_000)
    monkeypatch.setattr(Scheduler, "admit", lambda *given: replace(admit(*given), stands_ms=60_000))
    async with serving_here(tiny=tiny) as inside:
        other = bearer(await new_key(inside.http, "other"))

        async def was_read(headers=None, **changes):
            before = len(prepared)
            reply = await inside.http.post("/v1/completions", json=HOPELESS | changes, headers=headers)
            return len(prepared) > before, reply

        (read, first), (read_again, second) = await was_read(), await was_read()
        assert (read, read_again, first.json()) == (True, False, second.json())
        assert (await inside.trace(second.headers["x-request-id"]))["outcome"] == "refused"
        for changes in {"headers": other}, {"budget_ms": 600_000}, {"max_tokens": 5}, {"prompt": "a"}, {"stream": True}:
            assert (await was_read(**changes))[0], changes


async def test_a_large_body_that_comes_after_its_budget_is_never_decoded(tiny):
    async def slowly():
        yield b"not JSON," * 200_000
        await asyncio.sleep(0.1)
        yield b"!"

    async with serving_here(tiny=tiny) as inside:
        reply = await inside.http.post("/v1/completions", content=slowly(), headers={"Substrate-Budget-Ms": "50"})
        assert refusal(reply)[:2] == (503, "budget_unmeetable")


async def test_a_flooding_tenant_waits_for_its_turns_and_another_does_not(tiny, monkeypatch):
    for name, value in {"_APART_MS": 60_000, "_LEAST_REST_MS": 200, "_BATCH": 1, "_MANY_WAITING": 3}.items():
        monkeypatch.setattr(floods, name, value)
    async with serving_here(tiny=tiny) as inside:
        loud, quiet = [bearer(await new_key(inside.http, name)) for name in ("loud", "quiet")]

        def ask(headers):
            return asyncio.create_task(inside.http.post("/v1/completions", json=HOPELESS, headers=headers))

        monkeypatch.setattr(turns, "_ABOUT_MS", 60_000)
        for headers in quiet, loud, loud:
            await ask(headers)
        flood = [ask(loud) for _ in range(10)]
        assert (await ask(quiet)).headers.get("connection") != "close" and not all(each.done() for each in flood)
        replies = await asyncio.gather(*flood)
        assert {refusal(reply)[:2] for reply in replies} == {(503, "budget_unmeetable")}
        assert {reply.headers.get("connection") for reply in replies} == {"close", None}
        assert (await inside.trace(replies[-1].headers["x-request-id"]))["outcome"] == "refused"
