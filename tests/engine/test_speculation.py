"""Guesses and drafts with real programs. They save steps, and no answer shows them."""

import asyncio
import json

import pytest

from substrate.backends.contract import SampledToken
from substrate.core.errors import SetupError, SubstrateError
from substrate.core.generation import GenerateRequest, Sampling
from substrate.engine.scheduler import speculation
from substrate.registry.blueprints.sources import Source
from substrate.registry.listing import Listing
from substrate.tasks.generate.drafter import Drafter
from tests.engine.test_loop import scores
from tests.support.architectures import WINDOW, save_model
from tests.support.checkpoints import RECITAL, make_checkpoint
from tests.support.programs import random_tokens
from tests.support.servers import eventually, serving_here

SAMPLINGS = [{"temperature": 0}, {"temperature": 0.3, "top_k": 2}, {"temperature": 0, "presence_penalty": 0.1}]


@pytest.fixture(autouse=True)
def every_guess_pays(monkeypatch):
    """Or this machine's timings would decide what is tested."""
    monkeypatch.setattr(speculation, "_MARGIN", 0)


def requests(prompt_length=21, max_tokens=90):
    prompts = [tuple(random_tokens(prompt_length + 7 * seed, seed)) for seed in range(6)]
    return [
        GenerateRequest(
            "tiny", (prompt,), Sampling(seed=seed, **SAMPLINGS[seed % 3]), max_tokens, ignore_eos=True, alternatives=2
        )
        for seed, prompt in enumerate(prompts)
    ]


async def answers_of(listing, asked, speculates=True, pages=None):
    """Each alone, and then all at once; and the steps that the model itself took for the first."""
    async with serving_here(pages, speculates=speculates, tiny=listing) as inside:
        engines, steps = inside.model("tiny").runners, []
        engines[0].program.can_repeat = False  # so that only drafts save steps
        engines[0].batch = lambda turns, batch=engines[0].batch: steps.append(turns) or batch(turns)
        alone = [await scores(inside.node, asked[0])]
        first_steps = len(steps)
        alone += [await scores(inside.node, each) for each in asked[1:]]
        assert await asyncio.gather(*(scores(inside.node, each) for each in asked)) == alone
        await eventually(lambda: not inside.pages_held())
        return alone, first_steps


async def test_quotes_and_drafts_save_steps_and_change_no_token_or_score(tiny, tmp_path):
    expected, plain_steps = await answers_of(tiny, requests(), speculates=False)
    assert plain_steps == 90
    stranger = make_checkpoint(tmp_path, seed=1)
    for draft, pages, most_steps in (None, None, 89), (tiny, None, 40), (stranger, None, 90), (tiny, 14, 40):
        actual, steps = await answers_of(Listing(str(tiny), draft=draft and str(draft)), requests(), pages=pages)
        assert actual == expected
        assert steps <= most_steps


@pytest.mark.full
@pytest.mark.parametrize(("model_type", "changes"), [("mistral", WINDOW), ("phi3", {})])
async def test_windows_and_a_longrope_threshold_change_nothing_either(tmp_path, model_type, changes):
    folder = str(save_model(tmp_path, model_type, **changes))
    expected, _ = await answers_of(folder, requests(), speculates=False)
    actual, steps = await answers_of(Listing(folder, draft=folder), requests())
    assert (actual, steps < 90) == (expected, True)


@pytest.mark.parametrize(
    ("asked", "text", "finish"),
    [({}, RECITAL, "stop"), ({"stop": "wx"}, RECITAL.partition("wx")[0], "stop"), ({"max_tokens": 2}, "Hi", "length")],
)
async def test_an_answer_ends_in_the_middle_of_its_guesses(reciter, asked, text, finish):
    async with serving_here(tiny=Listing(str(reciter), draft=str(reciter))) as inside:
        body = {"model": "tiny", "temperature": 0, "messages": [{"role": "user", "content": RECITAL}]}
        (choice,) = (await inside.http.post("/v1/chat/completions", json=body | asked)).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (text, finish)


async def test_a_draft_that_fails_costs_no_answer_but_stops_a_load(tiny, monkeypatch):
    asked, drafts = requests()[0], []
    async with serving_here(tiny=Listing(str(tiny), draft=str(tiny))) as inside:
        expected = await scores(inside.node, asked)

        def not_finite(self, turns, batch=Drafter.batch):
            drafts.append(made := batch(self, turns))
            made.step.sampled = lambda: [SampledToken(-1)] * len(turns)
            return made

        monkeypatch.setattr(Drafter, "batch", not_finite)
        assert await scores(inside.node, asked) == expected
        assert len(drafts) == 1
        reply = await inside.http.put("/v1/admin/models/m", json={"source": str(tiny), "draft": str(tiny)})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "draft")


async def test_logits_that_are_not_finite_fail_a_request_only_on_a_true_row(tiny):
    asked, spoilt = requests()[0], []
    async with serving_here(tiny=Listing(str(tiny), draft=str(tiny))) as inside:
        expected, decoder = await scores(inside.node, asked), inside.model("tiny").runners[0]

        def spoiling(turns, batch=decoder.batch):
            step = (made := batch(turns)).step

            def sampled(true_sampled=step.sampled):
                spoilt.extend((found := true_sampled())[kept:])
                return found[:kept] + [SampledToken(-1)] * len(found[kept:])

            step.sampled = sampled
            return made

        decoder.batch, kept = spoiling, 2  # the true row's token, and the first guess's
        assert await scores(inside.node, asked) == expected
        assert spoilt
        kept = 0
        with pytest.raises(SubstrateError, match="not finite"):
            await scores(inside.node, asked)


async def test_the_node_counts_the_pages_that_a_model_and_its_draft_hold(tiny, bert):
    async with serving_here(tiny=Listing(str(tiny), draft=str(tiny)), embed=bert) as inside:
        engines = inside.model("tiny").runners
        for engine, rows in zip(engines, (40, 1), strict=True):
            engine.sequence([]).make_room(rows)
        assert inside.pages_held() == 3 + 1


async def test_a_choice_that_cannot_guess_takes_none_of_the_drafts_cache(tiny):
    async with serving_here(tiny=Listing(str(tiny), draft=str(tiny))) as inside:
        drafter, lengths = inside.model("tiny").runners[1], []
        drafter.claim = lambda drafting, length: lengths.append(length)
        await scores(inside.node, requests()[2])
        assert set(lengths) == {0}


async def test_a_draft_that_cannot_serve_is_refused_by_name(tiny, bert, tmp_path):
    other = make_checkpoint(tmp_path)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    (hollow := make_checkpoint(tmp_path / "hollow") / "model.safetensors").unlink()
    for draft, reason in (other, "another vocabulary"), (bert, "both be language models"):
        with pytest.raises(SetupError, match=reason):
            Source(str(tiny), draft=bytes(draft)).read()  # before anything is compiled, or evicted to make room
    async with serving_here(tiny=tiny) as inside:
        for keys, reason in [
            ({"draft": str(other)}, "another vocabulary"),
            ({"draft": str(bert)}, "must both be language models"),
            ({"draft": str(tmp_path / "absent")}, "the draft: "),
            ({"draft": str(hollow.parent)}, "the draft: "),
            ({"draft": " "}, "draft must be"),
            ({"draft": str(tiny), "base": "tiny"}, "takes no draft"),
        ]:
            error = (await inside.http.put("/v1/admin/models/m", json={"source": str(tiny)} | keys)).json()["error"]
            assert (error["param"], reason in error["message"]) == ("draft", True), error
        row = (await inside.http.put("/v1/admin/models/m", json={"source": str(tiny), "draft": str(tiny)})).json()
        assert (row["draft"], row["version"]) == (str(tiny), inside.node.catalog.served["tiny"].model.version)
