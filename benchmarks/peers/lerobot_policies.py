"""Has LeRobot save seeded policies and answer with them. It runs in LeRobot's environment, in the project's folder:

.venv/lerobot/bin/python -m benchmarks.peers.lerobot_policies record [CASE ...]    the cases in tests/data/lerobot
.venv/lerobot/bin/python -m benchmarks.peers.lerobot_policies make POLICY FOLDER   a checkpoint of full size
.venv/lerobot/bin/python -m benchmarks.peers.lerobot_policies time FOLDER DTYPE ROUNDS THREADS OUT
"""

import contextlib
import json
import shutil
import string
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig, RTCAttentionSchedule
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.rtc import RTCConfig
from lerobot.policies.smolvla import smolvlm_with_expert
from safetensors import safe_open
from tokenizers import Tokenizer, models, processors
from transformers.initialization import no_init_weights

from benchmarks.peers.seeded_policies import DELAY, TASK, seeded_observation, seeded_weight

CASES = Path(__file__).resolve().parents[2] / "tests" / "data" / "lerobot"
JOINTS = ["pan", "lift", "elbow", "flex", "roll", "gripper"]
STAND_IN = "stand-in"  # PaliGemma's own tokenizer is behind a licence
FULL_SIZE = {
    "smolvla": {"load_vlm_weights": True},  # those of SmolVLM2-500M, as in the base model
    "pi05": {"text_tokenizer_name": STAND_IN, "dtype": torch.bfloat16},
    "act": {"pretrained_backbone_weights": None},
}
CHUNK = {"chunk_size": 20, "n_action_steps": 15}
SMALL_PI05 = CHUNK | {"text_tokenizer_name": STAND_IN, "image_resolution": (28, 28)}
SMALL_ACT = FULL_SIZE["act"] | CHUNK | {"dim_model": 48, "n_heads": 3, "dim_feedforward": 70, "n_encoder_layers": 2}
SMALL = {
    "smolvla": CHUNK | {"vlm_model_name": "backbone", "resize_imgs_with_padding": (32, 32)},
    "pi05": SMALL_PI05,
    "pi05-relative": SMALL_PI05
    | {"use_relative_actions": True, "action_feature_names": JOINTS}
    | {"rtc_config": RTCConfig(True, "guided", RTCAttentionSchedule.EXP, 5.0, 12)},
    "pi05-trained": SMALL_PI05 | {"rtc_training_max_delay": 8, "rtc_config": RTCConfig(mode="trained")},
    "act": SMALL_ACT | {"use_vae": False},
    "act-blind": SMALL_ACT
    | {"pre_norm": True, "feedforward_activation": "gelu", "n_decoder_layers": 2, "n_vae_encoder_layers": 1}
    | {"temporal_ensemble_coeff": 0.01, "n_action_steps": 1},
}


def stand_in_tokenizer():
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    pieces = [*special.values(), "<image>", *string.ascii_lowercase, *string.digits, *"AST:;,- \n"]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def statistics_of(features):
    stream, statistics = np.random.RandomState(1), {}
    for name, feature in features.items():
        is_camera = feature.type is FeatureType.VISUAL
        shape = (3, 1, 1) if is_camera else feature.shape
        mean, std = stream.uniform(-0.1, 0.1, shape) + 0.45 * is_camera, stream.uniform(0.2, 0.4, shape)
        own = {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 2 * std}
        statistics[name] = {key: torch.tensor(value, dtype=torch.float32) for key, value in own.items()}
    return statistics


def unfilled(config):
    with no_init_weights():
        return get_policy_class(config.type)(config).eval()


def save(kind, folder, settings, cameras):
    inputs = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *x)) for name, x in cameras.items()}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (len(JOINTS),))
    if not cameras:
        inputs["observation.environment_state"] = PolicyFeature(FeatureType.ENV, (4,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (len(JOINTS),))}
    config = make_policy_config(kind, input_features=inputs, output_features=outputs, device="cpu", **settings)
    policy = unfilled(config)
    for name, tensor in policy.state_dict().items():
        if not (settings.get("load_vlm_weights") and ".vlm." in name):
            tensor.copy_(torch.from_numpy(seeded_weight(name, tuple(tensor.shape))))
    policy.save_pretrained(folder)
    for pipeline in make_pre_post_processors(config, dataset_stats=statistics_of(inputs | outputs)):
        pipeline.save_pretrained(folder)


class Saved:
    """In bfloat16, it has the mixture of types that LeRobot gives it.

    A tensor at a time is read, since `from_pretrained` would hold π0.5 twice."""

    def __init__(self, folder, dtype):
        self.settings, config = (
            json.loads((folder / "config.json").read_text()),
            PreTrainedConfig.from_pretrained(folder),
        )
        if config.type == "pi05":
            config.dtype = dtype
        if config.type != "act":
            config.rtc_config = config.rtc_config or RTCConfig()
        self.policy = unfilled(config).float() if dtype is torch.float32 else unfilled(config)
        with safe_open(folder / "model.safetensors", "pt") as file:
            own = self.policy.state_dict()
            for name in set(file.keys()) - {"model.paligemma_with_expert.gemma_expert.lm_head.weight"}:
                own[name].copy_(file.get_tensor(name))
        self._before, self._after = make_pre_post_processors(config, pretrained_path=str(folder))

    def act(self, seed, previous=None):
        inputs, noise = seeded_observation(self.settings, seed)
        started = time.perf_counter()
        batch = {name: torch.from_numpy(x) for name, x in inputs.items()}
        batch = {name: x.permute(2, 0, 1) / 255 if x.ndim == 3 else x for name, x in batch.items()}
        options = {"noise": torch.from_numpy(noise)[None]} if noise.size else {}
        batch = self._before(batch | {"task": TASK} | ({} if previous is None else {"action": previous}))
        if previous is not None:  # which the steps before the policy have brought to its own units
            options |= {"prev_chunk_left_over": batch.pop("action"), "inference_delay": DELAY}
        with torch.no_grad():
            actions = self._after(self.policy.predict_action_chunk(batch, **options).float())
        self.took_s = time.perf_counter() - started
        return actions

    def answers(self):
        """A chunk; and for a flow, the next, which continues its second half."""
        answers = {"actions": (actions := self.act(0))}
        if self.settings["type"] != "act":
            answers["guided"] = self.act(1, actions[:, actions.shape[1] // 2 :])
        return {name: each[0].numpy() for name, each in answers.items()}


@contextlib.contextmanager
def shrunk():
    """LeRobot has π0.5's sizes in its code, and asks SmolVLA's backbone for a processor that it hardly uses."""
    whole = modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma

    def paligemma(config):
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers, vision.projection_dim = 64, 45, 2, 80
        config.text_config.vocab_size = 64
        return whole(config=config)

    sizes = {"gemma_2b": (80, 2, 100, 8, 1, 16), "gemma_300m": (48, 2, 70, 8, 1, 16)}
    marks = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=4, global_image_token_id=4))
    with (
        mock.patch.object(modeling_pi05, "get_gemma_config", lambda name: modeling_pi05.GemmaConfig(*sizes[name])),
        mock.patch.object(modeling_pi05, "PaliGemmaForConditionalGenerationWithPiGemma", paligemma),
        mock.patch.object(smolvlm_with_expert.AutoProcessor, "from_pretrained", lambda _: marks),
    ):
        yield


def record(*cases):
    layers = {"num_hidden_layers": 2, "intermediate_size": 45, "num_attention_heads": 4}
    text = layers | {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "num_key_value_heads": 2}
    vision = layers | {"hidden_size": 48, "image_size": 32, "patch_size": 8}
    backbone = transformers.SmolVLMConfig(text_config=text, vision_config=vision, image_token_id=4, pad_token_id=0)
    backbone.save_pretrained("backbone")
    stand_in_tokenizer().save_pretrained("backbone")
    for case in cases or SMALL:
        shutil.rmtree(folder := CASES / case, ignore_errors=True)
        cameras = {} if case == "act-blind" else {"top": (48, 70), "wrist": (66, 40)}
        with shrunk():
            save(case.partition("-")[0], folder, SMALL[case], cameras)
            np.savez(folder / "answers.npz", **Saved(folder, torch.float32).answers())
        with safe_open(folder / "model.safetensors", "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys() if "gemma_expert.lm_head" not in name}  # noqa: SIM118
            tensors = {name: [each.get_dtype(), *each.get_shape()] for name, each in slices.items()}
        (folder / "tensors.json").write_text(json.dumps(tensors, separators=(",", ":")) + "\n")
        (folder / "model.safetensors").unlink()
        if case == "smolvla":
            backbone.save_pretrained(folder / "backbone")


def make(kind, folder):
    save(kind, Path(folder), FULL_SIZE[kind], {"top": (480, 640), "wrist": (480, 640)})


def measure(folder, dtype, rounds, threads, out):
    torch.set_num_threads(int(threads))
    saved = Saved(Path(folder), getattr(torch, dtype))
    answers = saved.answers() if dtype == "float32" else {"actions": saved.act(0)[0].numpy()}
    np.savez(out, **answers, times_s=[(saved.act(0), saved.took_s)[1] for _ in range(int(rounds))])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # so the paths given must be absolute
        stand_in_tokenizer().save_pretrained(STAND_IN)
        {"record": record, "make": make, "time": measure}[sys.argv[1]](*sys.argv[2:])
