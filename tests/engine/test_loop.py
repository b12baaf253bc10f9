"""An engine with real programs, driven through the node and, where the caller's view matters, through HTTP."""

import asyncio
import contextlib
import json
import logging
from dataclasses import replace

import openai
import pytest

from substrate.accounts.register import ADMIN
from substrate.backends.cpu.program import CpuProgram
from substrate.core.budget import Budget
from substrate.core.errors import BudgetError
from substrate.core.generation import Conversation, GenerateRequest, Message, Sampling
from substrate.engine import process
from substrate.frontend import call as calls
from substrate.frontend.call import Call
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import random_tokens
from tests.support.rot import rot
from tests.support.servers import KEY, eventually, serving_here

ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "ignore_eos": True}


def request(seed, prompt_length=40, max_tokens=40, **sampling):
    prompts = (tuple(random_tokens(prompt_length, seed)),)
    return GenerateRequest(
        "tiny", prompts, Sampling(seed=seed, **sampling), max_tokens, ignore_eos=True, alternatives=0
    )


@contextlib.asynccontextmanager
async def answering(node, request, streamed=False, budget_ms=None):
    call = Call()
    call.key = ADMIN
    with node.attend(call):
        await node.infer(call, request, Budget(budget_ms, streamed=streamed))
        yield call


async def scores(node, request):
    async with answering(node, request) as answer:
        return [score async for deltas in answer for delta in deltas for score in delta.scores]


async def test_a_stream_that_is_resumed_is_checked_whole_against_its_schema(tiny):
    """As at another node of a Grid. No grammar enforces `not`."""
    fields = {"a": {"enum": [1, 2]}, "b": {"type": "boolean"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False, "not": {"required": ["c"]}}
    asked = GenerateRequest("tiny", (Conversation((Message("user", "a"),)),), Sampling(seed=1), 200)
    asked = replace(asked, schema=json.dumps(schema | {"type": "object"}))
    async with serving_here(tiny=tiny) as inside:

        async def tokens(resumed):
            async with answering(inside.node, replace(asked, resumed=resumed), streamed=True) as answer:
                return tuple([delta.token async for deltas in answer for delta in deltas])

        whole = await tokens(())
        assert await tokens((whole[:5],)) == whole[5:] != ()


async def test_a_step_that_ends_just_after_a_deadline_adds_no_token_to_the_miss(tiny, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        engine = inside.engine
        commit = engine.steps._commit

        def expire_and_commit(batch):
            for each in list(engine.steps._requests.values()):
                engine.steps._expire(each)
            commit(batch)

        monkeypatch.setattr(engine.steps, "_commit", expire_and_commit)
        async with answering(inside.node, request(0), streamed=True, budget_ms=60_000) as answer:
            with pytest.raises(BudgetError):
                await anext(answer)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_p": 0.9, "repetition_penalty": 1.3}])
async def test_answers_are_the_same_alone_in_a_crowd_and_in_a_cache_too_small(tiny, sampling):
    requests = [request(seed, 10 + 7 * seed, 60, **sampling) for seed in range(16)]
    async with serving_here(tiny=tiny, speculates=False) as inside:
        alone = [await scores(inside.node, each) for each in requests]
        steps_alone = inside.device.steps
    for pages in (512, 14):
        async with serving_here(pages, tiny=tiny) as inside:
            assert await asyncio.gather(*(scores(inside.node, each) for each in requests)) == alone
            assert inside.pages_held() == 0
            assert pages == 14 or inside.device.steps < steps_alone / 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
async def test_a_caller_that_disconnects_stops_its_work_and_frees_its_pages(tiny, stream, queued):
    async with serving_here(tiny=tiny) as inside:
        inside.device.gate.clear()
        calls = []
        for count in range(1, 2 + queued):
            calls.append(asyncio.create_task(inside.http.post("/v1/completions", json=ENDLESS | {"stream": stream})))
            await eventually(lambda count=count: inside.device.waiting and inside.job_count == count)
        for call in calls:
            call.cancel()
        await eventually(lambda: not inside.job_count)
        assert inside.pages_held() == 1  # the step that is under way still writes to it
        steps = inside.device.steps
        inside.device.gate.set()
        await eventually(lambda: not inside.pages_held())
        await asyncio.sleep(0.05)
        assert inside.device.steps == steps + 1
        while len(traces := (await inside.http.get("/v1/traces")).json()["data"]) < len(calls):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert [trace["outcome"] for trace in traces] == ["cancelled"] * len(calls)


async def test_a_slow_reader_is_held_without_holding_up_others_and_loses_nothing(tiny):
    slow = request(0, max_tokens=3 * calls.MAX_BACKLOG)
    async with serving_here(tiny=tiny) as inside, answering(inside.node, slow, streamed=True) as answer:
        expected = await scores(inside.node, slow)
        assert calls.MAX_BACKLOG <= answer.usage.output_tokens < 2 * calls.MAX_BACKLOG
        assert [score async for deltas in answer for delta in deltas for score in delta.scores] == expected


async def test_a_fault_of_the_device_fails_streams_logs_no_content_and_brings_a_new_engine(tiny, caplog):
    async with serving_here(tiny=tiny) as inside:
        expected = await scores(inside.node, request(0))
        stock = openai.AsyncOpenAI(base_url=f"{inside.http.base_url}/v1", api_key=KEY, max_retries=0)
        stream = await stock.completions.create(
            model="tiny", prompt="a", max_tokens=2000, stream=True, logit_bias={65: 100}
        )
        inside.device.fault = RuntimeError("secret".upper())
        with pytest.raises(openai.APIError, match="engine has died"):
            async for _ in stream:
                pass
        await stock.close()
        assert await scores(inside.node, request(0)) == expected
    assert "RuntimeError" in caplog.text
    assert "SECRET" not in caplog.text


async def test_a_hung_device_fails_its_callers_and_brings_a_new_engine(tiny, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        with monkeypatch.context() as patch:
            patch.setattr(process, "STALL_S", 0.2)
            inside.node.engines[0]._watch = inside.node.engines[0]._watch.cancel()
            inside.device.gate.clear()
            response = await inside.http.post("/v1/completions", json=ENDLESS | {"stream": True})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "model_crashed")
        assert len(await scores(inside.node, request(0))) == 40


async def test_a_model_on_two_engines_uses_both_and_goes_to_the_one_that_has_room(tiny):
    async with serving_here(80, devices=["cpu:0", "cpu:1"], tiny=tiny) as inside:
        for device in inside.engines.devices.values():
            device.gate.clear()
        body, calls = ENDLESS | {"max_tokens": 400, "budget_ms": 600_000}, []  # an engine has the pages for one
        for jobs in ([0, 1], [1, 1]):  # either engine may have been ready first
            calls.append(asyncio.create_task(inside.http.post("/v1/completions", json=body)))
            engines = inside.engines.running.values()
            await eventually(lambda jobs=jobs, engines=engines: sorted(x.steps.job_count for x in engines) == jobs)
        assert (await inside.http.post("/v1/completions", json=body)).status_code == 503
        for device in inside.engines.devices.values():
            device.gate.set()
        assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200, 200]


async def test_an_encoder_with_buckets_is_probed_in_each_and_joins_bundles(bert, monkeypatch):
    monkeypatch.setattr(CpuProgram, "buckets", (8, 64, 512))
    async with serving_here(tiny=bert) as inside:
        queue, body = inside.model().runners[0].queue, {"model": "tiny", "input": ["a" * 90, "b" * 90] * 4 + ["c"] * 12}
        assert (inside.device.steps, queue.task_rows) == (3 * 7, 64)
        answers = []
        for queue.task_rows in (0, 512):
            before, reply = inside.device.steps, await inside.http.post("/v1/embeddings", json=body)
            answers.append((inside.device.steps - before, reply.json()["data"]))
        assert ([steps for steps, _ in answers], answers[0][1]) == ([3, 2], answers[1][1])


async def test_a_new_engine_runs_no_file_that_was_damaged_meanwhile(tmp_path):
    async with serving_here(tiny=make_checkpoint(tmp_path / "model", seed=4)) as inside:
        expected = await scores(inside.node, request(0))
        rot(inside.node.catalog.served["tiny"].built.files["weights-0"])
        inside.device.fault = RuntimeError()
        assert (await inside.http.post("/v1/completions", json=ENDLESS)).status_code == 503
        assert await scores(inside.node, request(0)) == expected


async def test_a_full_queue_answers_overloaded(tiny):
    async with serving_here(tiny=tiny) as inside:
        inside.device.gate.clear()
        calls = [asyncio.create_task(inside.http.post("/v1/completions", json=ENDLESS | {"n": 128})) for _ in range(9)]
        response = await next(asyncio.as_completed(calls))
        assert (response.status_code, response.json()["error"]["code"]) == (503, "overloaded")
        assert "Retry-After" in response.headers
        for call in calls:
            call.cancel()


async def test_a_fault_in_a_handler_is_a_500_that_leaks_nothing(tiny, caplog, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        monkeypatch.setattr(inside.node, "infer", lambda call, request, budget: {}[request.prompts[0]])
        with caplog.at_level(logging.DEBUG, "substrate"):
            response = await inside.http.post("/v1/completions", json=ENDLESS | {"prompt": "secret".upper()})
    assert response.status_code == 500
    assert "KeyError" in caplog.text
    assert "SECRET" not in caplog.text + json.dumps(response.json())


@pytest.mark.parametrize("budget_ms", [None, 600_000])
async def test_a_chunk_that_the_cache_carries_to_its_end_finds_room_for_its_output(tiny, budget_ms):
    async with serving_here(4096, tiny=tiny) as inside:
        inside.device.shut_after(3)
        streams = ENDLESS | {"prompt": [5], "n": 64, "max_tokens": 40, "budget_ms": budget_ms and 2 * budget_ms}
        calls = [asyncio.create_task(inside.http.post("/v1/completions", json=streams))]
        await eventually(lambda: not inside.device.gate.is_set())
        siblings = ENDLESS | {"prompt": random_tokens(270), "n": 2, "max_tokens": 2, "budget_ms": budget_ms}
        calls.append(asyncio.create_task(inside.http.post("/v1/completions", json=siblings)))
        await eventually(lambda: inside.job_count == 66)
        inside.device.gate.set()
        assert [response.status_code for response in await asyncio.gather(*calls)] == [200, 200]


async def test_a_step_that_cannot_be_made_fails_only_its_own_requests(tiny, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        with monkeypatch.context() as patch:
            patch.setattr(inside.model().decoder, "batch", lambda *_: 1 / 0)
            assert (await inside.http.post("/v1/completions", json=ENDLESS)).status_code == 500
        assert len(await scores(inside.node, request(0))) == 40
        assert inside.pages_held() == 0
