"""What holds on every route: keys, headers, and errors that name their cause."""

import re
import socket

import httpx
import openai
import pytest

from substrate.core.requests import MAX_BODY_BYTES
from tests.support.servers import KEY

CHAT = {"model": "reciter", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize("authorization", [b"", b"Bearer", b"Bearer wrong", b"Basic " + KEY.encode(), b"Bearer \xff"])
def test_a_malformed_key_is_401(server, authorization):
    assert httpx.get(f"{server.url}/v1/models", headers={b"Authorization": authorization}).status_code == 401


def test_models_are_listed_and_a_wrong_name_is_a_404(stock):
    assert [model.id for model in stock.models.list()] == ["reciter", "tiny"]
    assert stock.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="reciter, tiny") as caught:
        stock.chat.completions.create(**CHAT | {"model": "gpt"})
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("body", [CHAT, CHAT | {"stream": True}, {}])
def test_every_response_names_its_request_its_node_and_its_timing(http, body):
    headers = http.post("/v1/chat/completions", json=body, headers={"x-request-id": "mine-1"}).headers
    assert (headers["x-request-id"], headers["Substrate-Node"]) == ("mine-1", "test-node")
    timing = re.fullmatch(r"queue;dur=(.+), compute;dur=(.+), device;dur=.+, total;dur=(.+)", headers["Server-Timing"])
    queue, compute, total = map(float, timing.groups())
    assert queue + compute <= total + 0.02
    assert (compute > 0) == bool(body)
    assert http.get("/nowhere").headers["x-request-id"] != http.get("/healthz").headers["x-request-id"]


def test_a_stream_tells_proxies_not_to_buffer(http):
    response = http.post("/v1/chat/completions", json=CHAT | {"stream": True})
    assert (response.headers["X-Accel-Buffering"], response.headers["Content-Type"]) == ("no", "text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"n": 0},
        {"n": 129},
        {"max_tokens": 0},
        {"top_logprobs": 21},
        {"top_logprobs": 2},
        {"repetition_penalty": 0},
        {"stop": ["a"] * 65},
        {"logit_bias": {"264": 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"1": 101}},
        {"messages": []},
        {"messages": [{"role": "robot", "content": "a"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"store": True},
        {"best_of": 3},
        {"min_tokens": -1},
        {"echo": True},
        {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]},
        {"model": None},
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(http, change):
    response = http.post("/v1/chat/completions", json=CHAT | change)
    error = response.json()["error"]
    assert (response.status_code, error["type"], [error["param"]]) == (400, "invalid_request_error", list(change))


@pytest.mark.parametrize("prompt", [[264], [-1], [2**40], [10**30], [[]], [], [1, "a"], ["a"] * 129, None])
def test_prompts_that_are_not_the_models_tokens_are_refused(http, prompt):
    response = http.post("/v1/completions", json={"model": "tiny", "prompt": prompt})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("change", [{"top_k": 10**30}, {"top_k": -1}, {"seed": -(10**30)}, {"temperature": 1e-300}])
def test_extreme_but_meaningful_values_are_served(http, change):
    assert http.post("/v1/chat/completions", json=CHAT | change).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"model": "tiny", "prompt": "\xff"}', 400),
        (b'{"model": "tiny", "prompt": "\\ud800"}', 200),
        (b'{"model": "tiny", "prompt": "a", "temperature": NaN}', 400),
        (b'{"model": "tiny", "prompt": "a", "x": ' + b"[" * 100_000, 400),
        (b'{"model": "tiny", "prompt": [' + b"[]," * 200_000 + b"[]]}", 413),
        (b" " * (MAX_BODY_BYTES + 1), 413),
        (b'\xef\xbb\xbf{"model": "tiny",\r\n"prompt": "a"}\r\n', 200),
    ],
    ids=range(9),
)
def test_bodies_as_they_really_arrive(http, body, status):
    response = http.post("/v1/completions", content=body)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)


def test_no_prompt_reaches_the_log_even_in_a_malformed_request(server, http):
    http.post("/v1/completions", json={"model": "tiny", "prompt": "SECRET", "n": "SECRET"})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nSECRET\r\n")
        assert re.match(rb"HTTP/1.. 40", connection.recv(100))
    assert "SECRET" not in server.log.read_text()
