"""Budgets over HTTP. Each is ample or impossible, or the device is held, so that no test depends on speed."""

import asyncio
import contextlib
import re

import openai
import pytest

from substrate import AsyncClient
from substrate.engine.scheduler.slowdown import Outlook
from substrate.frontend.engines import _Submission
from tests.support.admin import bearer, new_key, ok, refusal
from tests.support.checkpoints import RECITAL
from tests.support.servers import KEY, eventually, serving_here

AMPLE = 600_000
SHORT = {"model": "tiny", "prompt": "a", "max_tokens": 2, "ignore_eos": True}
CHAT = {"model": "reciter", "messages": [{"role": "user", "content": "a"}], "temperature": 0}
ENDLESS = {"model": "tiny", "logit_bias": {65: 100}, "budget_ms": 2500}


def post(inside, id, path="/v1/completions", **body):
    return asyncio.create_task(inside.http.post(path, json=body, headers={"x-request-id": id}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "way", [{"extra_headers": {"Substrate-Budget-Ms": "0.01"}}, {"extra_body": {"budget_ms": 0.01}}]
)
def test_a_budget_that_cannot_be_met_is_refused_and_not_retried(server, stream, way):
    stock, id = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY), f"refused-{stream}-{next(iter(way))}"
    with pytest.raises(openai.InternalServerError) as caught:
        stock.with_options(default_headers={"x-request-id": id}).chat.completions.create(**CHAT, stream=stream, **way)
    assert (caught.value.status_code, caught.value.code) == (503, "budget_unmeetable")
    assert caught.value.body["predicted_ms"] > 0.01
    assert caught.value.response.headers["x-should-retry"] == "false"
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"


def test_an_ample_budget_changes_no_answer(stock):
    assert stock.chat.completions.create(**CHAT, extra_body={"budget_ms": AMPLE}).choices[0].message.content == RECITAL
    chunks = stock.chat.completions.create(
        **CHAT, stream=True, extra_body={"budget_ms": AMPLE, "token_budget_ms": 9000}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == RECITAL


@pytest.mark.parametrize("name", ["budget_ms", "token_budget_ms"])
@pytest.mark.parametrize("value", [0, -5, "NaN", "inf", "soon", "", "250ms", 1e12, True])
def test_a_budget_that_is_no_positive_number_is_a_400(http, name, value):
    header = "Substrate-" + name.replace("_", "-").title()
    for response in (
        http.post("/v1/completions", json=SHORT | {"stream": True, name: value}),
        http.post("/v1/completions", json=SHORT | {"stream": True}, headers={header: str(value)}),
    ):
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_a_pace_needs_a_stream_and_an_impossible_one_is_refused(http):
    assert http.post("/v1/completions", json=SHORT | {"token_budget_ms": 50}).status_code == 400
    refused = http.post("/v1/completions", json=SHORT | {"token_budget_ms": 1e-320, "stream": True, "n": 3})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "budget_unmeetable")


def test_of_two_budgets_the_tighter_holds(http):
    for in_body, in_header in ((AMPLE, 0.01), (0.01, AMPLE)):
        headers = {"Substrate-Budget-Ms": str(in_header)}
        assert http.post("/v1/completions", json=SHORT | {"budget_ms": in_body}, headers=headers).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_an_accepted_request_that_cannot_finish_gets_504_and_is_dropped(tiny, stream):
    async with serving_here(tiny=tiny) as inside:
        inside.device.gate.clear()
        response = await post(inside, "late", **SHORT, stream=stream, budget_ms=400)
        assert (response.status_code, response.json()["error"]["code"]) == (504, "budget_exceeded")
        assert response.headers["x-should-retry"] == "false"
        trace = await inside.trace("late")
        assert (trace["outcome"], trace["on_time"], trace["budget_ms"]) == ("missed", False, 400)
        inside.device.gate.set()
        await eventually(lambda: not inside.pages_held())


@contextlib.asynccontextmanager
async def stalling_after_30_tokens(tiny):
    async with serving_here(tiny=tiny, speculates=False) as inside:
        inside.device.shut_after(30)
        yield inside


async def test_text_that_its_deadline_cuts_is_sent_and_metered_and_is_a_miss(tiny):
    async with stalling_after_30_tokens(tiny) as inside:
        response = await post(inside, "open", "/v1/chat/completions", **CHAT | ENDLESS)
        (choice,) = response.json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("A" * 30, "length")
        assert response.headers["Substrate-Outcome"] == "missed"
        trace = await inside.trace("open")
        assert (trace["outcome"], trace["on_time"], trace["error"]) == ("missed", False, "budget_exceeded")
        assert (trace["output_tokens"], trace["cost"]) == (30, 0)


@pytest.mark.parametrize(
    "form",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 99}}}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
    ],
)
async def test_half_an_answer_under_a_schema_or_a_tool_is_a_504(tiny, form):
    async with stalling_after_30_tokens(tiny) as inside:
        response = await post(inside, "half", "/v1/chat/completions", **CHAT | ENDLESS | form)
        assert (response.status_code, response.json()["error"]["code"]) == (504, "budget_exceeded")
        assert (await inside.trace("half"))["output_tokens"] > 16


async def test_the_sdk_falls_back_from_an_answer_that_was_cut(tiny):
    async with (
        stalling_after_30_tokens(tiny) as inside,
        AsyncClient(api_key=KEY, base_url=str(inside.http.base_url)) as client,
    ):
        assert await client.generate(input="a", fallback=lambda: "Mine.", **ENDLESS) == "Mine."


def test_an_open_answer_is_admitted_on_the_length_of_its_tenants_earlier_ones(http):
    def expected(headers, **more):
        refused = http.post("/v1/chat/completions", json=CHAT | {"budget_ms": 0.01} | more, headers=headers)
        return int(re.search(r"expected to take (\d+) tokens", refused.json()["error"]["message"])[1])

    mine, others = (bearer(new_key(http, tenant)) for tenant in ("forecast-a", "forecast-b"))
    length = ok(http.post("/v1/chat/completions", json=CHAT, headers=mine))["usage"]["completion_tokens"]
    assert (expected(mine), expected(mine, stop="x"), expected(others)) == (length, 128, 128)


@pytest.mark.parametrize("fields", [{"max_tokens": 1}, {"max_tokens": 900}, {}, {"stream": True}])
async def test_the_budget_that_an_idle_server_names_is_then_accepted(tiny, fields, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        scheduler, body = inside.engine.steps._scheduler, CHAT | {"model": "tiny"} | fields
        monkeypatch.setattr(scheduler._slowdown, "outlook", lambda *_: Outlook(30, 40, 100))  # slow, and steady
        monkeypatch.setattr(scheduler, "needs_probe", lambda _: False)
        error = (await post(inside, "short", "/v1/chat/completions", **body, budget_ms=0.01)).json()["error"]
        assert f"about {error['predicted_ms']} ms even with nothing in its way" in error["message"]
        for turn in range(5):  # a stall of this process would spend some of the budget on the way in
            again = await post(inside, f"named-{turn}", "/v1/chat/completions", **body, budget_ms=error["predicted_ms"])
            if again.status_code != 503:
                break
            await asyncio.sleep(0.1)
        assert again.status_code != 503
        assert (await inside.trace("short"))["predicted_ms"] == error["predicted_ms"]


async def test_a_refusal_tells_other_work_from_the_requests_own_size(tiny):
    async with serving_here(tiny=tiny, pages=40) as inside:
        inside.device.gate.clear()
        long = SHORT | {"max_tokens": 400, "budget_ms": AMPLE}
        assert "a lower n or max_tokens" in refusal(await post(inside, "many", **long, n=2))[2]
        first = post(inside, "first", **long)
        await eventually(lambda: any(each.is_promised for each in inside.engine.steps._requests.values()))
        assert "beside the requests already accepted" in refusal(await post(inside, "second", **long))[2]
        assert "beside the work already accepted" in refusal(await post(inside, "quick", **SHORT, budget_ms=0.01))[2]
        first.cancel()


async def test_with_max_tokens_an_answer_is_never_shortened(tiny):
    async with serving_here(tiny=tiny, speculates=False) as inside:
        inside.device.shut_after(30)
        assert (await post(inside, "whole", **SHORT | {"max_tokens": 40}, budget_ms=1500)).status_code == 504


async def test_a_stream_that_has_begun_outlives_its_budget_and_its_pace_and_is_traced_as_late(tiny):
    async with serving_here(tiny=tiny, speculates=False) as inside:
        inside.device.shut_after(1)
        call = post(inside, "slow", **SHORT | {"max_tokens": 5}, stream=True, budget_ms=500, token_budget_ms=100)
        await asyncio.sleep(1)
        inside.device.gate.set()
        assert (await call).text.endswith("[DONE]\n\n")
        trace = await inside.trace("slow")
        assert (trace["outcome"], trace["on_time"], trace["output_tokens"]) == ("answered", False, 5)


async def test_an_urgent_request_pauses_a_long_step_which_then_gives_the_same_answer(tiny, reciter):
    long = SHORT | {"prompt": "a long prompt " * 100, "temperature": 0, "logprobs": 1}
    async with serving_here(tiny=tiny) as inside:
        expected = (await post(inside, "alone", **long)).json()["choices"]
    async with serving_here(tiny=tiny, reciter=reciter) as inside:
        inside.device.endless = True  # the next step ends only when it is paused
        patient = post(inside, "patient", **long)
        await eventually(lambda: not inside.device.endless)
        urgent = await post(inside, "urgent", "/v1/chat/completions", **CHAT, max_tokens=50, budget_ms=2000)
        assert urgent.json()["choices"][0]["message"]["content"] == RECITAL
        assert (await patient).json()["choices"] == expected


async def test_a_caller_that_hangs_up_as_its_budget_ends_has_missed(tiny, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        for late in (inside.engine.steps, _Submission):  # the caller's timer is first
            monkeypatch.setattr(late, "_expire", lambda _: None)
        inside.device.gate.clear()
        calls = post(inside, "waited", **SHORT, budget_ms=400), post(inside, "left", **SHORT, budget_ms=AMPLE)
        await eventually(lambda: inside.job_count == 2)
        await asyncio.sleep(0.4)
        for call in calls:
            call.cancel()
        assert [(await inside.trace(id))["outcome"] for id in ("waited", "left")] == ["missed", "cancelled"]


async def test_a_promise_takes_its_prefix_from_the_cache_and_a_refusal_holds_no_page(tiny):
    body = SHORT | {"prompt": "the same prefix " * 120, "max_tokens": 1}
    async with serving_here(tiny=tiny) as inside:
        for id in ("cold", "warm"):
            usage = (await post(inside, id, **body, budget_ms=AMPLE)).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 1920
        assert (await post(inside, "refused", **body, token_budget_ms=1e-4, stream=True)).status_code == 503
        await eventually(lambda: not inside.pages_held())
