"""Checkpoints in LeRobot's format, with seeded weights. They prove arithmetic, and have no skill.

python -m tests.support.policies tiny|smolvla FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.peers.seeded_policies import seeded_weight
from substrate.core.progress import silent
from substrate.models.checkpoint import Checkpoint
from tests.support.encoders import make_idefics

DATA = Path(__file__).parents[1] / "data"
# One observation, its noise, and what LeRobot 0.4.4 answers in float32 with the checkpoint of `make_smolvla`.
CASE = dict(np.load(DATA / "smolvla_case.npz"))
OBSERVATION = {
    "task": str(CASE["task"]),
    "state": CASE["observation.state"],
    "images": {camera: CASE[f"observation.images.{camera}"] for camera in ("top", "wrist")},
}
BACKBONE, EXPERT = "model.vlm_with_expert.vlm.", "model.vlm_with_expert.lm_expert."


def make_smolvla(folder, **changes):
    """On SmolVLM-256M's real weights, unless `changes` to its config name another backbone."""
    shutil.copytree(DATA / "smolvla", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    backbone = Checkpoint.open(str(folder)).named_by_config(config["vlm_model_name"])
    text = backbone.read_json("config.json")["text_config"]
    layers = min(config["num_vlm_layers"], text["num_hidden_layers"])
    unused = tuple(f"model.text_model.layers.{n}." for n in range(layers, text["num_hidden_layers"]))
    stored = load_file(*backbone.weight_files(silent))
    tensors = {BACKBONE + name: tensor for name, tensor in stored.items() if not name.startswith(unused)}
    stream = np.random.RandomState(1)  # the legacy stream is the same in every NumPy release
    for name, (dtype, *shape) in sorted(_own_tensors(config, text, layers).items()):
        values = stream.standard_normal(shape)
        values = values / np.sqrt(shape[1]) if len(shape) > 1 else values * 0.1 + name.endswith("weight")
        tensors[name] = values.astype(np.float32).astype(dtype)
    save_file(tensors, folder / "model.safetensors")
    return folder


def make_tiny_policy(folder, **changes):
    """Its backbone is in its own folder. It takes the same observations as the large one."""
    make_idefics(folder / "backbone", num_key_value_heads=1, num_hidden_layers=4)
    sizes = {"vlm_model_name": "backbone", "resize_imgs_with_padding": [30, 30], "expert_width_multiplier": 0.7}
    make_smolvla(folder, **sizes | changes)
    edit_step(folder, "tokenizer_processor", tokenizer_name="backbone")
    return folder


def make_recorded(folder, case):
    """As LeRobot 0.7 saved it for benchmarks/peers/lerobot_policies.py. Its `answers.npz` has what LeRobot answered."""
    shutil.copytree(DATA / "lerobot" / case, folder, dirs_exist_ok=True)
    listed, types = json.loads((folder / "tensors.json").read_text()), {"F32": np.float32, "BF16": ml_dtypes.bfloat16}
    tensors = {name: seeded_weight(name, shape).astype(types[dtype]) for name, (dtype, *shape) in listed.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def edit_step(folder, name, **settings):
    for path in folder.glob("policy_*processor.json"):
        pipeline = json.loads(path.read_text())
        for step in pipeline["steps"]:
            step["config"] |= settings if step["registry_name"] == name else {}
        path.write_text(json.dumps(pipeline))


def _own_tensors(config, text, layers):
    wide, size = text["hidden_size"], text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    width, queries, keys = (
        int(wide * config["expert_width_multiplier"]),
        text["num_attention_heads"] * size,
        text["num_key_value_heads"] * size,
    )
    inner, half = -(-4 * (2 * width // 3) // 256) * 256, ml_dtypes.bfloat16
    tensors = {f"{EXPERT}norm.weight": (half, width)}
    for name, shape in {
        "state_proj": (wide, 32),
        "action_in_proj": (width, 32),
        "action_out_proj": (32, width),
        "action_time_mlp_in": (width, 2 * width),
        "action_time_mlp_out": (width, width),
    }.items():
        tensors |= {f"model.{name}.weight": (np.float32, *shape), f"model.{name}.bias": (np.float32, shape[0])}
    for index in range(config["num_expert_layers"] if config["num_expert_layers"] > 0 else layers):
        kv = (np.float32, keys, keys) if crosses(config, index) else (half, keys, width)
        parts = {"self_attn.k_proj": kv, "self_attn.v_proj": kv}
        parts |= {"self_attn.q_proj": (half, queries, width), "self_attn.o_proj": (half, width, queries)}
        parts |= {"mlp.gate_proj": (half, inner, width), "mlp.up_proj": (half, inner, width)}
        parts |= {"mlp.down_proj": (half, width, inner)}
        parts |= {"input_layernorm": (half, width), "post_attention_layernorm": (half, width)}
        tensors |= {f"{EXPERT}layers.{index}.{part}.weight": shape for part, shape in parts.items()}
    return tensors


def crosses(config, index):
    every = config["self_attn_every_n_layers"]
    return config["attention_mode"] == "cross_attn" and not (every > 0 and index % every == 0)


if __name__ == "__main__":
    {"tiny": make_tiny_policy, "smolvla": make_smolvla}[sys.argv[1]](Path(sys.argv[2]))
