"""What is planned of a GPU's memory, beside what loading takes and what a published model can use."""

import contextlib
import gc
import json
import os
import shutil
from unittest import mock

import pytest
import torch

from substrate.backends.cuda.weights import SLAB, round_to_int4
from substrate.compiler.formats import PAGE_ROWS
from substrate.core.errors import SetupError
from substrate.core.progress import silent
from substrate.engine.decoder import context_of
from substrate.registry.blueprints import cuda
from substrate.registry.blueprints.sources import Source
from substrate.registry.blueprints.targets import target_for
from substrate.registry.listing import Listing
from substrate.registry.memory import MemoryBudget
from substrate.registry.served import Served
from tests.support.adapters import make_adapter
from tests.support.architectures import save_model
from tests.support.interpreter import InterpretedGpu
from tests.support.policies import DATA
from tests.support.shapes import LLAMAS

GB = 10**9
CONSTANTS_BYTES = 2**16  # of small tensors that no plan lists, such as rotary frequencies


def sizes(width, inner, layers, heads, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (width, inner, layers, heads), strict=True)) | more


def whisper_of(width, layers, heads, mels):
    own = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in own.items()}
    positions = {"max_source_positions": 1500, "max_target_positions": 448}
    return {"model_type": "whisper", "vocab_size": 51_866, "d_model": width, "num_mel_bins": mels} | both | positions


SMOL = {"model_type": "llama", "vocab_size": 49_280, "max_position_embeddings": 8192, "tie_word_embeddings": True}
SMOL_135M = SMOL | sizes(576, 1536, 30, 9, num_key_value_heads=3)
SMOLVLM = {"model_type": "idefics3", "image_token_id": 49_190, "scale_factor": 4, "text_config": SMOL_135M} | {
    "vision_config": sizes(768, 3072, 12, 12, image_size=512, patch_size=16)
}
MINILM = {"model_type": "bert", "vocab_size": 30_522, "max_position_embeddings": 512} | sizes(384, 1536, 6, 12)
PUBLISHED = LLAMAS | {
    "135M": SMOL_135M,
    "whisper-tiny": whisper_of(384, 4, 6, 80),
    "whisper-large": whisper_of(1280, 32, 20, 128),
    "SmolVLM-256M": SMOLVLM,
    "MiniLM": MINILM | {"architectures": ["BertModel"]},
    "MiniLM reranker": MINILM | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}},
    "Mistral-7B": sizes(4096, 14_336, 32, 32, num_key_value_heads=8, sliding_window=4096)
    | {"model_type": "mistral", "vocab_size": 32_000, "max_position_embeddings": 32_768},
    "Qwen3-30B-A3B": sizes(2048, 6144, 48, 32, num_key_value_heads=4, head_dim=128, max_position_embeddings=40_960)
    | {"model_type": "qwen3_moe", "vocab_size": 151_936}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def bytes_of(footprint):
    return footprint.fixed_bytes + footprint.least_pages * footprint.page_bytes


@contextlib.contextmanager
def measured():
    """Gives a function that tells how much of the GPU has been taken since, and is still held."""
    if torch.cuda.is_available():
        gc.collect()
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)  # memory_allocated, before rounding
        yield lambda: torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        return
    on_the_host, pinned = [], InterpretedGpu.pinned

    def pin(*arguments):
        on_the_host.append(pinned(*arguments))
        return on_the_host[-1]

    def taken():
        storages = {x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor}
        return sum(x.nbytes() for x in storages - {x.untyped_storage() for x in on_the_host})

    gc.freeze()  # which hides all that is older
    try:
        with mock.patch.object(InterpretedGpu, "pinned", pin):
            yield taken
    finally:
        gc.unfreeze()


def planned_and_taken(source, monkeypatch):
    """The plan is without the room for rounding and for kernels, which no tensor holds once a model is loaded."""
    monkeypatch.setattr(cuda, "build_script", lambda *_: None)
    monkeypatch.setattr(cuda, "WORKING_BYTES", 0)
    footprint = (blueprint := source.read()).footprint()
    pages = min(3 * footprint.least_pages, footprint.most_pages)
    if source.draft:
        parts = [blueprint.load(blueprint.build(silent), pages).in_engine.make()]
    else:
        parts = blueprint.programs(blueprint.find_version(), pages)
    with measured() as taken:
        for part in parts:
            part.load()
        return footprint.fixed_bytes + pages * footprint.page_bytes, taken()


@pytest.mark.parametrize(
    "kind", ["tiny", "qwen3_moe", "gemma3_text", "idefics", "bert", "reranker", "whisper", "policy", "drafted"]
)
def test_loading_takes_what_was_planned(kind, request, tmp_path, tiny, gpu, monkeypatch):
    if kind == "drafted":
        source = Source(str(tiny), "bf16", capability=90, draft=os.fsencode(tiny))
    else:
        folder = save_model(tmp_path, kind) if "3_" in kind else request.getfixturevalue(kind)
        source = Source(str(folder), "bf16", capability=90)
    planned, taken = planned_and_taken(source, monkeypatch)
    assert 0.98 * planned <= taken <= planned + CONSTANTS_BYTES


def test_an_adapter_takes_the_size_of_its_files(tiny, tmp_path, gpu):
    sites = Source(str(tiny), capability=90).read().sites
    source = Source(str(make_adapter(tmp_path, tiny)), base_sites=sites, capability=90, base=(bytes(tiny),) * 2)
    built = source.read().build()
    adapter = target_for(90).adapter(built.files).make()
    with measured() as taken:
        adapter.load()
        assert taken() == built.bytes
        adapter.unload()
        assert taken() == 0


def settled(folder, weights, card_gb):
    """Alone on an empty card. Returns its first program's limits, and its footprint."""
    blueprint, budget = Source(str(folder), weights, capability=90).read(), MemoryBudget(card_gb * GB * 9 // 10)
    budget.known.add(served := Served("model", Listing(str(folder)), footprint=blueprint.footprint()))
    budget.check(served, None)
    served.footprint = budget.settle(served, None)
    assert budget.fits([served])
    return blueprint.plans[0].limits, served.footprint


def published(folder, name):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return folder


@pytest.mark.parametrize(
    ("name", "weights", "card_gb", "most_gb", "least_tokens"),
    [
        ("whisper-tiny", "int8", 80, 1.8, 32 * 448),
        ("whisper-tiny", "bf16", 24, 1.8, 32 * 448),
        ("whisper-large", "int8", 24, 16, 8 * 448),
        ("135M", "int8", 80, 8, 8 * 8192),
        ("135M", "bf16", 24, 8, 8 * 8192),
        ("SmolVLM-256M", "int8", 80, 8, 8 * 8192),
        ("MiniLM", "int8", 24, 0.7, 0),
        ("MiniLM reranker", "int8", 80, 0.7, 0),
        ("8B", "int8", 24, 17, 32_768),
        ("8B", "fp8", 80, 45, 131_072),
        ("Mistral-7B", "int8", 24, 17, 32_768),
        ("Qwen3-30B-A3B", "int8", 80, 56, 65_536),
        ("70B", "int4", 80, 60, 32_768),
    ],
)
def test_a_published_shape_gets_a_useful_cache_and_no_more(tmp_path, name, weights, card_gb, most_gb, least_tokens):
    limits, footprint = settled(published(tmp_path, name), weights, card_gb)
    assert bytes_of(footprint) < most_gb * GB
    assert footprint.least_pages * PAGE_ROWS >= least_tokens
    assert not least_tokens or context_of(limits, footprint.least_pages) >= min(least_tokens, limits.context)


def test_a_published_policy_takes_little_more_than_its_weights(tmp_path):
    folder = shutil.copytree(DATA / "smolvla", tmp_path / "policy")
    config = json.loads((folder / "config.json").read_text()) | {"vlm_model_name": "backbone"}
    (folder / "config.json").write_text(json.dumps(config))
    published(folder / "backbone", "SmolVLM-256M")
    assert bytes_of(settled(folder, "bf16", 24)[1]) < 2 * GB


def test_a_draft_has_a_small_cache_however_large_the_card(tiny):
    alone, drafted = (Source(str(tiny), capability=90, draft=x).read().footprint() for x in (b"", bytes(tiny)))
    assert (drafted.fixed_bytes - 2 * alone.fixed_bytes) / alone.page_bytes * PAGE_ROWS <= 8192
    assert drafted.most_pages == alone.most_pages


def test_a_model_that_is_too_large_is_refused_with_both_sizes(tmp_path):
    with pytest.raises(SetupError, match=r"needs [34]\d\.\d\d GiB of memory, and there is 20\.12 GiB"):
        settled(published(tmp_path, "70B"), "int4", 24)


def test_rounding_a_slab_fits_the_working_room():
    """By the profiler's count of allocations, on a 64th of a slab. The rows are held as read, and as padded."""
    rows = torch.randn(32, SLAB // 64 // 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        round_to_int4(rows)
    held = peak = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        peak = max(peak, held := held + event.self_cpu_memory_usage)
    assert rows.nbytes < peak <= cuda.WORKING_BYTES // 64 - 2 * rows.nbytes
