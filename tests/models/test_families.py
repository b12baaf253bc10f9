"""The graphs of Qwen3.5, Gemma 4 and gpt-oss against transformers, and that this test would notice a fault."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from substrate.graph import evaluate, ops
from substrate.registry.blueprints.sources import Source
from tests.support.architectures import their_logits
from tests.support.families import TEXT, TOLERANCE, add_draft_head, save_family, seeded_family, their_family
from tests.support.programs import random_tokens, reference, reference_logits, tensors_of, typical_error

TOKENS = random_tokens(170)  # past every window, and past transformers' chunks of the delta rule


@pytest.mark.parametrize("family", TEXT)
def test_graph_gives_transformers_logits(family):
    folder = seeded_family(family)
    np.testing.assert_allclose(reference_logits(folder, TOKENS), their_logits(their_family(folder), TOKENS), atol=3e-4)


def stacked_experts(tensors):
    """A head's experts are released one by one in Qwen3.5, and in these two tensors in Qwen3.6."""

    def stacked(part):
        names = [f"mtp.layers.0.mlp.experts.{expert}.{part}_proj.weight" for expert in range(len(router))]
        return torch.stack([tensors.pop(name) for name in names])

    if (router := (tensors := dict(tensors)).get("mtp.layers.0.mlp.gate.weight")) is not None:
        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.cat([stacked("gate"), stacked("up")], 1)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = stacked("down")
    return tensors


@torch.no_grad()
def their_drafts(model, tensors, tokens):
    """The head's logits as vLLM computes them, but with transformers' layers; and the hidden rows that it took."""

    def norm(name, x):
        return torch.func.functional_call(model.model.norm, {"weight": head[f"{name}.weight"]}, x)

    head = {name.removeprefix("mtp."): x.float() for name, x in stacked_experts(tensors).items() if "mtp." in name}
    body = copy.deepcopy(model.model)
    body.layers, body.config.layer_types, body.config.num_hidden_layers = body.layers[-1:], ["full_attention"], 1
    own = {name: x for name, x in head.items() if "fc" not in name}
    body.load_state_dict(own | {"embed_tokens.weight": body.embed_tokens.weight})
    hidden = model.model(tokens[:, :-1]).last_hidden_state
    both = norm("pre_fc_norm_embedding", body.embed_tokens(tokens[:, 1:])), norm("pre_fc_norm_hidden", hidden)
    rows = body(inputs_embeds=torch.cat(both, -1) @ head["fc.weight"].T, use_cache=False).last_hidden_state
    return model.lm_head(rows)[0].numpy(), hidden[0].numpy()


@pytest.mark.parametrize(
    ("family", "stored"), [("qwen3_5", dict), *(("qwen3_5_moe", x) for x in (dict, stacked_experts))]
)
def test_the_multi_token_head_reads_the_normed_hidden_rows_and_the_next_tokens(tmp_path, family, stored):
    folder, tokens = add_draft_head(shutil.copytree(seeded_family(family), tmp_path / "model")), TOKENS[:40]
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(stored(tensors), folder / "model.safetensors")
    expected, hidden = their_drafts(their_family(seeded_family(family)), tensors, torch.tensor([tokens]))
    np.testing.assert_allclose(reference(folder, evaluate.Given(tokens[:-1]), output=1), hidden, atol=3e-4)
    np.testing.assert_allclose(reference(folder, evaluate.Given(tokens[1:], hidden), 1), expected, atol=3e-4)


def skipped(op):
    return ops.Scale(1.0)


@pytest.mark.parametrize(
    ("family", "kind", "spoil"),
    [
        ("qwen3_5", ops.DeltaRule, lambda op: replace(op, fade_biases=op.log_rates)),
        ("qwen3_5", ops.Sigmoid, lambda op: ops.Tanh()),
        ("qwen3_5_moe", ops.Gate, lambda op: ops.Add()),
        ("gemma4", ops.PlainRmsNorm, lambda op: replace(op, size=op.size // 2)),
        ("gemma4", ops.SoftCap, lambda op: replace(op, limit=op.limit * 1.2)),
        ("gemma4_moe", ops.Route, lambda op: replace(op, gains=None)),
        ("gemma4_small", ops.Gain, skipped),
        ("gemma4_small", ops.Slice, lambda op: replace(op, first=0)),
        ("gpt_oss", ops.Attention, lambda op: replace(op, sinks=None)),
        ("gpt_oss", ops.Attention, lambda op: replace(op, window=0)),
        ("gpt_oss", ops.Clamp, lambda op: replace(op, high=100.0)),
        ("gpt_oss", ops.Silu, lambda op: ops.Silu()),
        ("gpt_oss", ops.ExpertLinear, lambda op: replace(op, biases=None)),
    ],
)
def test_a_fault_in_an_operation_is_past_what_a_program_is_allowed(monkeypatch, family, kind, spoil):
    right, value_of = reference_logits(folder := seeded_family(family), TOKENS), evaluate.value_of
    monkeypatch.setattr(
        evaluate, "value_of", lambda x, *rest: value_of(replace(x, op=spoil(x.op)) if type(x.op) is kind else x, *rest)
    )
    assert typical_error(reference_logits(folder, TOKENS), right) > 2 * TOLERANCE["bf16"]


def test_a_draft_head_may_have_a_file_of_its_own(tmp_path):
    whole = add_draft_head(save_family(tmp_path, "qwen3_5")) / "model.safetensors"
    tensors, index = load_file(whole), tmp_path / "model.safetensors.index.json"
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else whole.name for name in tensors}
    for file in set(files.values()):
        save_file({name: x.clone() for name, x in tensors.items() if files[name] == file}, tmp_path / f"{file}.new")
        (tmp_path / f"{file}.new").replace(tmp_path / file)
    index.write_text(json.dumps({"weight_map": files}))
    assert len(tensors_of(blueprint := Source(str(tmp_path)).read()).files) == 2 and blueprint.network.draft_head
    index.write_text(json.dumps({"weight_map": dict.fromkeys(files, "deleted.safetensors")}))
    assert len(tensors_of(blueprint := Source(str(tmp_path)).read()).files) == 1 and not blueprint.network.draft_head
