"""Real models, as llama.cpp's converter writes them."""

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from substrate.graph.evaluate import Given
from substrate.models.sources import open_checkpoint
from substrate.tasks.tokenizer import open_tokenizer
from tests.real.conftest import MODELS
from tests.real.test_smollm2 import PROSE, QUESTION
from tests.support.gguf_files import convert
from tests.support.programs import reference
from tests.support.servers import serving

pytestmark = pytest.mark.full  # tests/models/test_gguf.py converts small ones
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
TEXTS = [PROSE[:900], "Ünïcödé, 漢字 and 🙂: bay 3½!", "two  spaces\tand a\nline"]


def converted(model, folder, kind):
    original = open_checkpoint(model)
    original.weight_files(lambda *_: None)
    for name in {"sentencepiece.bpe.model", "vocab.txt"} & {
        x.rfilename for x in huggingface_hub.model_info(model).siblings
    }:
        huggingface_hub.hf_hub_download(model, name)
    for path in original.folder.iterdir():
        (folder / path.name).symlink_to(path)
    convert([folder], kind)
    return str(folder / "model.gguf")


def test_smollm2_reads_and_answers_as_its_checkpoint_does(tmp_path):
    sources = MODELS["chat"], converted(MODELS["chat"], tmp_path, "Q8_0")
    with serving(f"a={sources[0]}", f"b={sources[1]}") as server, server.openai() as stock:
        one, other = (stock.chat.completions.create(model=name, messages=QUESTION, temperature=0) for name in "ab")
    assert one.usage.prompt_tokens == other.usage.prompt_tokens
    assert "Paris" in other.choices[0].message.content and other.choices[0].finish_reason == "stop"
    assert (
        len({str([x.ids for x in open_tokenizer(open_checkpoint(each)).encode_batch(TEXTS)]) for each in sources}) == 1
    )


def assert_embeds_alike(*sources):
    ids, others = ([x.ids for x in open_tokenizer(open_checkpoint(each)).encode_batch(TEXTS)] for each in sources)
    assert ids == others
    one, other = (reference(source, Given(ids[1]))[0] for source in sources)
    assert one @ other / np.linalg.norm(one) == pytest.approx(1, abs=1e-4)


def test_an_encoder_splits_and_embeds_text_as_its_checkpoint_does(tmp_path):
    assert_embeds_alike(model := MODELS["embed"], converted(model, tmp_path, "F16"))


def test_xlm_robertas_tokenizer_and_shifted_positions_are_read_with_seeded_weights(tmp_path):
    for name in "tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model":
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download(XLM_ROBERTA, name))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(XLM_ROBERTA, **sizes))
    model.save_pretrained(tmp_path)
    convert([tmp_path])
    assert_embeds_alike(str(tmp_path), str(tmp_path / "model.gguf"))
