"""Our own gRPC service, on tiny models, with health checking and reflection. tests/real has detection and masks."""

import json
import socket
import subprocess
from pathlib import Path

import grpc
import pytest

from substrate.core.requests import MAX_BODY_BYTES
from tests.support.media import bursts, image_part, recorded, saved, showing, speckles
from tests.support.rpc import HEALTH, KEYED, OURS, TENSORS, connected
from tests.support.servers import KEY, run_command, serving, until

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def channel(floor):
    with connected(floor) as channel:
        yield channel


def trace_of(server, id):
    with server.http() as http:
        return until(lambda: (found := http.get(f"/v1/traces/{id}")).is_success and found.json())


def named(id):
    return (*KEYED, ("x-request-id", id))


def test_generation_is_that_of_http_whole_or_streamed(channel, floor_http):
    expected = floor_http.post("/v1/chat/completions", json=CHAT).json()
    whole, pieces = channel.call(OURS, "Generate", **CHAT), list(channel.start(OURS, "GenerateStream", **CHAT))
    assert whole.text == "".join(each.text for each in pieces) == expected["choices"][0]["message"]["content"]
    for last in (whole, pieces[-1]):
        assert (last.finish_reason, last.usage.output_tokens) == ("length", 12)
        assert last.usage.input_tokens == expected["usage"]["prompt_tokens"]

    plain = {"model": "chat", "prompt": "Once", "seed": 3, "max_tokens": 9}
    assert (
        channel.call(OURS, "Generate", **plain).text
        == floor_http.post("/v1/completions", json=plain).json()["choices"][0]["text"]
    )


def test_images_reach_the_model(channel, floor_http):
    body = CHAT | {"model": "see", "messages": showing(image_part(speckles(), "low"), "What?")}
    expected = floor_http.post("/v1/chat/completions", json=body).json()
    messages = [{"role": "user", "content": "What?", "images": [saved(speckles())]}]
    reply = channel.call(OURS, "Generate", **body | {"messages": messages, "detail": "low"})
    assert reply.text == expected["choices"][0]["message"]["content"]
    assert reply.usage.input_tokens == expected["usage"]["prompt_tokens"]


def test_embedding_and_reranking_are_those_of_http(channel, floor_http):
    body = {"model": "embed", "input": ["a", "", "grüß"]}
    expected = [each["embedding"] for each in floor_http.post("/v1/embeddings", json=body).json()["data"]]
    assert [list(each.values) for each in channel.call(OURS, "Embed", **body).embeddings] == expected
    body = {"model": "rerank", "query": "why", "documents": ["so", "because", "?"], "top_n": 2}
    results = [
        {"index": x.index, "relevance_score": x.relevance_score} for x in channel.call(OURS, "Rerank", **body).results
    ]
    assert results == floor_http.post("/v1/rerank", json=body).json()["results"]


def test_transcription_is_that_of_http_whole_or_streamed(channel, floor_http):
    audio, form = recorded(bursts(7)), {"model": "speech", "response_format": "verbose_json"}
    expected = floor_http.post("/v1/audio/transcriptions", data=form, files={"file": audio}).json()
    fields = {"model": "speech", "audio": audio, "timestamps": True}
    for replies in (
        [channel.call(OURS, "Transcribe", **fields)],
        list(channel.start(OURS, "TranscribeStream", **fields)),
    ):
        assert ("".join(each.text for each in replies), replies[-1].duration_s) == (expected["text"], 7)
        assert [x.end_s for each in replies for x in each.segments] == [x["end"] for x in expected["segments"]]


def test_the_deadline_is_the_budget_and_the_call_is_traced(floor, channel):
    call = channel.start(OURS, "Embed", timeout=50, metadata=named("in-time"), model="embed", input=["a"])
    assert dict(call.trailing_metadata()).keys() >= {"x-request-id", "substrate-node", "server-timing"}
    trace = trace_of(floor, "in-time")
    assert (trace["kind"], trace["model"], trace["outcome"], trace["on_time"]) == ("embed", "embed", "answered", True)
    assert 25_000 < trace["budget_ms"] < 51_000

    call = channel.start(OURS, "Generate", timeout=50, metadata=named("hopeless"), **CHAT | {"budget_ms": 0.01})
    facts = dict(call.trailing_metadata())
    assert (call.code(), facts["substrate-code"]) == (Code.UNAVAILABLE, "budget_unmeetable")
    assert float(facts["substrate-predicted-ms"]) > 0.01
    assert trace_of(floor, "hopeless")["outcome"] == "refused"


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_a_caller_that_cancels_stops_the_work(floor, floor_http, channel, method):
    def jobs():
        return float(
            next(x for x in floor_http.get("/metrics").text.splitlines() if x.startswith("substrate_jobs")).split()[-1]
        )

    call = channel.start(OURS, method, metadata=named(method), **CHAT | {"max_tokens": 1900, "ignore_eos": True})
    while not jobs():
        assert not call.done()
    call.cancel()
    trace = trace_of(floor, method)
    assert (trace["outcome"], trace["output_tokens"] < 1900) == ("cancelled", True)
    assert until(lambda: not jobs())


@pytest.mark.parametrize(
    ("method", "fields", "code", "ours"),
    [
        ("Generate", CHAT | {"model": "gpt"}, Code.NOT_FOUND, "model_not_found"),
        ("Generate", CHAT | {"temperature": float("nan")}, Code.INVALID_ARGUMENT, "invalid_request"),
        ("Generate", CHAT | {"prompt": "too"}, Code.INVALID_ARGUMENT, "invalid_request"),
        ("Generate", {}, Code.INVALID_ARGUMENT, "invalid_request"),
        ("GenerateStream", {"model": "chat", "prompt": "a" * 5000}, Code.INVALID_ARGUMENT, "context_length_exceeded"),
        ("Embed", {"model": "chat", "input": ["a"]}, Code.INVALID_ARGUMENT, "wrong_kind_of_model"),
        ("Embed", {"model": "叉" * 4000, "input": ["a"]}, Code.NOT_FOUND, "model_not_found"),
        ("Embed", {"model": "embed", "input": [""] * 600_000}, Code.RESOURCE_EXHAUSTED, "request_too_large"),
        ("Transcribe", {"model": "speech"}, Code.INVALID_ARGUMENT, "invalid_request"),
        ("Transcribe", {"model": "speech", "audio": bytes(5 * 2**20)}, Code.INVALID_ARGUMENT, "invalid_audio"),
        ("Transcribe", {"model": "speech", "audio": bytes(MAX_BODY_BYTES)}, Code.RESOURCE_EXHAUSTED, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_the_codes_of_http(channel, method, fields, code, ours):
    call = channel.start(OURS, method, **fields)
    assert (call.code(), dict(call.trailing_metadata()).get("substrate-code")) == (code, ours)


def test_an_error_names_the_field_as_the_message_does(channel):
    call = channel.start(OURS, "Transcribe", model="speech", audio=b"no sound")
    assert dict(call.trailing_metadata())["substrate-param"] == "audio"


def test_bytes_that_are_no_message_are_an_invalid_argument(channel):
    assert channel.raw.unary_unary(f"/{OURS}/Embed").future(b"\xff\xff", metadata=KEYED).code() == Code.INVALID_ARGUMENT
    reflect = channel.raw.unary_unary("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    assert reflect.future(b"\xff\xff", metadata=KEYED).code() == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"),)])
def test_every_method_but_health_needs_the_key(channel, metadata):
    assert {OURS, TENSORS, HEALTH} < set(channel.services)
    open_to_all = {(HEALTH, "Check"), (HEALTH, "Watch"), (TENSORS, "ServerLive"), (TENSORS, "ServerReady")}
    for service, name in {(s, name) for s in channel.services for name in channel.methods(s)} - open_to_all:
        call = channel.raw.stream_stream(f"/{service}/{name}")(iter([b""]), metadata=metadata)
        assert call.code() == Code.UNAUTHENTICATED, name
    assert channel.call(HEALTH, "Check", metadata=metadata, service=OURS).status == 1
    assert channel.start(HEALTH, "Check", metadata=metadata, service="other").code() == Code.NOT_FOUND


def test_a_stream_finishes_after_sigterm_and_health_says_so(tiny):
    with serving(f"chat={tiny}") as server, connected(server) as channel:
        watch = channel.start(HEALTH, "Watch", metadata=())
        assert next(watch).status == 1
        next(stream := channel.start(OURS, "GenerateStream", **CHAT | {"max_tokens": 1900, "ignore_eos": True}))
        server.process.terminate()
        assert list(stream)[-1].usage.output_tokens == 1900
        assert next(watch).status == 2
        assert server.process.wait() == 0
        assert "Traceback" not in server.log.read_text()


def test_a_port_that_is_taken_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("serve", "--port", 0, "--grpc-port", taken.getsockname()[1], "--data-dir", tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "--grpc-port" in result.stderr


@pytest.mark.full
def test_grpcurl_needs_only_the_address_and_a_key(floor):
    def grpcurl(*arguments, body=None):
        command = [Path(__file__).parents[2] / ".venv/bin/grpcurl", "-plaintext", "-H", f"authorization: Bearer {KEY}"]
        return subprocess.check_output(
            [*command, "-d", json.dumps(body or {}), floor.grpc_address, *arguments], text=True
        )

    assert OURS in grpcurl("list").split()
    assert '"finishReason": "length"' in grpcurl(f"{OURS}/GenerateStream", body=CHAT)
    assert "SERVING" in grpcurl(f"{HEALTH}/Check")
    assert "substrate" in grpcurl(f"{TENSORS}/ServerMetadata")
