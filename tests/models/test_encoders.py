"""The graphs of BERT, XLM-RoBERTa, Whisper and Idefics3 against transformers, and what their files may say."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from substrate.core.errors import SetupError
from substrate.graph.evaluate import Given
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.sources import Source
from substrate.tasks.vision_language.tiling import Tiling
from tests.support.encoders import IMAGE_TOKEN, TILE_ROWS, WINDOW_FRAMES, make_bert
from tests.support.media import speckles
from tests.support.programs import reference

TOKENS = np.random.default_rng(0).integers(2, 256, 50).tolist()
POOLINGS = {
    "cls_token": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "mean_tokens": lambda x: x.mean(0),
    "max_tokens": lambda x: x.max(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean_tokens": lambda x: np.arange(1, len(x) + 1) @ x / (len(x) * (len(x) + 1) / 2),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def hidden_states(folder):
    return transformers.AutoModel.from_pretrained(folder)(torch.tensor([TOKENS])).last_hidden_state[0].numpy()


@pytest.mark.parametrize("pooling", POOLINGS)
def test_tokens_are_pooled_as_the_checkpoint_says(tmp_path, pooling):
    make_bert(tmp_path, pooling=pooling, normalized=False)
    expected = POOLINGS[pooling](hidden_states(tmp_path))
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS))[0], expected, atol=1e-4)


@pytest.mark.parametrize("model_class", ["BertModel", "BertForMaskedLM", "XLMRobertaModel", "XLMRobertaForMaskedLM"])
def test_both_families_give_transformers_normalised_mean(tmp_path, model_class):
    make_bert(tmp_path, model_class, hidden_act="gelu_new" if "LM" in model_class else "gelu")
    mean = hidden_states(tmp_path).mean(0)
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS))[0], mean / np.linalg.norm(mean), atol=1e-5)


@pytest.mark.parametrize(("family", "second"), [("Bert", 20), ("XLMRoberta", 50)])
def test_a_reranker_gives_transformers_logit(tmp_path, family, second):
    make_bert(tmp_path, f"{family}ForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS]), token_type_ids=(torch.arange(50) >= second).long()[None]).logits
    np.testing.assert_allclose(reference(tmp_path, Given(TOKENS, second_segment=second)), expected, atol=1e-4)


def test_the_names_of_early_berts_and_the_pooling_of_newer_files_are_read(tmp_path):
    expected = reference(make_bert(tmp_path, "BertForMaskedLM", pooling="cls_token"), Given(TOKENS))
    tensors = load_file(tmp_path / "model.safetensors")
    early = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for name, x in tensors.items()
    }
    save_file(early, tmp_path / "model.safetensors")
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    np.testing.assert_array_equal(reference(tmp_path, Given(TOKENS)), expected)


@pytest.mark.parametrize(("model_class", "context"), [("BertModel", 130), ("XLMRobertaModel", 128)])
def test_the_length_never_passes_the_positions(tmp_path, model_class, context):
    assert Source(str(make_bert(tmp_path, model_class, length=512))).read().network.graph.context == context


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.LSTM"}], "a LSTM module"),
        ("modules.json", [{"type": "Dense", "path": "../2_Dense"}], "not in 2_Dense"),
        ("modules.json", {"type": "Pooling"}, "modules.json: Expected `array`"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "must choose one of"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"num_attention_heads": 4}, "does not make 4 heads"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "QuestionAnswering"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, name, change, reason):
    path = make_bert(tmp_path) / name
    path.write_text(json.dumps(change if name == "modules.json" else json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=reason):
        Source(str(tmp_path)).read()


def test_a_default_prompt_that_is_not_there_is_refused(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / "config_sentence_transformers.json").write_text('{"default_prompt_name": "query"}')
    with pytest.raises(SetupError, match="no prompt named 'query'"):
        Source(str(folder)).read()


@pytest.mark.parametrize("heads", [None, [[0]], [[7, 0]], [[0, 0]] * 65])
def test_a_whisper_whose_alignment_heads_are_unusable_is_served_without_them(whisper, tmp_path, heads):
    path = shutil.copytree(whisper, tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"alignment_heads": heads}))
    assert Source(str(whisper)).read().plans[0].hidden and not Source(str(path.parent)).read().plans[0].hidden


def test_whisper_gives_transformers_logits(whisper):
    frames = np.random.default_rng(0).standard_normal((WINDOW_FRAMES, 13), np.float32)
    reference(whisper, heard := Given([0] * WINDOW_FRAMES, frames), index=1)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(whisper)
    expected = model(torch.tensor(frames.T[None]), decoder_input_ids=torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(reference(whisper, Given(TOKENS, memories=heard.memories)), expected, atol=2e-4)


def test_idefics_gives_transformers_logits(idefics):
    image, tiling = speckles(), Tiling(Checkpoint.open(str(idefics)))
    tiles = tiling.cut(image, tiling.grid(image.size, is_detailed=True))
    tokens = np.array([*TOKENS[:5], *[IMAGE_TOKEN] * TILE_ROWS * len(tiles), *TOKENS[5:]])
    rows = np.zeros((len(tokens), 78), np.float32)
    rows[tokens == IMAGE_TOKEN] = np.vstack([reference(idefics, Given(tiling.places, tile), 1) for tile in tiles])

    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(idefics)([image], return_tensors="pt")
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(idefics)
    expected = model(torch.tensor(tokens[None]), pixel_values=pixels["pixel_values"]).logits[0]
    np.testing.assert_allclose(reference(idefics, Given(tokens, rows)), expected, atol=5e-4)
