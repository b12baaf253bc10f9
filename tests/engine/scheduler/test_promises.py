"""The scheduler's guarantees, in the simulator."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.engine.scheduler.jobs import Demand, Promise
from tests.support.simulator import Request, Simulator, alone_ms, poisson

ALONE_MS, TOKEN_MS = alone_ms(), (alone_ms(outputs=9) - alone_ms(outputs=1)) / 8
CAPACITY = 6000 / max(r.ended_ms for r in Simulator(noise=0).run([Request(0) for _ in range(6)]))


def outcomes(requests, start_s=0, end_s=1e9):
    return Counter(r.outcome for r in requests if start_s * 1000 <= r.at_ms < end_s * 1000)


def any_requests(longest, **extras):
    request = st.builds(
        Request,
        at_ms=st.integers(0, 1500),
        prompt=st.integers(1, longest),
        outputs=st.integers(1, 40),
        budget_ms=st.none() | st.integers(10, 300) | st.integers(300, 5000),
        pace_ms=st.none() | st.none() | st.integers(10, 100),
        queue=st.integers(0, 1),
        **extras,
    )
    return st.lists(request, min_size=5, max_size=30)


@settings(max_examples=120)
@given(any_requests(700))
def test_no_accepted_job_is_pushed_late_by_a_later_one(requests):
    for request in Simulator(noise=0).run(requests):
        assert request.outcome in ("answered", "refused")
        assert request.outcome == "refused" or not request.pace_ms or request.late_outputs == 0


@settings(max_examples=120)
@given(
    any_requests(200, dense=st.booleans(), hang_up_ms=st.none() | st.integers(0, 300)),
    st.sampled_from([16, 40, 4096]),
    st.sampled_from([1, 6]),
)
def test_every_job_ends_exactly_once_whatever_the_device_and_the_callers_do(requests, pages, slowdown):
    simulator = Simulator(noise=0.6, pages=pages, slowdown=lambda now_ms: slowdown if now_ms > 400 else 1)
    for request in simulator.run(requests):
        assert len(request.ends) == 1
        if request.budget_ms is None and request.pace_ms is None and request.hang_up_ms is None:
            assert request.outcome == "answered"


def test_under_any_load_promises_hold_and_on_time_answers_stay_level():
    counts = {
        load: outcomes(Simulator(seed).run(poisson(load * CAPACITY, 100, seed, budget_ms=6 * ALONE_MS)))
        for seed, load in enumerate([0.5, 1, 2, 5])
    }
    print(counts)
    assert all(count["missed"] <= count["answered"] / 1000 for count in counts.values())
    assert counts[0.5]["refused"] < 0.05 * counts[0.5].total()
    assert min(counts[2]["answered"], counts[5]["answered"]) > 0.85 * max(c["answered"] for c in counts.values())
    assert counts[5]["answered"] > 0.85 * CAPACITY * 100  # admission counts on batching


@pytest.mark.parametrize("queue", [0, 1])
def test_no_job_starves_under_a_flood_of_promises(queue):
    simulator, patient = Simulator(), [Request(1000, 200, 20, queue=queue), Request(1000, 5000, 1, queue=queue)]
    flood = poisson(5 * CAPACITY, 40, budget_ms=6 * ALONE_MS)
    for request in patient[1:]:
        request.hang_up_ms = 39_000
    simulator.run(flood + patient)
    assert patient[0].ended_ms < 40_000
    assert simulator.best_effort_ms > 0.045 * 39_000
    assert outcomes(flood)["missed"] <= 1


@pytest.mark.parametrize("queue", [0, 1])
def test_best_effort_work_costs_promises_little_and_gets_the_slack(queue):
    simulator, promised = Simulator(), poisson(0.5 * CAPACITY, 30, budget_ms=6 * ALONE_MS)
    bulk = [Request(0, 2000, 1, queue=queue, hang_up_ms=30_000) for _ in range(20)]
    simulator.run(promised + bulk)
    assert outcomes(promised)["answered"] > 0.95 * len(promised)
    assert simulator.best_effort_ms > 0.15 * 30_000


@pytest.mark.parametrize("budget_ms", [None, 10_000])
def test_a_long_step_is_paused_for_an_urgent_job(budget_ms):
    simulator = Simulator(noise=0)
    long, urgent = simulator.run([Request(0, 256, 1, budget_ms), Request(20, 4, 1, 30, queue=1)])
    assert (long.outcome, urgent.outcome, simulator.pauses) == ("answered", "answered", 1)
    assert long.ended_ms == pytest.approx(alone_ms(prompt=256, outputs=1) + alone_ms(prompt=4, outputs=1))


@pytest.mark.parametrize("queue", [0, 1])
@pytest.mark.parametrize("budget_ms", [None, 20_000])
def test_a_paced_stream_keeps_its_pace_beside_long_prompts_and_they_finish(queue, budget_ms):
    stream = Request(0, 24, 1000, pace_ms=3 * TOKEN_MS)
    prompts = [Request(100 + 4000 * n, 2000, 1, budget_ms, queue=queue) for n in range(4)]
    Simulator().run([stream, *prompts])
    assert stream.late_outputs <= 1
    assert all(prompt.outcome == "answered" and prompt.ended_ms < 25_000 for prompt in prompts)


def test_paces_are_booked_as_a_batch_and_refused_past_what_it_can_carry():
    streams = Simulator().run([Request(100 * n, 8, 200, pace_ms=4 * TOKEN_MS) for n in range(40)])
    accepted = [stream for stream in streams if stream.outcome == "answered"]
    assert 8 < len(accepted) < 40
    assert sum(stream.late_outputs for stream in accepted) <= len(accepted) * 200 / 1000


@pytest.mark.parametrize("gap_ms", range(20, 60, 4))
def test_a_pace_is_not_refused_because_another_streams_token_is_nearly_due(gap_ms):
    streams = Simulator(noise=0).run([Request(at_ms, 8, 50, pace_ms=2 * TOKEN_MS) for at_ms in (0, gap_ms)])
    assert [(stream.outcome, stream.late_outputs) for stream in streams] == [("answered", 0)] * 2


def test_streams_that_fall_behind_all_go_on_together():
    simulator = Simulator(slowdown=lambda now_ms: 10 if now_ms > 300 else 1)
    streams = simulator.run([Request(0, 8, 100, 300, pace_ms=4 * TOKEN_MS) for _ in range(4)])
    assert all(stream.outcome == "answered" and stream.late_outputs for stream in streams)
    assert max(s.ended_ms for s in streams) < 1.1 * min(s.ended_ms for s in streams)


@pytest.mark.parametrize("slowdown", [3, 20])
def test_a_slowdown_brings_refusals_not_misses_and_service_returns_after_it(slowdown):
    simulator = Simulator(slowdown=lambda now_ms: slowdown if 5000 < now_ms < 20_000 else 1)
    requests = simulator.run(poisson(0.6 * CAPACITY, 35, budget_ms=6 * ALONE_MS))
    during, after = outcomes(requests, 7, 19), outcomes(requests, 26)
    assert during["missed"] <= 1 < during.total() / 3 < during["refused"]
    assert after["answered"] > 0.95 * after.total()


def test_an_overdue_step_raises_the_estimate_before_it_ends():
    def outcome(slowdown):
        simulator = Simulator(noise=0, slowdown=lambda now_ms: slowdown if now_ms >= 0 else 1)
        return simulator.run([Request(0, 24, 1), Request(200, budget_ms=3 * ALONE_MS)])[1].outcome

    assert (outcome(1), outcome(50)) == ("answered", "refused")


def test_a_refusal_names_a_budget_that_would_be_accepted():
    simulator = Simulator()

    def ask(budget_ms):
        promise = Promise(0, budget_ms, 50, 150)
        return simulator.scheduler.admit(0, simulator.queues[0], {budget_ms: (Demand(100, 100), promise)})

    refused = ask(100)
    assert refused.refusal == "time"
    assert not ask(refused.predicted_ms * 1.1).refusal


def test_a_promise_takes_its_pages_from_best_effort_work_but_not_from_another_promise():
    bulk, first, second = Request(0, 300, 10), Request(50, 200, 20, 5000), Request(60, 200, 20, 5000)
    Simulator(pages=20).run([bulk, first, second])
    assert [r.outcome for r in (bulk, first, second)] == ["answered", "answered", "refused"]
    assert first.ended_ms < bulk.ended_ms
