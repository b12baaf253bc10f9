"""Sizes, times and addresses as people type them."""

import contextlib
import math
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from substrate.core.clock import parse_duration, parse_seconds, parse_time, parse_typed_time
from substrate.core.networks import parse_address, parse_network
from substrate.core.sizes import parse_size

WORDS = ["0", "1", "9" * 12, "9" * 400, "٣", "²", ".", "e", "-", "+", "_", " ", ":", "/", "%", "[", "]", "T", "Z", "W"]
WORDS += ["nan", "inf", "s", "d", "hour", "GiB", "k", "0001-01-01", "9999-12-31", "23:59", "10.0.0.7", "::1"]
TYPED = st.lists(st.sampled_from(WORDS), max_size=6).map("".join) | st.text(max_size=12)
ZONES = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))


@given(st.integers(0, 10**9), st.sampled_from([("kB", 1000), (" GB", 10**9), ("gi", 2**30), ("TiB ", 2**40)]))
@example(820, ("GB", 10**9))
def test_a_size_is_exact(hundredths, unit):
    assert parse_size(f"{hundredths // 100}.{hundredths % 100:02}{unit[0]}") == hundredths * unit[1] // 100


@given(st.integers(1, 10**8), st.sampled_from([("s", 1), ("m", 60), (" H", 3600), ("d", 86_400), ("w", 604_800)]))
def test_a_length_of_time_is_in_seconds(count, unit):
    assert parse_duration(f"{count}{unit[0]}") == parse_seconds(f"{count}{unit[0]}") == count * unit[1]


@pytest.mark.parametrize("parse", [parse_duration, parse_seconds, parse_time])
def test_a_capital_m_is_never_taken_for_minutes(parse):
    with pytest.raises(ValueError, match="6M"):
        parse("6M")


@given(st.datetimes(datetime(1971, 1, 1), datetime(2999, 1, 1), timezones=ZONES))
def test_a_moment_is_the_same_in_each_spelling(moment):
    for text in (moment.isoformat(), moment.isoformat().replace("+", " "), repr(moment.timestamp())):
        assert parse_time(text) == moment.timestamp()


@given(st.ip_addresses(), st.integers(0, 65535))
def test_an_address_may_have_a_port(address, port):
    wanted, host = getattr(address, "ipv4_mapped", None) or address, f"[{address}]" if address.version == 6 else address
    assert parse_address(str(address)) == parse_address(f"{host}:{port}") == wanted


@given(TYPED)
def test_any_other_text_is_a_usable_number_or_is_told_how_to_write_it(text):
    for parse in (parse_size, parse_duration, parse_seconds, parse_time, parse_typed_time):
        try:
            assert 0 <= parse(text) < math.inf
        except ValueError as error:
            assert " like " in str(error)
    with contextlib.suppress(ValueError):
        assert parse_network(text).num_addresses
    assert (address := parse_address(text)) is None or address.version in (4, 6)
