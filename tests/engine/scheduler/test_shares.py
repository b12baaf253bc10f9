"""Tenants' shares of the device and of the cache, in the simulator."""

from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.core.shares import has_room
from substrate.engine.scheduler.jobs import Demand
from tests.support.simulator import Request, Simulator, poisson

CAPACITY = 36  # requests a second, of the simulator's default shape
BUDGETS = [150, 200, 300, 5000, 60_000, None]


def on_time(requests):
    kept = [x for x in requests if x.outcome == "answered" and x.ended_ms <= x.at_ms + x.budget_ms]
    return len(kept) / len(requests)


def spent_while_both_asked(simulator, seconds, *floods):
    """All hang up at the end, so that no backlog is counted."""
    requests = [request for flood in floods for request in flood]
    for request in requests:
        request.hang_up_ms = seconds * 1000 - request.at_ms
    simulator.run(requests)
    return simulator.spent_ms


@pytest.mark.parametrize("budgets", [*([each] for each in BUDGETS), BUDGETS], ids=str)
def test_a_flood_takes_nothing_from_a_tenant_inside_its_reservation(budgets):
    rate = 10 * CAPACITY / len(budgets)
    flood = [x for seed, ms in enumerate(budgets) for x in poisson(rate, 12, seed, budget_ms=ms, share="flood")]
    robots = poisson(3, 12, 99, budget_ms=400, share="robots")
    Simulator(reserved={"robots": 0.4}).run(flood + robots)
    assert on_time(robots) >= 0.99
    if budgets != [150]:  # one such request needs more of the device than the reservation leaves
        assert sum(x.outcome == "answered" for x in flood) > 2 * len(robots)


def test_work_that_can_wait_does_not_lengthen_a_reserving_tenants_steps():
    def latency_ms(flood):
        robots = poisson(3, 12, 99, budget_ms=600, share="robots")
        Simulator(reserved={"robots": 0.6}).run(flood + robots)
        return median(x.ended_ms - x.at_ms for x in robots)

    assert latency_ms(poisson(10 * CAPACITY, 12, budget_ms=60_000, share="flood")) < 1.3 * latency_ms([])


def test_a_tenant_that_keeps_being_refused_is_left_a_short_backlog_and_the_device_stays_busy():
    flood, simulator = poisson(10 * CAPACITY, 25, budget_ms=60_000, share="flood"), Simulator(reserved={"other": 0.1})
    simulator.run(flood)
    assert sum(x.at_ms < 24_000 < x.ended_ms for x in flood if x.outcome == "answered") < 30
    assert simulator.spent_ms["flood"] > 0.95 * 25_000


@pytest.mark.parametrize("shape", [(24, 8), (300, 1), (8, 100)])
def test_promises_far_back_in_the_queue_are_kept_and_count_on_batching(shape):
    requests = Simulator().run([Request(n, *shape, budget_ms=8000) for n in range(250)])
    accepted = [x for x in requests if x.outcome != "refused"]
    assert on_time(accepted) == 1
    assert len(accepted) == 250 or max(x.ended_ms for x in accepted) > 0.45 * 8000


def test_a_step_that_ran_in_slivers_does_not_make_the_device_seem_slow():
    simulator = Simulator(noise=0)
    scheduler, queue = simulator.scheduler, simulator.queues[0]

    def predicted_ms(now_ms):
        request = Request(now_ms, budget_ms=60_000, queue=1)
        return scheduler.foresee(now_ms, simulator.queues[1], {0: (request.demand(), request.promise())}).predicted_ms

    before_ms = predicted_ms(0)
    scheduler.admit(0, queue, {"long": (Demand(256, 256), None)})
    for at_ms in range(0, 3000, 10):
        scheduler._start(at_ms, plan := scheduler._paused[0] if at_ms else scheduler.next_step(0), slice_ms=2)
        scheduler.paused(at_ms + 10)
    assert scheduler.next_step(3000) is plan
    scheduler.finished(3010, {"long": None})
    assert predicted_ms(3010) < 1.1 * before_ms


@pytest.mark.parametrize(("ours", "theirs"), [(None, None), (300, None), (None, 300), (300, 5000), (5000, 300)])
def test_time_goes_by_weight_whatever_the_budgets(ours, theirs):
    floods = poisson(60, 20, 1, budget_ms=ours, share="a"), poisson(60, 20, 2, budget_ms=theirs, share="b")
    spent_ms = spent_while_both_asked(Simulator(weights={"b": 3}), 20, *floods)
    assert 0.15 < spent_ms["a"] / spent_ms.total() < 0.4
    assert spent_ms.total() > 0.85 * 20_000


def test_an_unused_reservation_is_lent_to_best_effort_work():
    simulator = Simulator(reserved={"absent": 0.9})
    assert spent_while_both_asked(simulator, 5, poisson(60, 5, share="batch"))["batch"] > 0.95 * 5000


def test_long_best_effort_prompts_do_not_keep_another_tenant_out_of_the_cache():
    hogs = [Request(0, 400, 400, share="hog") for _ in range(30)]
    guest = Request(3000, 100, 8, share="guest")
    Simulator(pages=64).run([*hogs, guest])
    assert guest.ended_ms < min(hog.ended_ms for hog in hogs)
    assert {hog.outcome for hog in hogs} == {"answered"}


def test_promises_cannot_book_the_pages_that_another_tenant_has_reserved():
    hogs = [Request(0, 100, 60, budget_ms=600_000, share="hog") for _ in range(20)]
    owner = Request(100, 400, 8, budget_ms=5000, share="owner")
    Simulator(pages=64, reserved={"owner": 0.5}).run([*hogs, owner])
    assert on_time([owner]) == 1
    assert [hog.outcome for hog in hogs].count("answered") == 3


def test_a_step_does_not_pay_for_every_tenant_that_came_lately():
    simulator = Simulator()
    simulator.run([Request(20 * n, 4, 1, share=f"t{n}") for n in range(300)])
    assert len(simulator.scheduler._shares._accounts) < 20


@settings(max_examples=40)
@given(
    st.lists(
        st.builds(
            Request,
            at_ms=st.floats(0, 1500),
            prompt=st.integers(1, 300),
            outputs=st.integers(1, 30),
            budget_ms=st.none() | st.floats(20, 5000),
            hang_up_ms=st.none() | st.floats(0, 500),
            share=st.sampled_from("abc"),
        ),
        max_size=40,
    ),
    st.floats(0.01, 1000),
    st.floats(0.01, 0.9),
)
def test_every_request_of_any_tenant_ends_once_and_none_without_a_budget_is_lost(requests, weight, reserved):
    Simulator(pages=48, weights={"a": weight}, reserved={"b": reserved}).run(requests)
    for request in requests:
        assert request.outcome in (("answered", "cancelled") if request.budget_ms is None else request.ends)


@given(st.lists(st.sampled_from("abc"), max_size=300))
def test_whatever_others_hold_a_newcomer_finds_a_place(arrivals):
    held = []
    for share in arrivals:
        held += [share] * has_room(held.count(share), len(held), 1, 64)
    assert has_room(0, len(held), 1, 64)
    assert max(map(held.count, "abc")) <= 64
