"""A key's limits, on a clock of the test's own."""

import contextlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.accounts.limits import Allowance
from substrate.accounts.records import Key, Price
from substrate.core.errors import LimitError
from substrate.core.requests import Usage

PRICES = {"base": Price(input=2, output=5, cached_input=1)}
tokens = st.integers(1, 80)


class Account:
    def __init__(self, **terms):
        self.key, self.allowance, self.spent = Key(id="k", tenant="t", **terms), Allowance(lambda _: self.spent), 0

    def begin(self, now_ms, usage):
        self.allowance.check(self.key, self.allowance.count_request(now_ms, self.key))
        return self.allowance.hold(now_ms, self.key, PRICES["base"], usage, usage)

    def end(self, held, usage):
        self.allowance.settle(self.key, held, usage)
        self.spent += PRICES["base"].of(usage)


@given(st.lists(st.tuples(st.floats(0, 5000), tokens), max_size=100))
def test_no_stretch_of_time_gets_more_than_a_minutes_worth_above_the_rate(steps):
    account, now_ms, served = Account(requests_per_minute=10, tokens_per_minute=300), 0, []
    for gap_ms, count in steps:
        with contextlib.suppress(LimitError):
            account.end(account.begin(now_ms := now_ms + gap_ms, Usage(count)), Usage(count))
            served.append((now_ms, count))
    assert bool(served) == bool(steps)
    for index, (start_ms, _) in enumerate(served):
        minutes = 1.0001 + (served[-1][0] - start_ms) / 60_000
        assert len(served[index:]) <= 10 * minutes
        assert sum(count for _, count in served[index:]) <= 300 * minutes


@given(st.lists(st.tuples(tokens, tokens, st.booleans()), max_size=60))
def test_requests_that_run_together_never_pass_the_cap(steps):
    account, running = Account(spend_cap=2000), []
    for prompt, most, ends_one in steps:
        with contextlib.suppress(LimitError):
            running.append((account.begin(0, Usage(prompt, most)), Usage(prompt, most - most % 3)))
        if running and ends_one:
            account.end(*running.pop(0))
    for each in running:
        account.end(*each)
    assert (account.spent <= 2000, account.allowance.held, account.spent > 0) == (True, 0, bool(steps))


def test_the_wait_that_a_refusal_names_is_enough():
    account = Account(tokens_per_minute=100)
    account.end(account.begin(0, Usage(90)), Usage(90))
    with pytest.raises(LimitError) as refused:
        account.begin(0, Usage(40))
    assert refused.value.retry_after_s == pytest.approx(18)
    assert account.begin(18_001, Usage(40))


def test_tokens_that_were_not_served_are_given_back():
    account = Account(tokens_per_minute=100)
    account.end(account.begin(0, Usage(10, 90)), Usage())
    assert account.begin(0, Usage(10, 90))


def test_a_request_that_can_never_fit_is_not_told_to_wait():
    with pytest.raises(LimitError, match="alone needs 101") as refused:
        Account(tokens_per_minute=100).begin(0, Usage(101))
    assert not refused.value.retry_after_s


def test_cached_tokens_have_their_own_price():
    assert PRICES["base"].of(Usage(10, 3, cached_tokens=4)) == 6 * 2 + 4 + 3 * 5


def test_unrecorded_work_takes_nothing_and_stops_while_a_rate_is_used_up():
    allowance, key = Allowance(), SimpleNamespace(id="key", requests_per_minute=1, tokens_per_minute=None)
    allowance.check_room(0, key)
    assert not allowance.count_request(0, key)
    with pytest.raises(LimitError):
        allowance.check_room(59_000, key)
    allowance.check_room(60_001, key)
