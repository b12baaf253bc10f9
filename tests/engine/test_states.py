"""A hybrid model with the scheduler and the cache in between: its states, their snapshots, and its own draft head."""

import asyncio
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from substrate.core.generation import GenerateRequest, Sampling
from substrate.engine.scheduler import speculation
from substrate.registry.listing import Listing
from substrate.tasks.generate import drafter
from tests.engine.test_loop import answering, scores
from tests.engine.test_speculation import answers_of, requests
from tests.models.test_served import complete
from tests.support.admin import ok
from tests.support.families import add_draft_head, seeded_family
from tests.support.programs import random_tokens
from tests.support.servers import eventually, serving_here


@pytest.fixture(autouse=True)
def every_guess_pays(monkeypatch):
    monkeypatch.setattr(speculation, "_MARGIN", 0)


@pytest.fixture(scope="module")
def hybrid():
    return Listing(str(seeded_family("qwen3_5")), weights="bf16")


async def test_a_second_turn_computes_at_most_256_old_tokens_again_and_gives_the_same_bits(hybrid):
    text = random_tokens(1500)
    async with serving_here(tiny=hybrid) as inside:
        for first, answer in (1000, 8), (333, 300), (40, 1):
            prompt = [first % 256, *text[:first]]
            await complete(inside, prompt, answer)
            # A template may keep the answer, or spell the end of the prompt and the answer otherwise.
            for old in [*prompt, *[65] * (answer - 1)], prompt[:-6]:
                again, cached = await complete(inside, old + text[-50:], 3)
                assert len(old) - 256 <= cached <= len(old)
                assert (again, 0) == await complete(inside, old + text[-50:], 3, cache_salt=f"{first} {len(old)}")
        assert inside.pages_held() == 0


async def test_a_long_answer_does_not_push_its_prompts_state_out_of_a_small_cache(hybrid):
    prompt = random_tokens(100)
    async with serving_here(pages=100, tiny=hybrid) as inside:
        await complete(inside, prompt, 600)
        assert (await complete(inside, [*prompt[:-3], 1, 2, 3], 1))[1] == 80


async def test_prompts_with_a_common_beginning_share_it_from_the_third_on(hybrid):
    common = random_tokens(200)
    async with serving_here(tiny=hybrid) as inside:
        found = [(await complete(inside, common + random_tokens(400, seed), 1))[1] for seed in (1, 2, 3)]
    assert found == [0, 0, 192]


async def test_answers_are_the_same_with_guesses_in_a_crowd_and_in_a_cache_too_small(hybrid):
    asked = requests(max_tokens=60)
    expected, plain_steps = await answers_of(hybrid, asked, speculates=False)
    assert (await answers_of(hybrid, asked, pages=100))[0] == expected
    actual, steps = await answers_of(Listing(hybrid.source, weights="bf16", draft=hybrid.source), asked)
    assert actual == expected
    assert steps < plain_steps / 2


async def test_an_answer_is_resumed_from_its_tokens_alone(hybrid):
    """As another node of a Grid would."""
    asked = requests(max_tokens=40)[1]
    async with serving_here(tiny=hybrid) as inside, answering(inside.node, asked) as answer:
        made = [(delta.token, delta.scores) async for deltas in answer for delta in deltas]
    async with serving_here(tiny=hybrid) as inside:
        rest = await scores(inside.node, replace(asked, resumed=(tuple(token for token, _ in made[:25]),)))
    assert rest[-10:] == [score for _, own in made for score in own][-10:] and len(rest) < 20


@pytest.mark.full
async def test_the_checkpoints_own_head_drafts_and_changes_nothing(hybrid, tmp_path):
    """A seeded head guesses wrong. With a bias, every guess would be right if the head were asked with it."""
    with_head = Listing(str(add_draft_head(shutil.copytree(hybrid.source, tmp_path / "model"))), weights="bf16")
    asked = [*requests(max_tokens=40), *requests(600, 20)[:1]]
    assert (await answers_of(with_head, asked))[0] == (await answers_of(hybrid, asked, speculates=False))[0]
    async with serving_here(tiny=with_head) as inside:
        head, steps = inside.model().drafter, []
        head.batch = lambda turns, batch=head.batch: steps.append(turns) or batch(turns)
        request = GenerateRequest("tiny", (tuple(random_tokens(30)),), Sampling(temperature=0), 20, ignore_eos=True)
        await asyncio.gather(*(scores(inside.node, request) for _ in range(3)))
        assert steps
        await eventually(lambda: not inside.pages_held())


@pytest.mark.full
async def test_a_limit_on_thinking_is_exact_while_the_head_drafts_past_it(hybrid, tmp_path, monkeypatch):
    """With zeros for its first matrix, the head always guesses the token 0, which a bias makes the model write."""
    folder = add_draft_head(shutil.copytree(hybrid.source, tmp_path / "model"))
    tensors = {name: x * (name != "mtp.fc.weight") for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    described = (folder / "tokenizer.json").read_text().replace("<boi>", "<think>").replace("<eoi>", "</think>")
    (folder / "tokenizer.json").write_text(described)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    letter = Tokenizer.from_str(described).decode([0])
    monkeypatch.setattr(drafter, "_SURE_LOOKUP", 2)  # or prompt lookup would take over
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "logit_bias": {0: 100}}
    async with serving_here(tiny=Listing(str(folder), weights="bf16")) as inside:
        decoder, steps = inside.model().decoder, []
        decoder.batch = lambda turns, batch=decoder.batch: steps.append(turns) or batch(turns)
        for budget in range(20, 26):
            limits = {"thinking_token_budget": budget, "max_tokens": budget + 4}
            message = ok(await inside.http.post("/v1/chat/completions", json=body | limits))["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == (letter * budget, letter * 3)
        assert len(steps) < sum(range(20, 26))
