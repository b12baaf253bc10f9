"""An upstream behind this server: a second Substrate, and a scripted one that misbehaves."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from substrate.backends.upstream import wire
from substrate.core.errors import SetupError
from substrate.core.requests import Image
from substrate.registry.listing import Listing
from tests.support.admin import bearer, cached_tokens, complete, new_key, ok, put, refusal, rows
from tests.support.checkpoints import RECITAL
from tests.support.media import image_part, speckles
from tests.support.servers import KEY, eventually, serving, serving_here

HELLO = [{"role": "user", "content": "payroll"}]
WORD = {"choices": [{"index": 0, "delta": {"content": "word "}}]}
END = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
HEALTHY = [WORD, WORD, WORD, END]
STRICT = [*HEALTHY]  # it refuses the fields that it does not know
LLAMA, OLLAMA = ([each | {"system_fingerprint": mark} for each in HEALTHY] for mark in ("b7120-3c585b3", "fp_ollama"))


@pytest.fixture(scope="module")
def front(server, floor):
    with serving() as front, front.http() as http:
        for name, behind in {"tiny": server, "reciter": server, "see": floor}.items():
            ok(put(http, name, f"{behind.url}/v1", upstream_key=KEY))
        yield front


class Scripted:
    """Each step of its script is an event to send, bytes, a whole response, "hang" or "drop"."""

    def __init__(self, script):
        self.script, self.open, self.paths, self.bodies = script, 0, [], []

    async def answer(self, request):
        self.paths.append(request.path)
        self.bodies.append(body := await request.json())
        if "cache_salt" in body and self.script is STRICT:
            return web.Response(status=422)
        self.open += 1
        try:
            return await self._play(request, web.StreamResponse(headers={"Content-Type": "text/event-stream"}))
        finally:
            self.open -= 1

    async def _play(self, request, response):
        for step in self.script:
            if isinstance(step, web.Response):
                return step
            if step == "hang":
                await asyncio.Event().wait()
            await response.prepare(request)
            if step == "drop":
                request.transport.abort()
                break
            await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\r\n\r\n".encode())
            await asyncio.sleep(0.005)
        return response


@contextlib.asynccontextmanager
async def behind_a_script(script=HEALTHY, **listing):
    app, upstream = web.Application(), Scripted(script)
    app.router.add_route("*", "/{path:.*}", upstream.answer)
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with serving_here(far=Listing(f"http://127.0.0.1:{runner.addresses[0][1]}", **listing)) as inside:
            yield inside, upstream
    finally:
        await runner.cleanup()


def saying(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


def calling(name, arguments):
    return {"choices": [{"index": 0, "delta": {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}}]}


def chat(http, model="far", **fields):
    return http.post("/v1/chat/completions", json={"model": model, "messages": HELLO} | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3, "temperature": 0.9, "seed": 4, "top_k": 20, "logprobs": 2},
        {"prompt": ["one", "two two"], "echo": True, "logit_bias": {"70": 5}},
        {"prompt": [5, 6, 7], "frequency_penalty": 1.5},
    ],
)
def test_a_completion_is_what_the_upstream_gives_directly(front, http, fields):
    with front.http() as relayed:
        ours, theirs = ok(complete(relayed, "tiny", **fields)), ok(complete(http, "tiny", **fields))
    for part in ("text", "finish_reason"):
        assert [x[part] for x in ours["choices"]] == [x[part] for x in theirs["choices"]]
    for mine, other in zip(ours["choices"], theirs["choices"], strict=True):
        assert mine["logprobs"]["token_logprobs"] == other["logprobs"]["token_logprobs"]
    assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"]


def test_the_stock_client_streams_with_a_budget_and_leaves_a_trace(front):
    with front.openai() as stock:
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"budget_ms": 600_000}}
        stream = stock.chat.completions.create(model="reciter", messages=HELLO, temperature=0, **options)
        *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == RECITAL
    trace = front.trace(stream.response)
    assert (trace["model"], trace["on_time"]) == ("reciter", True)
    assert (trace["input_tokens"], trace["output_tokens"]) == (last.usage.prompt_tokens, last.usage.completion_tokens)


def test_an_image_reaches_the_upstream(front, floor_http):
    fields = {"messages": [{"role": "user", "content": [image_part(speckles())]}], "temperature": 0, "max_tokens": 9}
    with front.http() as http:
        assert ok(chat(http, "see", **fields))["choices"] == ok(chat(floor_http, "see", **fields))["choices"]


@pytest.mark.parametrize(
    ("kind", "data", "is_decoded"),
    [("png", "iVBORw0K", True), ("jpeg", "/9j/4AAQ", True), ("tiff", "SUkqAAgA", False), ("*", "SUkqAAgA", False)],
)
def test_an_image_of_a_large_body_keeps_its_media_type(kind, data, is_decoded):
    image = Image(url := f"data:image/{kind};base64,{data}").as_file()
    assert (wire._part(image)["image_url"]["url"], isinstance(image.source, bytes)) == (url, is_decoded)


def test_the_callers_mistake_is_passed_on_and_the_operators_is_named(front, server):
    with front.http() as http:
        assert refusal(complete(http, "tiny", prompt="x" * 9000))[:2] == (400, "context_length_exceeded")
        assert "see upstream_key" in refusal(put(http, "tiny", server.url, upstream_key="wrong"))[2]
        assert "upstream_model" in refusal(put(http, "other", server.url, upstream_key=KEY))[2]
        assert KEY not in http.get("/v1/admin/models").text + front.log.read_text()
        ok(complete(http, "tiny"))


async def test_a_budget_that_it_cannot_keep_is_refused():
    async with behind_a_script() as (inside, upstream):
        upstream.script = ["hang"]
        response = await chat(inside.http, max_tokens=100_000, budget_ms=20_000)
        assert refusal(response)[:2] == (503, "budget_unmeetable")
        assert response.json()["error"]["predicted_ms"] > 20_000


@pytest.mark.parametrize(
    ("script", "fields", "sent"),
    [
        (HEALTHY, {}, {}),
        (HEALTHY, {"top_k": 0, "min_p": 0, "temperature": 1}, {"top_k": -1, "min_p": 0, "temperature": 1}),
        (HEALTHY, {"repetition_penalty": 1}, {"repetition_penalty": 1}),
        (
            HEALTHY,
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": True}},
        ),
        (HEALTHY, {"add_generation_prompt": False}, {"add_generation_prompt": False, "continue_final_message": False}),
        (HEALTHY, {"thinking_token_budget": 9}, {"thinking_token_budget": 9}),
        (LLAMA, {"thinking_token_budget": 9}, {"thinking_budget_tokens": 9}),
        (LLAMA, {"repetition_penalty": 1.2}, {"repeat_penalty": 1.2, "repeat_last_n": -1}),
        (
            OLLAMA,
            {"reasoning_effort": "minimal"},
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
async def test_what_was_chosen_is_sent_in_the_upstreams_spelling_and_nothing_else(script, fields, sent):
    async with behind_a_script(["drop"]) as (inside, upstream):  # so that this request is the first that it answers
        upstream.script = script
        ok(await chat(inside.http, **fields))
    always = {"model", "messages", "stream", "stream_options", "cache_salt"}
    assert {name: value for name, value in upstream.bodies[-1].items() if name not in always} == sent


async def test_what_ollama_would_ignore_is_refused():
    async with behind_a_script(OLLAMA) as (inside, _):
        unheard = {"top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1, "n": 2, "logit_bias": {1: 1}}
        for name, value in (unheard | {"thinking_token_budget": 9, "min_tokens": 1}).items():
            error = (await chat(inside.http, **{name: value})).json()["error"]
            assert (error["code"], error["param"]) == ("unsupported_parameter", name)


async def test_a_constraint_is_checked_at_an_upstream_or_refused_and_its_tokenizer_is_not_guessed():
    async with behind_a_script() as (inside, upstream):
        ok(await chat(inside.http, guided_regex="(word )+", stop_token_ids=[7]))
        assert (upstream.bodies[-1]["structured_outputs"], upstream.bodies[-1]["stop_token_ids"]) == (
            {"regex": "(word )+"},
            [7],
        )
        for fields in ({"guided_regex": "(word ){4}"}, {"guided_choice": ["word ", "other"]}):
            assert refusal(await chat(inside.http, **fields))[:2] == (500, "schema_mismatch")
        upstream.script = LLAMA
        for fields in ({"guided_regex": "a"}, {"min_tokens": 2}, {"stop_token_ids": [7]}):
            assert refusal(await chat(inside.http, **fields))[:2] == (400, "unsupported_parameter")
        assert "is an upstream" in refusal(await inside.http.post("/tokenize", json={"prompt": "a"}))[2]


def test_tenants_do_not_find_each_others_prefixes_at_an_upstream(front):
    with front.http() as http:
        first, second = (bearer(new_key(http, tenant)) for tenant in ("first", "second"))
        found = [cached_tokens(complete(http, "tiny", key, prompt="secret " * 9)) for key in (first, second, first)]
    assert found == [0, 0, 48]


async def test_an_upstream_with_no_salt_is_served_and_llama_server_then_keeps_no_prefix_for_two_tenants():
    async with behind_a_script(STRICT) as (inside, upstream):
        ok(await chat(inside.http))
        assert sum("cache_salt" in body for body in upstream.bodies) == 1
        upstream.script = LLAMA
        ok(await chat(inside.http))
        assert "cache_prompt" not in upstream.bodies[-1]
        other = bearer(await new_key(inside.http, "other"))
        ok(await inside.http.post("/v1/chat/completions", json={"model": "far", "messages": HELLO}, headers=other))
        assert upstream.bodies[-1]["cache_prompt"] is False


async def test_text_that_an_upstream_has_not_ended_by_the_deadline_is_a_miss():
    async with behind_a_script(upstream_timeout="1h") as (inside, upstream):
        asked = {}, {"response_format": {"type": "json_object"}}
        upstream.script = [saying("{}"), END]
        for form in asked:  # short answers first, so that it accepts
            await chat(inside.http, **form)
        upstream.script = [*[WORD] * 20, "hang"]
        text, half = await asyncio.gather(*(chat(inside.http, budget_ms=3000, **form) for form in asked))
        assert (ok(text)["choices"][0]["finish_reason"], text.headers["Substrate-Outcome"]) == ("length", "missed")
        assert refusal(half)[:2] == (504, "budget_exceeded")


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_ignores_its_schema_or_its_tools_is_an_error(stream):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]}
    async with behind_a_script() as (inside, upstream):
        for fields, said, code in [
            (shaped, saying('{"a": [1, 2]}'), None),
            (shaped, saying('{"a": [1, 1]}'), "schema_mismatch"),
            (shaped, WORD, "schema_mismatch"),
            (tools, WORD, None),
            (tools | {"tool_choice": "required"}, WORD, "schema_mismatch"),
            (tools, calling("f", '{"a": []}'), None),
            (tools, calling("f", '{"a": 1}'), "schema_mismatch"),
            (tools, calling("g", "{}"), "schema_mismatch"),
        ]:
            upstream.script = [said, END]
            response = await chat(inside.http, stream=stream, **fields)
            trace = await inside.trace(response.headers["x-request-id"])
            assert (trace["error"], trace["cost"] is not None) == (
                code,
                not code or (stream and code == "schema_mismatch"),
            )
            assert response.headers.get("x-should-retry") == ("false" if code and not stream else None)
            assert ('"finish_reason":"stop"' in response.text) == (code is None)


async def test_without_usage_the_pieces_are_counted():
    async with behind_a_script() as (inside, upstream):
        upstream.script = [b": ping\n\n", *[WORD] * 5, END, b"data: [DONE]\n\n"]
        answer = ok(response := await chat(inside.http))
        assert (answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]) == ("word " * 5, 5)
        trace = await inside.trace(response.headers["x-request-id"])
        assert (trace["input_tokens"], trace["output_tokens"]) == (6, 5)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (["hang"], "has not answered for 1 s"),
        ([WORD, "hang"], "has not answered for 1 s"),
        ([b": ping\n\n"] * 10**5, "has not answered for 1 s"),
        ([WORD, "drop"], "broke off"),
        ([WORD, WORD], "broke off"),
        ([WORD, {"error": {"message": "payroll"}}], "reported an error"),
        ([WORD, b"data: {payroll\n\n"], "not in the form"),
        ([{"choices": [{"index": 7, "text": "x"}]}], "a choice that nobody asked for"),
        ([web.Response(status=500, text="payroll")], "answered 500"),
        ([web.Response(status=307, headers={"Location": "/elsewhere"})], "answered 307"),
        ([web.Response(text="<p>payroll", content_type="text/html")], "did not answer with a stream"),
    ],
)
async def test_a_failure_is_an_error_that_quotes_nothing_and_the_next_request_works(script, words, caplog):
    async with behind_a_script(upstream_timeout=1) as (inside, upstream):
        upstream.script = script
        status, code, message = refusal(response := await chat(inside.http))
        assert (status, code, words in message) == (503, "upstream_failed", True)
        trace = await inside.trace(response.headers["x-request-id"])
        assert "payroll" not in message + caplog.text + str(trace)
        assert trace["output_tokens"] == script.count(WORD)
        await eventually(lambda: not upstream.open)
        upstream.script = HEALTHY
        ok(await chat(inside.http))
        assert set(upstream.paths) == {"/v1/chat/completions"}


async def test_a_stream_that_fails_midway_ends_in_an_error_event():
    async with behind_a_script() as (inside, upstream):
        upstream.script = [WORD, WORD, "drop"]
        events = [line[6:] for line in (await chat(inside.http, stream=True)).text.splitlines() if "{" in line]
    assert sum("word" in event for event in events) > 0
    assert json.loads(events[-1])["error"]["code"] == "upstream_failed"


async def test_a_hang_costs_a_caller_no_more_than_its_budget():
    async with behind_a_script(upstream_timeout="1h") as (inside, upstream):
        upstream.script = ["hang"]
        assert refusal(await chat(inside.http, max_tokens=2, budget_ms=2000))[:2] == (504, "budget_exceeded")
        await eventually(lambda: not upstream.open)


async def test_a_caller_that_leaves_stops_the_upstreams_work():
    async with behind_a_script(upstream_timeout="1h") as (inside, upstream):
        upstream.script = [WORD, "hang"]
        call = asyncio.create_task(chat(inside.http))
        await eventually(lambda: upstream.open)
        call.cancel()
        await eventually(lambda: not upstream.open)


async def test_one_that_is_down_at_the_start_serves_once_it_is_up():
    async with behind_a_script(["drop"]) as (inside, upstream):
        assert "far" in rows(await inside.http.get("/v1/admin/models"))
        upstream.script = HEALTHY
        async with asyncio.timeout(60):
            while not (await chat(inside.http, budget_ms=30_000)).is_success:  # noqa: ASYNC110
                await asyncio.sleep(0.05)


@pytest.mark.full
async def test_long_prompts_are_taken_again_after_one_has_stalled():
    async with behind_a_script(upstream_timeout="1h") as (inside, upstream):
        long = {"messages": [{"role": "user", "content": "word " * 300}], "max_tokens": 2, "budget_ms": 2000}
        upstream.script = ["hang"]
        assert (await chat(inside.http, **long)).status_code == 504
        upstream.script = HEALTHY
        async with asyncio.timeout(60):
            while not (await chat(inside.http, **long)).is_success:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


async def test_reasoning_is_timed_and_counted_and_not_passed_on():
    thought = {"choices": [{"index": 0, "delta": {"reasoning_content": "hm"}}]}
    async with behind_a_script([thought] * 5 + [END]) as (inside, upstream):
        assert (await chat(inside.http, max_tokens=10_000, budget_ms=10_000)).status_code == 503
        upstream.script = [thought] * 5 + HEALTHY
        answer = ok(await chat(inside.http))
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]) == ("word " * 3, 8)


@pytest.mark.parametrize("rest", ["me:hunter2@host.invalid", "host.invalid?key=hunter2", "me:[hunter2]@", "[/", "/v1"])
def test_a_url_that_is_broken_or_holds_a_key_is_refused_and_not_quoted(rest, tmp_path):
    with pytest.raises(SetupError, match="is a URL like") as refused:
        Listing(source=f"http://{rest}").checked(tmp_path)
    assert "hunter2" not in refused.value.message
