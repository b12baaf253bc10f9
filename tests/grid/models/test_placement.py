import math
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from substrate.grid.models.placement import Site, Wish, place

NODES, MODELS = "abcde", "vwxyz"
sites = st.tuples(*(st.builds(Site, st.just(x), st.integers(0, 99), st.sets(st.sampled_from(MODELS))) for x in NODES))
wishes = st.tuples(
    *(
        st.builds(Wish, st.just(x), st.integers(1, 6), st.integers(1, 40), st.sets(st.sampled_from(NODES)))
        for x in MODELS
    )
)


@given(wishes, sites, st.randoms())
def test_every_node_works_out_the_same_and_it_stays_once_it_is_carried_out(wishes, sites, draw):
    placed = place(wishes, sites)
    assert place(draw.sample(wishes, 5), draw.sample(sites, 5)) == placed
    for wish in wishes:
        assert {*placed[wish.name]} <= wish.allowed
        assert len({*placed[wish.name]}) == min(wish.replicas, len(wish.allowed))
    after = [replace(x, free_bytes=draw.randrange(99), holds={m for m in placed if x.name in placed[m]}) for x in sites]
    assert {m: {*nodes} for m, nodes in place(wishes, after).items()} == {m: {*nodes} for m, nodes in placed.items()}


def test_models_go_where_there_is_most_room():
    placed = place([Wish("small", 1, 3, "ab"), Wish("large", 1, 8, "ab")], [Site("a", 10), Site("b", 6)])
    assert placed == {"large": ["a"], "small": ["b"]}


def test_demand_adds_replicas_and_a_pin_always_counts():
    sites = [Site("a", 9), Site("b", 5), Site("c", 1, pins={"m"})]
    placed = [place([Wish("m", 1, 1, "abc", demand=busy)], sites)["m"] for busy in (0.5, 0.9, 1.9)]
    assert placed == [["c"], ["c", "a"], ["c", "a", "b"]]


def test_an_adapter_goes_only_where_its_base_is():
    wishes = [Wish("lora", math.inf, 1, "abc", "base"), Wish("base", 2, 5, "abc"), Wish("own", 9, 1, "abc", "pinned")]
    placed = place(wishes, [Site("a", 9), Site("b", 8), Site("c", 1, {"pinned"})])
    assert ({*placed["lora"]}, placed["own"]) == ({"a", "b"}, ["c"])
