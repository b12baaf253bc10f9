"""Released configs. No weight is made: transformers builds each model on the meta device, and tells the names and
shapes that it would save. Those must be exactly the tensors that our network reads."""

import json
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from substrate.core.errors import SetupError
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.quantized import dequantized
from substrate.models.stored import Stored
from substrate.models.tensors import Tensors
from tests.support.released_configs import released_config

QWEN, QWEN_EXPERTS, QWEN_VL = "Qwen/Qwen3.5-27B", "Qwen/Qwen3.5-35B-A3B", "Qwen/Qwen3-VL-4B-Instruct"
GEMMA, GPT_OSS = "google/gemma-4-26B-A4B", "openai/gpt-oss-20b"
OTHERS = [QWEN_EXPERTS, "Qwen/Qwen3.5-122B-A10B", "Qwen/Qwen3.5-397B-A17B", "openai/gpt-oss-120b"]
OTHERS += [f"Qwen/Qwen3-VL-{size}B-Instruct" for size in (2, 8, 32)]
# Their settings for quantisation are read, but their tensors are those of the originals.
OTHERS += [f"nvidia/{name}-NVFP4" for name in ("Qwen3.6-27B", "Qwen3.6-35B-A3B", "Gemma-4-31B-IT")]
# The package has no small Gemma 4. These are the figures of E4B's text model.
E4B = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 42, "num_kv_shared_layers": 18}
E4B |= {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size_per_layer_input": 256}
UNREAD = "model.audio_tower.", "model.embed_audio."  # audio is not served


@dataclass(frozen=True)
class Shapes(Checkpoint):
    tensors: dict = field(kw_only=True)
    has_no_spares = True

    def weight_files(self, progress):
        return []

    def stored_tensors(self, files):
        return self.tensors


def write(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text("{}")
    return folder


def saved_tensors(folder, original_format=True):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    state = {name: x for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
    state = revert_weight_conversion(model, state) if original_format else state
    tensors = {name: Stored(tuple(x.shape), "BF16", None) for name, x in state.items()}
    if config.model_type != "gpt_oss":
        return tensors
    for name in [name for name in tensors if name.endswith("_proj")]:  # its experts are released in MXFP4
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = Stored((experts, outputs, inputs // 32, 16), "U8", None)
        tensors[f"{name}_scales"] = Stored((experts, outputs, inputs // 32), "U8", None)
    return dequantized("released", config.quantization_config, tensors)


def account_for(folder, tensors):
    checkpoint = Shapes("released", folder, tensors=tensors)
    Tensors(checkpoint, build_network(checkpoint).weights)


@pytest.mark.parametrize(
    "model", [QWEN, QWEN_VL, GEMMA, GPT_OSS, *(pytest.param(x, marks=pytest.mark.full) for x in OTHERS)]
)
def test_every_tensor_of_a_released_model_is_read_in_its_shape(tmp_path, model):
    account_for(write(tmp_path, released_config(model)), saved_tensors(tmp_path))


@pytest.mark.full
def test_a_released_models_experts_may_be_saved_in_two_tensors(tmp_path):
    tensors = saved_tensors(write(tmp_path, released_config(QWEN_EXPERTS)), original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    account_for(tmp_path, tensors)


def test_only_the_audio_of_a_small_gemma_4_is_left_unread(tmp_path):
    config = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": E4B}
    tensors = saved_tensors(
        write(tmp_path, config | {"audio_config": {}, "vision_config": {"use_clipped_linears": True}})
    )
    with pytest.raises(SetupError, match=r"audio.* would pass over"):
        account_for(tmp_path, tensors)
    account_for(tmp_path, {name: x for name, x in tensors.items() if not name.startswith(UNREAD)})


@pytest.mark.parametrize(
    ("model", "path", "value", "named"),
    [
        (QWEN, "text_config.attn_output_gate", False, None),
        (QWEN, "text_config.output_gate_type", "sigmoid", None),
        (QWEN, "text_config.hidden_act", "relu", None),
        (QWEN, "text_config.mtp_use_dedicated_embeddings", True, None),
        (QWEN, "text_config.layer_types", ["sliding_attention"] * 64, None),
        (QWEN, "text_config.rope_parameters.mrope_interleaved", False, None),
        (QWEN, "text_config.rope_parameters.rope_type", "spiral", "'spiral' is not supported"),
        (QWEN, "text_config.linear_num_value_heads", 24, "24 heads of values cannot share 16"),
        (QWEN, "architectures", ["Qwen3_5ForSequenceClassification"], None),
        (QWEN_EXPERTS, "text_config.mlp_only_layers", [0], None),
        (QWEN_VL, "vision_config.in_channels", 4, None),
        (QWEN_VL, "vision_config.deepstack_visual_indexes", [24], None),
        (QWEN_VL, "model_type", "qwen3_vl_moe", "'qwen3_vl_moe' is not supported"),
        (GEMMA, "text_config.use_bidirectional_attention", "all", None),
        (GEMMA, "text_config.hidden_activation", "silu", None),
        (GEMMA, "text_config.per_layer_config", {"5": {"intermediate_size": 64}}, None),
        (GEMMA, "text_config.num_kv_shared_layers", 28, None),
        (GEMMA, "text_config.top_k_experts", None, None),
        (GPT_OSS, "quantization_config.quant_method", "bitsandbytes", None),
        (GPT_OSS, "layer_types", ["chunked_attention"] * 24, None),
        (GPT_OSS, "rope_scaling.partial_rotary_factor", 0.5, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_asks_for_what_is_not_computed_is_refused_by_name(tmp_path, model, path, value, named):
    part = config = released_config(model)
    *outer, key = path.split(".")
    for name in outer:
        part = part[name]
    part[key] = value
    with pytest.raises(SetupError, match=named or key):
        build_network(Checkpoint("released", write(tmp_path, config)))
