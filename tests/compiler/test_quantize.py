import re
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from substrate.compiler.quantize import INT4_LEVELS, MAX_HALF_NORM, as_bf16, round_evenly, round_to_int4

GROUPS = st.sampled_from([32, 64, 128]).flatmap(
    lambda size: arrays(np.float32, (4, size), elements=st.floats(-(2.0**40), 2.0**40, width=32))
)


def longest_half(values):
    return np.sqrt(np.square(values.astype(np.int64)).reshape(-1, 8, 2, 2).sum(axis=(1, 3))).max()


@given(GROUPS, st.booleans())
def test_8_bit_codes_are_within_half_a_step_and_keep_the_bound_of_narrow_sums(groups, narrow_sums):
    codes, scales = round_evenly(groups, 8, narrow_sums)
    values = codes.astype(np.int64) - 128
    assert np.abs(values).max() <= 127 and (not narrow_sums or longest_half(values) <= MAX_HALF_NORM)
    assert (np.abs(values * scales[:, None] - groups) <= 0.501 * scales[:, None]).all()


@given(GROUPS, st.integers(5, 7), st.booleans())
def test_narrower_even_codes_fit_their_bits_and_keep_the_bound(groups, bits, narrow_sums):
    codes, scales = round_evenly(groups, bits, narrow_sums)
    values = codes.astype(np.int64) - 2 ** (bits - 1)
    assert codes.max() < 2**bits and (not narrow_sums or longest_half(values) <= MAX_HALF_NORM)
    assert (np.abs(values * scales[:, None] - groups) <= 1.001 * np.abs(scales[:, None])).all()


@pytest.mark.parametrize(("bits", "most"), [(5, 0.0027), (6, 0.00068), (7, 0.00017)])
def test_each_further_bit_leaves_a_quarter_of_the_error(bits, most):
    groups = np.random.default_rng(0).standard_normal((2000, 128), np.float32)
    codes, scales = round_evenly(groups, bits, narrow_sums=False)
    assert np.square((codes - np.float32(2 ** (bits - 1))) * scales[:, None] - groups).mean() < most


@given(GROUPS)
def test_4_bit_codes_keep_the_bound_and_lose_less_than_they_keep(groups):
    codes, scales = round_to_int4(groups)
    assert longest_half(INT4_LEVELS[codes]) <= MAX_HALF_NORM
    errors = np.linalg.norm(INT4_LEVELS[codes] * scales[:, None].astype(float) - groups, axis=1)
    assert (errors <= np.linalg.norm(groups.astype(float), axis=1) + 1e-17).all()


@pytest.mark.parametrize(("size", "most"), [(32, 0.008), (128, 0.009)])
def test_4_bits_lose_less_than_the_best_fixed_scale_would(size, most):
    groups = np.random.default_rng(0).standard_normal((2000, size), np.float32)
    codes, scales = round_to_int4(groups)
    assert np.square(INT4_LEVELS[codes] * scales[:, None] - groups).mean() < most  # Lloyd-Max gives 0.0095


def test_the_kernels_have_the_same_levels():
    header = (files("substrate.compiler") / "kernels" / "formats.h").read_text()
    levels = re.search(r"INT4_LEVELS\[16\] = {(.*)}", header)[1]
    assert [int(level) - 128 for level in levels.split(",")] == INT4_LEVELS.tolist()


def test_every_bfloat16_is_rounded_to_as_ml_dtypes_does_from_both_sides_and_from_ties():
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    values = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    np.testing.assert_array_equal(as_bf16(values), values.astype(ml_dtypes.bfloat16).view(np.uint8))
