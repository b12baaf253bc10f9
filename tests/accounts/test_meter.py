"""The meter against what callers were sent."""

import asyncio
import csv
import io
import json
import random
import socket
import time
from collections import Counter

import aiohttp
import httpx
import pytest

from substrate.core.requests import Usage
from substrate.frontend.call import Call
from substrate.frontend.tracing import trace_of
from tests.support import kinds
from tests.support.admin import bearer, complete, new_key, ok
from tests.support.rpc import connected, keyed
from tests.support.servers import eventually, named, serving, serving_here, until

PRICE = {"input": 3, "output": 7}
LONG = {"model": "chat", "prompt": "x" * 9, "max_tokens": 200, "ignore_eos": True, "stream": True, "logprobs": 0}


def usage(http, count=1, **query):
    """Waits until it has so many requests."""

    def enough():
        rows = ok(http.get("/v1/usage", params=query))["data"]
        return sum(row["requests"] for row in rows) >= count and rows

    return until(enough)


def counts_in(header):
    return Counter({name: int(n) for name, n in (part.split("=") for part in header.split(", "))})


def events_in(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def draw_request(draw):
    """Mostly good ones; some that are invalid, and some whose budget may not be kept."""
    text, outputs = "ab " * draw.randint(1, 12), {"max_tokens": draw.randint(1, 5), "ignore_eos": draw.random() < 0.5}
    chat = {"model": "chat", "messages": [{"role": "user", "content": text}]} | outputs
    path, body = draw.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}}),
            ("/v1/completions", {"model": "chat", "prompt": text, "n": 2, "stop": ["a"]} | outputs),
            ("/v1/embeddings", {"model": "embed", "input": [text] * draw.randint(1, 3)}),
            ("/v1/rerank", {"model": "rerank", "query": text, "documents": ["a", text]}),
        ]
    )
    changes = draw.choices([{}, {"model": "none"}, {"budget_ms": draw.choice([0.01, 5, 30])}], [88, 2, 10])[0]
    return path, body | changes


async def send_mixed(url, keys, count, seed):
    """What each tenant's replies say that it had. The tenant `quitter` hangs up."""
    draw, turns, had = random.Random(seed), iter(range(count)), Counter()

    async def caller(session):
        for turn in turns:
            if not turn % 25:
                async with session.post("/v1/completions", json=LONG, headers=keys["quitter"]) as response:
                    had["quitter", "read"] += b"token_logprobs" in await response.content.readline()
                    response.close()
                continue
            tenant, (path, body) = draw.choice("ab"), draw_request(draw)
            async with session.post(path, json=body, headers=keys[tenant]) as response:
                text = await response.text()
            reply = events_in(text)[-1] if body.get("stream") and response.ok else json.loads(text)
            had["failed", "requests"] += "error" in reply
            if told := reply.get("usage"):
                had[tenant, "requests"] += 1
                had[tenant, "input_tokens"] += told.get("prompt_tokens", told["total_tokens"])
                had[tenant, "output_tokens"] += told.get("completion_tokens", 0)

    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(*(caller(session) for _ in range(16)))
    return had


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.full)])
def test_over_many_requests_and_a_restart_the_meter_equals_the_replies(every_kind, tmp_path, count):
    models = {name: every_kind[name] for name in ("chat", "embed", "rerank")}
    arguments, keys, had = (*named(models), "--data-dir", tmp_path, "--threads", 1, "--trace-age", "1s"), {}, Counter()
    for run in range(2):
        with serving(*arguments) as server, server.http() as http:
            keys = keys or {tenant: bearer(new_key(http, tenant)) for tenant in ("a", "b", "quitter")}
            for model in models:
                ok(http.put(f"/v1/admin/prices/{model}", json=PRICE))
            had += asyncio.run(send_mixed(server.url, keys, count // 2, run))
            server.stop()
    time.sleep(1)  # so that the traces are old enough to be deleted at the start, and not a minute later
    with serving(*arguments) as server, server.http() as http:
        until(lambda: not ok(http.get("/v1/traces"))["data"])
        rows = {row["tenant"]: row for row in usage(http, by="tenant")}
    assert had["failed", "requests"] > 0.03 * count
    for tenant in "ab":
        for name in ("requests", "input_tokens", "output_tokens"):
            assert rows[tenant][name] == had[tenant, name] > 0.3 * count
        assert rows[tenant]["cost"] == 3 * had[tenant, "input_tokens"] + 7 * had[tenant, "output_tokens"]
    assert 0.03 * count < had["quitter", "read"] <= rows["quitter"]["output_tokens"]
    assert rows["quitter"]["requests"] == had["quitter", "read"]


@pytest.mark.parametrize("steps", [6, 25])
async def test_a_cancelled_stream_costs_what_was_written_to_its_socket(tiny, steps):
    async with serving_here(chat=tiny, speculates=False) as inside:
        inside.device.shut_after(steps)
        body, headers = json.dumps(LONG), inside.http.headers
        reader, writer = await asyncio.open_connection("127.0.0.1", inside.http.base_url.port)
        head = f"POST /v1/completions HTTP/1.0\r\nAuthorization: {headers['authorization']}\r\nx-request-id: cut\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        await eventually(lambda: inside.device.waiting and not inside.device.gate.is_set())
        writer.get_extra_info("socket").shutdown(socket.SHUT_WR)
        events = events_in((await reader.read()).decode())
        writer.close()
        inside.device.gate.set()
        trace = await inside.trace("cut")
        await inside.gate.accounts.flush()
        (row,) = ok(await inside.http.get("/v1/usage"))["data"]
    written = sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events)
    assert (trace["outcome"], row["input_tokens"]) == ("cancelled", 10)
    assert 0 < row["output_tokens"] == written <= steps


@pytest.mark.parametrize(("sent", "billed"), [(None, None), (0, Usage(10, 0)), (3, Usage(10, 3))])
async def test_a_stream_that_was_sent_only_its_echo_pays_for_its_input(sent, billed):
    call = Call()
    call.usage, call.sent_tokens = Usage(10, 5), sent
    assert trace_of(call, "node", None)[1] == billed


def test_every_kind_is_metered_as_its_reply_says_over_both_protocols(every_kind):
    with serving(*named(every_kind)) as server, server.http() as http, connected(server) as channel:
        headers, told, counts = bearer(new_key(http, "t")), Counter(), {}
        for name, (path, options) in kinds.with_tiny_models(kinds.over_http("hello")).items():
            (response := http.post(path, headers=headers, **options)).raise_for_status()
            if name == "stream":
                last = events_in(response.text)[-1]["usage"]
                counts[name] = Counter(input_tokens=last["prompt_tokens"], output_tokens=last["completion_tokens"])
            elif name == "speak":  # a sound has no room for its usage, but events have
                body = options["json"] | {"stream_format": "sse"}
                last = events_in(http.post(path, json=body).text)[-1]["usage"]
                counts[name] = Counter(input_tokens=last["input_tokens"], output_tokens=last["output_tokens"])
            else:
                counts[name] = counts_in(response.headers["substrate-usage"])
        for name, (service, fields) in kinds.with_tiny_models(kinds.over_grpc("hello")).items():
            call = channel.start(service, name, metadata=keyed(headers), **fields)
            assert list(call) if channel.methods(service)[name].server_streaming else call.result()
            counts[name] = counts_in(dict(call.trailing_metadata())["substrate-usage"])
        (row,) = usage(http, len(counts), by="tenant", tenant="t")
    told = sum(counts.values(), Counter())
    assert (row["input_tokens"], row["output_tokens"]) == (told["input_tokens"], told["output_tokens"])
    assert all(each["input_tokens"] for each in counts.values())
    assert (counts["infer"], counts["Act"]) == (Counter(input_tokens=1, output_tokens=1), counts["act"])


async def test_a_failed_or_missed_request_costs_nothing(tiny):
    async with serving_here(chat=tiny) as inside:
        inside.device.endless = True
        assert (await complete(inside.http, "chat", budget_ms=500)).status_code in (503, 504)
        inside.device.endless, inside.device.fault = False, RuntimeError()
        assert (await complete(inside.http, "chat")).status_code >= 500
        assert not inside.gate.accounts.meter.unstored
        assert not ok(await inside.http.get("/v1/usage"))["data"]


def test_usage_is_grouped_filtered_and_written_as_csv_in_which_names_stay_text(server, http):
    key = ok(new_key(http, tenant := '=1+1,"x"'))
    ok(complete(http, "tiny", bearer(key["key"])))
    (row,) = usage(http, tenant=tenant, by="key", period="month")
    assert (row["key"], row["period"] % 86_400, row["input_tokens"], row["output_tokens"]) == (key["id"], 0, 41, 6)
    for query in ({"since": "2999-01-01"}, {"until": "2h"}, {"model": "reciter"}):
        assert not ok(http.get("/v1/usage", params={"tenant": tenant} | query))["data"]
    text = httpx.get(f"{server.url}/v1/usage?format=csv", headers=bearer(key["key"])).text
    (line,) = csv.DictReader(io.StringIO(text))
    assert (line["tenant"], line["model"], line["output_tokens"], line["cost"]) == (f"'{tenant}", "tiny", "6", "0")
    assert "'colour' is not one of" in http.get("/v1/usage?by=colour").text
