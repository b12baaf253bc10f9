"""What only a new architecture could ask for. tests/models/test_limits.py has what a config can."""

import pytest

from substrate.graph import layers
from substrate.graph.ops import CrossKV

X = layers.embed("tokens", 10, 1026)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (layers.add_positions(X, "places", 100, first=1), "places.weight has 100 positions, and the context needs 101"),
        (layers.rms_norm(X, "norm", 1e-6, head_size=513), "a head would have 513 values"),
        (layers.cross_attend(X, CrossKV(0, 16, 513, 513)), "a head would have 513 values"),
        (layers.store_cross_kv(X, X, CrossKV(0, 16, 1026, 513)), "a head would have 513 values"),
        (layers.scale(X, float("nan")), "the factor of its Scale would be beyond float32"),
    ],
)
def test_a_graph_that_no_kernel_could_run_is_refused(output, words):
    with pytest.raises(ValueError, match=words):
        layers.encoder(output, context=100)


def test_a_table_of_just_enough_positions_and_a_norm_of_a_whole_row_pass():
    output = layers.rms_norm(layers.add_positions(X, "places", 101, first=1), "norm", 1e-6)
    assert layers.encoder(output, context=100).outputs == (output,)
