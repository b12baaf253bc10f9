"""Tool calls and thinking through the official client, which checks every reply against its own types."""

import json

import jsonschema
import openai
import pytest

from substrate import Client
from tests.support.admin import ok, put
from tests.support.media import image_part, saved, showing, speckles
from tests.support.rpc import OURS, connected
from tests.support.scripted import FAMILIES, SCHEMAS, TOOLS
from tests.support.servers import KEY

ASKING = [{"role": "user", "content": "Open it."}]
NAMED = {"type": "function", "function": {"name": "valve"}}
STRICT = {"name": "f", "strict": True}


def ask(stock, model, **fields):
    return stock.chat.completions.create(**{"model": model, "messages": ASKING, "tools": TOOLS, "seed": 1} | fields)


def checked(choice):
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), (SCHEMAS | {"f": {"const": {}}})[call.function.name])
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize("model", FAMILIES)
def test_required_and_named_calls_fit_their_schemas_in_every_family(stock, model):
    choices = ask(stock, model, tool_choice="required", n=12, temperature=2).choices
    assert {name for choice in choices for name, _ in checked(choice)} <= SCHEMAS.keys()
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) >= 12
    for choice in ask(stock, model, tool_choice=NAMED, n=4).choices:
        assert ([name for name, _ in checked(choice)], choice.message.content) == (["valve"], None)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert checked(ask(stock, model, tool_choice=allowed).choices[0])[0][0] == "valve_group"


@pytest.mark.parametrize("model", ["qwen", "mistral", "plain"])
def test_parallel_calls_stream_as_openai_streams_them(stock, model):
    fields = {
        "tool_choice": "required",
        "logit_bias": {ord(x): 100 for x in ",<"} | dict.fromkeys([10, 32, 257, 258], -100),
    }
    fields |= {"reasoning_effort": "none", "tools": [{"type": "function", "function": {"name": "f"}}]}
    calls = checked(ask(stock, model, **fields).choices[0])
    assert len(calls) == 32 and len(checked(ask(stock, model, parallel_tool_calls=False, **fields).choices[0])) == 1
    with stock.chat.completions.stream(model=model, messages=ASKING, seed=1, **fields) as stream:
        deltas = [x for e in stream if e.type == "chunk" for x in e.chunk.choices[0].delta.tool_calls or ()]
        assert checked(stream.get_final_completion().choices[0]) == calls
    assert [x.index for x in deltas if x.id] == [x.index for x in deltas if x.function.name] == list(range(32))


@pytest.mark.parametrize("model", FAMILIES)
def test_the_second_turn_works_whatever_rules_the_template_has(stock, model):
    calls = [{"id": f"call_{n}", "type": "function", "function": {"name": "valve", "arguments": "{}"}} for n in "ab"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    messages = [*ASKING, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    first = ask(stock, model, messages=messages, tool_choice=NAMED).choices[0].message
    messages += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "done"}]
    assert ask(stock, model, messages=messages, tool_choice="none").choices[0].finish_reason == "stop"


def test_left_to_itself_a_model_thinks_speaks_and_calls_or_only_speaks(stock):
    reply = ask(stock, "qwen", temperature=0, stop=["Hm", "valve"], parallel_tool_calls=False)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content, len(checked(reply.choices[0]))) == ("Hm", "Ok", 1)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    deltas = [chunk.choices[0].delta for chunk in ask(stock, "qwen", temperature=0, stream=True, max_tokens=20)]
    assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == "Hm"
    assert "".join(x.content or "" for x in deltas) == "Ok"
    assert checked(ask(stock, "mistral", temperature=0).choices[0])
    for model, text in (("llama", "{!"), ("plain", "Hi")):
        choice = ask(stock, model, temperature=0).choices[0]
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_thinking_can_be_turned_off_and_comes_before_a_schema(stock, off):
    fields = {"tools": None, "temperature": 0, "response_format": {"type": "json_schema"}}
    fields["response_format"]["json_schema"] = {"name": "n", "schema": SCHEMAS["valve"]}
    for extra, thought in (({}, "Hm"), (off, None)):
        message = ask(stock, "qwen", extra_body=extra, **fields).choices[0].message
        jsonschema.validate(json.loads(message.content), SCHEMAS["valve"])
        assert getattr(message, "reasoning_content", None) == thought


@pytest.mark.parametrize("model", FAMILIES)
def test_with_tools_and_a_schema_each_answer_is_one_or_the_other(stock, model):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMAS["valve"]}}
    seen = set()
    has_headers = model == "harmony"  # in which it chooses, by `<|channel|>final` or by ` to`
    for favoured in ("f", " ") if has_headers else ("{o", "<[n"):
        bias = {ord(x): 100 for x in favoured} | {259: 0 if has_headers else -100, 261: -100}
        choice = ask(stock, model, response_format=wanted, parallel_tool_calls=False, logit_bias=bias).choices[0]
        seen.add(choice.finish_reason)
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), SCHEMAS["valve"])
        else:
            assert checked(choice) and not choice.message.content
    assert seen == {"stop", "tool_calls"}


def test_a_call_that_is_cut_short_says_so_and_a_model_that_sees_can_call(stock):
    choice = ask(stock, "llama", tool_choice=NAMED, max_tokens=5).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "")
    messages = showing(image_part(saved(speckles()), detail="low"), "Which?")
    assert checked(ask(stock, "see", messages=messages, tools=TOOLS[:1], tool_choice=NAMED).choices[0])


def test_an_upstream_gets_the_tools_and_its_calls_and_thinking_come_back(site, stock, http):
    ok(put(http, "far", f"{site.url}/v1", upstream_model="qwen", upstream_key="sk-test"))
    near, far = (ask(stock, x, temperature=0, parallel_tool_calls=False).choices[0] for x in ("qwen", "far"))
    assert (checked(far), far.message.content, far.message.reasoning_content) == (checked(near), "Ok", "Hm")
    messages = [*ASKING, far.message, {"role": "tool", "tool_call_id": far.message.tool_calls[0].id, "content": "done"}]
    fields = {"messages": messages, "tool_choice": "none"}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMAS["valve"]}}
    near, far = (ask(stock, model, **fields) for model in ("qwen", "far"))
    assert (far.choices[0].message, far.usage.prompt_tokens) == (near.choices[0].message, near.usage.prompt_tokens)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools", "only functions"),
        ({"tools": [{"type": "function", "name": "x"}]}, "tools", "goes in `function`"),
        ({"tools": TOOLS * 2}, "tools", "two tools are named valve"),
        ({"tools": [{"type": "function", "function": {"name": 'a" | "b'}}]}, "tools", "letters, digits"),
        ({"tools": [{"function": STRICT | {"parameters": {"type": "string"}}}]}, "tools", "of f cannot"),
        ({"tools": [*TOOLS, {"function": STRICT | {"parameters": {"$ref": "#/no"}}}]}, "tools", "of f cannot"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice", "not among the tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tool"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages", "tool_call_id"),
        ({"extra_body": {"chat_template_kwargs": {"mode": 1}}}, "chat_template_kwargs", "mode"),
    ],
)
def test_a_mistake_is_named(stock, fields, param, words):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(stock, "qwen", **fields)
    assert (raised.value.param, words in raised.value.message) == (param, True)


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_chats_ways_to_turn_thinking_off_work_on_responses_and_are_refused_on_completions(stock, off):
    response = stock.responses.create(model="qwen", input="x", temperature=0, max_output_tokens=2, extra_body=off)
    assert response.output_text == "Ok"
    with pytest.raises(openai.BadRequestError, match="not supported"):
        stock.completions.create(model="qwen", prompt="x", extra_body=off)


def test_a_stop_string_can_be_the_end_of_the_thinking(stock):
    (choice,) = ask(stock, "qwen", temperature=0, stop="</think>").choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Hm", "", "stop")


@pytest.mark.parametrize(("model", "answer"), [("xml", "Ok"), ("gemma", "Ok"), ("harmony", "Hm")])
def test_a_budget_closes_the_thinking_and_the_answer_follows(stock, model, answer):
    def said(budget, **fields):
        fields |= {"tools": None, "temperature": 0, "max_tokens": 90}
        return ask(stock, model, extra_body={"thinking_token_budget": budget}, **fields)

    for budget, thought in ((-1, "Hm"), (1 if model == "harmony" else 2, "H"), (0, None)):
        choice = said(budget).choices[0]
        message = choice.message
        assert (getattr(message, "reasoning_content", None), message.content) == (thought, answer)
        assert choice.finish_reason == "stop"
        deltas = [chunk.choices[0].delta for chunk in said(budget, stream=True)]
        assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == (thought or "")
        assert "".join(x.content or "" for x in deltas) == answer


@pytest.mark.parametrize("budget", [5, 23, 40])
def test_a_budget_is_exact_while_tokens_are_repeated_or_drafted(http, budget):
    """Once it thinks, the model only writes x, which prompt lookup finds and the engine runs ahead with."""
    body = {"model": "xml", "temperature": 0, "thinking_token_budget": budget, "logit_bias": {ord("x"): 100}}
    messages = [{"role": "user", "content": "x" * 50}, {"role": "assistant", "content": "<think>"}]
    body |= {"messages": messages, "continue_final_message": True, "max_tokens": budget + 4}
    message = ok(http.post("/v1/chat/completions", json=body))["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("x" * budget, "xxx")


def test_a_models_default_budget_holds_unless_the_request_has_its_own(http, families):
    ok(put(http, "brief", families["xml"], defaults={"thinking_token_budget": 2}))
    body = {"model": "brief", "temperature": 0}
    for own, thought in (({}, "H"), ({"thinking_token_budget": -1}, "Hm"), ({"thinking_token_budget": 0}, None)):
        message = ok(http.post("/v1/chat/completions", json=body | own | {"messages": ASKING}))["choices"][0]["message"]
        assert (message.get("reasoning_content"), message["content"]) == (thought, "Ok")
    response = ok(http.post("/v1/responses", json=body | {"input": "Hi"}))
    assert [item["content"][0]["text"] for item in response["output"]] == ["H", "Ok"]
    assert "Hm" in ok(http.post("/v1/completions", json=body | {"prompt": ">"}))["choices"][0]["text"]


def test_responses_take_the_budget_and_the_effort(http):
    body = {"model": "harmony", "input": "Hi", "temperature": 0, "thinking_token_budget": 1}
    low, medium = (ok(http.post("/v1/responses", json=body | {"reasoning": {"effort": x}})) for x in ("low", "medium"))
    assert [item["content"][0]["text"] for item in low["output"]] == ["H", "Hm"]
    assert medium["usage"]["input_tokens"] - low["usage"]["input_tokens"] == len("medium") - len("low")


@pytest.mark.parametrize("kind", ["input_audio", "audio_url", "video_url", "video"])
def test_audio_and_video_are_refused(http, kind):
    messages = [{"role": "user", "content": [{"type": kind, kind: {"url": "data:,", "data": "", "format": "wav"}}]}]
    response = http.post("/v1/chat/completions", json={"model": "gemma", "messages": messages})
    assert response.status_code == 400 and kind in response.json()["error"]["message"]


def test_grpc_and_the_sdk_take_the_budget(site):
    """The closing is the third token, so `Ok` fits into six only if the budget is kept."""
    fields = {"temperature": 0, "max_tokens": 6}
    with connected(site) as channel, Client(base_url=site.url, api_key=KEY) as client:
        for more, text in (({"thinking_token_budget": 1}, "Ok"), ({}, "")):
            assert channel.call(OURS, "Generate", model="xml", messages=ASKING, **fields, **more).text == text
            assert client.generate("xml", ASKING, **fields, **more) == text
