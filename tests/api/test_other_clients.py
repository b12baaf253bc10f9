"""What other servers' clients send: their histories, half-written answers, and their JSON."""

import base64
import json
import random
from typing import Any, Literal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.api.decoding import checked, decode_json, is_heavy
from substrate.api.open_inference.bodies import Body
from substrate.api.openai.messages import ChatMessage, with_call_ids
from substrate.core.errors import RequestError
from substrate.core.generation import Message
from tests.support.admin import ok
from tests.support.checkpoints import RECITAL

ASKING = {"role": "user", "content": "Hi"}


def chat(http, *messages, **fields):
    body = {"model": "reciter", "messages": [ASKING, *messages], "temperature": 0, "max_tokens": 30}
    return http.post("/v1/chat/completions", json=body | fields)


def read(*messages):
    return with_call_ids((each.to_message() for each in msgspec.convert(messages, list[ChatMessage])), "messages")


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ({}, {"continue_final_message": True}),
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
        ({"prefix": True}, {}),
        ({"prefix": True}, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    ],
)
def test_an_answer_goes_on_from_a_half_written_one(http, message, fields):
    reply = ok(chat(http, {"role": "assistant", "content": "Hi"} | message, **fields))
    assert reply["choices"][0]["message"]["content"] == RECITAL.removeprefix("Hi")


def test_a_turn_is_opened_unless_the_caller_says_otherwise(http):
    opened, bare = (
        ok(chat(http, **fields))["usage"]["prompt_tokens"] for fields in ({}, {"add_generation_prompt": False})
    )
    assert opened - bare == len(">")
    assert ok(chat(http, {"role": "assistant", "content": "Hi"}))["choices"][0]["message"]["content"] == RECITAL


@pytest.mark.parametrize(
    ("message", "fields", "param"),
    [
        ({}, {"add_generation_prompt": True}, "add_generation_prompt"),
        ({}, {"response_format": {"type": "json_object"}}, "continue_final_message"),
        ({"tool_calls": [{"function": {"name": "f"}}]}, {}, "continue_final_message"),
    ],
)
def test_what_cannot_be_continued_is_refused(http, message, fields, param):
    response = chat(http, {"role": "assistant", "content": "Hi"} | message, continue_final_message=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No"}]}, "Hm"),
        (
            {"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}, {"type": "output_text", "text": "No"}]},
            "Hm",
        ),
        ({"content": [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "No"}]}, "Hm"),
        ({"content": [{"type": "redacted_thinking", "data": "AAAA"}, {"type": "refusal", "refusal": "No"}]}, None),
        ({"content": "No", "thinking": "Hm"}, "Hm"),
        ({"content": None, "refusal": "No"}, None),
    ],
)
def test_thinking_and_refusals_are_read_in_each_servers_shape(fields, reasoning):
    assert read({"role": "assistant"} | fields) == (Message("assistant", "No", reasoning=reasoning),)


def test_results_without_ids_answer_the_calls_in_order():
    calls = [{"function": {"name": "f"}} | id for id in ({"id": ""}, {"id": "b"}, {})]
    results = [{"role": "tool", "content": "ok"} | id for id in ({"tool_call_id": "b"}, {"tool_call_id": ""}, {})]
    calling, *answers = read({"role": "assistant", "tool_calls": calls}, *results)
    first, second, third = (call.id for call in calling.calls)
    assert [answer.call_id for answer in answers] == [second, first, third] and len({first, second, third, ""}) == 4


@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "🙂", "\\", "ud83d", "\ud7ff", "a"])).map("".join), st.booleans())
def test_half_a_character_becomes_the_replacement_character(text, upper):
    body = json.dumps(text).replace("\\ude", "\\uDE" if upper else "\\ude")
    assert decode_json(body.encode(), str) == json.loads(body).encode("utf-16", "surrogatepass").decode(
        "utf-16", "replace"
    )


class Fields(msgspec.Struct):
    count: int | None = None
    ids: list[str | int] = []
    share: float = 0
    free: Any = None


@pytest.mark.parametrize("read", [lambda x: decode_json(x.encode(), Fields), lambda x: checked(json.loads(x), Fields)])
def test_a_whole_float_is_an_integer_and_nothing_else_is_loosened(read):
    fields = read('{"count": 6.0, "ids": [1.0E3, "2", -0.0], "free": [1.0, "a,2.0]"]}')
    assert repr(fields) == repr(Fields(6, [1000, "2", 0], free=[1.0, "a,2.0]"]))
    for text, param in [('{"count": 6.5}', "count"), ('{"count": 6.0, "share": "nan"}', "share")]:
        with pytest.raises(RequestError) as raised:
            read(text)
        assert raised.value.param == param


@given(st.lists(st.sampled_from(["\\", '"', ",2.0]", ":1e1,", "é"])).map("".join))
def test_what_looks_like_a_whole_float_in_a_string_is_left_alone(text):
    shape = tuple[Literal[text], int, Literal[text]]
    assert decode_json(json.dumps([text, 6.0, text]).encode(), shape) == (text, 6, text)


async def test_a_body_of_escapes_is_heavy_and_a_frame_with_escaped_slashes_is_not():
    frame = base64.b64encode(random.Random(0).randbytes(3_000_000)).replace(b"/", rb"\/")
    assert not await is_heavy(b'"%b"' % frame)
    assert await is_heavy(json.dumps("\\" * 100_000).encode())


def test_a_tensors_shape_may_have_them_too():
    (tensor,) = decode_json(b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1.0, 3]}]}', Body).inputs
    assert repr(tensor.spec().shape) == "(1, 3)"


def test_routes_take_both(floor_http):
    def post(path, **body):
        return ok(floor_http.post(path, content=json.dumps(body)))

    assert post("/v1/embeddings", model="embed", input="a\ud83d", dimensions=70.0) == post(
        "/v1/embeddings", model="embed", input="a\ufffd"
    )
    assert len(post("/v1/rerank", model="rerank", query="\ude42", documents=["a", "b"], top_n=1.0)["results"]) == 1
    reply = post("/v1/completions", model="chat", prompt="\ud83d", max_tokens=6.0, ignore_eos=True)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 6)
