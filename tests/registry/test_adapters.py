"""Adapters under their own names, beside their base. tests/models/test_lora.py has their arithmetic."""

import asyncio

import pytest

from substrate.core.folders import cache_folder
from tests.support.adapters import make_adapter
from tests.support.admin import cached_tokens, complete, ok, put, refusal, rows, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.media import bursts, image_part, recorded, showing, speckles
from tests.support.programs import cache_with_programs
from tests.support.servers import eventually, serving_here


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), tiny, seed) for seed in (1, 2)]


async def test_adapters_and_their_base_share_steps_and_answer_as_they_do_alone(tiny, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", cache_with_programs(tmp_path))  # other tests write to the shared one

    def built():
        return {path for kind in ("programs", "weights") for path in (cache_folder() / kind).iterdir()}

    async with serving_here(tiny=tiny) as inside:
        http, before, names = inside.http, built(), ["tiny", "a", "b"]
        for name, folder in zip("ab", adapters, strict=True):
            assert ok(await put(http, name, folder, base="tiny"))["base"] == "tiny"
        assert built() == before
        alone = [scores(await complete(http, name, max_tokens=30)) for name in names]
        assert len(set(map(str, alone))) == 3

        inside.device.gate.clear()
        steps, calls = inside.device.steps, [complete(http, name, max_tokens=30) for name in names]
        together = asyncio.gather(*calls)
        await eventually(lambda: inside.job_count == 3)
        inside.device.gate.set()
        assert list(map(scores, await together)) == alone
        assert inside.device.steps - steps < 35


async def test_a_prefix_serves_only_the_adapter_that_computed_it(tiny, adapters):
    async with serving_here(tiny=tiny) as inside:
        http = inside.http
        await complete(http, "tiny")
        for folder in adapters:
            version = ok(await put(http, "a", folder, base="tiny"))["version"]
            first, again = await complete(http, "a"), await complete(http, "a")
            assert (cached_tokens(first), cached_tokens(again), scores(again)) == (0, 32, scores(first))
            assert (await inside.trace(first.headers["x-request-id"]))["version"] == version


@pytest.mark.full
async def test_adapters_move_with_their_base_or_stop_its_swap(tiny, adapters, tmp_path):
    newer, wider = make_checkpoint(tmp_path / "newer", seed=5), make_checkpoint(tmp_path / "wider", hidden_size=48)
    async with serving_here(tiny=tiny, newer=newer) as inside:
        http = inside.http
        for name, base in {"a": "tiny", "expected": "newer"}.items():
            ok(await put(http, name, adapters[0], base=base))
        before = scores(await complete(http, "a"))
        assert "the adapter a does not fit the new tiny" in refusal(await put(http, "tiny", wider))[2]
        assert scores(await complete(http, "a")) == before
        ok(await put(http, "tiny", newer))
        assert scores(await complete(http, "a")) == scores(await complete(http, "expected")) != before
        ok(await put(http, "tiny", newer, weights="bf16"))
        assert scores(await complete(http, "a")) == pytest.approx(scores(await complete(http, "expected")), abs=0.2)

        own = make_adapter(tmp_path / "own", newer, base_model_name_or_path=str(newer))
        ok(await put(http, "a", own, base="tiny"))
        assert f"was trained on {newer}" in refusal(await put(http, "tiny", tiny, weights="bf16"))[2]

        assert refusal(await http.delete("/v1/admin/models/tiny"))[:2] == (409, "conflict")
        for name in ("a", "tiny"):
            ok(await http.delete(f"/v1/admin/models/{name}"))
        assert list(rows(await http.get("/v1/admin/models"))) == ["expected", "newer"]


async def test_every_program_of_a_model_takes_the_adapter(idefics, whisper, bert, tmp_path):
    def only(part):
        return lambda tensors: [tensors.pop(name) for name in list(tensors) if part not in name]

    async def answer(http, kind, model):
        if kind == "see":
            body = {"messages": showing(image_part(speckles())), "max_tokens": 2, "temperature": 0, "logprobs": True}
            return ok(await http.post("/v1/chat/completions", json=body | {"model": model}))["choices"]
        if kind == "embed":
            return ok(await http.post("/v1/embeddings", json={"model": model, "input": "bay 3"}))["data"]
        form, files = {"model": model, "response_format": "verbose_json"}, {"file": recorded(bursts(2))}
        return ok(await http.post("/v1/audio/transcriptions", data=form, files=files))["segments"]

    bases = {"see": idefics, "speech": whisper, "embed": bert}
    parts = {"see": ("vision_model", "text_model"), "speech": ("encoder.layers", "decoder.layers"), "embed": ("layer",)}
    async with serving_here(**bases) as inside:
        for kind, base in bases.items():
            plain = await answer(inside.http, kind, kind)
            for part in parts[kind]:
                ok(await put(inside.http, part, make_adapter(tmp_path / part, base, edit=only(part)), base=kind))
                assert await answer(inside.http, kind, part) != plain
            assert await answer(inside.http, kind, kind) == plain


async def test_a_missing_or_senseless_base_is_refused(tiny, policy, adapters):
    async with serving_here(tiny=tiny, policy=policy) as inside:
        ok(await put(inside.http, "a", adapters[0], base="tiny"))
        for name, source, fields, words in [
            ("b", adapters[1], {}, "is an adapter; add it to a server that has its base"),
            ("b", adapters[1], {"base": "tinny"}, "these can be one: tiny"),
            ("b", adapters[1], {"base": "a"}, "cannot have 'a' as its base"),
            ("tiny", adapters[1], {"base": "tiny"}, "cannot have 'tiny' as its base"),
            ("b", adapters[1], {"base": "policy"}, "policy takes no adapters"),
            ("b", adapters[1], {"base": "tiny", "weights": "int4"}, "an adapter takes no weights"),
            ("b", tiny, {"base": "tiny"}, "so it is no adapter"),
        ]:
            status, _, message = refusal(await put(inside.http, name, source, **fields))
            assert (status, words in message) == (400, True), message
