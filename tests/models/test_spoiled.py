"""Whatever a checkpoint's files hold, it is read or else refused in our own words."""

import asyncio
import contextlib
import importlib
import json
import math
import re
import shutil
import struct
from unittest import mock

import huggingface_hub
import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

from substrate.compiler.emit import emit
from substrate.compiler.plan import plan_program
from substrate.core.acting import ActRequest
from substrate.core.errors import RequestError, SetupError
from substrate.core.progress import silent
from substrate.core.requests import Image
from substrate.graph.ops import Linear, in_order
from substrate.models.architectures import build_network
from substrate.models.checkpoint import INDEX, Checkpoint
from substrate.models.lora import Lora
from substrate.models.processors import MAX_SIDE, read_processor
from substrate.models.rope import Rope
from substrate.models.tensors import Tensors
from substrate.models.voices import read_config
from substrate.registry.blueprints.sources import Source
from substrate.tasks.act.flows import flow_reader
from substrate.tasks.act.one_pass import ActReader
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import framing_of, pixel_values
from substrate.tasks.speak import phonemes
from substrate.tasks.speak.espeak import Clause
from substrate.tasks.vision_language.model import VisionPromptReader
from tests.support import families, text_encoders, vision_models
from tests.support.adapters import make_adapter
from tests.support.architectures import SETTINGS, SIZES
from tests.support.checkpoints import byte_tokenizer, make_checkpoint
from tests.support.encoders import BERT
from tests.support.media import saved, speckles
from tests.support.policies import DATA
from tests.support.spoiling import or_refused, quick_and_long, spoiled, spoiled_bytes
from tests.support.voices import make_voice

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
    architecture = importlib.import_module(
        f"substrate.models.architectures.{config.get('model_type') or config['type']}"
    )
    whole = json.loads(msgspec.json.encode(msgspec.convert(config, architecture.Config)))
    return whole | {key: config[key] for key in ("model_type", "type") if key in config}


def plan_all(folder):
    """As far as a model gets before its weights are read."""
    for graph in build_network(Checkpoint.open(str(folder))).graphs:
        source = emit(plan_program(graph, 8), "portable")
        constants = np.array(re.findall(r"(\d\.\d{9}e[-+]\d+|inf|nan)f\b", source), float)
        assert (constants <= np.finfo(np.float32).max).all()
        assert all(int(size) <= 512 for size in re.findall(r"\(Layer\)\{at\[\d+\], \d+, (\d+),", source))


def spoil_files(share, folder, documents, read, words=(), items=1):
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    read(folder)

    for name, good in documents.items():
        for document in [*spoiled(good, share, words, items), good]:
            (folder / name).write_text(json.dumps(document))
            with or_refused((name, document), SetupError):
                read(folder)


def write_safetensors(path, tensors):
    """Of each one's type and shape, and then its bytes unless they are zeros."""
    header, content = {}, bytearray()
    for name, (dtype, shape, *given) in tensors.items():
        start = len(content)
        content += given[0] if given else bytes(math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(content)]}
    path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + content)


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


@quick_and_long
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe", "gemma4_small", "gpt_oss"])
def test_the_config_of_a_hybrid_or_a_model_with_experts(share, tmp_path, family):
    model_type, config = families.TEXT[family]
    words = [*SCALINGS, "proportional", ROPE, "sliding_attention", "linear_attention", {"1": {"head_dim": 3}}]
    spoil_files(
        share / 2, tmp_path, {"config.json": with_defaults(config | {"model_type": model_type})}, plan_all, words
    )


LEVELS = {"resample": 2, "rescale_factor": 0.5, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIGHTS = {
    "qwen3_vl": {"size": {"shortest_edge": 4096, "longest_edge": 99_999}, "min_pixels": None, "max_pixels": None},
    "gemma3": {"do_pan_and_scan": None, "do_normalize": True},
    "gemma4": {"max_soft_tokens": 70, "do_normalize": False},
}


@quick_and_long
@pytest.mark.parametrize("family", SIGHTS)
def test_the_configs_of_a_model_that_sees(share, tmp_path, family):
    def read(folder):
        plan_all(folder)
        format = VisionPromptReader(Checkpoint.open(str(folder))).format
        for size in ((1, 1), (640, 480), (9000, 1)):
            ((rows, _),) = format.tiles(grid := format.grid(size, True))
            assert 0 < rows <= len(format.spell(grid)) < 2**20

    (tokenizer := byte_tokenizer()).add_special_tokens(["<boi>", "<img>", "<eoi>", "<pad>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = with_defaults(families.SEEING[family][1] | {"model_type": family})
    config["text_config"] = families.SEEING[family][1]["text_config"]  # whose other keys have had their turn
    documents = {"config.json": config, "preprocessor_config.json": LEVELS | SIGHTS[family]}
    spoil_files(share / 2, tmp_path, documents, read, [ROPE])


@quick_and_long
@pytest.mark.parametrize("family", ["Roberta", "DistilBert", "MPNet", "NomicBert", "ModernBert", "ViT"])
def test_a_classifiers_config(share, tmp_path, family):
    config = BERT | {"dim": 80, "n_layers": 1, "n_heads": 5, "image_size": 32} | text_encoders.FAMILIES.get(family, {})
    config["model_type"] = "nomic_bert" if family == "NomicBert" else family.lower()
    config["architectures"] = [f"{family}For{'Image' if family == 'ViT' else 'Sequence'}Classification"]
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32}')
    documents = {"config.json": with_defaults(config | {"id2label": {"0": "no", "1": "yes"}})}
    spoil_files(share / 2, tmp_path, documents, plan_all, [ROPE, "ForTokenClassification", "regression"])


PROCESSORS = {
    "DPT": vision_models.DPT | {"do_pad": True, "size_divisor": 8},
    "RTDetr": vision_models.RT_DETR | {"do_pad": True, "pad_size": {"height": 99, "width": 99}},
    "RfDetr": {"size": {"shortest_edge": 32, "longest_edge": 64}, "max_size": 64},
    "ConvNext": {"size": 32, "crop_pct": 0.875} | LEVELS | {"do_normalize": True},
    "CLIP": {"size": {"shortest_edge": 32}, "crop_size": [30, 30], "do_center_crop": True},
}


@quick_and_long
@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_processors_config(share, tmp_path, name):
    def read(folder):
        processor = read_processor(Checkpoint.open(str(folder)))
        for picture in pictures:
            with contextlib.suppress(RequestError):
                width, height = (framing := framing_of(picture, processor)).size
                values = asyncio.run(pixel_values(picture, processor, framing))
                assert values.shape == (3, height, width) and values.size and np.isfinite(values).all()

    pictures = [Picture(saved(speckles(*size)), "it", "image") for size in ((50, 40), (1, 200))]
    (tmp_path / "config.json").write_text("{}")
    documents = {"preprocessor_config.json": PROCESSORS[name] | {"image_processor_type": f"{name}ImageProcessor"}}
    sizes = [{"max_height": 9, "max_width": 1}, {"shortest_edge": 1}, [1, MAX_SIDE]]
    spoil_files(share, tmp_path, documents, read, [*sizes, *PROCESSORS])


@quick_and_long
def test_a_detectors_config(share, tmp_path):
    documents = documents_of(vision_models.make_detector(tmp_path), "preprocessor_config.json")
    backbone = {"backbone_config": {"patch_size": 4, "num_windows": 2}}
    documents["config.json"] = json.loads((tmp_path / "config.json").read_text()) | backbone
    words = ["detr", "vit", "ForDepthEstimation", "ForImageClassification"]
    spoil_files(share, tmp_path, documents, lambda folder: Source(str(folder), image_size=64).read(), words)


@quick_and_long
@pytest.mark.parametrize("case", ["act", "pi05-relative"])
def test_a_policys_config_and_processors(share, tmp_path, case):
    def read(folder):
        reader = (ActReader if case == "act" else flow_reader)(Checkpoint.open(str(folder)))
        cameras, state = dict.fromkeys(reader.cameras, picture), [0.5] * reader.state_size
        with contextlib.suppress(RequestError):
            reader.read(ActRequest("m", "Go", state, cameras, renamed=True))
            assert np.isfinite(reader.actions(np.zeros((1, reader.action_size), np.float32), state)).all()

    folder = shutil.copytree(DATA / "lerobot" / case, tmp_path / "policy")
    listed = json.loads((folder / "tensors.json").read_text())
    write_safetensors(folder / "model.safetensors", {name: (dtype, shape) for name, (dtype, *shape) in listed.items()})
    names = "config.json", "policy_preprocessor.json", "policy_postprocessor.json"
    documents = {name: json.loads((folder / name).read_text()) for name in names}
    shapes = (x["shape"] for x in documents["config.json"]["input_features"].values() if x["type"] == "VISUAL")
    picture = Image(saved(speckles(*next(shapes)[:0:-1])))
    spoil_files(share / 4, folder, documents, read, ["VISUAL", "STATE", "QUANTILES", "MIN_MAX"], items=None)


@quick_and_long
def test_a_voices_config(share, tmp_path, monkeypatch):
    def read(folder):
        phonemizer = phonemes.Phonemizer(read_config(folder / "voice.onnx.json"))
        for sentence in phonemizer.sentences("Hello"):
            assert 0 <= min(ids := phonemizer.ids(sentence)) <= max(ids) < 2**31

    monkeypatch.setattr(phonemes, "Espeak", lambda _: mock.Mock(clauses=lambda _: [Clause("heləʊ", ".", True)]))
    ids = {phoneme: [id] for id, phoneme in enumerate(["_", "^", "$", "h", "əʊ"])}
    more = {"phoneme_type": "espeak", "vowel_clusters": [["ə", "ʊ"]], "inference": {"length_scale": 1.0}}
    make_voice(tmp_path, ["a", "b"], phoneme_id_map=ids, default_speaker_id=1, **more)
    good = (path := tmp_path / "voice.onnx.json").read_bytes()
    spoil_files(2 * share, tmp_path, {path.name: json.loads(good)}, read)
    for content in spoiled_bytes(good, 1000 * share):
        path.write_bytes(content)
        with or_refused(content, SetupError):
            read(tmp_path)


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


WORDS = {"bits": 4, "group_size": 16, "desc_act": True, "checkpoint_format": None, "dynamic": {"a": {"bits": 8}}}
GROUP = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 16, "actorder": None}
SCALES = {"qzeros": ("I32", [2, 1]), "scales": ("F16", [2, 8])}
# Each has its settings, and the parts of a weight of 8 × 32.
QUANTISED = {
    "fp8": ({"weight_block_size": [4, 16]}, {"weight": ("F8_E4M3", [8, 32]), "weight_scale_inv": ("F32", [2, 2])}),
    "gptq": (WORDS, {"qweight": ("I32", [4, 8]), "g_idx": ("I32", [32])} | SCALES),
    "awq": (WORDS | {"dynamic": None, "zero_point": True}, {"qweight": ("I32", [32, 1])} | SCALES),
    "modelopt": (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4", "group_size": 16}}},
        {"weight": ("U8", [8, 16]), "weight_scale": ("F8_E4M3", [8, 2]), "weight_scale_2": ("F32", [])},
    ),
    "compressed-tensors": (
        {"format": "pack-quantized", "config_groups": {"a": {"targets": ["Linear"], "weights": GROUP}}},
        {"weight_shape": ("I64", [2], struct.pack("<2q", 8, 32)), "weight_packed": ("I32", [8, 4])}
        | {"weight_scale": ("BF16", [8, 2]), "weight_zero_point": ("I32", [1, 2]), "weight_g_idx": ("I32", [32])},
    ),
}


@quick_and_long
@pytest.mark.parametrize("method", QUANTISED)
def test_a_quantised_weight_and_its_settings(share, tmp_path, method):
    def read(folder):
        checkpoint = Checkpoint.open(str(folder))
        for tensor in checkpoint.stored_tensors([path]).values():
            assert tensor.read(...).shape == (tensor.shape or (1,))
        assert 1 <= (checkpoint.code_bits() or 16) <= 16

    settings, parts = QUANTISED[method]
    write_safetensors(path := tmp_path / "model.safetensors", {f"a.{name}": part for name, part in parts.items()})
    documents = {"config.json": {"quantization_config": settings | {"quant_method": method}}}
    spoil_files(2 * share, tmp_path, documents, read, [*QUANTISED, 4, 8, 32, "float", "channel", "tensor", "FP8_PB_WO"])
    assert Checkpoint.open(str(tmp_path)).stored_tensors([path])["a.weight"].shape == (8, 32)
    for content in spoiled_bytes(path.read_bytes(), 1000 * share):
        path.write_bytes(content)
        with or_refused(content, SetupError):
            read(tmp_path)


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
