"""What is delivered, for every kind and protocol, and which routes get it."""

import asyncio
import base64
import io
import json
import wave

import aiohttp
import msgpack
import pytest

from substrate import AsyncClient, Client, RequestError
from substrate.bridge.results import encode_result
from substrate.core.speaking import Spoken
from substrate.core.traces import Trace
from substrate.core.transcription import Heard, Word
from substrate.core.vision import Detection, Mask
from tests.support import kinds
from tests.support.admin import bearer, complete, new_key, ok, refusal
from tests.support.destinations import declare, files_with, route_when
from tests.support.media import bursts, recorded
from tests.support.rpc import OURS, connected
from tests.support.servers import AUTHORIZED, KEY, until
from tests.support.voices import RATE, said_in

NOTES = {"station": "Ausgang 7 ✓\r\nX-Evil: 1", "order": 2**70, "parts": [{"ok": True}]}


@pytest.fixture
def taking(http, hook):
    ok(declare(http, "all", hook.start().url))
    return hook


def test_every_route_delivers_what_its_caller_got_with_the_callers_metadata(http, taking):
    replies, results = {}, {}
    for name, (path, options) in kinds.with_tiny_models(kinds.over_http("hello")).items():
        if "json" in options:
            options = {"json": options["json"] | {"metadata": NOTES}}
        else:
            options = options | {"data": options["data"] | {"metadata": json.dumps(NOTES)}}
        reply = http.post(path, headers={"Substrate-Metadata": '{"line": 2}'}, **options).raise_for_status()
        data = taking.result_of(reply.headers["x-request-id"])["data"]
        assert (data["metadata"], data["outcome"], data["tenant"]) == ({"line": 2} | NOTES, "answered", "admin")
        replies[name], results[name] = reply.text if name in ("stream", "speak") else reply.json(), data["result"]
    assert results["chat"]["choices"][0]["text"] == replies["chat"]["choices"][0]["message"]["content"]
    chunks = [json.loads(line[6:]) for line in replies["stream"].splitlines() if line.startswith("data: {")]
    streamed = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert results["stream"]["choices"] == [{"index": 0, "text": streamed, "finish_reason": "length"}]
    assert [x["text"] for x in results["complete"]["choices"]] == [x["text"] for x in replies["complete"]["choices"]]
    assert results["embed"]["embeddings"] == [each["embedding"] for each in replies["embed"]["data"]]
    for name, field in {"rerank": "results", "act": "actions", "infer": "outputs", "transcribe": "text"}.items():
        assert results[name][field] == replies[name][field]
    assert results["classify"] == {"data": replies["classify"]["data"]}
    assert results["depth"] == {field: replies["depth"][field] for field in ("size", "depth")}
    with wave.open(io.BytesIO(base64.b64decode(results["speak"]["audio"]))) as file:
        assert said_in(file.readframes(count := file.getnframes()), RATE) == ["həlˈoʊ"]
    assert (results["speak"]["duration_s"], results["speak"]["sample_rate"]) == (round(count / RATE, 3), RATE)
    assert not any("X-Evil" in headers for _, headers, _ in taking.tries)


@pytest.mark.parametrize(
    ("kind", "found", "result"),
    [
        ("detect", Detection("cat", 0.5, (1, 2, 3, 4)), {"objects": [{"label": "cat", "score": 0.5}]}),
        ("segment", Mask(0.5, (1, 2, 3, 4), (1, 2), [1, 1]), {"masks": [{"size": [1, 2], "counts": [1, 1]}]}),
    ],
)
def test_boxes_and_masks_are_spelled_as_in_a_reply(kind, found, result):
    trace, ((field, (wanted,)),) = Trace(id="r", time=0, tenant="t", kind=kind, outcome="answered"), result.items()
    body = json.loads(encode_result("m", trace, {}, [[found]]))
    assert (body["type"], body["timestamp"]) == ("request.answered", "1970-01-01T00:00:00Z")
    assert body["data"]["result"][field][0].items() >= (wanted | {"box": [1, 2, 3, 4]}).items()


def test_words_come_with_their_times_and_a_long_sound_is_only_described():
    def result(kind, *events):
        trace = Trace(id="r", time=0, tenant="t", kind=kind, outcome="answered")
        return json.loads(encode_result("m", trace, {}, events))["data"]["result"]

    heard = result("transcribe", Heard("Go", words=(Word("Go", 0.5, 1),)), Heard(duration_s=2))
    assert heard["words"] == [{"text": "Go", "start_s": 0.5, "end_s": 1}]
    assert result("speak", *[Spoken(bytes(32000), 16000)] * 17) == {
        "duration_s": 17,
        "sample_rate": 16000,
        "audio": None,
    }


def test_metadata_travels_over_grpc_a_websocket_and_both_sdks(site, taking):
    async def others():
        headers = AUTHORIZED | {"Substrate-Metadata": '{"via": "openpi"}'}
        async with aiohttp.ClientSession(site.url) as x, x.ws_connect("/v1/openpi/arm", headers=headers) as socket:
            await socket.receive_bytes()
            await socket.send_bytes(msgpack.packb(kinds.observation("go")))
            await socket.receive_bytes()
        async with AsyncClient(api_key=KEY, base_url=site.url) as client:
            await client.embed("embed", "x", metadata={"via": "async"})

    asyncio.run(others())
    methods = kinds.with_tiny_models(kinds.over_grpc("hello"))
    with connected(site) as channel:
        for name, (service, fields) in methods.items():
            parameter = {"metadata": {"string_param": json.dumps({"via": name})}}
            notes = {"metadata_": {"via": name}} if service == OURS else {"parameters": parameter}
            channel.call(service, name, **fields | notes)
    with Client(api_key=KEY, base_url=site.url) as client, site.openai() as stock:
        list(client.stream("chat", "x", max_tokens=2, metadata={"via": "stream ✓"}))
        client.transcribe("speech", audio := recorded(bursts(1)), metadata={"via": "speech"})
        stock.audio.transcriptions.create(model="speech", file=audio, extra_body={"metadata": {"via": "stock"}})
        with pytest.raises(RequestError, match="the limit is 8000"):
            client.embed("embed", "x", metadata={"x": "y" * 8000}, fallback=list)
    wanted = {*methods, "openpi", "async", "stream ✓", "speech", "stock"}
    until(lambda: len(taking.taken) == len(wanted))
    assert {each["data"]["metadata"]["via"] for each in taking.taken} == wanted


@pytest.mark.parametrize(
    ("header", "field", "words"),
    [
        ("station=7", None, "JSON object"),
        ("[1]", None, "JSON object"),
        (b'{"a": "\xff"}', None, "JSON object"),
        ('{"a":' + "[" * 3000 + "]" * 3000 + "}", None, "nested"),
        ("", {"a": json.loads("[" * 16 + "]" * 16)}, "nested"),
        ("", {"a": "b" * 2**16}, "64 KiB"),
        ("", "station", "metadata must be an object"),
    ],
    ids=range(7),
)
def test_bad_metadata_is_refused_by_name(http, header, field, words):
    reply = complete(http, "chat", {"Substrate-Metadata": header}, metadata=field)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "metadata")
    assert words in refusal(reply)[2]


def test_an_invalid_request_still_has_its_model_and_metadata(http, hook):
    ok(declare(http, "bad", hook.start().url, model="chat", outcomes=["invalid"]))
    data = hook.result_of(complete(http, "chat", temperature=9, metadata={"a": 1}).headers["x-request-id"])["data"]
    assert (data["error"], data["metadata"]) == ("invalid_request", {"a": 1})


def test_a_route_takes_only_its_tenant_model_and_outcomes_and_nothing_else_is_kept(site, http, hook):
    ours, theirs = bearer(new_key(http, "ours", role="owner")), bearer(new_key(http, "theirs", role="owner"))
    ok(declare(http, "ours", hook.url, "ours", model="chat", outcomes=["answered", "refused", "missed"]))
    unwanted = {"metadata": {"note": "Unwanted"}}
    ok(complete(http, "chat", theirs, **unwanted))
    ok(http.post("/v1/embeddings", json={"model": "embed", "input": "x"} | unwanted, headers=ours))
    assert complete(http, "chat", ours, temperature=9, **unwanted).status_code == 400
    ok(complete(http, "chat", ours, prompt="Private"))
    assert complete(http, "chat", ours, budget_ms=0.001, metadata={"note": "Wanted"}).status_code in (503, 504)
    until(lambda: files_with("Wanted", site.folder))
    assert not files_with("Unwanted", site.folder) + files_with("Private", site.folder)
    hook.start()
    route_when(http, "ours", lambda row: row["delivered"] == 2)
    first, last = (each["data"] for each in hook.taken)
    assert (first["outcome"], last["result"], last["on_time"]) == ("answered", None, False)
    assert last["error"].startswith("budget_")
    assert [ok(http.get("/v1/retention", headers=x))["routes"] for x in (ours, theirs)] == [["ours"], []]
