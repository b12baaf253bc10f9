import json
from itertools import combinations

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.compiler.demands import name_of
from substrate.compiler.emit import emit
from substrate.compiler.plan import plan_program, tensor_bytes
from substrate.models.architectures import llama
from tests.support.checkpoints import CONFIG
from tests.support.shapes import LLAMAS


def plan_of(bits=8, **changes):
    return plan_program(
        llama.build(msgspec.json.decode(json.dumps(CONFIG | changes), type=llama.Config), None).graph, bits
    )


def real_sized(layers):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    return plan_of(num_hidden_layers=layers, num_attention_heads=9, num_key_value_heads=3, **sizes)


def test_a_layer_is_fused_into_eight_phases():
    def names(kernel):
        return [type(x.op).__name__ for x in kernel.tensors if not getattr(x.op, "for_adapters", False)]

    phases = [[names(kernel) for kernel in phase if not kernel.for_adapters] for phase in real_sized(3).phases]
    assert list(filter(None, phases))[1:9] == [
        [["Matmul", "Rotate"], ["Matmul", "Rotate", "WriteCache"], ["Matmul", "WriteCache"]],
        [["AttendParts"]],
        [["Attend", "Quantize"]],
        [["Matmul", "Add"]],
        [["RmsNorm", "Quantize"]],
        [["Matmul", "Silu", "Matmul", "Multiply", "Quantize"]],
        [["Matmul", "Add"]],
        [["RmsNorm", "Quantize"]],
    ]


@pytest.mark.parametrize("kv_heads", [8, 2])
def test_one_stream_of_a_large_model_has_tiles_for_many_threads(kv_heads):
    plan = plan_of(**LLAMAS["8B"] | {"num_hidden_layers": 2, "num_key_value_heads": kv_heads})
    tiles = {}
    for phase in plan.phases:
        count = sum(-(-kernel.width // kernel.tile[1]) for kernel in phase if not kernel.for_adapters)
        tiles[name_of(phase)] = max(count, tiles.get(name_of(phase), 0))
    assert {name for name, count in tiles.items() if count < 63} <= {
        "q_proj, k_proj, v_proj",  # a tile is a head: 48 or 36
        "adapters, skipped",
        *(name for name in tiles if "quantize" in name),  # microseconds each
    }


def test_more_layers_add_neither_code_nor_scratch():
    shallow, deep = real_sized(4), real_sized(200)
    assert emit(deep, "avx2").count("static void") == emit(shallow, "avx2").count("static void")
    assert deep.scratch_bytes == shallow.scratch_bytes


@given(
    st.sampled_from([4, 8, 16]),
    st.integers(1, 700),
    st.integers(1, 700),
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 70),
)
def test_values_are_made_before_they_are_read_and_never_overlap(bits, hidden, inner, kv_heads, sharing, half_head):
    heads = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * sharing, "head_dim": 2 * half_head}
    plan = plan_of(bits, hidden_size=hidden, intermediate_size=inner, mlp_bias=True, **heads)
    home = {tensor: kernel for phase in plan.phases for kernel in phase for tensor in kernel.tensors}
    last_read = {}
    for tensor, kernel in home.items():
        for x in tensor.inputs:
            assert home[x] is kernel or home[x].phase < kernel.phase
            last_read[x] = max(last_read.get(x, 0), kernel.phase)

    def end(x):
        return plan.scratch[x] + tensor_bytes(x, plan.limits)

    assert max(map(end, plan.scratch)) <= plan.scratch_bytes
    for a, b in combinations(plan.scratch, 2):
        if home[b].phase <= last_read.get(a, home[a].phase):
            assert end(a) <= plan.scratch[b] or end(b) <= plan.scratch[a]
