"""Each limit on a checkpoint, from just below and from above, in a process that has 1 GiB of addresses."""

import json
import os
import struct
import subprocess
import sys

import pytest

from substrate.models.checkpoint import INDEX
from tests.support.checkpoints import CONFIG

MIB = 2**20
PASSED = "model.safetensors is missing"  # the last thing that is looked for
EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 64, "num_experts": 1024}
BERT = {"model_type": "bert", "max_position_embeddings": 2**20, "num_hidden_layers": 1}
VISION = {"hidden_size": 1024, "num_hidden_layers": 1, "image_size": 128, "patch_size": 1}
SIGHT = {"model_type": "idefics3", "text_config": CONFIG, "vision_config": VISION}
POLICY = {
    "model_type": None,
    "type": "smolvla",
    "vlm_model_name": "backbone",
    "resize_imgs_with_padding": [128, 128],
    "input_features": {"top": {"type": "VISUAL", "shape": []}, "observation.state": {"type": "STATE", "shape": [6]}},
    "output_features": {"action": {"type": "ACTION", "shape": [6]}},
}


def sized(size, start=b""):
    """A file that takes no room on the disk."""

    def make(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return make


def policy(**text):
    return POLICY, {"backbone/config.json": SIGHT | {"text_config": CONFIG | text}}


def padded_config(size):
    return lambda path: path.write_text(json.dumps(CONFIG).ljust(size))


def pooled_in(path):
    return {"model_type": "bert"}, {"modules.json": [{"type": "Pooling", "path": path}]}


CASES = {
    "the widest vocabulary": ({"vocab_size": 2**20}, {}, PASSED),
    "a wider vocabulary": ({"vocab_size": 2**20 + 1}, {}, "<= 1048576 - at `$.vocab_size`"),
    "the most heads": ({"num_attention_heads": 2048, "head_dim": 512}, {}, PASSED),
    "one head more": ({"num_attention_heads": 2049, "head_dim": 512}, {}, "1,049,088 wide; the limit is 1,048,576"),
    "far more heads": ({"num_attention_heads": 2**20, "head_dim": 512}, {}, "wide; the limit is"),
    "the largest head": ({"hidden_size": 3 * 512}, {}, PASSED),
    "a larger head": ({"hidden_size": 3 * 514}, {}, "a head would have 514 values; the limit is 512"),
    "a far larger head": ({"hidden_size": 2**20, "num_attention_heads": 1}, {}, "the limit is 512"),
    "a policy's largest head": (*policy(hidden_size=3 * 512), PASSED),
    "a policy's larger head": (*policy(hidden_size=3 * 520), "a head would have 520 values"),
    "a policy's empty head": (*policy(hidden_size=8, num_attention_heads=9), "num_attention_heads is more than"),
    "the widest block of patches": (SIGHT | {"scale_factor": 32}, {}, PASSED),
    "a wider block of patches": (SIGHT | {"scale_factor": 128}, {}, "16,777,216 wide"),
    "pixels beyond float32": (
        SIGHT,
        {"preprocessor_config.json": {"image_std": [1e-20] * 3, "rescale_factor": 1e20}},
        "beyond float32",
    ),
    "the most layers": ({"num_hidden_layers": 1024}, {}, PASSED),
    "far more layers": ({"num_hidden_layers": 10**9}, {}, "<= 1024 - at `$.num_hidden_layers`"),
    "the longest context": ({"max_position_embeddings": 2**24}, {}, PASSED),
    "a longer context": ({"max_position_embeddings": 2**24 + 1}, {}, "<= 16777216"),
    "the most experts": (EXPERTS | {"num_experts_per_tok": 64}, {}, PASSED),
    "far more experts": (EXPERTS | {"num_hidden_layers": 1024}, {}, "1,048,576 experts in all; the limit is 65,536"),
    "more experts for a token": (EXPERTS | {"num_experts_per_tok": 65}, {}, "<= 64"),
    "the largest step": (BERT | {"intermediate_size": 2016}, {}, PASSED),
    "a larger step": (BERT | {"intermediate_size": 2017}, {}, "1,048,576 rows of 2,017 values, and the limit is"),
    "the largest config": ({}, {"config.json": padded_config(32 * MIB)}, PASSED),
    "a larger config": ({}, {"config.json": sized(32 * MIB + 1)}, "config.json is larger than the limit of 32 MiB"),
    "a far larger index": ({}, {INDEX: sized(2**36)}, f"{INDEX} is larger than the limit of 32 MiB"),
    "the largest tokenizer": ({}, {"tokenizer.json": sized(256 * MIB)}, PASSED),
    "a far larger tokenizer": ({}, {"tokenizer.json": sized(2**36)}, "larger than the limit of 256 MiB"),
    "a deep config": ({}, {"config.json": lambda path: path.write_text("[" * 10**6)}, "is not valid JSON"),
    "a long number": ({}, {"config.json": lambda path: path.write_text("9" * 10**7)}, "is not valid JSON"),
    "a config without end": ({}, {"config.json": lambda path: path.symlink_to("/dev/zero")}, "not a plain file"),
    "a pipe for a config": ({}, {"config.json": os.mkfifo}, "not a plain file"),
    "a pipe for weights": ({}, {"model.safetensors": os.mkfifo}, "not a plain file"),
    "a huge header": ({}, {"model.safetensors": sized(200 * MIB, struct.pack("<Q", 199 * MIB))}, "header too large"),
    "pooling in the folder above": (*pooled_in(".."), "'../config.json' is not in its folder"),
    "pooling in no folder": (*pooled_in(""), ": config.json must choose one of"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("limit") for _ in CASES]
    for folder, (changes, files, _) in zip(folders, CASES.values(), strict=True):
        usual = {"config.json": CONFIG | changes, "tokenizer.json": {}, "preprocessor_config.json": {}}
        for name, content in (usual | files).items():
            (path := folder / name).parent.mkdir(exist_ok=True)
            content(path) if callable(content) else path.write_text(json.dumps(content))
    command, variables = [sys.executable, "-m", "tests.models.capped_run", *folders], {"OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, env=os.environ | variables, timeout=300)
    return dict(zip(CASES, json.loads(printed), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_what_is_within_a_limit_passes_and_the_rest_is_refused_by_name(outcomes, case):
    assert CASES[case][2] in outcomes[case]
