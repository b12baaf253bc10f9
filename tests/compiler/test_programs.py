"""Compiled programs against the graph's NumPy evaluation."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.build import usable_instruction_sets
from substrate.compiler.pipeline import compile_program
from substrate.compiler.plan import plan_program
from substrate.graph import layers, ops
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from tests.support.checkpoints import ODD_SHAPES, make_checkpoint
from tests.support.programs import load_program, logits_of, random_tokens, reference_logits, relative_error

TOLERANCE = {"bf16": 0.015, "int8": 0.05, "int7": 0.06, "int6": 0.1, "int5": 0.18, "int4": 0.35}
INSTRUCTION_SETS = usable_instruction_sets()
QUICK_SETS = dict.fromkeys(TOLERANCE, INSTRUCTION_SETS[0]) | {"int7": "avx2", "int6": "avx2"}
QUICK_SHAPES = {("ragged", "int8"), ("wide heads", "bf16"), ("four share", "int8")}  # test_lora.py shares the first two


@pytest.mark.parametrize(
    ("weights", "instruction_set"),
    [
        pytest.param(weights, each, marks=() if weights == "int8" or each == QUICK_SETS[weights] else pytest.mark.full)
        for weights in TOLERANCE
        for each in INSTRUCTION_SETS
    ],
)
async def test_each_format_gives_the_reference_logits(tiny, device, weights, instruction_set):
    tokens = random_tokens(300)
    logits = await logits_of(device, load_program(tiny, weights, instruction_set), tokens, chunk=61)
    assert relative_error(logits, reference_logits(tiny, tokens)) < TOLERANCE[weights]


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        pytest.param(shape, weights, marks=() if (shape, weights) in QUICK_SHAPES else pytest.mark.full)
        for shape in ODD_SHAPES
        for weights in ("bf16", "int8", "int7", "int5")
    ],
)
async def test_odd_shapes_give_the_reference_logits(tmp_path, device, shape, weights):
    folder, tokens = make_checkpoint(tmp_path, **ODD_SHAPES[shape]), random_tokens(150)
    logits = await logits_of(device, load_program(folder, weights), tokens, chunk=37)
    assert relative_error(logits, reference_logits(folder, tokens)) < TOLERANCE[weights]


@pytest.mark.full
@pytest.mark.parametrize(
    "widest",
    [
        {"hidden_size": 8, "num_attention_heads": 2047, "head_dim": 512},  # its tile is six whole rows
        {"hidden_size": 2**20, "num_attention_heads": 1, "head_dim": 2, "intermediate_size": 2, "vocab_size": 4},
    ],
)
async def test_the_widest_rows_that_a_graph_may_have_fit_a_threads_stack(tmp_path, device, widest):
    folder, tokens = make_checkpoint(tmp_path, num_hidden_layers=1, **widest), [0, 1, 2, 3, 2, 1, 0]
    logits = await logits_of(device, load_program(folder, "bf16", pages=1), tokens)
    assert relative_error(logits, reference_logits(folder, tokens)) < TOLERANCE["bf16"]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", [8, 4])
async def test_products_at_the_bounds_of_their_16_bit_sums_are_right(
    tmp_path, monkeypatch, device, bits, instruction_set
):
    """A row times itself meets Cauchy-Schwarz exactly. These rows, once rotated, are flat, or one or two spikes."""
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)], np.float32)
    random = np.random.default_rng(0)
    rotated = [hadamard, spikes := np.eye(128), spikes + np.roll(spikes, 1, 1), random.standard_normal((128, 128))]
    rows = np.vstack([sign * each[::4] @ hadamard for each in rotated for sign in (1, -1)]).astype(np.float32)
    rows *= 10 ** (random.uniform(-6, 6, (len(rows), 1)) if bits == 8 else 0) / np.linalg.norm(
        rows, axis=1, keepdims=True
    )
    identity = np.eye(len(rows), dtype=np.float32)
    save_file({"in.weight": rows, "self.weight": rows, "out.weight": identity}, tmp_path / "model.safetensors")
    products = layers.linear(layers.embed("in", *rows.shape), "self", len(rows))
    # A program's last product is never 4 bits wide.
    graph = layers.decoder(layers.linear(products, "out", len(rows)) if bits == 4 else products, context=512)
    tensors = Tensors(Checkpoint.open(str(tmp_path)), ops.weights_of(graph))
    monkeypatch.setattr("substrate.compiler.calibrate.factors_for", lambda x, _: np.ones(len(x), np.float32))
    program = CpuProgram(compile_program(plan_program(graph, bits), tensors, [0], instruction_set).executable, 32)

    actual = await logits_of(device, program, list(range(len(rows))))
    lengths = np.linalg.norm(rows, axis=1)
    scale = np.outer(lengths, lengths)
    assert np.abs((actual - rows @ rows.T) / scale).max() < (0.04 if bits == 8 else 0.5)  # a wrap gives 2
