"""The families that encode texts, and their heads, against transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from substrate.backends.contract import Span
from substrate.compiler.build import best_instruction_set
from substrate.core.errors import SetupError
from substrate.graph import ops
from substrate.graph.evaluate import Given
from substrate.models.architectures.mpnet import bucket_of
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.sources import Source
from substrate.tasks.tokenizer import open_tokenizer
from tests.support.hub import running_hub
from tests.support.programs import load_program, output_of, reference, relative_error
from tests.support.text_encoders import FAMILIES, add_dense, make_encoder, make_judge, their_output, through_dense

TOKENS = np.random.default_rng(0).integers(2, 256, 300).tolist()  # past two blocks of keys, and the farthest bucket
HEADS = "Model", "ForSequenceClassification", "ForTokenClassification"
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "head"), [(family, head) for family in FAMILIES for head in (HEADS[:1] if family == "Qwen3" else HEADS)]
)
def test_a_graph_gives_what_transformers_does(tmp_path, family, head):
    expected = their_output(make_encoder(tmp_path, family, head), TOKENS)
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS)), expected, atol=2e-4)
    assert Source(str(tmp_path)).read().kind == ("embed" if head == "Model" else "classify")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_ranks_by_two_logits(tmp_path, is_tied):
    expected = their_output(make_judge(tmp_path, tie_word_embeddings=is_tied), TOKENS)
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS)), expected, atol=2e-4)


def test_every_distance_is_in_transformers_bucket():
    distances = torch.arange(-200, 201)
    theirs = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket(distances)
    assert list(map(bucket_of, distances.tolist())) == theirs.tolist()


@pytest.mark.parametrize("family", ["MPNet", "ModernBert"])
@pytest.mark.parametrize("instruction_set", [best_instruction_set(), pytest.param("portable", marks=FULL)])
async def test_a_program_gives_each_rows_logits_in_any_company(tmp_path, device, family, instruction_set):
    """These two have attention of their own: biases for distance, and a window to both sides."""
    program = load_program(make_encoder(tmp_path, family, HEADS[2]), "bf16", instruction_set)
    texts = TOKENS[:7], TOKENS, TOKENS[:1], TOKENS[:131]
    alone = [await output_of(device, program, [Span(tokens)]) for tokens in texts]
    for tokens, logits in zip(texts, alone, strict=True):
        assert relative_error(logits, their_output(tmp_path, tokens)) < 0.01
    np.testing.assert_array_equal(await output_of(device, program, list(map(Span, texts))), np.vstack(alone))


@pytest.mark.parametrize(
    ("family", "fault"),
    [("MPNet", lambda op: {"buckets": op.buckets[::-1]}), ("ModernBert", lambda op: {"window": max(op.window - 1, 0)})],
)
def test_a_fault_in_their_attention_would_show(tmp_path, monkeypatch, family, fault):
    expected, attention = their_output(make_encoder(tmp_path, family, HEADS[2]), TOKENS), ops.Attention.__init__

    def spoilt(self, *fields):
        attention(self, *fields)
        vars(self).update(fault(self))

    monkeypatch.setattr(ops.Attention, "__init__", spoilt)
    assert relative_error(reference(tmp_path, Given(TOKENS)), expected) > 0.02


def test_dense_layers_follow_the_pooling(tmp_path):
    make_encoder(tmp_path, "DistilBert")
    add_dense(tmp_path, "2_Dense", 70, 33, "torch.nn.modules.activation.Tanh")
    add_dense(tmp_path, "3_Dense", 33, 12, "torch.nn.modules.linear.Identity", bias=False)
    with torch.no_grad():
        mean = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([TOKENS]))[0][0].mean(0).numpy()
    expected = through_dense(through_dense(mean, tmp_path / "2_Dense"), tmp_path / "3_Dense")
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS))[0], expected / np.linalg.norm(expected), atol=1e-5)
    assert {"2_Dense/config.json", "3_Dense/model.safetensors"} < set(Checkpoint.open(str(tmp_path)).files())
    (tmp_path / "2_Dense/config.json").write_text('{"out_features": 33, "activation_function": "os.system"}')
    with pytest.raises(SetupError, match="activation_function"):
        Source(str(tmp_path)).read()


def test_nomics_own_config_means_the_same(tmp_path):
    expected = reference(make_encoder(tmp_path, "NomicBert"), Given(TOKENS))
    config = {"model_type": "nomic_bert", "vocab_size": 264, "n_embd": 80, "n_inner": 45, "n_layer": 2, "n_head": 5}
    config |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "n_positions": 8192, "layer_norm_epsilon": 1e-12}
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(reference(tmp_path, Given(TOKENS)), expected)
    for name, value in {"prenorm": True, "moe_every_n_layers": 2, "rotary_emb_fraction": 0.5}.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {name: value}))
        with pytest.raises(SetupError, match=name):
            Source(str(tmp_path)).read()


@pytest.mark.parametrize("source", ["dslim/bert-base-NER", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_vocabulary_alone_tokenizes_as_transformers_does(tmp_path, source):
    from huggingface_hub import hf_hub_download

    vocabulary = ["vocab.json", "merges.txt"] if "roberta" in source else ["vocab.txt"]
    for name in ("config.json", "tokenizer_config.json", *vocabulary):
        with open(hf_hub_download(source, name), "rb") as file:  # noqa: PTH123
            (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + file.read().replace(b"\n", b"\r\n"))  # as Windows saves it
    ours, theirs = open_tokenizer(Checkpoint.open(str(tmp_path))), transformers.AutoTokenizer.from_pretrained(source)
    for texts in [("Zoë's Café in 東京 🙂, #1\tof  2!",), ("", " a\u2028b ")]:
        assert ours.encode(*texts).ids == theirs(*texts).input_ids
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(SetupError, match="BertJapaneseTokenizer"):
        open_tokenizer(Checkpoint.open(str(tmp_path)))


def test_a_vocabulary_is_fetched_from_a_repository_with_no_config_of_its_tokenizer(tmp_path):
    (folder := make_encoder(tmp_path / "model", "DistilBert")).joinpath("tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\ncrate\n")
    (folder / "special_tokens_map.json").write_text("{}")
    code = "from substrate.models.checkpoint import Checkpoint; assert Checkpoint.open('org/old').has('vocab.txt')"
    with running_hub(tmp_path / "hf") as hub:
        hub.push("org/old", folder)
        subprocess.run([sys.executable, "-c", code], env=os.environ | hub.variables, check=True)
