"""Steps of decoding that the device repeats without Python."""

import pytest
from hypothesis import given, settings

from substrate.engine.scheduler.jobs import Demand, Promise
from tests.engine.scheduler.test_promises import TOKEN_MS, any_requests
from tests.support.simulator import Request, Simulator, alone_ms


@pytest.mark.parametrize("terms", [{}, {"budget_ms": 5000}, {"pace_ms": 3 * TOKEN_MS}])
def test_a_long_answer_takes_few_runs(terms):
    simulator = Simulator()
    assert simulator.run([Request(0, outputs=320, runs_ahead=True, **terms)])[0].outcome == "answered"
    assert simulator.runs < 2 * 320 / 16  # a paced stream repeats more as it gets ahead


@settings(max_examples=60)
@given(any_requests(300))
def test_no_accepted_job_is_made_late_by_repeats(requests):
    for request in requests:
        request.runs_ahead = True
    for request in Simulator(noise=0).run(requests):
        assert request.outcome in ("answered", "refused")
        assert request.outcome == "refused" or not request.pace_ms or request.late_outputs == 0


@pytest.mark.parametrize("queue", [0, 1])
@pytest.mark.parametrize("budget_ms", [None, 40])
def test_a_newcomer_does_not_wait_for_the_repeats(queue, budget_ms):
    newcomer = Request(150, 4, 1, budget_ms, queue=queue)
    Simulator(noise=0).run([Request(0, 16, 100, runs_ahead=True), newcomer])
    assert newcomer.ended_ms < 150 + 3 * TOKEN_MS


def test_another_queue_still_gets_its_turns():
    stream, prompt = Simulator(noise=0).run([Request(0, outputs=400, runs_ahead=True), Request(0, 1000, 1, queue=1)])
    assert prompt.ended_ms < 2.5 * alone_ms(prompt=1000, outputs=1) < stream.ended_ms


def test_admission_counts_the_repeats_that_are_done_and_does_not_take_them_for_a_slow_step():
    def needed_ms(now_ms):
        simulator = Simulator(noise=0)
        scheduler, (queue, other) = simulator.scheduler, simulator.queues
        scheduler.admit(0, queue, {"stream": (Demand(1, 17, repeats=63), Promise(0, 900, 64, 80))})
        assert scheduler.next_step(0).repeats == 63
        return scheduler.foresee(now_ms, other, {0: (Demand(8, 8), Promise(now_ms, 5000, 1, 8))}).predicted_ms

    assert needed_ms(400) == pytest.approx(needed_ms(0) - 400, abs=50)
