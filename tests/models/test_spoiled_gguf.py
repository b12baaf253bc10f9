"""Whatever a well-formed GGUF file's keys, shapes and vocabulary are, it is read or else refused in our own words."""

import itertools
import struct

import pytest

from substrate.core.errors import SetupError
from substrate.core.tokenizing import TokenizeRequest
from substrate.models.architectures import build_network
from substrate.models.sources import open_checkpoint
from substrate.registry.defaults import sampling_of
from substrate.tasks.generate.prompts import PromptReader
from tests.support.raw_gguf import raw_gguf
from tests.support.spoiling import or_refused, quick_and_long, spoiled

SIZES = {"block_count": 2, "context_length": 64, "embedding_length": 8, "feed_forward_length": 8}
SIZES |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 4}
EXPERTS = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 4}
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 16, "yarn_beta_fast": 8.0}
# For each, its keys beyond those sizes, and the tensors that have ways of their own.
ARCHITECTURES = {
    "llama": (
        {f"rope.scaling.{key}": value for key, value in YARN.items()} | {"rope.dimension_count": 4, "pooling_type": 0},
        {"blk.0.attn_q.weight": [8, 8], "blk.0.attn_q.scale": [1], "blk.0.attn_k.bias": [4]},
    ),
    "phi3": (
        {"rope.scaling.original_context_length": 16, "rope.scaling.attn_factor": 1.2, "attention.sliding_window": 9},
        {"rope_factors_long.weight": [2], "rope_factors_short.weight": [2]},
    ),
    "gemma3": ({"attention.sliding_window": 9, "attention.sliding_window_pattern": 2}, {"output_norm.weight": [8]}),
    "gemma4": (
        EXPERTS
        | {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False]}
        | {"attention.key_length_swa": 4, "attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 4},
        {"rope_freqs.weight": [2], "blk.0.ffn_gate_up_exps.weight": [2, 8, 8], "blk.1.attn_k.weight": [4, 8]},
    ),
    "gpt-oss": (
        EXPERTS | {"attention.sliding_window": 9},
        {"blk.0.ffn_up_exps.weight": [2, 4, 8], "blk.0.ffn_up_exps.bias": [2, 4], "blk.0.attn_sinks.weight": [2]},
    ),
    "qwen35moe": (
        EXPERTS
        | {"expert_shared_feed_forward_length": 4, "nextn_predict_layers": 0, "full_attention_interval": 2}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 4, "ssm.group_count": 1, "ssm.time_step_rank": 2}
        | {"ssm.inner_size": 8, "attention.key_length": 64},
        {"blk.0.attn_qkv_gate.weight": [24, 8], "blk.0.ssm_conv1d.weight": [16, 4], "blk.0.ssm_out.weight": [8, 8]}
        | {"blk.0.ssm_beta_alpha.weight": [4, 8], "blk.0.ssm_a": [2], "blk.0.ffn_gate_inp_shexp.weight": [8]},
    ),
    "bert": ({"pooling_type": 1}, {"token_types.weight": [2, 8], "cls.weight": [8, 8], "cls.output.weight": [8]}),
}

TOKENS = {"tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<x>"], "token_type": [2, 3, 3, 1, 1, 1, 1, 4]}
TOKENS |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
SCORES = {"scores": [-float(token) for token in range(8)], "add_space_prefix": True}
# A trie of 256 units that maps nothing, and then its replacements.
CHARSMAP = list(struct.pack("<I", 1024) + bytes(1024) + b"a\0")
VOCABULARIES = {
    "gpt2": {"pre": "llama3", "merges": ["a b"]},
    "llama": SCORES,
    "gemma4": {"merges": ["a b"]},
    "bert": {"tokens": ["[UNK]", "[CLS]", "[SEP]", "▁a", "b", "▁ab", "▁b", "[X]"], "cls_token_id": 1},
    "t5": SCORES | {"precompiled_charsmap": CHARSMAP, "remove_extra_whitespaces": True},
}


def under(prefix, keys):
    return {f"{prefix}.{key}": value for key, value in keys.items()} if isinstance(keys, dict) else {}


@pytest.fixture
def opened(tmp_path):
    """Each file has a name of its own, since its translation is cached."""
    numbers = itertools.count()

    def opened(architecture="llama", keys=SIZES, shapes=None, vocabulary=TOKENS | {"model": "llama"}, others=None):
        metadata = {"general.architecture": architecture} | under(architecture, keys)
        metadata |= under("tokenizer.ggml", vocabulary) | (others if isinstance(others, dict) else {})
        shapes = {"token_embd.weight": [8, 8]} | (shapes if isinstance(shapes, dict) else {})
        (path := tmp_path / f"{next(numbers)}.gguf").write_bytes(raw_gguf(metadata, shapes, most_weights=4096))
        return open_checkpoint(str(path))

    return opened


def read_model(checkpoint):
    build_network(checkpoint)
    for tensor in checkpoint.stored_tensors(checkpoint.parts).values():
        assert tensor.read(...).shape == tensor.shape


def read_texts(checkpoint):
    sampling_of(checkpoint)
    reader = PromptReader(checkpoint)
    tokens = reader.tokenize(TokenizeRequest("m", "ab a<x> \0é漢🙂", framed=True, with_pieces=True)).tokens
    assert all(token < 8 for token in tokens)
    reader.vocabulary.tokenizer.decode(tokens)


def spoil(read, good, share, words=(), items=1):
    read(good)
    for document in spoiled(good, share, words, items):
        with or_refused(document, SetupError):
            read(document)


@quick_and_long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_its_keys_and_shapes(share, opened, architecture):
    keys, shapes = ARCHITECTURES[architecture]
    words = [[True], [1, 2], [2, 2, 2, 2], "longrope", "linear"]
    spoil(lambda keys: read_model(opened(architecture, keys, shapes)), SIZES | keys, share / 2, words)
    spoil(lambda shapes: read_model(opened(architecture, SIZES | keys, shapes)), shapes, share, words, None)


@quick_and_long
@pytest.mark.parametrize("model", VOCABULARIES)
def test_its_vocabulary(share, opened, model):
    good = TOKENS | VOCABULARIES[model] | {"model": model}
    spoil(lambda keys: read_texts(opened(vocabulary=keys)), good, share / 2, [*VOCABULARIES, 5, 255, "a", "<s>"], 4)


@quick_and_long
def test_its_other_keys(share, opened):
    good = {"general.alignment": 32, "general.type": "model", "general.sampling.temp": 0.5, "split.count": 1}
    good |= {"split.no": 0, "tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    spoil(lambda others: read_texts(opened(others=others)), good, share, ["{{"])


@pytest.mark.parametrize("count", [-(2**63), -1, 2])
def test_the_layers_of_a_draft_head_must_be_some_of_its_layers(opened, count):
    with pytest.raises(SetupError, match="nextn_predict_layers"):
        opened("qwen35", SIZES | {"nextn_predict_layers": count})
