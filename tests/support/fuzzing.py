"""Strategies that the tests of several parsers share."""

from hypothesis import strategies as st

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e30, 1e30) | st.text(max_size=6)


def json_values(keys=st.text(max_size=3), scalars=SCALARS):  # noqa: B008
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4), max_leaves=10
    )


@st.composite
def damaged(draw, data, splinters=()):
    """`data`, with a few stretches replaced by random bytes or by `splinters`."""
    patches = st.binary(max_size=3) | st.sampled_from([b"", *splinters])
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(patches) + data[at + draw(st.sampled_from([0, 1, 2, 9, len(data)])) :]
    return data


@st.composite
def in_pieces(draw, data):
    """As a network might deliver it."""
    cuts = sorted({0, len(data), *draw(st.lists(st.integers(0, len(data)), max_size=8))})
    return [data[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
