"""Each field of a request for text changes the answer or is refused, on every route, streamed or not.

`test_migrating` checks that fields are read. This checks that what is read has an effect.
"""

import json

import pytest

from tests.support.checkpoints import END_OF_TURN
from tests.support.rpc import OURS, connected

MESSAGES = [{"role": "user", "content": "hello"}]
ROUTES = {
    "chat": ("/v1/chat/completions", {"messages": MESSAGES}),
    "completions": ("/v1/completions", {"prompt": "hello"}),
    "responses": ("/v1/responses", {"input": "hello"}),
}
USUAL = {"model": "chat", "max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
SHORT = {"max_tokens": None, "ignore_eos": False, "logit_bias": {END_OF_TURN: 3}}
LETTERS = {"logit_bias": dict.fromkeys(b"abc", 100)}
ENDS = {"logit_bias": {END_OF_TURN: 100}}
FUNCTION = {"name": "f", "parameters": {"additionalProperties": False}}
TOOLS = {"chat": [{"type": "function", "function": FUNCTION}], "responses": [{"type": "function"} | FUNCTION]}
ALL, CHATS = "chat completions responses", "chat responses"

# A field, a value that should change the answer, the routes that honour it, and what both requests have.
# The other routes must refuse it.
FIELDS = [
    ("temperature", 0.1, ALL, {}),
    ("top_k", 2, ALL, {}),
    ("top_p", 0.1, ALL, {}),
    ("min_p", 0.9, ALL, {}),
    ("seed", 2, ALL, {}),
    ("repetition_penalty", 2, ALL, {"temperature": 0}),
    ("presence_penalty", -2, ALL, {}),
    ("frequency_penalty", -2, ALL, {}),
    ("max_tokens", 3, ALL, {}),
    ("logit_bias", {97: 100}, ALL, {}),
    ("ignore_eos", False, ALL, ENDS),
    ("min_tokens", 5, ALL, ENDS | {"ignore_eos": False}),
    ("stop_token_ids", [98], ALL, LETTERS),
    ("guided_regex", "[0-9]{3}", ALL, {}),
    ("guided_choice", ["yes", "no"], ALL, {}),
    ("structured_outputs", {"regex": "[0-9]{3}"}, ALL, {}),
    ("stop", ["b"], ALL, LETTERS),
    ("stop", ["aa", "bb", "cc"], ALL, LETTERS),
    ("stop", ["<eot>"], ALL, ENDS),
    ("stop", ["b"], "chat completions", LETTERS | {"n": 2}),
    ("stop", ["b"], "completions", LETTERS | {"echo": True}),
    ("stop", ["b"], CHATS, LETTERS | {"tools": TOOLS}),
    ("max_completion_tokens", 1, ALL, SHORT),
    ("max_output_tokens", 1, "responses", SHORT),
    ("n", 2, "chat completions", {}),
    ("best_of", 2, "", {}),
    ("echo", True, "completions", {}),
    ("logprobs", {"chat": True, "completions": 0, "responses": True}, "chat completions", {}),
    ("top_logprobs", 2, "chat", {"logprobs": {"chat": True, "completions": 0, "responses": None}}),
    ("response_format", {"type": "json_object"}, "chat completions", {}),
    ("tools", TOOLS, CHATS, {}),
    ("tool_choice", "required", CHATS, {"tools": TOOLS}),
    ("tool_choice", "none", CHATS, {"tools": TOOLS}),
    ("parallel_tool_calls", False, CHATS, {"tools": TOOLS, "tool_choice": "required", "max_tokens": 99}),
    ("add_generation_prompt", False, "chat", {}),
    ("continue_final_message", True, "chat", {}),
]


def for_route(fields, route):
    """A value that has a key `chat` differs by route."""
    return {k: v.get(route, v["chat"]) if isinstance(v, dict) and "chat" in v else v for k, v in fields.items()}


def without_ids(value):
    if isinstance(value, dict):
        return {name: without_ids(each) for name, each in value.items() if not name.endswith("id")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def answer(http, route, fields):
    """What was generated and how it ended, but not the settings that a response repeats."""
    response = http.post(ROUTES[route][0], json=USUAL | ROUTES[route][1] | for_route(fields, route))
    if response.status_code == 400:
        return response.json()["error"]["code"]
    assert response.status_code == 200, response.text
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    bodies = [each.get("response", each) for each in map(json.loads, lines if fields["stream"] else [response.text])]
    return without_ids([[each.get(name) for name in ("choices", "output", "status")] for each in bodies])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_each_field_changes_the_answer_or_is_refused(floor_http, route, stream):
    found, expected, usual = [], [], {}
    for name, value, routes, beside in FIELDS:
        fields = beside | {"stream": stream}
        if repr(fields) not in usual:
            usual[repr(fields)] = answer(floor_http, route, fields)
        changed = answer(floor_http, route, fields | {name: value})
        effect = changed if isinstance(changed, str) else "ignored" if changed == usual[repr(fields)] else "honoured"
        found.append((name, effect))
        expected.append((name, "honoured" if route in routes else "unsupported_parameter"))
    assert found == expected


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_each_field_of_grpc_does_what_it_does_over_http(floor, floor_http, method):
    with connected(floor) as channel:
        known = channel.methods(OURS)[method].input_type.fields_by_name
        rows = [beside | {name: value} for name, value, _, beside in FIELDS if {name, *beside} <= set(known)]
        rows += [{"stop": list("abcdefghij")}, {"ignore_eos": False, "max_tokens": 999}]
        assert set(known) - {name for row in rows for name in row} == {
            *("model", "messages", "prompt", "detail", "metadata", "budget_ms", "token_budget_ms"),
            *("reasoning_effort", "thinking_token_budget"),  # tests/tools has a model that thinks
        }
        for fields in (USUAL | {"prompt": "hello"} | row for row in rows):
            call = channel.start(OURS, method, **fields)
            text = "".join(each.text for each in (call if method == "GenerateStream" else [call.result()]))
            assert text == floor_http.post("/v1/completions", json=fields).json()["choices"][0]["text"], fields
