"""Whatever a checkpoint's files hold, it is read or else refused in our own words."""

import importlib
import json
import re
import shutil
import struct

import huggingface_hub
import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

from substrate.compiler.emit import emit
from substrate.compiler.plan import plan_program
from substrate.core.errors import SetupError
from substrate.core.progress import silent
from substrate.graph.ops import Linear, in_order
from substrate.models.architectures import build_network
from substrate.models.checkpoint import INDEX, Checkpoint
from substrate.models.lora import Lora
from substrate.models.rope import Rope
from substrate.models.tensors import Tensors
from tests.support.adapters import make_adapter
from tests.support.architectures import SETTINGS, SIZES
from tests.support.checkpoints import make_checkpoint
from tests.support.spoiling import or_refused, quick_and_long, spoiled, spoiled_bytes

SCALINGS = ["default", "dynamic", "linear", "llama3", "yarn", "longrope", "su"]
ROPE = msgspec.to_builtins(Rope(factor=4.0, original_max_position_embeddings=64, rope_theta=500.0))


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A spoiled config may name another checkpoint."""

    def unreachable(*_, **__):
        raise ConnectionError("the tests have no hub")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)


def with_defaults(config):
    """So that the keys which a config may leave out get spoiled too."""
    architecture = importlib.import_module(f"substrate.models.architectures.{config.get('model_type', 'smolvla')}")
    whole = json.loads(msgspec.json.encode(msgspec.convert(config, architecture.Config)))
    return whole | {key: config[key] for key in ("model_type", "type") if key in config}


def plan_all(folder):
    """As far as a model gets before its weights are read."""
    for graph in build_network(Checkpoint.open(str(folder))).graphs:
        source = emit(plan_program(graph, 8), "portable")
        constants = np.array(re.findall(r"(\d\.\d{9}e[-+]\d+|inf|nan)f\b", source), float)
        assert (constants <= np.finfo(np.float32).max).all()
        assert all(int(size) <= 512 for size in re.findall(r"\(Layer\)\{at\[\d+\], \d+, (\d+),", source))


def spoil_files(share, folder, documents, read, words=()):
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    read(folder)

    for name, good in documents.items():
        for document in [*spoiled(good, share, words), good]:
            (folder / name).write_text(json.dumps(document))
            with or_refused((name, document), SetupError):
                read(folder)


def documents_of(folder, *names):
    found = {name: json.loads((folder / name).read_text()) for name in names}
    return {
        name: with_defaults(each) if re.match(r"(backbone/)?config.json", name) else each
        for name, each in found.items()
    }


@quick_and_long
@pytest.mark.parametrize("model_type", ["llama", *SETTINGS])
def test_a_language_models_config(share, tmp_path, model_type):
    config = SIZES | SETTINGS.get(model_type, {"rope_scaling": ROPE})
    config = with_defaults(({"text_config": config} if model_type == "gemma3" else config) | {"model_type": model_type})
    spoil_files(share, tmp_path, {"config.json": config}, plan_all, [*SCALINGS, ROPE, "sliding_attention"])


@quick_and_long
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("bert", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]),
        ("whisper", []),
        ("idefics", ["preprocessor_config.json"]),
        ("policy", ["backbone/config.json"]),
    ],
)
def test_the_configs_of_a_model_with_an_encoder(share, request, tmp_path, name, files):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "model")
    documents = documents_of(folder, "config.json", *files)
    if name == "bert":
        documents["config_sentence_transformers.json"] = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
        documents["tokenizer_config.json"] = {"model_max_length": 1e30}
    spoil_files(share, folder, documents, plan_all, ["query", "models.Pooling", "BertForSequenceClassification"])


@pytest.fixture
def small(tmp_path):
    sizes = {"hidden_size": 6, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 4}
    return make_checkpoint(tmp_path / "small", **sizes)


def read_weights(folder):
    checkpoint = Checkpoint.open(str(folder))
    tensors = Tensors(checkpoint, weights := build_network(checkpoint).weights)
    read = {weight: tensors.read(weight) for weight in weights}
    assert all(values.shape == weight.shape and np.isfinite(values).all() for weight, values in read.items())
    return {weight.name: values for weight, values in read.items()}


def spoiled_safetensors(content, share):
    end = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:end])
    first = next(iter(header))
    for entry in spoiled(header[first], 5 * share, ["F16", "I32", "F8_E4M3", "F4"]):
        yield struct.pack("<Q", len(text := json.dumps(header | {first: entry}).encode())) + text + content[end:]
    yield from spoiled_bytes(content, 1000 * share, end)
    yield from spoiled_bytes(content, 300 * share)


@quick_and_long
def test_a_safetensors_file(share, small):
    path = small / "model.safetensors"
    for content in spoiled_safetensors(path.read_bytes(), share):
        path.write_bytes(content)
        with or_refused(content, SetupError):
            for name, values in read_weights(small).items():
                np.testing.assert_array_equal(values, load_file(path)[name])


@quick_and_long
def test_an_index_of_shards(share, small):
    expected = read_weights(small)
    (small / "model.safetensors").rename(small / "1.safetensors")

    def read(folder):
        np.testing.assert_equal(read_weights(folder), expected)

    index = {"metadata": {}, "weight_map": dict.fromkeys(list(expected)[:2], "1.safetensors")}
    spoil_files(5 * share, small, {INDEX: index}, read, ["config.json", "../small/1.safetensors", "2.safetensors"])


def read_adapter(folder, base):
    graph = build_network(Checkpoint.open(str(base))).graph
    layers = [x.op.matrix for x in in_order(graph.outputs) if isinstance(x.op, Linear)]
    lora = Lora(Checkpoint.open(str(folder)), layers, silent)
    for layer in lora.modules:
        a, b = lora.read(layer)
        assert (b @ a).shape == layer.shape and np.isfinite(np.square(b @ a)).all()


@quick_and_long
def test_an_adapters_config(share, small, tmp_path):
    more = {"use_rslora": False, "bias": "none", "init_lora_weights": True, "modules_to_save": None}
    folder = make_adapter(
        tmp_path / "adapter", small, rank_pattern={"q_proj": 4}, alpha_pattern={r"up_\w+": 2.0}, **more
    )
    patterns = ["(", "(?i)Q_PROJ", "[[a]", "q{99999999999999999999}", "(" * 3000 + ")" * 3000, r"\1", "(?<=a+)"]
    documents = documents_of(folder, "adapter_config.json")
    spoil_files(share, folder, documents, lambda folder: read_adapter(folder, small), [{each: 4} for each in patterns])


@quick_and_long
def test_an_adapters_weights(share, small, tmp_path):
    path = make_adapter(tmp_path / "adapter", small) / "adapter_model.safetensors"
    for content in spoiled_safetensors(path.read_bytes(), share):
        path.write_bytes(content)
        with or_refused(content, SetupError):
            read_adapter(path.parent, small)
