"""Pictures through the API, against transformers' processors and models, on seeded checkpoints."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from substrate.graph import ops
from substrate.registry.blueprints.sources import Source
from tests.support.families import CLOSING, IMAGE, OPENING, SEEING, seeded_family, their_family, their_processor
from tests.support.media import image_part, speckles
from tests.support.programs import log_softmax
from tests.support.servers import serving_here

PICTURES = speckles(300, 170), speckles(90, 200)
TEXTS = "Here are two pictures from the dock. ", " and ", " What differs between them, if anything at all?"
WATCHED, ANSWER = 65, 3
QUICK = "qwen3_5", "gemma4_small"


def chat(pictures=PICTURES, detail="auto", **more):
    first, second = (image_part(picture, detail) for picture in pictures)
    texts = [{"type": "text", "text": text} for text in TEXTS]
    messages = [{"role": "user", "content": [texts[0], first, texts[1], second, texts[2]]}]
    body = {"model": "tiny", "messages": messages, "max_tokens": ANSWER, "logit_bias": {WATCHED: 100}}
    return body | {"logprobs": True, "top_logprobs": 20} | more


async def best_scores(inside, body):
    reply = await inside.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    rows = reply.json()["choices"][0]["logprobs"]["content"]
    return [[row["logprob"], *(each["logprob"] for each in row["top_logprobs"])] for row in rows], reply.json()["usage"]


def their_best_scores(family):
    model_type = SEEING[family][0]
    given = dict(their_processor(model_type)(list(PICTURES), return_tensors="pt"))
    given.pop("num_crops", None)
    if model_type == "gemma3":
        counts = 16, 16
    else:
        counts = (
            given.pop("num_soft_tokens_per_image") if model_type == "gemma4" else given["image_grid_thw"].prod(1) // 4
        )
    around = b"\n\n" * (model_type == "gemma3")
    first, second = ([*around, OPENING, *[IMAGE] * int(count), CLOSING, *around] for count in counts)
    texts = [text.encode() for text in TEXTS]
    prompt = [256, *b"user: ", *texts[0], *first, *texts[1], *second, *texts[2], 258, *b">"]
    tokens = torch.tensor([prompt + [WATCHED] * (ANSWER - 1)])
    given["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = (tokens == IMAGE).long()
    with torch.no_grad():
        rows = log_softmax(their_family(seeded_family(family, True))(tokens, **given).logits[0, -ANSWER:].numpy())
    return np.hstack([rows[:, [WATCHED]], -np.sort(-rows)[:, :20]]), len(prompt)


@pytest.mark.parametrize("family", [pytest.param(x, marks=() if x in QUICK else pytest.mark.full) for x in SEEING])
async def test_two_pictures_give_transformers_scores_alone_together_and_from_the_cache(family):
    expected, length = their_best_scores(family)
    async with serving_here(weights="bf16", tiny=seeded_family(family, True)) as inside:
        scores, usage = await best_scores(inside, chat())
        assert usage["prompt_tokens"] == length
        np.testing.assert_allclose(scores, expected, atol=0.01)

        again, usage = await best_scores(inside, chat())
        assert again == scores and usage["prompt_tokens_details"]["cached_tokens"] > length - 40
        others = [chat(cache_salt=str(n), **{"budget_ms": 60_000} if n % 2 else {}) for n in range(4)]
        assert [each for each, _ in await asyncio.gather(*(best_scores(inside, x) for x in others))] == [scores] * 4
        mirrored, _ = await best_scores(inside, chat([PICTURES[0], PICTURES[1].rotate(180)]))
        assert np.abs(np.subtract(mirrored, scores)).max() > 0.02
        await best_scores(inside, chat([speckles(3000, 1), speckles(1, 1)]))
        assert inside.pages_held() == 0


async def test_detail_and_a_short_budget_choose_the_resolution():
    large = [speckles(640, 480)] * 2
    async with serving_here(weights="bf16", tiny=seeded_family("qwen3_5", True)) as inside:
        high, low = [(await best_scores(inside, chat(large, x)))[1]["prompt_tokens"] for x in ("high", "low")]
        assert high - low == 2 * (16 * 12 - 13 * 9)
        encoder = inside.model().encoder
        encoder.encoder_task = lambda sizes, count=1, task=encoder.encoder_task: task(
            sizes, count if sizes[0] < 600 else 10**8
        )
        _, usage = await best_scores(inside, chat(large, budget_ms=60_000, cache_salt="a"))
        assert usage["prompt_tokens"] == low
        refused = await inside.http.post(
            "/v1/chat/completions", json=chat(large, "high", budget_ms=60_000, cache_salt="b")
        )
        assert refused.json()["error"]["code"] == "budget_unmeetable"


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "kind", "spoil"),
    [
        ("qwen3_vl", ops.Angles, lambda op: replace(op, axes=())),
        ("qwen3_vl", ops.Overlay, lambda op: replace(op, first=0)),
        ("qwen3_vl", ops.Embed, lambda op: replace(op, by="nothing") if op.by == "grid" else op),
        ("gemma4", ops.Attention, lambda op: replace(op, mask="earlier") if op.mask == "images" else op),
        ("gemma4", ops.Standardize, lambda op: ops.Gain(op.gains)),
        ("gemma4", ops.Rotate, lambda op: replace(op, first=0)),
        ("gemma4_small", ops.Clip, lambda op: ops.Scale(1.0)),
        ("gemma4_small", ops.Embed, lambda op: replace(op, by="width") if op.by == "height" else op),
    ],
)
async def test_a_fault_in_an_operation_would_show(monkeypatch, family, kind, spoil):
    def spoilt(self, op, *rest, init=ops.Tensor.__init__, **more):
        init(self, spoil(op) if type(op) is kind else op, *rest, **more)

    monkeypatch.setattr(ops.Tensor, "__init__", spoilt)
    Source(str(seeded_family(family, True)), "bf16").read().build()  # a server builds in another process
    async with serving_here(weights="bf16", tiny=seeded_family(family, True)) as inside:
        scores, _ = await best_scores(inside, chat())
    assert np.abs(scores - their_best_scores(family)[0]).max() > 0.02
