"""GGUF files, against the checkpoints that llama.cpp's converter made them from."""

import itertools
import json
import struct

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from substrate.core.errors import SetupError
from substrate.graph.evaluate import Given
from substrate.models.gguf.header import read_header
from substrate.models.gguf.vocabulary import Vocabulary as Described
from substrate.models.sources import open_checkpoint
from substrate.registry.blueprints.sources import Source
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.tokenizer import open_tokenizer
from tests.support.architectures import FULL, GEMMA, SLIDING, save_model, their_logits, their_model
from tests.support.checkpoints import make_checkpoint
from tests.support.damage import overwritten
from tests.support.gguf_files import convert, write_gguf
from tests.support.programs import random_tokens, reference, reference_logits, relative_error, tensors_of
from tests.support.released_tokenizers import llama_cpp_files

Type = gguf.GGMLQuantizationType
BETWEEN = "\n__ggml_vocab_test__\n"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0}
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
# What a file has no key for is as in the released models.
AS_RELEASED = {"query_pre_attn_scalar": GEMMA["head_dim"], "num_hidden_layers": 7}
AS_RELEASED |= {"layer_types": [SLIDING] * 5 + [FULL, SLIDING]}
CONVERTED = {
    "llama": {"rope_parameters": LLAMA3 | SHORT, "attention_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {"rope_parameters": YARN | SHORT},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": []},
    "phi3": {},
    "gemma3_text": AS_RELEASED,
    "gemma3": AS_RELEASED,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, bert, reranker):
    folders = {name: save_model(tmp_path_factory.mktemp(name), name, **own) for name, own in CONVERTED.items()}
    for name, original in {"bert": bert, "reranker": reranker}.items():
        folders[name] = tmp_path_factory.mktemp(name)
        for path in original.iterdir():
            (folders[name] / path.name).symlink_to(path)
    convert(folders.values())
    return folders


def read(path):
    blueprint = Source(str(path)).read()
    blueprint.read_task()
    tensors = tensors_of(blueprint)
    return {weight: tensors.read(weight) for weight in blueprint.network.weights}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_decoder_gives_the_logits_of_transformers(converted, name):
    folder, tokens = converted[name], [token % 256 for token in random_tokens(170)]
    logits = reference_logits(folder / "model.gguf", tokens)
    assert relative_error(logits, their_logits(their_model(folder), tokens)[:, : logits.shape[1]]) < 1e-4


def test_a_converted_encoder_embeds_as_its_checkpoint_does(converted):
    sources = converted["bert"], converted["bert"] / "model.gguf"
    np.testing.assert_allclose(*(reference(source, Given(random_tokens(20))) for source in sources), atol=1e-6)
    with pytest.raises(SetupError, match="half of its reranker's head was left out"):
        read(converted["reranker"] / "model.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gemma-4",
        "phi-3",
        "bert-bge",
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("llama-spm", "gpt-2", "mpt", "starcoder", "refact", "command-r", "deepseek-coder")
        ),
    ],
)
def test_a_released_vocabulary_gives_llama_cpps_test_vectors(tmp_path, name):
    path = llama_cpp_files() / f"ggml-vocab-{name}.gguf"
    (tmp_path / "tokenizer.json").write_text(json.dumps(Described(read_header([path]).metadata).description()))
    tokenizer = open_tokenizer(open_checkpoint(str(tmp_path)), tags_are_structure=True)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    assert name == "bert-bge" or tokenizer.decode_batch(expected) == texts


def test_the_ends_the_template_and_the_sampling_come_from_the_file(tiny, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tiny, keys={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    ours, theirs = Vocabulary(open_checkpoint(str(path))), Vocabulary(open_checkpoint(str(tiny)))
    assert (ours.ends, ours.special_tokens) == (theirs.ends, theirs.special_tokens) and ours.spells_like(theirs)
    assert ours.encode("é<eot>", framed=True) == theirs.encode("é<eot>", framed=True)
    assert Source(str(path)).read().sampling == {"temperature": 0.6, "top_k": 20}


def test_a_template_for_tools_comes_from_the_file(tiny, tmp_path):
    keys = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    path = write_gguf(tmp_path / "m.gguf", tiny, keys=keys)
    templates = open_checkpoint(str(path)).read_json("tokenizer_config.json")["chat_template"]
    assert {each["name"]: each["template"] for each in templates} == {"default": "plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|user|>", "<|end|>"], [1]),
        (["<|start|>", "<|end|>", "<|return|>", "<|call|>"], [2, 3]),
        (["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"], [1, 2]),
    ],
    ids=["phi3", "harmony", "gemma4"],
)
def test_an_answer_ends_at_its_turns_end_or_a_call_but_not_after_thinking(tokens, ends):
    keys = {"model": "gpt2", "tokens": tokens, "token_type": [3] * len(tokens)}
    assert Described({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).ends == ends


@pytest.mark.parametrize("kind", [x for x in Type if hasattr(gguf.quants, x.name)], ids=lambda kind: kind.name)
def test_every_type_that_the_package_decodes_is_read_by_rows(tmp_path, kind):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, intermediate_size=256)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 60, (96, 256 // block * size), np.uint8)  # so no scale is huge
    path = write_gguf(tmp_path / "m.gguf", folder, edit=lambda x: x.update({"blk.0.ffn_down.weight": (blocks, kind)}))
    stored = (checkpoint := open_checkpoint(str(path))).stored_tensors(checkpoint.parts)
    rows = stored["model.layers.0.mlp.down_proj.weight"].read(slice(7, 40))
    np.testing.assert_array_equal(rows, gguf.quants.dequantize(blocks, kind)[7:40], strict=True)


def test_a_tensors_own_scale_is_applied_and_any_rows_of_a_head_are_found(tiny, tmp_path):
    scale = {"blk.1.attn_q.scale": (np.array([0.5], "f"), Type.F32)}
    path = write_gguf(tmp_path / "m.gguf", tiny, "F32", edit=lambda tensors: tensors.update(scale))
    checkpoints = open_checkpoint(str(path)), open_checkpoint(str(tiny))
    ours, theirs = (
        x.stored_tensors(x.weight_files(None))["model.layers.1.self_attn.q_proj.weight"] for x in checkpoints
    )
    np.testing.assert_array_equal(ours.read(slice(13, 50)), theirs.read(slice(13, 50)) / 2)


@pytest.mark.parametrize(("kind", "weights"), [("TQ2_0", "int4"), ("MXFP4", "int5"), ("Q5_1", "int6"), ("F16", "int8")])
def test_the_default_format_has_one_bit_more_than_most_of_the_layers(tmp_path, kind, weights):
    def widen_one(tensors):
        tensors["blk.0.attn_v.weight"] = gguf.quants.quantize(np.ones((64, 256), "f"), Type.Q8_0), Type.Q8_0

    folder = make_checkpoint(tmp_path, hidden_size=256, intermediate_size=256, num_attention_heads=4)
    path = str(write_gguf(tmp_path / "m.gguf", folder, kind, edit=widen_one))
    assert (Source(path).read().weights, Source(path, "bf16").read().weights) == (weights, "bf16")


def test_a_split_file_is_read_from_any_part_and_a_missing_or_foreign_part_is_named(tiny, tmp_path):
    whole = read(write_gguf(tmp_path / "whole.gguf", tiny))
    write_gguf(tmp_path / "m.gguf", tiny, per_part=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    np.testing.assert_equal(read(second), whole)
    third.rename(tmp_path / "third.gguf")
    with pytest.raises(SetupError, match=r"its part m-00003-of-00003\.gguf is missing"):
        read(first)
    with pytest.raises(SetupError, match=r"third\.gguf is a part of a file in 3"):
        read(tmp_path / "third.gguf")
    third.write_bytes(second.read_bytes())
    with pytest.raises(SetupError, match=r"m-00003-of-00003\.gguf is a part of a file in 3, and its name disagrees"):
        read(first)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported in GGUF; .* as an upstream"),
        ({"general.architecture": "clip"}, {}, "only a model's image encoder"),
        ({"general.type": "adapter"}, {}, "add the PEFT folder"),
        ({"prism.hadamard.version": 1}, {}, "its weights are rotated"),
        ({"tokenizer.ggml.pre": "chameleon"}, {}, "its pre-tokenizer 'chameleon' is unknown"),
        ({"tokenizer.ggml.pre": None}, {}, "it names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "its tokenizer 'rwkv' is not supported"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "differ in number"),
        ({"llama.block_count": None}, {}, "missing required field `block_count`"),
        ({"llama.block_count": 3}, {}, r"model.layers.2.* is missing"),
        ({"llama.expert_count": 8}, {}, "llama with experts is not supported"),
        ({"llama.pooling_type": 3}, {}, "it embeds or ranks texts"),
        ({"llama.pooling_type": 4}, {}, "it is a reranker"),
        ({}, {"blk.0.ssm_a.weight": (np.ones(4, "f"), Type.F32)}, "it holds blk.0.ssm_a.weight, which is no part"),
        ({}, {"output_norm.weight": (np.ones(96, "i"), Type.I32)}, "output_norm.weight in the type I32"),
        ({}, {"output_norm.weight": (np.full(96, np.nan, "f"), Type.F32)}, "model.norm.weight is damaged"),
        ({}, {"blk.0.attn_q_norm.weight": (np.ones(32, "f"), Type.F32)}, "q_norm.weight, which .* would pass over"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(tiny, tmp_path, keys, tensors, message):
    with pytest.raises(SetupError, match=message) as raised:
        read(write_gguf(tmp_path / "m.gguf", tiny, keys=keys, edit=lambda own: own.update(tensors)))
    assert raised.value.message.startswith(f"{tmp_path}/m.gguf: ") and "\n" not in raised.value.message


@pytest.mark.parametrize("pooling", [0, 3])
def test_an_embedders_text_ends_in_the_token_that_is_pooled(tiny, tmp_path, pooling):
    keys = {"llama.pooling_type": pooling, "tokenizer.ggml.add_eos_token": True}
    metadata = read_header([write_gguf(tmp_path / "m.gguf", tiny, keys=keys)]).metadata
    (tmp_path / "tokenizer.json").write_text(json.dumps(Described(metadata).description()))
    last = open_tokenizer(open_checkpoint(str(tmp_path))).encode("ab").ids[-1]
    assert last == (metadata["tokenizer.ggml.eos_token_id"] if pooling else ord("b"))


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not begin with GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (header(2**60, 0), "counts 1,152,921,504,606,846,976 tensors"),
        (header(0, 1, struct.pack("<Q", 2**62)), "would pass the limit of 256 MiB"),
        (header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 2**40)), "values, and the limit is"),
        (header(0, 1, KEY + struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (header(1, 0, KEY + struct.pack("<IQIQ", 1, 32, 99, 0)), "has k in the type 99"),
        (header(1, 0, KEY + struct.pack("<IQQIQ", 2, 2**63, 2**63, 0, 0)), "is cut short"),
    ],
    ids=itertools.count(),
)
def test_a_headers_sizes_are_bounded_before_anything_is_allocated(tmp_path, content, message):
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.data())
def test_a_cut_file_is_refused_and_a_damaged_header_never_crashes(tiny, tmp_path, data):
    if not (original := tmp_path / "original.gguf").exists():
        write_gguf(original, tiny)
    whole, start = original.read_bytes(), min(x.start for x in read_header([original]).tensors.values())
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
    if data.draw(st.integers(0, 4)):
        path.write_bytes(data.draw(overwritten(whole[:start])) + whole[start:])
        try:
            read(path)
        except SetupError as error:
            assert error.message.startswith(str(path))
    else:
        path.write_bytes(whole[: data.draw(st.integers(4, len(whole) - 33))])
        with pytest.raises(SetupError, match="is cut short"):
            read(path)
