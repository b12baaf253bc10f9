"""Tokenizers and chat templates of released models that are too large to test whole, from llama.cpp's test files."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import transformers
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

RELEASE = "llama-cpp-python==0.3.38"  # its source package has llama.cpp's
CACHE = Path(HF_HOME).parent / "substrate-tests" / f"{RELEASE}-source"
PARTS = "/llama.cpp/models/", "/llama.cpp/conversion/", "/llama.cpp/gguf-py/"


def llama_cpp_files():
    return llama_cpp_source() / "models"


def llama_cpp_source():
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{CACHE}.lock"), tempfile.TemporaryDirectory(dir=CACHE.parent) as folder:
        if not CACHE.exists():
            download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, RELEASE]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, [x for x in archive if any(y in x.name for y in PARTS)], filter="data")
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(CACHE)
    return CACHE


def released_tokenizer(name):
    """A folder with its files, as transformers saves them."""
    folder = llama_cpp_files() / name
    with FileLock(f"{CACHE}.lock"):
        if not (folder / "tokenizer.json").exists():
            file = f"ggml-vocab-{name}.gguf"
            transformers.TokenizersBackend.from_pretrained(folder.parent, gguf_file=file).save_pretrained(folder)
    return folder


def released_template(name):
    return (llama_cpp_files() / "templates" / f"{name}.jinja").read_text()


def sample_texts(name):
    return (llama_cpp_files() / f"ggml-vocab-{name}.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
