"""Each benchmark runs through to its tables, on tiny models and for moments. No figure is judged.

The code that calls these peers is not run:

llama.cpp         A second Substrate stands in for llama-server, and the graph in NumPy for its logits. Its build, its
                  converter, `servers.llama_server`, `servers.llama_weights` and peers/to_gguf.py are left out.
OpenVINO          It is left out by `--peers`, and with it `generation.measure_in_process`.
faster-whisper    The second Substrate stands in.
LeRobot           Its recorded checkpoint and answers stand in for peers/lerobot_policies.py.
floor's `peers`   That side is left out, and with it the servers of peers/runtimes.py.
"""

import contextlib
import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks import (
    accuracy,
    capacity,
    deadlines,
    disturbances,
    encoders,
    floor,
    generation,
    gguf_files,
    grid,
    hybrids,
    large_grid,
    large_model,
    latency,
    perception,
    realtime,
    robots,
    scaling,
    servers,
    serving,
    speaking,
    speculation,
    structured,
    tenants,
    text_models,
    trace_store,
    vision,
)
from benchmarks.peers import runtimes
from substrate import Client
from tests.support.checkpoints import CONFIG, TEMPLATE, make_checkpoint
from tests.support.encoders import BERT, make_bert
from tests.support.families import TEXT
from tests.support.gguf_files import write_gguf
from tests.support.media import CARDS
from tests.support.policies import make_recorded
from tests.support.programs import reference_logits
from tests.support.shapes import LLAMAS
from tests.support.vision_models import make_detector, make_family, make_segmenter

pytestmark = pytest.mark.full

CONTEXT = 2**15
MOST_PER_S = 50  # loads are multiples of capacity, and a tiny model's would take thousands of connections
RANGE = "# to #"
SHORT_WORK = {
    name: (streams, streams, min(prompt_tokens, 32), min(max_tokens, 8), figure)
    for name, (streams, _, prompt_tokens, max_tokens, figure) in generation.SCENARIOS.items()
}


def make_chat(folder, seed=0):
    """The tiny Llama, with room for an answer that no budget allows, and a tokenizer that transformers opens."""
    make_checkpoint(folder, seed, max_position_embeddings=CONTEXT, rms_norm_eps=1e-6)
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def make_word_bert(folder, model_class="BertModel", **changes):
    """The tiny BERT, with a token for each word as the benchmarks count them, and room for their ids and lengths."""
    make_bert(folder, model_class, length=256, vocab_size=20_000, max_position_embeddings=256, **changes)
    ids = {word: id for id, word in enumerate(["<s>", "</s>", "<unk>", *encoders.WORDS])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def sources(tmp_path_factory, whisper, idefics):
    folder = tmp_path_factory.mktemp("sources")
    texts = {"chat": make_chat(folder / "chat"), "embed": make_word_bert(folder / "embed")}
    return texts | {"speech": str(whisper), "see": str(idefics)}


@pytest.fixture
def patch(monkeypatch):
    def patch(module, **values):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    return patch


@pytest.fixture(autouse=True)
def shrunk(patch, sources, tmp_path):
    """What several benchmarks share."""

    def capped(measure):
        async def capacity(*arguments):
            return min(await measure(*arguments), MOST_PER_S)

        return capacity

    chat = sources["chat"]
    patch(servers, MODELS=sources, SMALL=chat, MEDIUM=chat, LARGE=chat, PEERS=tmp_path / "peers", THREADS=1)
    for module in grid, capacity, large_grid:
        patch(module, EMBED=f"embed={sources['embed']}")
    for module in deadlines, disturbances, serving:
        patch(module, capacity=capped(module.capacity))
    patch(disturbances, HOPELESS_TOKENS=CONTEXT - 500)
    patch(encoders, SETTLE_S=0)
    patch(generation, SCENARIOS=SHORT_WORK)


@pytest.fixture(scope="module")
def second(sources):
    with servers.substrate({name: sources[name] for name in ("chat", "speech")}) as server:
        yield server


@pytest.fixture
def llama_server(patch, second):
    patch(servers, llama_server=lambda *_, **__: contextlib.nullcontext(second))


@pytest.fixture
def llama_files(patch, tiny):
    def llama_weights(_, quantisation):
        servers.PEERS.mkdir(exist_ok=True)
        return write_gguf(servers.PEERS / f"{quantisation}.gguf", tiny, "Q8_0")

    patch(servers, llama_weights=llama_weights)
    patch(accuracy, llama_logits=reference_logits, TOKENS=80)


def each_scenario(benchmark):
    """So a new one fails here until its rows are given."""
    return pytest.mark.parametrize("scenario", [each.__name__ for each in benchmark.SCENARIOS])


def rows(labels, figures):
    return "".join(f"{label} {figures}\n" for label in labels)


def test_accuracy(run, llama_files):
    run(accuracy, prints="chat int8 # # MB Q8_0 # # MB \n chat int4 # # MB Q4_K_M # # MB")


@each_scenario(capacity)
def test_capacity(run, patch, scenario):
    patch(capacity, CHAT=f"chat={servers.SMALL}", TURN_S=0.3, OFFER_S=0.3)
    printed = {
        "forecast": rows(["embeddings", "embeddings", "completions", "completions"], "# # # # # *"),
        "cost": "# traces in # s, with # MB more: *\n"
        + rows(["before:", "meanwhile:"], "# offered, # accepted, # late"),
    }
    run(capacity, "--turns", 1, "--traces", 2000, scenario, prints=printed[scenario])


@each_scenario(deadlines)
def test_deadlines(run, patch, request, scenario):
    patch(disturbances, FREEZE_S=0.3, STORM_S=0.2, PAUSE_S=0.1)
    patch(deadlines, LONG_PROMPT=100, CALLS=2, REPORT_S=0.1)
    if scenario == "peer":
        request.getfixturevalue("llama_server")
    score, loads, times = "# # # # ? ? ?", (0.5, 1, 2, 5), "# ? ? ?"
    costs = "a token of an unstreamed answer", "a lone one-word embedding", "a refusal, 500 a second"
    storms = "nothing", "bursts of embeddings", "bursts of chats", "a flood", "a frozen server", "a frozen front end"
    neighbours = "none", "60 MB bodies", "4,096 texts", "200 callers", "chats", "embeddings"
    printed = {
        "memory": "# -m substrate serve # # \n # * substrate.server.engine* # # \n all # #",
        "costs": rows(costs, "# # #") + "an embedding, 32 in flight # # # \n a chat, at 20 times # # #",
        "embedding_bursts": rows(["at once", "in turn"], "# 50 # # # ? ?"),
        "chat_bursts": "50 # 50 # # # ? ? # # \n 100 # 100 # # # ? ? # #",
        "overload": rows([*loads, 20], f"{score} # #"),
        "recovery": rows([f"{storm} {kind}" for storm in storms for kind in ("chats", "embeddings")], score),
        "neighbours": rows(neighbours, f"{score} # # # *"),
        "budgets": rows([f"{budget} {load}" for budget in ("3x", "10x") for load in loads], "# # # # # #"),
        "mixed": rows([f"6x {load}" for load in loads], "# # # # # #"),
        "peer": rows(["llama-server, cap 1", "Substrate", "llama-server, cap None"], "# # # # # ? #"),
        "pace": "pace_ms * \n # # # # # #",
        "overhead": rows(["outside steps and queueing", "a refusal", "bare aiohttp handler"], times),
        "rival": rows(["no"] * 6 + ["yes"] * 6, f"{RANGE} # # # #"),
        "fallback": rows(["refusing", "frozen", "killed"], "# #") + "6 calls; # traces, of which # fell back",
    }
    run(deadlines, "--seconds", 0.6, scenario, prints=printed[scenario])


@each_scenario(encoders)
def test_encoders(run, patch, second, tmp_path, scenario):
    """ONNX Runtime is given a graph with MiniLM's inputs, which gives every token the same vector."""
    graph = f"""<ir_version: 10, opset_import: ["": 18]>
        model (int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids) => (float[n, t, w] rows)
        <int64[1] last = {{2}}, int64[3] wide = {{1, 1, {BERT["hidden_size"]}}}> {{
            ones = Cast<to = 1>(attention_mask)
            column = Unsqueeze(ones, last)
            rows = Expand(column, wide)
        }}"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    files = {"tokenizer.json": f"{servers.MODELS['embed']}/tokenizer.json"}
    patch(runtimes, hf_hub_download=lambda _, name: files.get(name, tmp_path / "model.onnx"))
    rivals = "ONNX Runtime float32", "ONNX Runtime int8", "Substrate's program", "Substrate by the API"
    texts = "1 of 16", "1 of 128", "32 of 64"
    printed = {
        "embeddings": rows([f"{each} tokens {rival}" for each in texts for rival in rivals], f"# # {RANGE} #"),
        "speech": rows(["# en faster-whisper int8", "# detected Substrate by the API"], f"# # {RANGE}"),
    }
    with Client(api_key=servers.KEY, base_url=second.url) as client:
        patch(runtimes, faster_whisper_transcriber=lambda _: lambda x, y: client.transcribe("speech", x, language=y))
        run(encoders, "--rounds", 1, scenario, prints=printed[scenario])


def test_floor(run):
    ending = "best effort keeps #% of its speed \n resident: # MB \n packed weights: # MB"
    printed = f"{floor.RATE} # # ? ? \n" + rows(floor.BEST_EFFORT, "# #") + ending
    run(floor, "--seconds", 1, "--rounds", 1, "substrate", prints=printed)


def test_generation(run, llama_server):
    printed = f"""
        weights work Substrate llama-server ratio range of memory
        int8 decode, 1 stream # # #× {RANGE} #%
        int8 512-token prompt # # #× {RANGE}
        int8 decode, 16 streams # # #× {RANGE}
        int8 decode at 4,000 tokens # # #× {RANGE} #%"""
    run(generation, "--rounds", 1, "--peers", "llama-server", prints=printed)


def test_gguf_files(run, llama_server, llama_files):
    run(gguf_files, "--rounds", 1, "Q8_0", prints=f"Q8_0 int8 # # # MB #× # MB # # #× {RANGE} #%")


@each_scenario(grid)
def test_grid(run, patch, scenario):
    patch(grid, STRETCH_S=0.2, TIMES=1000)  # with a ratio to those on time, some must be
    printed = {
        "hop": rows(["16 50", "16 99", "128 50", "128 99"], "# # #"),
        "scale": rows([2, 1], f"# # # # #, from {RANGE}"),
        "losses": rows(["kill -9", "SIGSTOP"], "# # # # # #"),
        "revocation": "20 # #",
    }
    run(grid, "--rounds", 1, scenario, prints=printed[scenario])


PREDICTIONS = rows(["1 stream at 128 tokens:", "1 stream at 8000 tokens:"], "# ms; a prediction *: #× on # threads*")


def test_hybrids(run, patch, llama_server):
    model_type, sizes = TEXT["qwen3_5_moe"]
    own = {name: size for name, size in sizes.items() if name not in hybrids._COMMON}
    patch(hybrids, SHAPES={"experts": own | {"model_type": model_type, "max_position_embeddings": 8192}})
    patch(hybrids, SCENARIOS={name: SHORT_WORK[name] for name in hybrids.SCENARIOS})
    patch(hybrids, convert=lambda folders, _: (folders[0] / "model.gguf").touch())
    printed = rows([f"Qwen3.5-experts {name}" for name in hybrids.SCENARIOS], f"# # #× {RANGE}") + "# # # # # # ? #\n"
    run(hybrids, "--rounds", 1, "--seconds", 1, prints=printed + PREDICTIONS)


@each_scenario(large_grid)
def test_large_grid(run, patch, scenario):
    patch(large_grid, STRETCH_S=0.3, SETTLE_S=0.1)
    printed = {
        "growth": "members * \n 2 # # # # # \n 3 # # # # #",
        "region": """
            --costs # # # # # # # #
            # # # # #
            NATS would deliver # heartbeats a second
            12 regions of # nodes and 100 requests a second; one fails at 0.5 s
            from_s *
            # #*""",
    }
    run(large_grid, scenario, "--rate", 1200, "--members", 2, 3, prints=printed[scenario])


def test_large_model(run, patch):
    patch(large_model, LLAMAS={"8B": LLAMAS["8B"] | CONFIG | {"max_position_embeddings": 8192}}, BUFFER_BYTES=2**20)
    printed = """
        compiled and packed in # s, in # GB
        peak resident memory: # GB, # times the packed size
        decode, 1 stream: # tokens a second, which reads # GB/s
        share of it: #%, from #% to #%
    """
    run(large_model, "--rounds", 1, "--kv-heads", 1, prints=printed + PREDICTIONS)


def test_latency(run, llama_server):
    printed = rows(["chat 8", "chat 16", "chat 32", "chat 128"], "# # # #")
    printed += rows(["a request, less the device's time", "of that, inside the server"], "# #")
    run(latency, "--requests", 10, servers.SMALL, prints=printed + rows(["between two steps", "a step itself"], "#"))


def test_perception(run, patch, request, tmp_path):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    made = {"DETR": make_family(tmp_path / "detr", "detr"), "RESNET": make_family(tmp_path / "resnet", "resnet")}
    made["SAM"] = make_segmenter(tmp_path / "sam")
    patch(perception, **{name: str(folder) for name, folder in made.items()}, SAM_SIZE=(128, 128))
    rivals = perception.BARE, "PyTorch", "Substrate"
    labels = [f"{model} {rival}" for model in ("DETR", "SAM 2.1") for rival in rivals]
    printed = rows([*labels, *(f"ResNet-50 {rival}" for rival in rivals[::2])], f"# # {RANGE}")
    run(perception, "--rounds", 1, "--seconds", 1, prints=f"{printed} {floor.RATE} # # ? ? #")


def test_realtime(run, patch, whisper):
    patch(realtime, RECORDINGS=CARDS[:1], MOST_SPEAKERS=1)
    arguments = "--model", whisper, "--budget-ms", 20_000, "--seconds", 4
    run(realtime, *arguments, prints="001 # # # \n 20000 # # # # of # #")


@each_scenario(robots)
def test_robots(run, patch, policy, tmp_path, scenario):
    def recorded_answers(folder, *_):
        return {**np.load(folder / "answers.npz"), "times_s": [1.0]}

    patch(robots, saved_by_lerobot=partial(make_recorded, tmp_path), lerobots_answers=recorded_answers)
    patch(robots, make_smolvla=partial(shutil.copytree, policy, dirs_exist_ok=True), UP_S=0.5, DOWN_S=0.2, RESTART_S=3)
    outages = "# ticks, # served, # late \n served while up: #% \n fallbacks in the traces: *"
    printed = {
        "speed": """
            smolvla, LeRobot float32: median_ms #, error_% #, time_ratio #
            smolvla, Substrate int8: median_ms #, error_% #, guided_error_% #, jump_% #, guidance_time_% #, *""",
        "chat": "alone_ms * \n # # 40 # ? ?*",
        "tiny": outages,
        "smolvla": outages,
    }
    run(robots, "--rounds", 1, scenario, prints=printed[scenario])


def test_scaling(run):
    labels = "tokens of a prompt", "texts to embed", "seconds of speech", "streams at once", "traces: a request"
    run(scaling, "--quick", prints=rows(labels, "# ×# # → #*"))


@each_scenario(serving)
def test_serving(run, patch, request, scenario):
    patch(serving, ADAPTERS=2, FRESH_VERSIONS=1, ROW_S=0.3, OFFER_S=0.3, PAUSE_S=0.05)
    if scenario == "upstream":
        request.getfixturevalue("llama_server")
    mixes = rows(["16 adapters", "one adapter", "the base"], "# # # #")
    sides = [f"{load} {server}" for load in (0.5, 2, 5) for server in ("llama-server", "behind Substrate")]
    printed = {
        "adapters": f"an adapter is added in # s, and takes # MB \n {mixes}",
        "swaps": rows(["before", "during", "after"], "# # # ? ?") + "seconds for a swap: fresh #, cached #",
        "upstream": rows(sides, "# # # # # ? #") + "a request alone takes # ms longer through Substrate",
    }
    run(serving, "--rounds", 1, scenario, prints=printed[scenario])


def test_speaking(run, voice):
    printed = rows([5, 15, 21], "# # (#%) # (#%)") + rows(["#", None], "# of # # # # #")
    run(speaking, voice, "--rounds", 1, "--seconds", 0.2, prints=printed)


def test_speculation(run, tmp_path):
    labels = [f"chat {source} {work}" for source in ("its own text", "draft") for work in speculation.WORK]
    arguments = servers.SMALL, "--draft", make_chat(tmp_path / "draft", seed=1), "--rounds", 1
    run(speculation, *arguments, prints=rows(labels, f"# # #× {RANGE}"))


def test_structured(run):
    run(structured, "--rounds", 1, prints=rows([1, 20], f"# of 20 # # #× {RANGE}"))


@each_scenario(tenants)
def test_tenants(run, patch, scenario):
    patch(tenants, LEAD_S=0.1, DRAIN_S=0.1, KEYS=20, TENANTS=10, TRACES=2000)
    printed = {
        "flood": rows(["no flood", "short", "long", "none", "all three"], "# # # # # ? #"),
        "scale": f"a request: # ms with one key, # ms with 20 keys and 2000 traces \n ratio #, from {RANGE} \n"
        + rows([path.replace("?", "*") for path in tenants.READS], "#"),
    }
    run(tenants, "--seconds", 0.3, scenario, prints=printed[scenario])


def test_text_models(run, patch, tmp_path):
    classifier = make_word_bert(tmp_path / "classifier", "BertForSequenceClassification", num_labels=3)
    kinds = {"embed": (servers.MODELS["embed"], "AutoModel")}
    patch(text_models, MODELS=kinds | {"classify": (classifier, "AutoModelForSequenceClassification")})
    labels = [f"{name} {texts}" for name in text_models.MODELS for texts in ("1 of 16", "1 of 128", "8 of 64")]
    printed = rows(labels, f"tokens # Substrate # # {RANGE}") + rows(text_models.MODELS, "# # #")
    run(text_models, "--rounds", 1, prints=printed)


def test_trace_store(run, patch):
    patch(trace_store, set_aside_what_is_loaded=lambda: None)  # which would change this process's allocator for good
    stages = rows(["record, with metrics", "to disk", "from disk", "in ClickHouse"], "# µs of processor time a trace")
    reports = [f"a report over 40,000 by {by}:" for by in ("model", "tenant", "model and node", "hour")]
    printed = f"{stages} the whole path, all stages at once: # traces a second \n" + rows(reports, "# s, and # s of *")
    run(trace_store, "--traces", 30_000, "--stored", 40_000, prints=printed)


def test_vision(run, patch, vit, tmp_path):
    """The tiny ViT is ResNet too, which saves a conversion."""
    patch(vision, VIT=str(vit), RESNET=str(vit), DETR=str(make_detector(tmp_path)))
    printed = rows([vision.BARE, "Substrate's program"], f"# # {RANGE}")
    printed += rows([vision.BARE, "served, a 256 × 256 array", "served, a 640 × 480 JPEG"], f"# # {RANGE} #")
    run(vision, "--rounds", 1, "--seconds", 0.3, "--image-size", 64, prints=printed + rows([0, 1], "# # # # # # #"))
