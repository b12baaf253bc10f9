"""Any settings of RoPE give transformers' frequencies and gain."""

import msgspec
import numpy as np
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from substrate.models.rope import Rope, rope_angles

CONTEXT = 4096
TRAINED = {"original_max_position_embeddings": st.integers(16, CONTEXT)}
GAIN = {"attention_factor": st.floats(0.5, 2)}


def scaling(name, needed, optional=None):
    common = {"rope_type": st.just(name), "rope_theta": st.floats(10, 1e8), "factor": st.floats(1, 64)}
    return st.fixed_dictionaries(common | needed, optional=optional or {})


@st.composite
def heads_and_settings(draw):
    half = draw(st.integers(1, 64))
    factors = st.lists(st.floats(0.5, 64), min_size=half, max_size=half)
    turns = {"beta_fast": st.floats(8, 64), "beta_slow": st.floats(0.5, 2), "truncate": st.booleans()}
    return 2 * half, draw(
        scaling("linear", {})
        | scaling("llama3", TRAINED | {"low_freq_factor": st.floats(0.5, 2), "high_freq_factor": st.floats(3, 32)})
        | scaling("yarn", TRAINED, GAIN | turns | dict.fromkeys(["mscale", "mscale_all_dim"], st.floats(0.5, 2)))
        | scaling("longrope", TRAINED | {"short_factor": factors, "long_factor": factors}, GAIN)
    )


@given(heads_and_settings())
def test_the_frequencies_and_the_gain_are_those_of_transformers(drawn):
    head_size, settings = drawn
    ours = rope_angles(msgspec.convert(settings, Rope), 10_000, head_size, CONTEXT).op
    config = transformers.LlamaConfig(head_dim=head_size, max_position_embeddings=CONTEXT, rope_parameters={**settings})
    for length, frequencies in [(1, ours.frequencies), (CONTEXT + 1, ours.long_frequencies or ours.frequencies)]:
        theirs, gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, seq_len=length)
        np.testing.assert_allclose([*frequencies, ours.gain], [*theirs.tolist(), gain], rtol=1e-4)
