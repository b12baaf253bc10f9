import random

from hypothesis import given
from hypothesis import strategies as st

from substrate.registry.forecasts import Forecast, Forecasts


@given(st.integers(0, 1000))
def test_it_covers_about_95_of_100_answers(seed):
    draw, forecast, covered = random.Random(seed), Forecast(), 0
    for at in range(1000):
        length = 1 + int(draw.lognormvariate(4, 1))
        covered += length <= forecast.tokens(at)
        forecast.learn(length, is_whole=True)
    assert 920 < covered < 980


def test_a_miss_raises_it_past_what_was_written_and_never_lowers_it():
    forecast = Forecast()
    forecast.learn(3, is_whole=False)
    assert forecast.tokens(0) == 128
    forecast.learn(200, is_whole=False)
    assert forecast.tokens(0) == 400


def test_one_that_gets_every_request_refused_falls_but_not_by_a_burst_or_a_night():
    forecast = Forecast()
    assert [forecast.tokens(0) for _ in range(1000)][-1] == 128
    assert forecast.tokens(night := 10**8) == 127
    assert [forecast.tokens(night + at) for at in range(0, 120_000, 100)][-1] == 32
    forecast.learn(90, is_whole=True)
    assert forecast.tokens(2 * night) == 90


def test_a_tenant_with_ever_new_forms_loses_only_its_own_least_used():
    forecasts = Forecasts()
    theirs, used, unused = forecasts.find("b", -1), forecasts.find("a", -1), forecasts.find("a", -2)
    for form in range(200):
        forecasts.find("a", form)
        assert forecasts.find("a", -1) is used
    assert forecasts.find("b", -1) is theirs
    assert forecasts.find("a", -2) is not unused
