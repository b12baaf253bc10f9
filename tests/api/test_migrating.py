"""The page on migrating: that it names each of OpenAI's parameters, and that the server does as it says."""

import re
from pathlib import Path

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.support.admin import ok
from tests.support.media import bursts, recorded

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
GREEDY = {"model": "chat", "temperature": 0}
MESSAGES = [{"role": "user", "content": "hello"}]
# By the page's heading: the route, a good request, and the stock client's parameters.
ROUTES = {
    "Chat": (
        "/v1/chat/completions",
        GREEDY | {"messages": MESSAGES, "max_tokens": 4},
        chat_create_params.CompletionCreateParamsStreaming,
    ),
    "Completions": (
        "/v1/completions",
        GREEDY | {"prompt": "hello", "max_tokens": 4},
        completion_create_params.CompletionCreateParamsStreaming,
    ),
    "Responses": (
        "/v1/responses",
        GREEDY | {"input": "hello", "max_output_tokens": 4},
        response_create_params.ResponseCreateParamsStreaming,
    ),
    "Embeddings": (
        "/v1/embeddings",
        {"model": "embed", "input": "hello"},
        embedding_create_params.EmbeddingCreateParams,
    ),
    "Reranking": ("/v1/rerank", {"model": "rerank", "query": "why", "documents": ["so", "because"]}, None),
    "Classification": ("/classify", {"model": "classify", "input": "hello"}, None),
    "Transcriptions": (
        "/v1/audio/transcriptions",
        {"model": "speech"},
        transcription_create_params.TranscriptionCreateParamsStreaming,
    ),
}
# No field takes this, so one that is read refuses it. The exceptions have their type checked before their verdict.
NONSENSE = [[{}]]
OF_THEIR_TYPE = {"best_of": 2, "echo": True, "include": ["reasoning.encrypted_content"], "stream_options": {}}


def verdicts(heading):
    def rows(heading):
        section = PAGE.split(f"### {heading}\n")[1].split("\n#")[0]
        return re.findall(r"^\| (\S+) \| (honoured|ignored|refused) \| (.*?) \|", section, re.MULTILINE)

    shared = rows("Chat and completions") if heading in ("Chat", "Completions", "Responses") else []
    shared += rows("Texts") if heading in ("Embeddings", "Reranking", "Classification") else []
    chosen = [row for row in shared if heading != "Responses" or row[0] != "OpenAI"] + rows(heading)
    return {name: verdict for _, verdict, names in chosen for name in re.findall(r"`(\w+)`", names)}


def verdict_of(response, name, plain):
    if response.is_success:
        return "ignored" if answer(response) == plain else "it changed the answer"
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name), error
    return "refused" if error["code"] == "unsupported_parameter" else "honoured"


def answer(response):
    reply = ok(response)
    return [item["content"] for item in reply.get("output", ())], *map(
        reply.get, ("choices", "data", "results", "text")
    )


@pytest.mark.parametrize("heading", [heading for heading, route in ROUTES.items() if route[2]])
def test_it_names_every_parameter_of_the_stock_client(heading):
    assert ROUTES[heading][2].__annotations__.keys() - verdicts(heading).keys() == set()


@pytest.mark.parametrize("heading", ["Chat", "Completions", "Responses", "Embeddings", "Reranking", "Classification"])
def test_the_server_reads_ignores_or_refuses_each_as_it_says(floor_http, heading):
    """What an honoured one does is for the tests of its route."""
    (path, good, _), said, found = ROUTES[heading], verdicts(heading), {}
    plain = answer(floor_http.post(path, json=good))
    for name, verdict in said.items():
        value = NONSENSE if verdict == "honoured" else OF_THEIR_TYPE.get(name, NONSENSE)
        found[name] = verdict_of(floor_http.post(path, json=good | {name: value}), name, plain)
    assert found == said


def test_and_so_it_does_with_a_forms_fields(floor_http):
    (path, good, _), said = ROUTES["Transcriptions"], verdicts("Transcriptions")

    def post(**fields):
        return floor_http.post(path, data=good | fields, files={"file": recorded(bursts(1))})

    plain = answer(post())
    assert {name: verdict_of(post(**{f"{name}[]": "?"}), name, plain) for name in said} == said | {"file": "ignored"}
    assert verdict_of(post(**{"chunking_strategy[type]": "server_vad"}), "chunking_strategy", plain) == "refused"


@pytest.mark.parametrize("field", ["images", "audio"])
def test_media_beside_a_messages_content_is_refused_and_not_dropped(floor_http, field):
    response = floor_http.post("/v1/chat/completions", json=GREEDY | {"messages": [MESSAGES[0] | {field: ["AAAA"]}]})
    assert verdict_of(response, "messages", None) == "refused"
    assert field in response.json()["error"]["message"]
