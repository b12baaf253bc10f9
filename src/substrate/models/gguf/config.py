"""A GGUF file's metadata as the config.json, and its like, that transformers would have for the model."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from substrate.models.config import Layers, Positive, Size
from substrate.models.gguf.header import GgufError, Header
from substrate.models.network import OTHER_WAYS

T = TypeVar("T")

_MODEL_TYPES = {name: name for name in ("bert", "llama", "phi3", "qwen2", "qwen3")}
_MODEL_TYPES |= {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "gpt-oss": "gpt_oss", "qwen3moe": "qwen3_moe"}
_MODEL_TYPES |= {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_MODEL_TYPES |= {"qwen3vl": "qwen3"}  # with no image, its RoPE's three axes agree
_WITH_EXPERTS = "gemma4", "gpt-oss", "qwen3moe", "qwen35moe"
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_GEMMA_27B_LAYERS = 62  # the one size whose attention is not scaled by its head's size, which no key tells
_STILL = 1e20  # Gemma 4's frequencies that do not turn are divided by more than this


class _Keys(msgspec.Struct, frozen=True, rename=lambda name: name.replace("__", ".")):
    """Those under the architecture's name. Its config checks the ranges of what is passed on as it is."""

    block_count: Layers
    context_length: int
    embedding_length: Size
    attention__head_count: Size
    feed_forward_length: int | list[int] = 0
    nextn_predict_layers: int = 0  # which block_count includes
    attention__head_count_kv: int | list[int] | None = None
    attention__key_length: Size | None = None
    attention__layer_norm_rms_epsilon: float = 1e-6
    attention__layer_norm_epsilon: float = 1e-12
    attention__sliding_window: int = 0
    attention__sliding_window_pattern: int | list[bool] = 6
    attention__causal: bool = True
    attention__key_length_swa: Size = 256
    attention__shared_kv_layers: int = 0
    attention__recurrent_layers: list[bool] | None = None
    full_attention_interval: int = 4
    embedding_length_per_layer_input: int = 0
    ssm__conv_kernel: int = 4
    ssm__state_size: Size = 128  # of a head of keys
    ssm__group_count: Size = 16  # heads of keys
    ssm__time_step_rank: Size = 32  # heads of values
    ssm__inner_size: Size = 4096  # all values
    final_logit_softcapping: float = 0
    expert_count: int = 0
    expert_used_count: int = 0
    expert_feed_forward_length: int = 0
    expert_shared_feed_forward_length: int = 0
    pooling_type: int = 0
    rope__dimension_count: Size | None = None
    rope__freq_base: float = 10_000.0
    rope__freq_base_swa: float = 10_000.0
    rope__scale_linear: float = 0
    rope__scaling__type: str = "linear"
    rope__scaling__factor: float = 0
    rope__scaling__original_context_length: int | None = None
    rope__scaling__attn_factor: Positive | None = None
    rope__scaling__yarn_attn_factor: Positive | None = None
    rope__scaling__yarn_beta_fast: Positive | None = None
    rope__scaling__yarn_beta_slow: Positive | None = None
    rope__scaling__yarn_truncate: bool | None = None

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def head_size(self) -> int:
        return self.attention__key_length or max(self.embedding_length // self.attention__head_count, 1)


def keys_under(prefix: str, metadata: Mapping[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert({x.removeprefix(prefix): y for x, y in metadata.items() if x.startswith(prefix)}, shape)
    except msgspec.ValidationError as error:
        raise GgufError(f"its keys under {prefix[:-1]}: {error}") from error


def check_architecture(architecture: object) -> str:
    if architecture == "clip":
        raise GgufError("it is only a model's image encoder; name the language model's file, which takes text only")
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        known = ", ".join(sorted(_MODEL_TYPES))
        raise GgufError(
            f"architecture {architecture!r:.100} is not supported in GGUF; these are: {known}. {OTHER_WAYS}"
        )
    return architecture


def settings_of(header: Header, architecture: str, rope_factors: Mapping[str, list[float]]) -> dict[str, Any]:
    """The contents of each file, by its name."""
    keys = keys_under(f"{architecture}.", header.metadata, _Keys)
    if not 0 <= keys.nextn_predict_layers < keys.block_count:
        raise GgufError(f"its nextn_predict_layers is {keys.nextn_predict_layers}, of {keys.block_count} layers")
    if "token_embd.weight" not in header.tensors:
        raise GgufError("it has no token_embd.weight, so it holds no model")
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.feed_forward_length,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.attention__head_count,
        "max_position_embeddings": keys.context_length,
        "head_dim": keys.head_size,
    }
    config |= _encoder(keys, header) if architecture == "bert" else _decoder(keys, header, architecture, rope_factors)
    sampling = {ours: header.metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    files: dict[str, Any] = {"config.json": config, "generation_config.json": sampling}
    if architecture != "bert" and keys.pooling_type and keys.pooling_type not in _POOLINGS:
        raise GgufError("it is a reranker, as its pooling_type shows, and those are served only from safetensors")
    if architecture == "bert" or keys.pooling_type:
        # No key tells whether vectors are normalised. llama-server's are.
        files["modules.json"] = [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Normalize"}]
        files["1_Pooling/config.json"] = {"pooling_mode": _POOLINGS.get(keys.pooling_type, "mean")}
    return files


def _encoder(keys: _Keys, header: Header) -> dict[str, Any]:
    """XLM-RoBERTa's positions were shifted when it was converted, so it is a BERT here."""
    types = header.tensors.get("token_types.weight")
    config = {"layer_norm_eps": keys.attention__layer_norm_epsilon, "type_vocab_size": types and (1, *types.shape)[-2]}
    if not (head := header.tensors.get("cls.output.weight")) and "cls.weight" not in header.tensors:
        return config
    if not (head and "cls.weight" in header.tensors):
        raise GgufError("half of its reranker's head was left out when it was converted; name the original checkpoint")
    labels = {str(label): "" for label in range(min((1, *head.shape)[-2], 2))}
    return config | {"architectures": ["BertForSequenceClassification"], "id2label": labels}


def _decoder(keys: _Keys, header: Header, architecture: str, rope_factors: Mapping[str, list[float]]) -> dict[str, Any]:
    if not keys.attention__causal or (keys.expert_count and architecture not in _WITH_EXPERTS):
        variant = "experts" if keys.expert_count else "bidirectional attention"
        raise GgufError(f"{architecture} with {variant} is not supported. {OTHER_WAYS}")
    window = keys.attention__sliding_window or None
    config: dict[str, Any] = {
        "num_key_value_heads": keys.attention__head_count_kv or keys.attention__head_count,
        "rms_norm_eps": keys.attention__layer_norm_rms_epsilon,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "rope_theta": keys.rope__freq_base,
        "rope_scaling": _rope(keys, architecture, rope_factors),
    }
    experts = {"num_experts": keys.expert_count, "num_experts_per_tok": keys.expert_used_count}
    experts["moe_intermediate_size"] = keys.expert_feed_forward_length
    match architecture:
        case "llama" if window:
            config |= {"model_type": "mistral", "sliding_window": window}
        case "phi3":
            trained = keys.rope__scaling__original_context_length or keys.context_length
            config |= {"sliding_window": window, "original_max_position_embeddings": trained}
        case "qwen3moe":
            config |= experts | {"norm_topk_prob": True}
        case "qwen35":
            config |= _delta_nets(keys, header)
        case "qwen35moe":
            shared = keys.expert_shared_feed_forward_length
            config |= _delta_nets(keys, header) | experts | {"shared_expert_intermediate_size": shared}
        case "gpt-oss":
            config |= {"num_local_experts": keys.expert_count, "num_experts_per_tok": keys.expert_used_count}
            config |= {"intermediate_size": keys.expert_feed_forward_length, "sliding_window": window}
        case "gemma4":
            config |= _gemma4(keys, header, rope_factors.get("rope_freqs.weight", []))
            if keys.expert_count:
                config |= experts | {"enable_moe_block": True, "top_k_experts": keys.expert_used_count}
        case "gemma3":
            is_27b, pattern = keys.block_count == _GEMMA_27B_LAYERS, keys.attention__sliding_window_pattern
            scalar = keys.embedding_length / keys.attention__head_count if is_27b else keys.head_size
            config |= {"sliding_window": window, "rope_local_base_freq": keys.rope__freq_base_swa}
            config |= {"query_pre_attn_scalar": scalar, "final_logit_softcapping": keys.final_logit_softcapping or None}
            if isinstance(pattern, list):
                config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
            else:
                config["sliding_window_pattern"] = pattern
    return config


def _delta_nets(keys: _Keys, header: Header) -> dict[str, Any]:
    recurrent = (keys.attention__recurrent_layers or [])[: keys.layers]
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent] or None,
        "full_attention_interval": keys.full_attention_interval,
        "linear_conv_kernel_dim": keys.ssm__conv_kernel,
        "linear_num_key_heads": keys.ssm__group_count,
        "linear_key_head_dim": keys.ssm__state_size,
        "linear_num_value_heads": keys.ssm__time_step_rank,
        "linear_value_head_dim": max(keys.ssm__inner_size // keys.ssm__time_step_rank, 1),
        "attention_bias": any(f"blk.{layer}.attn_q.bias" in header.tensors for layer in range(keys.layers)),
        "partial_rotary_factor": 1.0,  # unless its RoPE has another
    }


def _gemma4(keys: _Keys, header: Header, divisors: list[float]) -> dict[str, Any]:
    """The plain keys are those of the layers that have no window."""

    def of_each_layer(name: str, value: int | list[int]) -> list[int]:
        if isinstance(value, list) and len(value) != keys.block_count:
            raise GgufError(f"its {name} has {len(value)} entries for {keys.block_count} layers")
        return value if isinstance(value, list) else [value] * keys.block_count

    if not isinstance(pattern := keys.attention__sliding_window_pattern, list) or all(pattern):
        raise GgufError("its sliding_window_pattern must list the layers, and one must have no window")
    slides = of_each_layer("sliding_window_pattern", [*pattern])
    heads = of_each_layer("head_count_kv", keys.attention__head_count_kv or keys.attention__head_count)
    widths = of_each_layer("feed_forward_length", keys.feed_forward_length)
    turning = divisors.count(1)
    if 2 * len(divisors) != keys.head_size or not all(divisor > _STILL for divisor in divisors[turning:]):
        raise GgufError("its rope_freqs.weight is missing, or is not that of proportional RoPE")
    table = header.tensors.get("per_layer_token_embd.weight") or header.tensors["token_embd.weight"]
    proportional = {"rope_type": "proportional", "rope_theta": keys.rope__freq_base}
    proportional["partial_rotary_factor"] = min((2 * turning + 0.01) / keys.head_size, 1)
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": keys.attention__sliding_window,
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            layer: {"head_dim": keys.attention__key_length_swa if each else keys.head_size}
            | {"num_key_value_heads": heads[layer]}
            for layer, each in enumerate(slides)
        },
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": keys.attention__shared_kv_layers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": table.shape[0],
        "final_logit_softcapping": keys.final_logit_softcapping or None,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": keys.rope__freq_base_swa},
            "full_attention": proportional,
        },
    }


def _rope(keys: _Keys, architecture: str, factors: Mapping[str, list[float]]) -> dict[str, Any]:
    rope: dict[str, Any] = {"frequency_divisors": factors.get("rope_freqs.weight")}
    if (turned := keys.rope__dimension_count) and turned != keys.head_size:
        rope["partial_rotary_factor"] = (turned + 0.01) / keys.head_size  # which is multiplied, and rounded down
    rope["original_max_position_embeddings"] = keys.rope__scaling__original_context_length
    if long := factors.get("rope_factors_long.weight"):
        rope |= {"long_factor": long, "short_factor": factors.get("rope_factors_short.weight")}
        return rope | {"rope_type": "longrope", "attention_factor": keys.rope__scaling__attn_factor}
    if not (factor := keys.rope__scaling__factor or keys.rope__scale_linear) or keys.rope__scaling__type == "none":
        return rope
    if (truncates := keys.rope__scaling__yarn_truncate) is None:  # earlier files have no such key
        truncates = architecture != "gpt-oss"
    return rope | {
        "rope_type": keys.rope__scaling__type,
        "factor": factor,
        "attention_factor": keys.rope__scaling__yarn_attn_factor,
        "beta_fast": keys.rope__scaling__yarn_beta_fast,
        "beta_slow": keys.rope__scaling__yarn_beta_slow,
        "truncate": truncates,
    }
