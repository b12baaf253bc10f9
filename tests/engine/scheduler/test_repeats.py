"""Steps of decoding that the device repeats without Python."""

import pytest
from hypothesis import given, settings

from substrate.engine.scheduler.jobs import Demand, Promise
from tests.engine.scheduler.test_promises import TOKEN_MS, any_requests
from tests.support.simulator import GPU_1B, Request, Simulator, alone_ms


@pytest.mark.parametrize("terms", [{}, {"budget_ms": 5000}, {"pace_ms": 3 * TOKEN_MS}])
def test_a_long_answer_takes_few_runs(terms):
    simulator = Simulator()
    assert simulator.run([Request(0, outputs=320, runs_ahead=True, **terms)])[0].outcome == "answered"
    assert simulator.runs < 2 * 320 / 16  # a paced stream repeats more as it gets ahead


def test_runs_of_many_streams_go_past_the_ends_of_pages_only_while_pages_are_plentiful():
    def runs(pages):
        simulator = Simulator(noise=0, pages=pages, gpu=GPU_1B)
        streams = simulator.run([Request(0, 16 + n, 64, runs_ahead=True) for n in range(32)])
        assert {stream.outcome for stream in streams} == {"answered"}
        return simulator.runs

    assert runs(4096) < 16
    assert runs(192) > 60  # they only just fit


@pytest.mark.parametrize("pages", [12, 24])
def test_pages_that_were_given_ahead_are_counted_and_can_be_taken_back(pages):
    streams = [Request(40 * n, 13 + n, 60, runs_ahead=True) for n in range(8)]
    promised = Request(200, 16 * pages - 20, 20, budget_ms=20_000, runs_ahead=True)
    assert {x.outcome for x in Simulator(noise=0, pages=pages).run([*streams, promised])} == {"answered"}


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
