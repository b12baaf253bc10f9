"""/v1/embeddings and /v1/rerank"""

import asyncio
import base64
import gc
import threading

import numpy as np
import pytest

from substrate.api.texts import MAX_TEXTS
from substrate.backends.contract import Span
from substrate.graph.evaluate import Given
from substrate.tasks.embed.texts import TextReader
from tests.support.checkpoints import BOS, EOS
from tests.support.encoders import make_bert
from tests.support.media import bursts, recorded
from tests.support.programs import reference
from tests.support.servers import eventually, serving_here


def embed(http, input, **fields):
    return http.post("/v1/embeddings", json={"model": "embed", "input": input} | fields)


def vectors(response):
    assert response.status_code == 200, response.text
    return [item["embedding"] for item in response.json()["data"]]


def test_the_stock_client_gets_the_reference_vector(floor, bert):
    with floor.openai() as stock:
        reply = stock.embeddings.create(model="embed", input=["grüß dich", ""])
    assert ([item.index for item in reply.data], reply.usage.prompt_tokens) == ([0, 1], 15)
    expected = reference(bert, Given([BOS, *"grüß dich".encode(), EOS]))[0]
    assert np.dot(reply.data[0].embedding, expected) == pytest.approx(1, abs=1e-3)


def test_base64_is_little_endian_float32(floor_http):
    (packed,) = vectors(embed(floor_http, "a", encoding_format="base64"))
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vectors(embed(floor_http, "a"))[0]


def test_a_text_has_the_same_vector_in_the_largest_batch_as_alone(floor_http):
    texts = [f"{n} " * (n % 17) for n in range(MAX_TEXTS)]
    together = vectors(embed(floor_http, texts, budget_ms=600_000))
    assert len(together) == MAX_TEXTS
    for index in (0, 1, 16, 2000, MAX_TEXTS - 1):
        assert vectors(embed(floor_http, texts[index])) == [together[index]]


def test_token_ids_are_taken_as_they_are(floor_http):
    expected = vectors(embed(floor_http, ["a", "b"]))
    assert vectors(embed(floor_http, [BOS, 97, EOS])) == expected[:1]
    assert vectors(embed(floor_http, [[BOS, 97, EOS], "b"])) == expected


def test_token_ids_that_are_cut_keep_their_closing_token(floor_http):
    assert vectors(embed(floor_http, [BOS, *b"x" * 200, EOS], truncate=True)) == vectors(embed(floor_http, "x" * 98))


def test_a_text_that_spells_a_special_token_is_text(floor_http):
    assert vectors(embed(floor_http, "a</s><s>")) == vectors(embed(floor_http, [BOS, *b"a</s><s>", EOS]))
    assert rerank(floor_http, ["b</s>"], "a</s>").json()["usage"]["total_tokens"] == 3 + 10


@pytest.mark.parametrize(
    "fields", [{"truncation_side": "left", "truncate": True}, {"truncation_direction": "Left", "truncation": True}]
)
def test_a_text_can_be_cut_at_its_beginning(floor_http, fields):
    text = "".join(map(str, range(3000)))
    assert vectors(embed(floor_http, text, **fields)) == vectors(embed(floor_http, text[-98:]))
    assert rerank(floor_http, [text], **fields).json() == rerank(floor_http, [text[-94:]]).json()


def test_a_long_text_is_cut_only_when_the_caller_asks(floor_http):
    error = embed(floor_http, ["a", "x" * 99]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "input 1 has 101 tokens; embed takes 100" in error["message"]
    for fields, kept in [
        ({"truncate": True}, 98),
        ({"truncate_prompt_tokens": -1}, 98),
        ({"truncate_prompt_tokens": 7}, 5),
    ]:
        assert vectors(embed(floor_http, "x" * 500, **fields)) == vectors(embed(floor_http, "x" * kept))


@pytest.mark.parametrize(
    ("input", "fields", "param", "words"),
    [
        ([], {}, "input", "length >= 1"),
        ([[]], {}, "input", "no tokens"),
        ([100_000], {}, "input", "check_embedding_ctx_length=False"),
        ([97, 98], {}, "input", "check_embedding_ctx_length=False"),
        (
            [[BOS, 97, EOS], [BOS, 97]],
            {},
            "input",
            f"input 1 lacks the model's opening and closing tokens, [{BOS}, {EOS}]",
        ),
        (["x" * 9000], {}, "input", "has at least"),
        ("a", {"normalized": False}, "normalize", "only vectors that are normalised"),
        ("a", {"output_dimension": 71}, "dimensions", "at most 70 dimensions"),
        ("a", {"prompt_name": "query"}, "prompt_name", "it takes none"),
        ("a", {"input_type": "query"}, "prompt_name", "it takes none"),
        ([[-1]], {}, "input", "0 to 263"),
        ([[2**70]], {}, "input", "0 to 263"),
        ([BOS, *[1] * 99, EOS], {}, "input", "101 tokens"),
        ([1, "a"], {}, "input", "mixes"),
        (["a"] * (MAX_TEXTS + 1), {}, "input", f"limit is {MAX_TEXTS}"),
        (["a" * 1_000_001], {"truncate": True}, "input", "1,000,000 characters"),
        ("a", {"dimensions": 71}, "dimensions", "at most 70 dimensions"),
        ("a", {"encoding_format": "int8"}, "encoding_format", "int8"),
        ("a", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
    ],
)
def test_bad_input_names_its_field(floor_http, input, fields, param, words):
    response = embed(floor_http, input, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


async def test_the_checkpoints_lower_case_and_default_prompt_are_applied(tmp_path):
    (make_bert(tmp_path) / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    prompts = '{"prompts": {"query": "q: ", "passage": "p: "}, "default_prompt_name": "query"}'
    (tmp_path / "config_sentence_transformers.json").write_text(prompts)
    async with serving_here(embed=tmp_path) as inside:
        assert vectors(await embed(inside.http, "ABC")) == vectors(await embed(inside.http, [BOS, *b"q: abc", EOS]))
        named = await embed(inside.http, "ABC", prompt_name="passage", normalize=True)
        assert vectors(named) == vectors(await embed(inside.http, [BOS, *b"p: abc", EOS]))
        assert vectors(await embed(inside.http, "ABC", input_type="search_document")) == vectors(named)


def test_a_shortened_vector_is_the_beginning_normalised_again(floor_http):
    texts = [f"text {n}" * 9 for n in range(40)]
    whole, short = (np.array(vectors(embed(floor_http, texts, dimensions=n))) for n in (70, 8))
    np.testing.assert_allclose(short, whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1, keepdims=True), atol=1e-6)


async def test_texts_of_different_callers_share_one_step(bert):
    async with serving_here(embed=bert) as inside:
        inside.device.gate.clear()
        calls = [asyncio.create_task(embed(inside.http, "x" * n)) for n in range(12)]
        await eventually(lambda: inside.job_count == 12)
        before = inside.device.steps
        inside.device.gate.set()
        together = [vectors(response) for response in await asyncio.gather(*calls)]
        assert inside.device.steps - before <= 2
        assert together == [vectors(await embed(inside.http, "x" * n)) for n in range(12)]


async def test_a_budgeted_text_pauses_another_models_step(bert, whisper):
    async with serving_here(embed=bert, speech=whisper) as inside:
        inside.device.endless = True
        form = {"data": {"model": "speech"}, "files": {"file": recorded(bursts(2))}}
        speech = asyncio.create_task(inside.http.post("/v1/audio/transcriptions", **form))
        await eventually(lambda: not inside.device.endless)
        assert vectors(await embed(inside.http, "a", budget_ms=2000))
        assert (await speech).json() == (await inside.http.post("/v1/audio/transcriptions", **form)).json()


def test_budgets_and_traces_cover_embeddings(floor, floor_http):
    refused = embed(floor_http, ["x" * 90] * 1000, budget_ms=1)
    assert refused.json()["error"]["code"] == "budget_unmeetable"
    trace = floor.trace(embed(floor_http, "abc", budget_ms=60_000))
    assert (trace["kind"], trace["outcome"], trace["input_tokens"], trace["on_time"]) == ("embed", "answered", 5, True)


def rerank(http, documents, query="why", **fields):
    return http.post("/v1/rerank", json={"model": "rerank", "query": query, "documents": documents} | fields)


def test_documents_come_back_by_the_reference_score(floor_http, reranker):
    documents = ["because", "x" * 60, "", "so it is", "?"]
    pairs = ([BOS, *b"why", EOS, *document.encode(), EOS] for document in documents)
    expected = 1 / (1 + np.exp([-reference(reranker, Given(pair, second_segment=5)).item() for pair in pairs]))
    results = rerank(floor_http, documents).json()["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    np.testing.assert_allclose(scores, expected[[result["index"] for result in results]], atol=0.01)

    best = rerank(floor_http, [{"text": text} for text in documents], top_n=2, return_documents=True).json()["results"]
    assert best == [result | {"document": {"text": documents[result["index"]]}} for result in results[:2]]
    assert rerank(floor_http, []).json()["results"] == []


@pytest.mark.parametrize(
    ("fields", "query", "document"),
    [
        ({"max_tokens_per_doc": 7}, "which one", "because"),
        ({"max_doc_length": 7, "max_tokens_per_query": 5}, "which", "because"),
    ],
)
def test_a_query_and_a_document_can_each_have_a_limit(floor_http, fields, query, document):
    assert (
        rerank(floor_http, ["because" * 900], "which one", **fields).json()
        == rerank(floor_http, [document], query).json()
    )


def test_other_servers_names_for_logits_and_for_what_is_returned(floor_http):
    def results(**fields):
        return rerank(floor_http, ["a", "b"], **fields).json()["results"]

    assert results(raw_scores=True) == results(use_activation=False)
    logits, scores = (np.array([x["relevance_score"] for x in each]) for each in (results(raw_scores=True), results()))
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), scores)
    assert results(top_k=1, return_text=True) == results(top_n=1, return_documents=True) != results(top_n=1)
    assert results(top_n=0, max_tokens_per_doc=0, rank_fields=["text"]) == results()
    assert rerank(floor_http, [{"text": "a", "image": "AAAA"}]).json()["error"]["code"] == "unsupported_parameter"


@pytest.mark.parametrize(("given", "kept"), [((10, 300), (10, 87)), ((300, 10), (87, 10)), ((300, 300), (48, 49))])
def test_of_a_long_pair_the_longer_text_is_cut_first(floor_http, given, kept):
    def ask(query, document, **fields):
        return rerank(floor_http, ["d" * document], "q" * query, **fields).json()

    assert "the query with document 0 has" in ask(*given)["error"]["message"]
    assert ask(*given, truncate=True) == ask(*kept)


@pytest.mark.parametrize(
    ("model", "route"),
    [("chat", "chat/completions"), ("embed", "embeddings"), ("rerank", "rerank"), ("speech", "audio/transcriptions")],
)
def test_the_wrong_kind_of_model_is_told_its_route(floor_http, model, route):
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": "a"}]},
        "embeddings": {"input": "a"},
        "rerank": {"query": "a", "documents": ["a"]},
    }
    asked = {path: {"json": body | {"model": model}} for path, body in bodies.items()}
    asked["audio/transcriptions"] = {"data": {"model": model}, "files": {"file": recorded(bursts(1))}}
    for path in asked.keys() - {route}:
        response = floor_http.post(f"/v1/{path}", **asked[path])
        assert response.status_code == 400
        assert response.json()["error"]["message"].endswith(f"its route is /v1/{route}")


async def test_texts_are_read_no_further_once_their_caller_has_left(bert, monkeypatch):
    read, left, ended = [], threading.Event(), threading.Event()

    def read_inputs(*_):
        try:
            for index in range(100):
                read.append(index)
                left.wait()
                yield Span([BOS, EOS])
        finally:
            ended.set()

    async with serving_here(embed=bert) as inside:
        monkeypatch.setattr(TextReader, "_read_inputs", read_inputs)
        response = await embed(inside.http, ["a" * 50] * 100, budget_ms=200)
        left.set()
        assert response.status_code == 503
        await eventually(lambda: gc.collect() >= 0 and ended.is_set())
    assert read == [0]
