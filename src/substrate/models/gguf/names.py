"""The names that a GGUF file's tensors have in the checkpoint that it was made from."""

import re

EXPERT = "#"  # stands for an expert's number
_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,4})\.)?(?P<own>(?P<module>.+?)(?P<part>\.weight|\.bias)?)")
_PROJECTIONS = "gate", "up", "down"

# A key is a module, whose weight and bias keep their last word, or else a tensor's whole name. A value has two names
# if the converter puts the rows of one tensor after those of another.
_DECODER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")}
_LAYER |= {f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS}
_LAYER |= {f"ffn_{x}_exps": f"mlp.experts.#.{x}_proj" for x in _PROJECTIONS}
_LAYER |= {"ffn_gate_up_exps": "mlp.experts.#.gate_proj mlp.experts.#.up_proj"}
_LAYER |= {"attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_LAYER |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.gate"}
_LAYER |= {"post_attention_norm": "post_attention_layernorm"}
_GEMMA3_LAYER = _LAYER | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _DECODER | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA4_LAYER = {theirs: ours.replace("mlp.experts", "experts") for theirs, ours in _GEMMA3_LAYER.items()} | {
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_QWEN35_LAYER = _LAYER | {f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS}
_QWEN35_LAYER |= {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_beta_alpha": "linear_attn.in_proj_b linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_DRAFT_HEAD = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_BERT = {
    "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "token_embd_norm": "bert.embeddings.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
}
_BERT_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_MODELS = {"bert": _BERT, "gemma4": _GEMMA4}
_LAYERS = {
    "bert": _BERT_LAYER,
    "gemma3": _GEMMA3_LAYER,
    "gemma4": _GEMMA4_LAYER,
    "gpt-oss": _LAYER | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "phi3": _LAYER | {"ffn_up": "mlp.gate_up_proj"},
    "qwen35": _QWEN35_LAYER,
    "qwen35moe": _QWEN35_LAYER,
}


def original_names(architecture: str, name: str, layers: int) -> list[str]:
    """Empty if it has no place in the architecture. A multi-token head is the block after the last of the `layers`."""
    if not (parts := _NAME.fullmatch(name)):
        return []
    if parts["layer"] is None:
        return _found_in(_MODELS.get(architecture, _DECODER), parts, "")
    table, layer = _LAYERS.get(architecture, _LAYER), int(parts["layer"])
    if table is _QWEN35_LAYER and layer == layers:
        return _found_in(_DRAFT_HEAD, parts, "") or _found_in(table, parts, "mtp.layers.0.")
    return _found_in(table, parts, f"{'bert.encoder.layer' if architecture == 'bert' else 'model.layers'}.{layer}.")


def _found_in(table: dict[str, str], parts: re.Match[str], prefix: str) -> list[str]:
    if whole := table.get(parts["own"]):
        return [prefix + name for name in whole.split()]
    return [prefix + module + parts["part"] for module in table.get(parts["module"], "").split()]
