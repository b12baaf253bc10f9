"""What is large goes to a worker, and gets the answer that it would have got without one."""

import asyncio
import re
import shutil

import grpc
import pytest

from substrate.api.http import bodies
from substrate.api.openai import embeddings
from substrate.ipc import workers
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.template import find_templates
from tests.support import kinds
from tests.support.admin import ok, refusal
from tests.support.families import seeded_family
from tests.support.media import image_part, speckles
from tests.support.rpc import Channel
from tests.support.servers import serving_here

# With these, everything counts as large.
THRESHOLDS = {
    "api.http.bodies.LIGHT_BYTES": 0,
    "api.http.bodies.PIECE_BYTES": 0,
    "api.http.replies.PIECE_BYTES": 100,
    "api.grpc.messages.LIGHT_VALUES": 0,
    "api.grpc.open_inference.LIGHT_BYTES": 1,
    "api.open_inference.protocol.SHORT_BYTES": 1,
    "api.openai.embeddings.MANY_TEXTS": 1,
    "api.openai.replies._FEW_ENTRIES": 0.5,
    "tasks.embed.model.MANY_TEXTS": 0,
    "tasks.generate.model.LONG": 0,
    "tasks.media.pictures._BULKY_PIXELS": 0,
    "tasks.tensors.model._MANY_STRINGS": 0,
    "tasks.transcribe.model._LARGE_BYTES": 0,
}
VARYING = re.compile(r'"(id|call_id|item_id|created|created_at|cached_tokens)":("[^"]*"|\d+)')
SEEDED = {"seed": 0, "temperature": 0}


@pytest.fixture
def calls(monkeypatch):
    """The functions that workers are asked for."""
    asked, run = [], workers.run
    monkeypatch.setattr(workers, "run", lambda function, *rest: asked.append(function) or run(function, *rest))
    return asked


@pytest.mark.full
async def test_every_route_answers_alike_through_workers_though_the_models_files_are_gone(
    every_kind, tmp_path, monkeypatch, calls
):
    copies = {name: shutil.copytree(every_kind[name], tmp_path / name) for name in ("chat", "embed", "rerank")}

    async def answers():
        for name, (path, sent) in kinds.with_tiny_models(kinds.over_http("grüß <eot>")).items():
            response = await inside.http.post(path, **({"json": sent["json"] | SEEDED} if "json" in sent else sent))
            yield name, VARYING.sub("", response.raise_for_status().text)
        for name, (service, fields) in kinds.with_tiny_models(kinds.over_grpc("grüß <eot>")).items():
            if not name.endswith("Stream"):
                fields = fields | ({"seed": 0} if name in ("Generate", "Act") else {})
                yield name, VARYING.sub("", str(await asyncio.to_thread(rpc.call, service, name, **fields)))

    async with serving_here(**every_kind | copies) as inside:
        with grpc.insecure_channel(inside.grpc_address) as channel:
            rpc = await asyncio.to_thread(Channel, channel)
            expected = {name: answer async for name, answer in answers()}
            assert not calls
            for folder in copies.values():
                shutil.rmtree(folder)
            for name, value in THRESHOLDS.items():
                monkeypatch.setattr(f"substrate.{name}", value)
            async for name, answer in answers():
                assert (answer, bool(calls)) == (expected[name], True), name
                calls.clear()


async def test_what_can_never_fit_is_refused_by_the_worker_that_decodes_it(tiny, bert, calls):
    text = "a" * 2**22
    async with serving_here(chat=tiny, embed=bert) as inside:
        for path, body in (
            ("/v1/chat/completions", {"model": "chat", "messages": [{"role": "user", "content": text}]}),
            ("/v1/completions", {"model": "chat", "prompt": [7] * 20_000}),
            ("/v1/embeddings", {"model": "embed", "input": text}),
        ):
            response = await inside.http.post(path, json=body)
            assert (refusal(response)[1], calls[-1]) == ("context_length_exceeded", bodies._read_json)
            assert (await inside.trace(response.headers["x-request-id"]))["model"] == body["model"]


async def test_a_template_that_takes_long_is_rendered_in_a_worker_with_images_too(tmp_path, calls):
    folder = shutil.copytree(seeded_family("gemma4_small", True), tmp_path / "model")
    template = find_templates(Checkpoint.open(str(folder)))["default"]
    idling = "{% for a in range(2000) %}{% for b in range(2000) %}{% endfor %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(idling + template)
    async with serving_here(quick=seeded_family("gemma4_small", True), slow=folder) as inside:

        async def answer(path, **body):
            response = await inside.http.post(path, json=body)
            return VARYING.sub("", response.raise_for_status().text).replace(body["model"], "")

        for content in ("a", "a" * 1000, [image_part(speckles(90, 60))]):
            messages = [{"role": "user", "content": content}]
            for path, fields in (("/tokenize", {}), ("/v1/chat/completions", SEEDED | {"max_tokens": 3})):
                expected = await answer(path, model="quick", messages=messages, **fields)
                assert not calls
                assert (await answer(path, model="slow", messages=messages, **fields), len(calls)) == (expected, 1)
                calls.clear()


async def test_a_query_counts_once_for_each_document_that_it_is_read_with(every_kind, calls):
    async with serving_here(rerank=every_kind["rerank"]) as inside:
        for documents, in_worker in ((2, 0), (30, 1)):
            body = {"model": "rerank", "query": "a" + " " * 9000, "documents": ["b"] * documents, "truncate": True}
            assert len(ok(await inside.http.post("/v1/rerank", json=body))["results"]) == documents
            assert len(calls) == in_worker


async def test_a_moderate_reply_with_a_budget_waits_for_no_worker(tiny, calls, monkeypatch):
    monkeypatch.setattr("substrate.api.openai.replies._FEW_ENTRIES", 2)
    async with serving_here(chat=tiny) as inside:
        for fields, in_worker in (({"budget_ms": 6e4}, 0), ({}, 1), ({"budget_ms": 6e4, "max_tokens": 40}, 1)):
            body = {"model": "chat", "prompt": "a", "max_tokens": 8, "ignore_eos": True} | fields
            assert ok(await inside.http.post("/v1/completions", json=body))["choices"][0]["finish_reason"] == "length"
            assert len(calls) == in_worker
            calls.clear()


async def test_many_vectors_go_to_a_worker_in_few_calls(bert, calls):
    texts = [f"{number} " * 6 for number in range(600)]
    async with serving_here(embed=bert) as inside:
        many, few = [
            ok(await inside.http.post("/v1/embeddings", json={"model": "embed", "input": some}))["data"]
            for some in (texts, texts[::30])
        ]
    assert calls.count(embeddings._as_floats) == 3
    assert [each["index"] for each in many] == list(range(600))
    assert [each["embedding"] for each in many[::30]] == [pytest.approx(x["embedding"], abs=1e-4) for x in few]
