"""vLLM's routes for a tokenizer, and Cohere's for reranking."""

import pytest
from tokenizers import Tokenizer

from substrate import Client
from substrate.core.tokenizing import MAX_CHARACTERS, MAX_TOKENS
from tests.support.admin import bearer, new_key, ok, refusal
from tests.support.media import image_part, speckles
from tests.support.scripted import TOOLS
from tests.support.servers import KEY

TEXT = "Hi 🙂漢, there"


def test_tokens_are_the_tokenizers_own_and_give_the_text_back(floor, floor_http, tiny, bert):
    for model, folder in (("chat", tiny), ("embed", bert)):
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
        for framed in (False, True):
            body = {"model": model, "prompt": TEXT, "add_special_tokens": framed, "return_token_strs": True}
            reply, expected = ok(floor_http.post("/tokenize", json=body)), reference.encode(TEXT, None, False, framed)
            assert (reply["tokens"], reply["token_strs"], reply["count"]) == (
                expected.ids,
                expected.tokens,
                len(expected),
            )
    with Client(base_url=floor.url, api_key=KEY) as client:
        assert client.detokenize("chat", client.tokenize("chat", TEXT + "<eot>")).endswith(TEXT + "<eot>")


@pytest.mark.parametrize("model", ["chat", "see"])
def test_messages_have_as_many_tokens_as_their_answers_prompt(floor, floor_http, model):
    content = [{"type": "text", "text": "<eot>"}, *[image_part(speckles())] * (model == "see")]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "tools": TOOLS[:1], "max_tokens": 1}
    response, answer = (floor_http.post(path, json=body) for path in ("/tokenize", "/v1/chat/completions"))
    assert ok(response)["count"] == ok(answer)["usage"]["prompt_tokens"]
    trace = floor.trace(response)
    assert (trace["kind"], trace["model"], trace["outcome"], trace["input_tokens"]) == (
        "tokenize",
        model,
        "answered",
        0,
    )


def test_a_text_may_be_longer_than_the_context_but_not_than_the_limit(floor_http):
    reply = ok(
        floor_http.post("/tokenize", json={"model": "chat", "prompt": "ab" * 40_000, "add_special_tokens": False})
    )
    assert (reply["count"], reply["max_model_len"]) == (80_000, 2048)
    assert ok(floor_http.post("/detokenize", json=reply | {"model": "chat"})) == {"prompt": "ab" * 40_000}
    for prompt in ("a" * (MAX_CHARACTERS + 1), "🙂" * (MAX_TOKENS // 4 + 1)):
        response = floor_http.post("/tokenize", json={"model": "chat", "prompt": prompt})
        assert refusal(response)[:2] == (400, "context_length_exceeded")


def test_a_budget_that_is_not_kept_is_a_refusal(floor_http):
    response = floor_http.post("/tokenize", json={"model": "chat", "prompt": "a", "budget_ms": 0.001})
    assert refusal(response)[:2] == (503, "budget_unmeetable")


def test_with_no_model_it_is_the_keys_only_language_model_and_never_a_guess(floor_http):
    key = bearer(new_key(floor_http, "evaluators", models=["chat", "embed"]))
    assert "<eot>" in ok(floor_http.get("/tokenizer_info", headers=key))["chat_template"]
    assert ok(floor_http.post("/detokenize", json={"tokens": [104]}, headers=key)) == {"prompt": "h"}
    assert "name the model" in refusal(floor_http.get("/tokenizer_info"))[2]


def test_bad_input_is_named(floor_http):
    for path, body, param in [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "chat_template": "b"}, "chat_template"),
        ("/tokenize", {"prompt": "a", "model": "speech"}, "model"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}], "model": "embed"}, "model"),
        ("/detokenize", {"tokens": [9999]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ]:
        response = floor_http.post(path, json={"model": "chat"} | body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_coheres_route_ranks_as_ours_cuts_long_documents_and_has_its_own_errors(floor_http):
    body = {"model": "rerank", "query": "why", "documents": ["so", "because " * 999, "well"], "top_n": 2}
    ours = ok(floor_http.post("/v1/rerank", json=body | {"truncate": True}))
    assert ok(floor_http.post("/v2/rerank", json=body))["results"] == ours["results"]
    for change, headers, status in (({"model": "absent"}, {}, 404), ({"query": 1}, {}, 400), ({}, bearer("no"), 401)):
        response = floor_http.post("/v2/rerank", json=body | change, headers=headers)
        assert (response.status_code, response.json()["id"]) == (status, response.headers["x-request-id"])
        assert isinstance(response.json()["message"], str)
