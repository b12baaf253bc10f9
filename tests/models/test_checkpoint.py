import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from substrate.core.errors import SetupError
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.stored import list_safetensors
from substrate.models.tensors import Tensors
from tests.support.programs import load_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def load(folder):
    return load_model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported; these are: bert, .*, llama, "),
        ({"model_type": "..checkpoint"}, "is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "axial"}}, "RoPE scaling 'axial' is not supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method 'bitsandbytes' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "96); abort("}, "hidden_size"),
        ({"hidden_act": "\ud800"}, "config.json is not valid JSON"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 2}, "cannot share"),
        ({"head_dim": 7}, "even number"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "fewer layers"),
        ({"intermediate_size": 128}, r"has shape \(160, 96\); config.json implies \(128, 96\)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_file_cut_short_is_named(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SetupError, match=f"{name} is (damaged|not valid JSON)"):
        load(folder)


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda x: x * np.nan, "NaN"), (lambda x: x.astype(np.int8), "is I8; weights must be")]
)
def test_unusable_weights_are_named(folder, spoil, message):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {UP: spoil(tensors[UP])}, folder / "model.safetensors")
    with pytest.raises(SetupError, match=f"{UP}.*{message}"):
        load(folder)


def test_weights_that_go_while_they_are_read_are_named(folder):
    checkpoint = Checkpoint.open(str(folder))
    tensors = Tensors(checkpoint, weights := build_network(checkpoint).weights)
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged"):
        tensors.read(weights[0])


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="pickles can run code"):
        load(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "../outside.safetensors"}}))
    with pytest.raises(SetupError, match="same folder"):
        load(folder)


def test_mistrals_second_copy_of_the_weights_is_not_among_the_files(folder):
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert [name for name in Checkpoint.open(str(folder)).files() if "safetensors" in name] == ["model.safetensors"]


def test_files_saved_on_windows_are_read(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(folder).in_engine.make().runners[0].queue.pages == 8


def test_a_source_that_is_no_folder_says_so(folder):
    with pytest.raises(SetupError, match="neither a folder nor a model"):
        load(folder / "no" / "such")
    with pytest.raises(SetupError, match="neither a folder nor a model"):
        Checkpoint.open("~nobody-at-all/model")
    with pytest.raises(SetupError, match="name too long"):
        Checkpoint.open("x" * 300)
    with pytest.raises(SetupError, match="is a file"):
        load(folder / "config.json")


@pytest.mark.parametrize("rows", [..., slice(1, 3), (2, slice(1, 4))])
def test_any_rows_of_a_bfloat16_tensor_are_read_exactly(tmp_path, rows):
    stored = np.random.default_rng(0).standard_normal((3, 5, 7)).astype(ml_dtypes.bfloat16)
    save_file({"a": stored[0, 0], "b": stored, "c": np.ones(3)}, path := tmp_path / "model.safetensors", {"b": "text"})
    read = list_safetensors("folder", path)["b"].floats(rows)
    np.testing.assert_array_equal(read, stored[rows].astype(np.float32), strict=True)
