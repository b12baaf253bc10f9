"""When draft tokens are taken, on the simulated device."""

import pytest

from tests.support.simulator import Request, Simulator, alone_ms, poisson


def time_for(streams, **request):
    simulator = Simulator(noise=0, drafts=True)
    return max(x.ended_ms for x in simulator.run([Request(0, outputs=200, **request) for _ in range(streams)]))


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("promise", [{}, {"budget_ms": 10_000}, {"pace_ms": 40}])
def test_good_guesses_make_a_lone_stream_faster(drafts, promise):
    assert time_for(1, claims=0.9, luck=0.9, drafts=drafts, **promise) < time_for(1, **promise) / 1.5


@pytest.mark.parametrize("drafts", [False, True])
def test_guesses_that_would_not_pay_are_not_taken(drafts):
    assert time_for(1, claims=0.05, drafts=drafts) == time_for(1)
    # Forty streams are bound by arithmetic already. Only the last few to end take draft tokens, all of them wrong.
    assert time_for(40, claims=0.6, drafts=drafts) < time_for(40) * 1.01


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("rate", [2, 8, 30])
def test_guesses_that_are_always_wrong_make_nobody_late(drafts, rate):
    liar = {"outputs": 24, "claims": 0.99, "luck": 0, "drafts": drafts}
    budgeted = poisson(rate, 10, budget_ms=2.2 * alone_ms(outputs=24), **liar)
    paced = poisson(0.5, 10, seed=1, pace_ms=30, **liar)
    Simulator(drafts=True, pages=60).run([*budgeted, *paced, *poisson(1, 10, seed=2, **liar)])
    outcomes = [request.outcome for request in budgeted]
    assert outcomes.count("answered") > 5
    assert "missed" not in outcomes
    assert not any(request.late_outputs for request in paced if request.outcome == "answered")
