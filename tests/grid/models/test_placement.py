import math
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from substrate.grid.models.placement import Holder, Wish, place

NODES, MODELS = "abcde", "vwxyz"
holders = st.tuples(
    *(st.builds(Holder, st.just(x), st.integers(0, 99), st.sets(st.sampled_from(MODELS))) for x in NODES)
)
wishes = st.tuples(
    *(
        st.builds(Wish, st.just(x), st.integers(1, 6), st.integers(1, 40), st.sets(st.sampled_from(NODES)))
        for x in MODELS
    )
)


@given(wishes, holders, st.randoms())
def test_every_node_works_out_the_same_and_it_stays_once_it_is_carried_out(wishes, holders, draw):
    placed = place(wishes, holders)
    assert place(draw.sample(wishes, 5), draw.sample(holders, 5)) == placed
    for wish in wishes:
        assert {*placed[wish.name]} <= wish.allowed
        assert len({*placed[wish.name]}) == min(wish.replicas, len(wish.allowed))
    after = [
        replace(x, free_bytes=draw.randrange(99), holds={m for m in placed if x.name in placed[m]}) for x in holders
    ]
    assert {m: {*nodes} for m, nodes in place(wishes, after).items()} == {m: {*nodes} for m, nodes in placed.items()}


def test_models_go_where_there_is_most_room():
    placed = place([Wish("small", 1, 3, "ab"), Wish("large", 1, 8, "ab")], [Holder("a", 10), Holder("b", 6)])
    assert placed == {"large": ["a"], "small": ["b"]}


def test_a_pin_always_counts_as_a_replica():
    holders = [Holder("a", 9), Holder("b", 5), Holder("c", 1, pins={"m"})]
    placed = [place([Wish("m", count, 1, "abc")], holders)["m"] for count in (1, 2, 3)]
    assert placed == [["c"], ["c", "a"], ["c", "a", "b"]]


def test_an_adapter_goes_only_where_its_base_is():
    wishes = [Wish("lora", math.inf, 1, "abc", "base"), Wish("base", 2, 5, "abc"), Wish("own", 9, 1, "abc", "pinned")]
    placed = place(wishes, [Holder("a", 9), Holder("b", 8), Holder("c", 1, {"pinned"})])
    assert ({*placed["lora"]}, placed["own"]) == ({"a", "b"}, ["c"])
