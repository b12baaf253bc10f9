"""Images in chat messages."""

import asyncio
import base64
import contextlib

import pytest
from aiohttp import web

from substrate.engine.scheduler.costs import Rates
from substrate.tasks.resources import Lease
from tests.support.encoders import TILE_ROWS
from tests.support.media import image_part, saved, showing, speckles
from tests.support.servers import eventually, serving_here

LOW_TOKENS = TILE_ROWS + 3
HIGH_TOKENS = 4 * (TILE_ROWS + 2) + 3 + LOW_TOKENS


def ask(http, *parts, **fields):
    body = {"model": "see", "messages": showing(*parts), "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return http.post("/v1/chat/completions", json=body | {"logprobs": True} | fields)


def scores(response):
    assert response.status_code == 200, response.text
    return [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in response.json()["choices"]]


@pytest.mark.parametrize(("detail", "tokens"), [("low", LOW_TOKENS), ("high", HIGH_TOKENS), (None, HIGH_TOKENS)])
def test_detail_sets_the_tiles(floor_http, detail, tokens):
    assert ask(floor_http, image_part(speckles(), detail), "a").json()["usage"]["prompt_tokens"] == tokens + 3


@pytest.mark.parametrize("images", [0, 1])
def test_a_text_that_spells_the_placeholder_is_text(floor_http, images):
    reply = ask(floor_http, *[image_part(speckles(), "low")] * images, "<image><global-img>").json()
    assert reply["usage"]["prompt_tokens"] == images * LOW_TOKENS + len("<image><global-img>") + 2


def test_each_image_and_its_place_count_and_plain_base64_is_taken(floor_http):
    one, other = (image_part(speckles(seed=seed)) for seed in (1, 2))
    answers = [
        scores(ask(floor_http, *parts)) for parts in [(one, "a", other), (other, "a", one), (one, "a", one), "a"]
    ]
    assert len(set(map(str, answers))) == 4
    plain = {"type": "image_url", "image_url": base64.encodebytes(saved(speckles(seed=1))).decode()}
    assert scores(ask(floor_http, plain, "a", other)) == answers[0]


async def test_the_prefix_cache_knows_an_image_again_and_never_takes_another_for_it(idefics):
    async with serving_here(see=idefics, speculates=False) as inside:
        first = await ask(inside.http, image_part(speckles()), "x" * 20)
        before = inside.device.steps
        again = await ask(inside.http, image_part(speckles()), "x" * 20, budget_ms=60_000)
        assert inside.device.steps - before == 4  # one for each token, and none for a tile
        assert scores(again) == scores(first)
        assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 80
        other = await ask(inside.http, image_part(speckles(seed=1)), "x" * 20)
        assert other.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert scores(other) != scores(first)


async def test_choices_and_callers_that_outgrow_the_cache_get_the_same_answers(idefics):
    def one(http, seed, **fields):
        return ask(http, "x" * seed, image_part(speckles(seed=seed % 2)), max_tokens=70, **fields)

    async with serving_here(see=idefics) as inside:
        alone = [scores(await one(inside.http, seed)) * 3 for seed in range(4)]
    async with serving_here(pages=12, see=idefics) as inside:
        together = await asyncio.gather(*(one(inside.http, seed % 4, n=3) for seed in range(8)))
        assert list(map(scores, together)) == alone * 2
        await eventually(lambda: inside.pages_held("see") == Lease.held == 0)


async def test_a_budget_too_short_for_more_means_one_tile_unless_high_was_asked_for(idefics, monkeypatch):
    async with serving_here(see=idefics) as inside:
        monkeypatch.setattr(Rates, "encoder_ms", lambda *_: 100_000)
        monkeypatch.setattr("substrate.engine.scheduler.slowdown.Slowdown.learn", lambda *_: None)
        for seed, (budget_ms, tokens) in enumerate([(400_000, LOW_TOKENS), (4_000_000, HIGH_TOKENS)]):
            response = await ask(inside.http, image_part(speckles(seed=seed)), budget_ms=budget_ms)
            assert response.json()["usage"]["prompt_tokens"] == tokens + 2
        for detail, budget_ms in [("high", 400_000), ("auto", 50_000)]:
            response = await ask(inside.http, image_part(speckles(seed=5), detail), budget_ms=budget_ms)
            assert response.json()["error"]["code"] == "budget_unmeetable"


@pytest.mark.parametrize(
    ("parts", "fields", "words"),
    [
        ([image_part(speckles())], {"model": "chat"}, "chat takes text only"),
        ([image_part(speckles()), image_part(b"text")], {}, "image 2 is not an image"),
        ([image_part(saved(speckles())[:900])], {}, "image 1 is damaged"),
        ([image_part("data:image/png,abc")], {}, "not in base64"),
        ([image_part("/srv/photo é.png")], {}, "neither a data: URL nor base64"),
        ([image_part("file:///photo.png")], {}, "--image-hosts"),
        ([image_part(speckles())] * 9, {}, 'With `detail: "low"`'),
        ([image_part(speckles(), "low")] * 65, {}, "the limit is 64"),
        ([{"type": "image_url"}], {}, "'image_url'"),
    ],
)
def test_bad_images_are_refused_with_the_reason(floor_http, parts, fields, words):
    response = ask(floor_http, *parts, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@contextlib.asynccontextmanager
async def camera(visits):
    async def answer(request):
        visits.append(request.path)
        if request.path == "/hang":
            await asyncio.Event().wait()
        if request.path == "/moved":
            raise web.HTTPFound("/photo")
        return web.Response(body=saved(speckles()))

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


async def test_an_image_is_fetched_only_from_a_listed_host(idefics, monkeypatch):
    visits = []
    async with (
        camera(visits) as listed,
        camera(visits) as other,
        serving_here(image_hosts=[listed], see=idefics) as inside,
    ):
        broken = "http://[/", "http://[]@"
        for url in (f"http://{other}/photo", f"HTTP://{listed}@{other}/photo", f"ftp://{listed}/photo", *broken):
            assert (await ask(inside.http, image_part(url))).json()["error"]["code"] == "invalid_image_url"
        assert not visits
        fetched = await ask(inside.http, image_part(f"http://{listed}/photo"))
        assert scores(fetched) == scores(await ask(inside.http, image_part(speckles())))
        assert "answered 302" in (await ask(inside.http, image_part(f"http://{listed}/moved"))).text
        assert visits == ["/photo", "/moved"]
        assert (await ask(inside.http, image_part(f"http://{listed}/hang"), budget_ms=200)).status_code == 503
        monkeypatch.setattr("substrate.frontend.images.MAX_BODY_BYTES", 1000)
        assert "larger than" in (await ask(inside.http, image_part(f"http://{listed}/photo"))).text
        monkeypatch.setattr("substrate.frontend.call._FREE_BYTES", 1000)  # more than the body has
        monkeypatch.setattr("substrate.tasks.resources.MAX_HELD_BYTES", 100)
        assert (await ask(inside.http, image_part(f"http://{listed}/photo"))).json()["error"]["code"] == "overloaded"
