"""The graphs of Qwen3.5, Gemma 4 and gpt-oss against transformers, and that this test would notice a fault."""

from dataclasses import replace

import numpy as np
import pytest

from substrate.graph import evaluate, ops
from tests.support.architectures import their_logits
from tests.support.families import TEXT, TOLERANCE, seeded_family, their_family
from tests.support.programs import random_tokens, reference_logits, typical_error

TOKENS = random_tokens(170)  # past every window, and past transformers' chunks of the delta rule


@pytest.mark.parametrize("family", TEXT)
def test_graph_gives_transformers_logits(family):
    folder = seeded_family(family)
    np.testing.assert_allclose(reference_logits(folder, TOKENS), their_logits(their_family(folder), TOKENS), atol=3e-4)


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
