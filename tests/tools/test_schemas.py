"""Structured output: what is enforced, what is refused, and that a slow grammar holds up nobody else."""

import asyncio
import json
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from substrate import Client, SubstrateError
from substrate.tasks.generate.grammar import guide
from substrate.tasks.generate.grammar.checks import check_answer
from substrate.tasks.generate.grammar.matcher import Matcher
from tests.support.admin import complete, ok, refusal
from tests.support.schemas import FLAG, record
from tests.support.scripted import SCHEMAS
from tests.support.servers import KEY, eventually, serving_here


class Part(pydantic.BaseModel):
    kind: Literal["bolt", "nut"]
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-[0-9]{2}$")


class Order(pydantic.BaseModel):
    parts: list[Part] = pydantic.Field(max_length=2)
    urgent: bool | None


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


def chain(length, link):
    return {"$ref": "#/$defs/0", "$defs": {str(n): link(f"#/$defs/{n + 1}") for n in range(length)} | {str(length): {}}}


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


def test_the_stock_clients_parser_and_the_sdk_get_what_they_asked_for(site, stock):
    messages = [{"role": "user", "content": "x"}]
    reply = stock.chat.completions.parse(model="plain", messages=messages, response_format=Order, n=8, seed=0)
    assert all(isinstance(choice.message.parsed, Order) for choice in reply.choices)
    with Client(api_key=KEY, base_url=site.url) as client:
        text = "".join(client.stream("plain", "x", ignore_eos=True, **fitting(SCHEMAS["valve"])))
    jsonschema.validate(json.loads(text), SCHEMAS["valve"])


def test_json_mode_has_no_endless_white_space_however_much_a_model_wants_it(http):
    bias = {ord(x): 100 for x in " \n\t"} | {ord("}"): 50}
    reply = ok(complete(http, "plain", response_format={"type": "json_object"}, logit_bias=bias, max_tokens=200))
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("{}", "stop")


def test_an_object_gets_no_properties_but_its_own_unless_it_says_so(http):
    own, fields = (
        {"type": "object", "properties": {"a": {"const": 1}}},
        {"logit_bias": {44: 100, 34: 90}, "max_tokens": 20},
    )
    assert ok(complete(http, "plain", **fields, **fitting(own)))["choices"][0]["text"] == '{"a": 1}'
    assert (
        ok(complete(http, "plain", **fields, **fitting(own | {"additionalProperties": True})))["choices"][0]["text"]
        != '{"a": 1}'
    )


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "text"}, '"text" as `type`'),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "satisf"),
        ({"$ref": "file:///etc/hostname"}, "does not fetch"),
        ({"$ref": "#"}, "nothing fits it"),
        ({"type": "string", "pattern": "a?" * 2048}, "too complex"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "100,000 steps"),
        (record(next={"$ref": "#"}), "without end"),
        (nested(500), "nested"),
        ({"properties": {str(n): {} for n in range(1001)}}, "1,000 properties"),
        ({"enum": list(range(50_001))}, "50,000 values"),
        ({"const": {"title": "a" * 5000}}, "4,096 characters"),
        ({"const": {str(n): 1 for n in range(40_000)}}, "1,000 properties"),
        ({"allOf": [{"required": [f"{m} {n}" for n in range(1000)]} for m in range(40)]}, "5,000 properties"),
        ({"description": "a" * 2**20}, "the limit is 1,048,576"),
    ],
    ids=range(15),
)
def test_a_schema_that_is_invalid_huge_or_unsupported_is_refused_with_the_reason(http, schema, words):
    status, code, message = refusal(complete(http, "plain", **fitting(schema)))
    assert (status, code, words in message) == (400, "invalid_schema", True), message


@pytest.mark.parametrize(
    "schema",
    [
        chain(5000, lambda ref: {"$ref": ref}),
        chain(330, lambda ref: {"anyOf": [{"$ref": ref}, {"type": "null"}]}),
        chain(330, lambda ref: {"properties": {"a": {"$ref": ref}}}),
        chain(2500, lambda ref: {"type": "array", "items": {"$ref": ref}}),
        {"properties": {str(n): {} for n in range(1000)}},
        nested(62),
        {"allOf": [{"required": [f"{m} {n}" for n in range(990)]} for m in range(5)]},
        {"type": "string", "pattern": "^" + "[ab]" * 1023},
    ],
    ids=range(8),
)
def test_a_schema_just_within_the_limits_is_served(http, schema):
    ok(complete(http, "plain", **fitting(schema)))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": FLAG, "maxProperties": 1},
        {"anyOf": [{"not": {}}, FLAG]},
        record(id={"type": "string", "format": "uuid4"}, file={"type": "string", "format": "path", "maxLength": 3}),
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        record(b=FLAG) | {"$ref": "#/$defs/a", "$defs": {"a": record(a=FLAG)}},
        {"type": "object", "required": ["id"], "anyOf": [record(a=FLAG)]},
    ],
    ids=range(6),
)
def test_what_pydantic_and_zod_write_is_served(http, schema):
    bias = {ord("}"): 100, ord("t"): 50, ord('"'): 20}
    (choice,) = ok(complete(http, "plain", max_tokens=200, logit_bias=bias, **fitting(schema)))["choices"]
    jsonschema.validate(json.loads(choice["text"]), schema)


NOT_TRUE = {"type": "boolean", "not": {"const": True}}
CHAT = {"model": "plain", "messages": [{"role": "user", "content": "x"}], "temperature": 0}


def test_an_answer_that_fails_the_check_is_an_error_on_every_route_and_never_looks_whole(site, stock, http):
    true, false = ({"logit_bias": {ord(letter): 100}} for letter in "tf")
    choices = stock.chat.completions.create(**CHAT, **false, **fitting(NOT_TRUE), n=3).choices
    assert [(x.message.content, x.finish_reason) for x in choices] == [("false", "stop")] * 3
    response = complete(http, "plain", **true, **fitting(NOT_TRUE), max_tokens=9, n=2)
    assert refusal(response)[:2] == (500, "schema_mismatch") and "true" not in response.text
    assert [site.trace(response)[name] for name in ("outcome", "error")] == ["failed", "schema_mismatch"]

    tool = {"name": "f", "strict": True, "parameters": record(a=NOT_TRUE)}
    calling = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    for fields in (fitting(NOT_TRUE), calling | {"parallel_tool_calls": False}):
        stream, seen = stock.chat.completions.create(**CHAT, **true, **fields, stream=True), []
        with pytest.raises(openai.APIError, match="fails `not`"):
            seen.extend(chunk.choices[0].finish_reason for chunk in stream)
        assert set(seen) == {None} and site.trace(stream.response)["outcome"] == "failed"
    text = {"format": {"type": "json_schema", "name": "n", "schema": NOT_TRUE}}
    with pytest.raises(openai.APIError, match="fails `not`"):
        list(stock.responses.create(model="plain", input="x", text=text, extra_body=true, stream=True))
    with Client(api_key=KEY, base_url=site.url) as client:
        assert client.generate("plain", "x", fallback=lambda: "own", **true, **fitting(NOT_TRUE)) == "own"


def test_a_stop_string_that_cuts_the_json_is_an_error(http):
    fields = {"max_tokens": 20, **fitting({"const": {"a": "b"}})}
    status, code, message = refusal(complete(http, "plain", stop=":", **fields))
    assert (status, code, "`stop`" in message) == (500, "schema_mismatch", True)
    assert ok(complete(http, "plain", stop="\n\n", **fields))["choices"][0]["text"] == '{"a": "b"}'


def test_a_check_that_would_never_end_is_ended_and_the_next_one_runs():
    endless = chain(60, lambda ref: {"allOf": [{"$ref": ref}, {"not": {"not": {"$ref": ref}}}]})
    backtracking = {"items": {"not": {"pattern": r"^(?=a)(a|a+)+\1b"}}}
    for schema, answer in ((endless, 1), (backtracking, ["a" * 60] * 5000)):
        with pytest.raises(SubstrateError, match="does not fit"):
            check_answer("it", json.dumps(schema), json.dumps(answer))
    check_answer("it", json.dumps(NOT_TRUE), "false")


async def test_constrained_and_free_requests_share_steps_and_neither_changes_the_other(families):
    def both():
        fields = {"temperature": 1, "seed": 3, "max_tokens": 60}
        return complete(inside.http, "m", **fields), complete(inside.http, "m", **fields, **fitting(SCHEMAS["valve"]))

    async with serving_here(m=families["plain"], speculates=False) as inside:
        before = inside.device.steps
        alone = [ok(await each)["choices"] for each in both()]
        apart, before = inside.device.steps - before, inside.device.steps
        inside.device.gate.clear()
        together = asyncio.gather(*both())
        await eventually(lambda: inside.job_count == 2)
        inside.device.gate.set()
        assert [ok(each)["choices"] for each in await together] == alone
        assert inside.device.steps - before < apart - 10


async def test_masks_past_a_tenants_allowance_are_made_aside_while_others_go_on(families, monkeypatch):
    def held_up(matcher):
        waiting.append(threading.current_thread())
        released.wait(60)
        return mask(matcher)

    mask, waiting, released = Matcher.mask, [], threading.Event()
    async with serving_here(m=families["plain"]) as inside:
        fields = {"max_tokens": 60, **fitting(SCHEMAS["valve"])}
        usual = ok(await complete(inside.http, "m", **fields))["choices"]
        monkeypatch.setitem(guide._paid_off_ms, "admin", float("inf"))
        inside.device.gate.clear()
        slow = asyncio.ensure_future(complete(inside.http, "m", **fields))
        await eventually(lambda: inside.job_count)
        monkeypatch.setattr(Matcher, "mask", held_up)
        inside.device.gate.set()
        await eventually(lambda: waiting)
        ok(await complete(inside.http, "m"))
        assert not slow.done()
        released.set()
        assert ok(await slow)["choices"] == usual and threading.current_thread() not in waiting
