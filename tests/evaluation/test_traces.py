"""The table and the report, without a server."""

import contextlib
import dataclasses
import math
import sqlite3
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.clock import parse_duration, parse_typed_time
from substrate.core.traces import Fallback, Trace
from substrate.evaluation.report import report
from substrate.evaluation.traces import (
    MIGRATIONS,
    Retention,
    Selection,
    add_fallback,
    add_trace,
    find_record,
    merge_trace,
    prune,
    read_traces,
)
from substrate.store.sharing import forget_unsent, join_stream, oldest_unsent


def filled(traces=()):
    database = sqlite3.connect(":memory:")
    database.executescript("".join(MIGRATIONS))
    database.row_factory = sqlite3.Row
    for number, each in enumerate(traces):
        add_trace(database, number.to_bytes(4), each)
    return database


def trace(id, outcome="answered", time=100, tenant="t", **fields):
    return Trace(id=str(id), time=time, tenant=tenant, outcome=outcome, **fields)


def everything(database):
    return read_traces(database, Selection(), None, 10**6)


@given(st.permutations(["trace", "trace", "report", "report"]), st.sampled_from(["refused", "cancelled", "answered"]))
def test_a_request_and_its_report_merge_in_any_order_however_often_they_come(order, outcome):
    database = filled()
    for what in order:
        if what == "trace":
            add_trace(database, b"1", trace("a", outcome, budget_ms=50, node="n", on_time=outcome == "answered"))
        else:
            add_fallback(database, b"2", "t", Fallback("a", 99, "m", 50, "late"))
    merged = "missed" if outcome == "cancelled" else outcome
    expected = trace("a", merged, budget_ms=50, node="n", on_time=False, fell_back=True, fallback_reason="late")
    assert everything(database) == [dataclasses.replace(expected, cause=None if outcome == "refused" else "busy")]


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ab"), st.booleans()), max_size=7), st.randoms())
def test_nodes_end_with_the_same_traces_in_whatever_order_they_hear_of_them(events, draw):
    """Each event is a request or a caller's report, at one node. Between them, nodes read some of the stream."""
    nodes, stream, cursors = [filled() for _ in range(3)], [], [0, 0, 0]

    def exchange(number):
        unsent = oldest_unsent(node := nodes[number], "traces", 99)
        stream.extend((number, row) for record in unsent.values() if (row := find_record(node, record)))
        forget_unsent(node, list(unsent))
        for row in [row for sender, row in stream[cursors[number] :] if sender != number]:
            merge_trace(node, *row)
        cursors[number] = len(stream)

    for node in nodes:
        join_stream(node, "traces", "id", 0, "SELECT record FROM traces")
    for time, (number, id, is_report) in enumerate(events):
        if is_report:
            add_fallback(nodes[number], bytes([time]), "t", Fallback(id, time, "m", 50, "late"))
        else:
            add_trace(nodes[number], bytes([time]), trace(id, time=time))
        for each in draw.sample(range(3), draw.randrange(3)):
            exchange(each)
    for each in [0, 1, 2] * 4:
        exchange(each)
    requests = [[x for x in everything(node) if x.outcome != "unreachable"] for node in nodes]
    assert requests[0] == requests[1] == requests[2]
    assert len(requests[0]) == sum(not is_report for *_, is_report in events)
    for node in nodes:
        assert {x.id[0] for x in everything(node) if x.fell_back} == {id for _, id, is_report in events if is_report}
        assert {x.id for x in everything(node) if x.outcome == "unreachable"}.isdisjoint(x.id for x in requests[0])


def test_a_repeated_id_gets_a_suffix_but_another_tenants_does_not():
    database = filled([trace("a", time=1), trace("a", time=2), trace("a", time=3, tenant="other")])
    assert [each.id.partition("~")[:2] for each in everything(database)] == [("a", ""), ("a", "~"), ("a", "")]


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(1, 7))
def test_pages_give_every_trace_once_even_with_equal_times(times, limit):
    database, seen = filled(trace(number, time=time) for number, time in enumerate(times)), []
    while page := read_traces(database, Selection(), seen[-1].id if seen else None, limit):
        seen += page
    assert [each.time for each in seen] == sorted(times, reverse=True)
    assert len(set(seen)) == len(times)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 119), st.booleans(), st.integers(1, 999)), max_size=250)
)
def test_the_report_agrees_with_counting_by_hand(requests):
    def percentile(values, share):
        return sorted(values)[math.ceil(round(share * len(values), 6)) - 1] if values else None

    traces = [
        trace(number, "answered", time, model=model, budget_ms=500, latency_ms=ms, on_time=ms <= 500)
        if answered
        else trace(
            number, "refused", time, model=model, budget_ms=500, latency_ms=1, predicted_ms=500 + ms, on_time=False
        )
        for number, (model, time, answered, ms) in enumerate(requests)
    ]
    rows = report(filled(traces), Selection(), ["model"], 60)
    assert sum(row["offered"] for row in rows) == len(traces)
    for row in rows:
        mine = [each for each in traces if (each.model, each.time // 60 * 60) == (row["model"], row["period"])]
        latencies = [each.latency_ms for each in mine if each.outcome == "answered"]
        assert (row["on_time"], row["refused"]) == (sum(each.on_time for each in mine), len(mine) - len(latencies))
        assert (row["latency_ms_p50"], row["latency_ms_p99"]) == (
            percentile(latencies, 0.5),
            percentile(latencies, 0.99),
        )
        assert row["budget_ms_for_99"] == percentile([each.predicted_ms or each.latency_ms for each in mine], 0.99)


@pytest.mark.parametrize(
    ("retention", "kept"), [(Retention(1000, 10**9), [1000]), (Retention(10**9, 150_000), range(500, 2500))]
)
def test_the_oldest_traces_go_by_age_or_by_size(retention, kept):
    database = filled(trace(number, time=number) for number in range(5000))
    while prune(database, retention, now=5000):
        pass
    times = [each.time for each in everything(database)]
    assert len(times) in kept
    assert times == list(range(4999, 4999 - len(times), -1))


@pytest.mark.parametrize("report_first", [True, False])
def test_a_caller_that_hung_up_before_its_request_was_read_has_missed_its_budget(report_first):
    database = filled([] if report_first else [trace("a", "cancelled")])
    add_fallback(database, b"2", "t", Fallback("a", 99, "m", 4, "late"))
    if report_first:
        add_trace(database, b"1", trace("a", "cancelled"))
    fields = {"model": "m", "budget_ms": 4, "on_time": False, "fell_back": True, "fallback_reason": "late"}
    assert everything(database) == [trace("a", "missed", cause="busy", **fields)]


TYPED = st.one_of(
    st.builds("{:.9f}{}".format, st.floats(0, 4e9), st.sampled_from(["", *"smhdw"])),
    st.datetimes().map(str),
    st.floats().map(str),
    st.sampled_from(["0.000000001s", "999999999w", "hour", "0", "1970-01-01T00:00:00+23:59", "9999-12-31T23:59-23:59"]),
)


@given(st.lists(st.floats(0, 4e9), max_size=8), TYPED, TYPED, TYPED)
def test_any_window_and_period_that_can_be_typed_count_each_trace_in_them_once(times, since, until, period):
    def parsed(parse, text):
        with contextlib.suppress(ValueError):
            return parse(text)

    window = Selection(since=parsed(parse_typed_time, since), until=parsed(parse_typed_time, until))
    period_s, database = parsed(parse_duration, period), filled(trace(n, time=time) for n, time in enumerate(times))
    inside = [x for x in times if x >= (window.since or 0) and (window.until is None or x < window.until)]
    assert [each.time for each in read_traces(database, window, None, 99)] == sorted(inside, reverse=True)
    periods = Counter(period_s and math.floor(x / period_s) for x in inside)
    expected = [(period_s and number * period_s, periods[number]) for number in sorted(periods)]
    assert [(row["period"], row["offered"]) for row in report(database, window, ["model"], period_s)] == expected
