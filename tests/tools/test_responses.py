"""/v1/responses, through the official client, which checks every reply and event against its own types."""

import base64
import json

import jsonschema
import msgspec
import openai
import pydantic
import pytest

from substrate.api.openai.responses.items import Item, to_messages
from substrate.api.openai.responses.output import Output, Response
from substrate.core.generation import Delta
from substrate.core.requests import Usage
from substrate.core.tools import CallPiece
from tests.support.media import saved, speckles
from tests.support.scripted import FUNCTIONS, SCHEMAS
from tests.support.servers import KEY, serving_here

TOOLS = [{"type": "function", "strict": False} | each for each in FUNCTIONS]


class Verdict(pydantic.BaseModel):
    passes: bool


def test_a_response_is_the_chat_answer_to_the_same_conversation(stock):
    messages = [{"role": "developer", "content": "Be"}, {"role": "user", "content": "x"}]
    chat = stock.chat.completions.create(model="plain", messages=messages, temperature=0)
    response = stock.responses.create(model="plain", instructions="Be", input="x", temperature=0, metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == ("Hi", "completed", {"a": "b"})
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 3)
    cut = stock.responses.create(model="plain", input="x", temperature=0, max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "H")


def test_a_stream_announces_each_item_and_part_before_its_deltas_and_ends_with_all_of_it(stock):
    with stock.responses.stream(
        model="qwen", input="x", tools=TOOLS, temperature=0, parallel_tool_calls=False
    ) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]
    steps = [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before]
    assert steps == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    thought, said, call = final.output
    for index, whole in enumerate([thought.content[0].text, said.content[0].text, call.arguments]):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert "".join(getattr(event, "delta", "") for event in own) == whole
        assert {getattr(event, "item_id", None) or event.item.id for event in own} == {final.output[index].id}
    assert (thought.content[0].text, final.output_text, final.id) == ("Hm", "Ok", events[0].response.id)
    assert final.usage.output_tokens_details.reasoning_tokens == 5
    jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize("model", ["qwen", "llama", "mistral", "plain"])
def test_a_responses_output_goes_back_in_with_the_tools_result(stock, model):
    items = [{"role": "user", "content": [{"type": "input_text", "text": "x"}]}]
    named = {"type": "function", "name": "valve"}
    first = stock.responses.create(model=model, input=items, tools=TOOLS, tool_choice=named, temperature=0)
    items += [*first.output, {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "done"}]
    second = stock.responses.parse(model=model, input=items, tools=TOOLS, tool_choice="none", text_format=Verdict)
    assert isinstance(second.output_parsed, Verdict)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_comes_back_with_its_namespace_and_goes_in_again_with_it(stock, streamed):
    tools = [TOOLS[0], *({"type": "namespace", "name": x, "description": "Pipes.", "tools": TOOLS} for x in "ab")]

    def call(items, **choice):
        fields = {"model": "plain", "input": items, "tools": tools, "tool_choice": choice, "temperature": 0}
        if not streamed:
            return stock.responses.create(**fields).output[0]
        events = list(stock.responses.create(**fields, stream=True))
        made = events[-1].response.output[0]
        assert {(x.item.namespace, x.item.name) for x in events if hasattr(x, "item")} == {(made.namespace, made.name)}
        return made

    asked = [{"role": "user", "content": "x"}]
    made = call(asked, type="function", name="valve", namespace="b")
    assert (made.namespace, made.name, call(asked, type="function", name="valve").namespace) == ("b", "valve", None)
    items = [*asked, made, {"type": "function_call_output", "call_id": made.call_id, "output": "done"}]
    assert call(items, type="function", name="valve_group").namespace in ("a", "b")


def test_a_history_that_another_server_began_is_read():
    call = {"type": "function_call", "call_id": "", "namespace": "mcp__docs__", "name": "look", "arguments": {"a": 1}}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    results = [{"type": "function_call_output", "call_id": "", "output": text} for text in "12"]
    items = msgspec.convert([{"role": "assistant", "content": parts}, call, call, *results], list[Item])
    said, *answered = to_messages(None, items)
    assert (said.reasoning, said.content) == ("Hm.", "No.")
    assert {(each.name, each.arguments) for each in said.calls} == {("mcp__docs__look", '{"a":1}')}
    assert [each.call_id for each in answered] == list({each.id: None for each in said.calls})


def test_an_image_counts_as_it_does_in_chat(stock):
    url = f"data:image/png;base64,{base64.b64encode(saved(speckles())).decode()}"
    part = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    chat = stock.chat.completions.create(
        model="see", messages=[{"role": "user", "content": [part]}], max_tokens=4, seed=1
    )
    item = {"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "low"}]}
    response = stock.responses.create(model="see", input=[item], max_output_tokens=4, extra_body={"seed": 1})
    assert (response.output_text, response.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps none"),
        ({"conversation": "conv_1"}, "conversation", "keeps none"),
        ({"store": True}, "store", "keeps none"),
        ({"background": True}, "background", "keeps none"),
        ({"input": [{"id": "msg_1"}]}, "input", "keeps none"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "input", "keeps none"),
        ({"input": [{"type": "web_search_call"}]}, "input", "not taken"),
        ({"input": "x" * 3000}, "input", "takes 2048 tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools", "only functions"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": 1}}}}, "text", "enforced"),
    ],
)
def test_what_needs_stored_content_or_is_not_there_is_refused_with_the_reason(stock, fields, param, words):
    with pytest.raises(openai.BadRequestError) as raised:
        stock.responses.create(**{"model": "plain", "input": "x"} | fields)
    assert (raised.value.param, words in raised.value.message) == (param, True)


def test_no_response_can_be_fetched(stock):
    with pytest.raises(openai.NotFoundError, match="keeps no response"):
        stock.responses.retrieve(stock.responses.create(model="plain", input="x", max_output_tokens=1).id)


async def test_a_failure_in_mid_stream_raises_in_the_stock_client(tiny):
    async with (
        serving_here(m=tiny) as inside,
        openai.AsyncOpenAI(base_url=f"{inside.http.base_url}/v1", api_key=KEY) as x,
    ):
        inside.device.shut_after(1)
        stream = await x.responses.create(model="m", input="x", stream=True, extra_body={"ignore_eos": True})
        inside.device.fault = ValueError()
        inside.device.gate.set()
        with pytest.raises(openai.APIError, match="engine has died"):
            _ = [event async for event in stream]


def test_the_pieces_of_two_calls_may_come_by_turns():
    pieces = CallPiece(0, "{", "a", "f"), CallPiece(1, "[", "b", "g"), CallPiece(0, "}"), CallPiece(1, "]")
    output = Output(Response(**dict.fromkeys(Response.__struct_fields__)), Usage(), {})
    for delta in (*(Delta(0, "", calls=(piece,)) for piece in pieces), Delta(0, "", finish_reason="tool_calls")):
        list(output.add(delta))
    calls = [(each.call_id, each.arguments, each.status) for each in output.response.output]
    assert calls == [("a", "{}", "completed"), ("b", "[]", "completed")]
