"""Llama's relatives through the API, with the scheduler and the cache in between."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from substrate.registry.blueprints.sources import Source
from tests.support.architectures import SETTINGS, SHORT_LENGTH, save_model, their_logits, their_model
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import log_softmax, random_tokens
from tests.support.servers import serving_here

WATCHED = 65  # a token whose log-probability stands for its row


async def complete(inside, prompt, max_tokens, **more):
    """A bias makes each next token known, and leaves the log-probabilities as they are."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
    response = await inside.http.post("/v1/completions", json=body | {"logit_bias": {WATCHED: 100}} | more)
    assert response.status_code == 200, response.text
    answer = response.json()
    return answer["choices"][0]["logprobs"]["token_logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def expected(folder, prompt, max_tokens):
    model = their_model(folder)
    return [log_softmax(their_logits(model, prompt + [WATCHED] * n)[-1])[WATCHED] for n in range(max_tokens)]


@pytest.mark.full
@pytest.mark.parametrize("model_type", SETTINGS)
async def test_each_architecture_is_served(tmp_path, model_type):
    prompt = random_tokens(300)
    async with serving_here(weights="bf16", tiny=save_model(tmp_path, model_type)) as inside:
        scores, _ = await complete(inside, prompt, 8)
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
        assert (await inside.http.post("/v1/chat/completions", json=chat)).json()["usage"]["completion_tokens"]
    np.testing.assert_allclose(scores, expected(tmp_path, prompt, 8), atol=0.02)


async def test_windows_let_a_small_cache_serve_long_prompts_to_the_same_bits(tmp_path):
    """Its three tables would need 189 pages for each of these, if two did not have a window."""
    prompts = [random_tokens(1000, seed) for seed in range(3)]
    async with serving_here(pages=110, weights="bf16", tiny=save_model(tmp_path, "gemma3_text")) as inside:
        assert inside.node.catalog.served["tiny"].model.context == (110 - 2 * 20) * 16
        alone = [(await complete(inside, prompt, 8))[0] for prompt in prompts]
        together = await asyncio.gather(*(complete(inside, prompt, 8) for prompt in prompts))
        assert [scores for scores, _ in together] == alone
        inside.allow("tiny", 384)
        await complete(inside, prompts[0][:300], 8)
        scores, cached = await complete(inside, prompts[0], 8)
        assert scores == alone[0] and cached >= 288
        assert inside.pages_held() == 0
    np.testing.assert_allclose(alone[0], expected(tmp_path, prompts[0], 8), atol=0.02)


async def test_an_answer_that_outgrows_longropes_longrope_threshold_is_computed_again(tmp_path):
    prompt = random_tokens(SHORT_LENGTH - 4)
    async with serving_here(weights="bf16", tiny=save_model(tmp_path, "phi3")) as inside:
        scores, _ = await complete(inside, prompt, 10)
        assert await complete(inside, prompt, 10, budget_ms=60_000) == (scores, 64)
        assert await complete(inside, prompt + [WATCHED] * 7, 3) == (scores[7:], 80)
    np.testing.assert_allclose(scores, expected(tmp_path, prompt, 10), atol=0.02)


@pytest.mark.full
def test_packing_holds_far_less_than_the_checkpoint(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 24}
    folder = make_checkpoint(tmp_path, **sizes)
    code = (
        "import sys; from substrate.registry.blueprints.sources import Source; from pathlib import Path\n"
        "peak = lambda: int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) * 1024\n"
        "blueprint = Source(sys.argv[1]).read(); before = peak(); blueprint.build(); print(peak() - before)"
    )
    grown = int(subprocess.check_output([sys.executable, "-c", code, folder]))
    assert grown < Source(str(folder)).read().plans[0].weights_bytes / 4
