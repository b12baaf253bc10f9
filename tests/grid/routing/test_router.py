import itertools
import random
from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from substrate.grid.routing.router import Gist, Router, prefixes_of

PLAIN = Gist("m")


@dataclass(eq=False)
class Node:
    name: str
    requests: int = 0
    round_trip_ms: float = 0.3
    step: float = 10.0
    load: float = 0.0

    def step_ms(self, model):
        return self.step

    def load_ms(self, model):
        return self.load


def order(me, *regions, gist=PLAIN, router=None):
    return "".join(each.name for each in (router or Router(me, random.Random(0))).route(gist, regions))


def test_a_request_stays_unless_another_node_is_less_loaded_faster_or_has_the_model_resident():
    for own, first in ((Node("a"), "a"), (Node("a", 1), "b"), (Node("a", step=20), "b"), (Node("a", load=900), "b")):
        assert order(own, [Node("b"), own])[0] == first


def test_busy_nodes_do_not_swap_requests_for_a_small_gain():
    own = Node("a", 9)
    assert order(own, [Node("b", 7), own]) == "ab"


def test_a_far_region_comes_after_the_near_one_however_idle_it_is():
    assert order(Node("x"), [Node("a", 50), Node("b", 9)], [Node("c")]) == "bac"


def test_a_region_that_keeps_refusing_gets_one_try_before_the_next_until_it_has_room_again():
    router, regions = Router(Node("x"), random.Random(0)), ([Node("a"), Node("b", 1)], [Node("c")])
    assert [order(None, *regions, router=router) for _ in range(6)][::5] == ["abc", "acb"]
    seconds = [list(itertools.islice(router.route(PLAIN, regions), 2))[1].name for _ in range(40)]
    assert seconds[-10:] == ["b"] * 10


def test_a_known_prefix_outweighs_a_little_load_and_not_a_lot():
    router, a, b = Router(Node("x"), random.Random(0)), Node("a"), Node("b")
    for home, other in ((a, b), (b, a)):
        router.note_sent(Gist("m", prefixes_of("t", "w" * 300)), home)
        longer, other.requests = Gist("m", prefixes_of("t", "w" * 900)), 0
        for load, stays in ((1, True), (5, False)):
            home.requests = load
            assert order(None, [a, b], gist=longer, router=router)[0] == (home if stays else other).name


def test_tenants_share_no_prefix():
    assert not {*prefixes_of("t", "w" * 999)} & {*prefixes_of("u", "w" * 999)}


@given(st.binary(min_size=1, max_size=8), st.lists(st.integers(0, 99), min_size=1, max_size=40))
def test_every_entry_sends_a_robots_requests_to_one_node(robot, loads):
    nodes = [Node(str(n), load) for n, load in enumerate(loads)]
    routers = [Router(me, random.Random(me.name)) for me in nodes]
    assert len({next(router.route(Gist("m", sender=robot), [nodes])) for router in routers}) == 1


def test_entries_with_the_same_old_news_do_not_all_pick_one_node():
    nodes = [Node(str(n), n) for n in range(100)]
    firsts = Counter(next(Router(Node("x"), random.Random(n)).route(PLAIN, [nodes])).requests for n in range(1000))
    assert max(firsts.values()) < 60
    assert sum(count for load, count in firsts.items() if load < 50) > 800
