"""Anthropic's Messages API through its official client."""

import base64
import json

import anthropic
import jsonschema
import pytest

from tests.support.admin import bearer, new_key, ok
from tests.support.media import saved, speckles
from tests.support.scripted import FUNCTIONS, SCHEMAS, TOOLS
from tests.support.servers import KEY

ASKING = [{"role": "user", "content": "Open it."}]
OFFERED = [{"name": x["name"], "description": x["description"], "input_schema": x["parameters"]} for x in FUNCTIONS]
THINKING = {"type": "enabled", "budget_tokens": 1024}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def claude(site):
    with anthropic.Anthropic(base_url=site.url, api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


def ask(claude, model, extra=None, **fields):
    """Whole and streamed, which must agree."""
    fields = {"model": model, "messages": ASKING, "max_tokens": 300, "extra_body": {"seed": 1} | (extra or {})} | fields
    whole = claude.messages.create(**fields)
    with claude.messages.stream(**fields) as stream:
        kinds = " ".join(each.type for each in stream if each.type.endswith(("_start", "_stop")))
        streamed = stream.get_final_message()
    assert kinds == f"message_start {'content_block_start content_block_stop ' * len(whole.content)}message_stop"
    assert said(streamed) == said(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    return streamed


def said(message):
    texts = [getattr(x, {"tool_use": "input"}.get(x.type, x.type)) for x in message.content]
    return texts, message.stop_reason, message.stop_sequence


def test_a_tool_conversation_has_the_prompt_that_chat_would_give(claude, http):
    first = ask(claude, "qwen", tools=OFFERED, tool_choice={"type": "tool", "name": "valve"}, thinking=THINKING)
    thought, use = first.content
    assert (thought.thinking, use.name, first.stop_reason) == ("Hm", "valve", "tool_use")
    jsonschema.validate(use.input, SCHEMAS["valve"])
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "open"}]}
    answers = {"role": "user", "content": [result, {"type": "text", "text": "And?"}]}
    fields = {"messages": [*ASKING, {"role": "assistant", "content": first.content}, answers], "tools": OFFERED}
    usage = ask(claude, "qwen", **fields, system="Be brief.").usage
    call = {"id": use.id, "function": {"name": "valve", "arguments": json.dumps(use.input)}}
    messages = [{"role": "system", "content": "Be brief."}, *ASKING]
    messages += [{"role": "assistant", "reasoning": "Hm", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "open"}, {"role": "user", "content": "And?"}]
    chat = {"model": "qwen", "messages": messages, "tools": TOOLS, "reasoning_effort": "none"}
    count = claude.messages.count_tokens(model="qwen", system="Be brief.", **fields).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count == ok(http.post("/tokenize", json=chat))["count"]
    assert usage.input_tokens <= 16


def test_a_model_thinks_only_when_asked_and_then_keeps_to_a_choice(claude):
    assert said(ask(claude, "gemma", thinking=THINKING)) == (["Hm", "Ok"], "end_turn", None)
    assert [each.type for each in ask(claude, "gemma", max_tokens=9).content] == ["text"]
    assert said(ask(claude, "gemma", thinking=THINKING | {"display": "omitted"}))[0] == ["Ok"]
    assert said(ask(claude, "gemma", {"guided_choice": [" yes"]}, thinking=THINKING))[0] == ["Hm", " yes"]


def test_it_says_why_it_stopped(claude):
    assert said(ask(claude, "plain")) == (["Hi"], "end_turn", None)
    assert said(ask(claude, "plain", max_tokens=1)) == (["H"], "max_tokens", None)
    assert said(ask(claude, "plain", stop_sequences=["x", "i"])) == (["H"], "stop_sequence", "i")
    assert said(ask(claude, "plain", stop_sequences=["<eot>"])) == (["Hi"], "stop_sequence", "<eot>")
    long = {"messages": [{"role": "user", "content": "a" * 2030}], "max_tokens": 4096}
    assert ask(claude, "plain", {"ignore_eos": True}, **long).stop_reason == "model_context_window_exceeded"
    cut = claude.messages.create(
        model="plain", messages=ASKING, max_tokens=50, tools=OFFERED[:1], tool_choice={"type": "any"}
    )
    assert said(cut) == ([{}], "max_tokens", None)


def test_it_goes_on_from_a_last_assistant_message_and_keeps_to_a_schema(claude):
    assert said(ask(claude, "plain", messages=[*ASKING, {"role": "assistant", "content": "H"}]))[0] == ["i"]
    wanted = {"format": {"type": "json_schema", "schema": SCHEMAS["valve"]}}
    jsonschema.validate(json.loads(ask(claude, "plain", output_config=wanted).content[0].text), SCHEMAS["valve"])


def test_an_image_is_seen_in_a_message_and_in_a_tools_result(claude):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(speckles())).decode()}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}

    def length(*content):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
        return [
            claude.messages.count_tokens(model="see", messages=messages).input_tokens
            for messages in ([{"role": "user", "content": content}], [*ASKING, use, result])
        ]

    image, text = {"type": "image", "source": source}, {"type": "text", "text": "a"}
    assert all(more > less + 4 for more, less in zip(length(image, text), length(text), strict=True))
    usage = ask(claude, "see", messages=[{"role": "user", "content": [image, text]}], max_tokens=2).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == length(image, text)[0]


def test_it_takes_what_a_coding_agent_sends(claude, site):
    def send(stamp):
        return claude.beta.messages.create(
            model="qwen",
            max_tokens=32_000,
            timeout=60,
            betas=["interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": x, **CACHED} for x in (f"x-anthropic-billing-header: {stamp}", "b" * 64)],
            messages=[{"role": "user", "content": [{"type": "text", "text": "Hi", **CACHED}]}] * 2,
            tools=[OFFERED[0] | CACHED] + [OFFERED[1] | {"name": f"t{n}"} for n in range(2)],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    send(1)
    assert (message := send(2)).usage.input_tokens <= 16 and message._request_id
    assert ("plain", "plain") in [(each.id, each.display_name) for each in claude.models.list()]


def test_a_large_body_is_read_in_a_worker_and_gives_the_same_answers(claude):
    document = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Open it."}]}}
    fields = {"model": "plain", "system": "Be", "tools": OFFERED, "tool_choice": {"type": "none"}}
    large = fields | block(**document) | {"extra_body": {"padding": [0] * 9000}}
    assert claude.messages.create(max_tokens=9, **large).content[0].text == "Hi"
    assert claude.messages.count_tokens(**large) == claude.messages.count_tokens(messages=ASKING, **fields)


def block(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"tool_choice": {"type": "any"}}, "no tool"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        (block(type="document", source={"type": "base64", "data": "AAAA"}), "PDF"),
        (block(type="document", source={"type": "text", "data": "a"}, citations={"enabled": True}), "citations"),
        (block(type="image", source={"type": "file", "file_id": "a"}), "an image needs"),
        (block(type="web_search_tool_result", content={"type": "error"}), "web_search_tool_result"),
        (block(type="text", text="a" * 3000), "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(claude, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        claude.messages.create(model="plain", messages=ASKING, max_tokens=9, extra_body=fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert raised.value.body["error"]["param"] == next(iter(fields))


def test_errors_have_anthropics_shape_also_in_a_stream(claude, http):
    def kind(headers=None, **fields):
        response = http.post("/v1/messages", json={"model": "plain", "messages": ASKING} | fields, headers=headers)
        return response.status_code, response.json().get("error", {}).get("type")

    limited = bearer(new_key(http, "slow", requests_per_minute=1))
    assert [kind(limited), kind(limited)] == [(200, None), (429, "rate_limit_error")]
    assert kind(bearer("wrong")) == (401, "authentication_error")
    assert kind(model="absent") == (404, "not_found_error")
    assert kind(budget_ms=0.001) == (503, "overloaded_error")
    assert kind(padding=[[]] * 130_000) == (413, "request_too_large")
    cut = {"extra_body": {"guided_regex": "abc"}, "stop_sequences": ["b"]}
    stream = claude.messages.create(model="plain", messages=ASKING, max_tokens=9, stream=True, **cut)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)
