"""How a source on Hugging Face is spelt, and which of a repository's files it stands for."""

from pathlib import Path

import pytest

from substrate.core.errors import SetupError
from substrate.core.references import Reference
from substrate.models.picks import choose
from substrate.registry.listing import Listing
from substrate.server.settings import parse_models

GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m.IQ4_XS.gguf", "mmproj-F16.gguf", "m-F16.gguf", "m-BF16.gguf"]
GGUFS += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
ONNXES = ["config.json", "onnx/model.onnx", "onnx/model_quantized.onnx", "onnx/decoder_model.onnx"]


@pytest.mark.parametrize(
    ("address", "source"),
    [
        ("https://huggingface.co/org/m", "org/m"),
        (" https://www.huggingface.co/org/m/?library=transformers#usage\n", "org/m"),
        ("huggingface.co/gpt2/tree/main", "gpt2"),
        ("hf.co/org/m:Q4_K_M", "org/m:Q4_K_M"),
        ("https://huggingface.co/org/m/tree/v1.0/onnx", "org/m@v1.0"),
        ("https://huggingface.co/org/m/tree/refs%2Fpr%2F7", "org/m@refs/pr/7"),
        ("https://huggingface.co/org/m/discussions/7/files", "org/m@refs/pr/7"),
        ("https://huggingface.co/org/m/blob/main/config.json", "org/m"),
        ("https://huggingface.co/org/m/resolve/abc123/a/m-Q8_0.gguf?download=true", "org/m@abc123:a/m-Q8_0.gguf"),
        ("https://huggingface.co/org/m?show_file_info=m.gguf", "org/m:m.gguf"),
    ],
)
def test_a_pages_address_is_its_model_and_no_upstream(address, source):
    listing = Listing(address, draft=address).checked(Path())
    assert (listing.source, listing.draft, listing.is_upstream) == (source, source, False)
    assert {name: x.source for name, x in parse_models([address, f"a={address}"]).items()} == {
        source: source,
        "a": source,
    }


def test_other_addresses_are_upstreams_or_are_refused():
    for url in (
        "https://router.huggingface.co/v1",
        "https://huggingface.co.example.com/v1",
        "https://huggingface.co/api/x",
    ):
        assert Listing(url).checked(Path()).is_upstream
    for url in ("https://huggingface.co", "https://huggingface.co/datasets/a/b", "hf.co/a/b/tree/..%2F..%2Fx"):
        with pytest.raises(SetupError, match="is not a model's page"):
            Listing(url).checked(Path())


@pytest.mark.parametrize(
    ("source", "files", "chosen"),
    [
        ("o/m", [*GGUFS, *ONNXES, "model.safetensors"], None),
        ("o/m", [*ONNXES, "pytorch_model.bin"], None),
        ("o/m", GGUFS, "m-Q4_K_M.gguf"),
        ("o/m", ["only.gguf", "mmproj.gguf"], "only.gguf"),
        ("o/m:q4_k", GGUFS, "m-Q4_K.gguf"),
        ("o/m:IQ4_XS@v2", GGUFS, "m.IQ4_XS.gguf"),
        ("o/m@v2:F16", GGUFS, "m-F16.gguf"),
        ("o/m:Q8_0", GGUFS, GGUFS[-2]),
        (f"o/m:{GGUFS[-1]}", GGUFS, GGUFS[-2]),
        ("o/m", ONNXES, "onnx/model.onnx"),
        ("o/m:quantized", [*ONNXES, "model.safetensors"], "onnx/model_quantized.onnx"),
        ("o/m:decoder_model.onnx", ONNXES, "onnx/decoder_model.onnx"),
    ],
)
def test_a_pick_names_one_file(source, files, chosen):
    assert choose(Reference.parse(source), files) == chosen


@pytest.mark.parametrize(
    ("source", "files", "message"),
    [
        ("o/m:Q2_K", GGUFS, "has no file for Q2_K; .*m-Q4_K_M.gguf"),
        ("o/m", GGUFS[1:], "has several files"),
        ("o/m:Q4_0", ["a-Q4_0.gguf", "b-Q4_0.gguf", "c.gguf"], "has several files; .*: a-Q4_0.gguf, b-Q4_0.gguf$"),
        ("o/m:Q4_0", ["model.safetensors"], "leave out :Q4_0"),
    ],
)
def test_a_pick_that_names_no_one_file_lists_them(source, files, message):
    with pytest.raises(SetupError, match=message):
        choose(Reference.parse(source), files)
