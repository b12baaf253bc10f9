import msgpack
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.budget import Budget
from substrate.core.errors import BudgetError, Failure
from substrate.core.traces import Estimate
from substrate.grid.peers import codec
from substrate.grid.peers.messages import Hello

texts = st.text(st.characters(codec=None))  # lone surrogates too, which JSON can carry
plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts | st.binary()
values = st.recursive(
    plain | st.builds(Budget, st.none() | st.floats(1, 9), streamed=st.booleans()),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(texts, inner),
)


@given(st.lists(values, min_size=1, max_size=3))
def test_values_arrive_as_they_were_sent(sent):
    assert codec.decode(codec.list_head(len(sent)) + b"".join(map(codec.encode, sent))) == sent


def test_only_listed_classes_are_made():
    popen = [msgpack.ExtType(0, b"Popen"), {"args": "true"}]
    assert codec.decode(msgpack.packb(popen)) is None
    assert codec.decode_calls(msgpack.packb([[1, 0, popen]])) == [[1, 0, codec.Unknown("Popen")]]


def test_a_field_from_a_later_release_is_passed_over_in_a_reply():
    new = [msgpack.ExtType(0, b"Novelty"), {}]
    assert codec.decode(msgpack.packb([msgpack.ExtType(0, b"Hello"), {"stock": 3, "new": new}])) == Hello(3)


@given(values)
def test_a_call_with_a_field_from_a_later_release_is_marked_and_those_beside_it_are_whole(other):
    later = [[msgpack.ExtType(0, b"Sampling"), {"top_k": 3, "top_a": 0.5}]]
    frames = [[1, 0, other], [2, 0, later], [3, 0, Hello(3)]]
    assert codec.decode_calls(codec.encode(frames)) == [
        frames[0],
        [2, 0, codec.Unknown("top_a of Sampling")],
        frames[2],
    ]


def test_an_error_keeps_its_class_and_fields():
    error = BudgetError("too slow", status=503, code="budget_unmeetable")
    error.predicted_ms, error.estimate, error.cause = 12.5, Estimate(1, 2, 3, 4, 0.5), "busy"
    arrived = codec.decode(codec.encode(Failure.of(error))).as_error()
    assert (type(arrived), vars(arrived)) == (BudgetError, vars(error))
