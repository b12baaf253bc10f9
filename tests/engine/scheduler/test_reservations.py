"""Time that is set aside for callers who come again and again, in the simulator."""

import pytest

from substrate.engine.scheduler.jobs import Demand, Promise
from tests.support.simulator import Simulator, poisson

TURN = {"prompt": 200, "outputs": 10, "queue": 1}


def reserve(simulator, share, budget_ms=1000, every_ms=2000):
    """Returns what holds it, or None."""
    now_ms, holder = simulator.now_ms, object()
    jobs = {"turn": (Demand(200, 200), Promise(now_ms, now_ms + budget_ms, 10, 209))}
    verdict = simulator.scheduler.reserve(now_ms, simulator.queues[1], jobs, share, holder, every_ms)
    return None if verdict.refusal else holder


def fill(simulator, share, **terms):
    return list(iter(lambda: reserve(simulator, share, **terms), None))


def answered(requests):
    return sum(x.outcome == "answered" for x in requests) / len(requests)


def test_fewer_fit_with_a_short_budget_and_one_that_ends_makes_room():
    simulator = Simulator()
    holders = fill(simulator, "a")
    assert 1 <= len(fill(Simulator(), "a", budget_ms=400)) < len(holders) < len(fill(Simulator(), "a", budget_ms=9000))
    assert not fill(Simulator(), "a", budget_ms=50)
    simulator.scheduler.unreserve(holders[0])
    assert len(fill(simulator, "b")) == 1


def test_a_reservation_lets_no_long_request_into_the_time_of_others():
    def is_refused(prompt, budget_ms):
        simulator = Simulator()
        assert reserve(simulator, "a") and reserve(simulator, "a") and reserve(simulator, "b", 9000, 9000)
        jobs = {
            "job": (Demand(prompt, prompt), Promise(simulator.now_ms, simulator.now_ms + budget_ms, 10, prompt + 9))
        }
        return bool(simulator.scheduler.admit(simulator.now_ms, simulator.queues[1], jobs, "b").refusal)

    assert (is_refused(8000, 25_000), is_refused(8000, 60_000), is_refused(200, 1000)) == (True, False, False)


def test_tenants_keep_their_reservations_and_their_weights():
    alone = len(fill(Simulator(), "a", every_ms=9000))
    simulator = Simulator(reserved={"robots": 0.6})
    assert len(fill(simulator, "a", every_ms=9000)) <= alone / 3 + 1
    assert len(fill(simulator, "robots", every_ms=9000)) >= alone / 2
    assert reserve(simulator := Simulator(weights={"b": 3}), "b", every_ms=9000)
    assert len(fill(simulator, "a", every_ms=9000)) <= alone / 3


@pytest.mark.full
def test_a_flood_of_promises_leaves_room_for_what_is_reserved():
    def run(reservations):
        simulator = Simulator()
        assert all(reserve(simulator, "a") for _ in range(reservations))
        turns = poisson(1, 30, 5, budget_ms=1000, share="a", **TURN)
        simulator.run(turns + (flood := poisson(80, 30, budget_ms=1000, share="a")))
        assert not any(x.outcome == "missed" for x in turns)
        return answered(turns), answered(flood)

    (without, _), (reserved, flood) = run(0), run(3)
    assert without < 0.6 < 0.9 < reserved
    assert flood > 0.15


def test_all_that_fit_are_seldom_refused_and_never_late_on_a_full_device():
    simulator = Simulator()
    turns = poisson(len(fill(simulator, "a")) / 2, 60, budget_ms=1000, share="a", **TURN)
    simulator.run(turns + poisson(0.5, 60, 1, outputs=400, share="b"))
    assert answered(turns) > 0.97
    assert {x.outcome for x in turns} <= {"answered", "refused"}
