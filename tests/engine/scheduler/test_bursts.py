"""Bursts, floods, a front end that stalls and a process that freezes, in the simulator."""

from collections import Counter
from dataclasses import replace

import pytest

from substrate.engine.scheduler.agenda import Agenda
from substrate.engine.scheduler.jobs import Demand, Promise
from tests.support.simulator import Host, Request, Simulator, bursts, poisson

TWO_CORES = Host(gap_ms=0.4, parse_ms=0.5, crowding=4)
HOSTS = [TWO_CORES, replace(TWO_CORES, crowding=10), replace(TWO_CORES, batch_ms=30)]
TEXT = {"prompt": 0, "outputs": 0, "encoder_tasks": 1, "encoder_rows": 8, "encoder_queue": 5, "queue": 5}  # 2 ms
CHAT = {"runs_ahead": True}


def simulator(host=TWO_CORES, **options):
    return Simulator(encoders=True, host=host, **options)


def together_ms(count, shape, host=TWO_CORES):
    return max(request.ended_ms for request in simulator(host, noise=0).run(bursts(count, 1, **shape)))


def outcomes(requests):
    return Counter(
        x.outcome if x.outcome != "answered" or x.ended_ms <= x.at_ms + x.budget_ms else "late" for x in requests
    )


BUDGET_MS, CAPACITY = 6 * together_ms(1, CHAT), 6000 / together_ms(6, CHAT)


@pytest.mark.parametrize("host", HOSTS)
def test_bursts_of_embeddings_are_on_time_with_twice_their_time_together(host):
    requests = bursts(50, 12, budget_ms=2 * together_ms(50, TEXT, host), **TEXT)
    assert outcomes(simulator(host).run(requests))["answered"] >= 0.99 * len(requests)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("count", [50, 100])
def test_a_burst_of_chats_gets_most_of_what_the_device_could_do_in_its_budget(host, count):
    assert together_ms(15, CHAT, Host()) <= BUDGET_MS < together_ms(16, CHAT, Host())
    counts = outcomes(simulator(host).run(bursts(count, 8, budget_ms=BUDGET_MS, **CHAT)))
    assert counts.keys() == {"answered", "refused"}
    assert counts["answered"] >= 0.6 * 15 * 8


@pytest.mark.parametrize(("load", "used"), [(0.5, 0.4), (2, 0.9), (5, 0.9), (20, 0.6)])
def test_promises_hold_under_loads_that_slow_the_device(load, used):
    counts = outcomes(simulator().run(poisson(load * CAPACITY, 10, budget_ms=BUDGET_MS, **CHAT)))
    assert counts["missed"] + counts["late"] <= 0.005 * counts["answered"]
    assert counts["answered"] > used * CAPACITY * 10


def test_the_engines_own_time_is_booked_for_each_step_and_is_not_the_devices():
    slow_python, requests = simulator(Host(gap_ms=8)), poisson(3 * CAPACITY, 10, budget_ms=BUDGET_MS)
    counts = outcomes(slow_python.run([Request(-1000), *requests])[1:])
    assert counts["missed"] <= 0.005 * counts["answered"] > 0
    assert slow_python.scheduler.step_ms(10_000, slow_python.queues[0]) < 1.2 * 27  # 32 rows take 27 ms


@pytest.mark.parametrize(
    ("disturbance", "load", "slowdown"),
    [({"freezes": ((1000, 6000),)}, 0.5, 1), ({"stalls": ((1000, 6000),)}, 0.5, 1), ({}, 20, 1), ({}, 5, 4)],
    ids=["freeze", "stall", "flood", "flood that takes the cores"],
)
@pytest.mark.parametrize("first", [{"budget_ms": BUDGET_MS / 2} | CHAT, {"budget_ms": 10} | TEXT], ids=["chat", "text"])
def test_the_first_request_a_second_after_a_disturbance_is_accepted(disturbance, load, slowdown, first):
    before = [Request(900, outputs=30, **CHAT), *poisson(load * CAPACITY, 6, budget_ms=BUDGET_MS, **CHAT)]
    run = simulator(replace(TWO_CORES, **disturbance), slowdown=lambda now_ms: slowdown if 0 < now_ms < 6000 else 1).run
    assert run([*before, Request(7000, **first)])[-1].outcome == "answered"


def test_a_share_is_not_charged_for_a_freeze_in_its_step():
    frozen = simulator(Host(freezes=((10, 5000),)))
    rival = poisson(2 * CAPACITY, 7, budget_ms=BUDGET_MS, share="rival")
    after = [Request(at_ms, budget_ms=2 * BUDGET_MS, share="ours") for at_ms in range(6000, 7000, 200)]
    frozen.run([Request(0, budget_ms=BUDGET_MS, share="ours"), *(x for x in rival if x.at_ms > 5000), *after])
    assert outcomes(after) == {"answered": 5}


@pytest.mark.parametrize(
    "noise",
    [
        lambda: [Request(0, **TEXT | {"encoder_tasks": 86, "encoder_rows": 384}, share="loud")],  # 4,096 texts
        lambda: poisson(10 * CAPACITY, 5, budget_ms=BUDGET_MS, share="loud", **CHAT),
        lambda: poisson(4000, 5, budget_ms=30, share="loud", **TEXT),
    ],
    ids=["batch", "chats", "embeddings"],
)
def test_a_tenant_with_half_reserved_keeps_its_short_budgets(noise):
    robots, loud = poisson(60, 5, 9, budget_ms=30, share="robots", **TEXT), noise()
    neighbours = simulator(Host(gap_ms=0.4, parse_ms=0.3, crowding=2), reserved={"robots": 0.5})
    neighbours.run(loud + robots)
    assert outcomes(robots)["answered"] >= 0.99 * len(robots)
    assert neighbours.spent_ms["loud"] > 0.3 * 5000


@pytest.mark.parametrize(("count", "shape", "budget_ms"), [(200, TEXT, 2000 / 3), (200, CHAT, BUDGET_MS)])
def test_a_burst_is_not_laid_out_again_for_each_request(monkeypatch, count, shape, budget_ms):
    placed, add, burst = [], Agenda.add, simulator(Host(parse_ms=0.01, batch_ms=30))
    monkeypatch.setattr(Agenda, "add", lambda *arguments: placed.append(add(*arguments)))
    assert outcomes(burst.run(bursts(count, 1, budget_ms=budget_ms, **shape)))["answered"] >= 10
    assert len(placed) < 10 * count


def test_the_front_end_refuses_most_of_a_flood_and_few_that_could_have_been_kept():
    def run(host):
        flood = simulator(host)
        return outcomes(flood.run(poisson(20 * CAPACITY, 5, budget_ms=BUDGET_MS, **CHAT))), flood.weighed

    (unfiltered, offered), (filtered, weighed) = run(Host()), run(Host(parse_ms=0.01))
    assert weighed < offered / 4
    assert filtered["answered"] > 0.95 * unfiltered["answered"]


def test_a_refusal_stands_only_for_like_requests_and_never_on_an_old_estimate():
    idle = Simulator()

    def ask(now_ms, budget_ms, rows=200, age_ms=0, share=""):
        promise = Promise(now_ms - age_ms, now_ms - age_ms + budget_ms, 1, rows)
        return idle.scheduler.admit(now_ms, idle.queues[0], {object(): (Demand(rows, rows), promise)}, share)

    assert (ask(0, 50).refusal, ask(0, 50).stands_ms) == ("time", 0)
    assert not ask(0, 1000).refusal
    assert (ask(0, 600, age_ms=590).refusal, ask(0, 600, age_ms=590).stands_ms) == ("time", 0)
    assert 0 < ask(0, 50).stands_ms <= 30
    assert not ask(0, 50, rows=4).refusal
    assert not ask(0, 1000).refusal


def test_a_device_too_slow_to_end_any_step_in_time_is_soon_known_to_be():
    starved = simulator(slowdown=lambda now_ms: 15 if now_ms > 0 else 1)
    counts = outcomes(x for x in starved.run(poisson(300, 5, budget_ms=30, **TEXT)) if x.at_ms > 1000)
    assert counts["missed"] < 0.01 * counts["refused"]


def test_jobs_that_a_sudden_slowdown_has_lost_take_no_others_with_them():
    counts = Counter()
    for seed in range(8):
        slowed = simulator(Host(), slowdown=lambda now_ms: 1.5 if now_ms > 5 else 1, seed=seed)
        counts += outcomes(slowed.run(bursts(20, 1, budget_ms=BUDGET_MS, **CHAT)))
    assert counts["answered"] > 2 * counts["missed"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_the_first_promises_of_a_flood_allow_for_what_its_refusals_will_take(seed):
    flood = [Request(n * 1.2, budget_ms=BUDGET_MS, **CHAT) for n in range(100)]
    slowed = simulator(Host(), slowdown=lambda now_ms: 1.7 if now_ms > 0 else 1, seed=seed)
    assert outcomes(slowed.run(flood)).keys() == {"answered", "refused"}
