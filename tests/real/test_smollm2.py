"""Real weights, end to end."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from substrate import Client
from substrate.registry.blueprints.sources import Source
from tests.support.adapters import load_adapter
from tests.support.programs import load_program, log_softmax, logits_of
from tests.support.servers import KEY, resident_bytes, serving

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROSE = (Path(__file__).parents[1] / "data" / "prose.txt").read_text()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smollm():
    with serving(f"chat={SMALL}") as server:
        yield server


@pytest.mark.parametrize(
    ("model", "weights", "limit", "length"),
    [
        (SMALL, "int8", 0.003, 500),
        *(
            pytest.param(model, weights, limit, 2000, marks=pytest.mark.full)
            for model in (SMALL, MEDIUM)
            for weights, limit in {"int8": 0.003, "int4": 0.07, "bf16": 1e-5}.items()
        ),
    ],
)
async def test_divergence_from_transformers(device, model, weights, limit, length):
    tokens = transformers.AutoTokenizer.from_pretrained(model)(PROSE).input_ids[:length]
    assert len(tokens) == length
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = log_softmax(reference(torch.tensor([tokens])).logits[0].numpy())
    actual = log_softmax(await logits_of(device, load_program(model, weights), tokens))
    divergence = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
    print(f"\n{model} {weights}: mean KL divergence {divergence:.2g}")
    assert divergence <= limit


@pytest.mark.parametrize("weights", ["int8", "bf16"])
@pytest.mark.full  # tests/models/test_lora.py holds adapters to peft on small models
async def test_an_adapter_diverges_from_peft_as_little_as_its_base_from_transformers(device, tmp_path, weights):
    def divergence(expected, logits):
        return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1).mean()

    tokens = transformers.AutoTokenizer.from_pretrained(SMALL)(PROSE).input_ids[:500]
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32), torch.tensor([tokens])
    torch.manual_seed(0)
    with torch.no_grad():
        plain = log_softmax(model(ids).logits[0].numpy())
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).eval()
        for parameter in (each for name, each in model.named_parameters() if "lora_B" in name):
            parameter.normal_(std=0.04)
        adapted = log_softmax(model(ids).logits[0].numpy())
    model.save_pretrained(tmp_path)
    program, adapter = load_program(SMALL, weights), load_adapter(tmp_path, SMALL, weights)
    of_base = divergence(plain, await logits_of(device, program, tokens))
    of_adapter = divergence(adapted, await logits_of(device, program, tokens, adapter=adapter))
    print(f"\n{weights}: KL base {of_base:.2g}, adapter {of_adapter:.2g}, between {divergence(adapted, plain):.2g}")
    assert of_adapter <= max(1.5 * of_base, 1e-5)
    assert divergence(adapted, plain) > 0.05


def test_the_stock_client_and_the_sdk_stream_an_answer(smollm):
    options = {"model": "chat", "temperature": 0, "max_tokens": 20}
    *chunks, last = smollm.openai().chat.completions.create(
        messages=QUESTION, stream=True, stream_options={"include_usage": True}, **options
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text
    assert "".join(Client(api_key=KEY, base_url=smollm.url).stream(input=QUESTION[0]["content"], **options)) == text
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    assert last.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    )


def test_greedy_output_is_identical_alone_among_15_others_and_from_the_prefix_cache(smollm):
    def complete(stock, start):
        prompt = PROSE[start : start + 300 + start // 10]
        answer = stock.completions.create(model="chat", prompt=prompt, max_tokens=32, temperature=0, logprobs=1)
        return answer.choices, answer.usage.prompt_tokens_details.cached_tokens

    stock, starts = smollm.openai(), range(0, 1600, 100)
    with ThreadPoolExecutor(16) as threads:
        crowded = list(threads.map(lambda start: complete(stock, start), starts))
    with serving(f"chat={SMALL}") as fresh:
        for start, (expected, _) in list(zip(starts, crowded, strict=True))[::5]:
            assert complete(fresh.openai(), start) == (expected, 0)
            again, cached = complete(stock, start)
            assert (again, cached > 0) == (expected, True)


def test_resident_memory_is_the_weights_and_the_cache_in_use_and_little_more():
    plan = Source(SMALL).read().plans[0]
    with serving(f"chat={SMALL}") as server:
        prompts = [PROSE[start : start + 500] for start in range(0, 1600, 100)]
        usage = server.openai().completions.create(model="chat", prompt=prompts, max_tokens=32).usage
        resident = resident_bytes(server)
    beyond = resident - plan.weights_bytes - usage.total_tokens // 16 * plan.page_bytes
    print(f"\nresident beyond weights and cache: {beyond / 1e6:.0f} MB")
    assert beyond < 300e6
