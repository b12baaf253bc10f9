"""Reports from packed blocks against plain Python."""

import contextlib
import hashlib
import math
import random
import struct
from dataclasses import replace

import pytest

from substrate.core.traces import Fallback, Trace
from substrate.evaluation.blocks import CAUSES, OUTCOMES, pack_one, read_blocks
from substrate.evaluation.report import report
from substrate.evaluation.traces import MIGRATIONS, Retention, Selection, add_fallback, add_trace, prune, read_traces
from substrate.store.database import open_database


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(open_database(tmp_path / "traces.sqlite", MIGRATIONS)) as database:
        database.execute("BEGIN")
        yield database


def fill(database, count, tenants):
    draw, traces = random.Random(0), []
    for n in range(count):
        names = {"id": str(n), "tenant": draw.choice(tenants), "model": draw.choice(["m", "n", None])}
        traces.append(Trace(**names, time=n, outcome=draw.choice(OUTCOMES), latency_ms=draw.randrange(10**5) / 100))
        add_trace(database, draw.randbytes(16), traces[-1])
    return traces


def test_a_report_is_exact_though_packed_traces_have_changed_or_gone_since(database):
    traces = fill(database, 45_000, "ab")
    while pack_one(database):
        pass
    assert database.execute("SELECT count(packed) FROM blocks").fetchone()[0] == 3
    add_fallback(database, b"x", traces[38_000].tenant, Fallback("38000", 0, None, None, "timeout"))
    traces[38_000] = replace(traces[38_000], fell_back=True)
    while prune(database, Retention(1, 2**40), 30_001):
        pass
    rows = report(database, Selection(until=44_000), ["tenant", "model"], 10_000)
    assert (len(rows), sum(row["offered"] for row in rows)) == (12, 14_000)
    for row in rows:
        group = row["tenant"], row["model"], row["period"]
        own = [x for x in traces[30_000:44_000] if (x.tenant, x.model, x.time // 10_000 * 10_000) == group]
        times = sorted(x.latency_ms for x in own if x.outcome == "answered")
        assert [row[name] for name in OUTCOMES] == [sum(x.outcome == name for x in own) for name in OUTCOMES]
        assert row["fell_back"] == sum(x.fell_back for x in own)
        assert [row[f"latency_ms_p{p}"] for p in (50, 99)] == [
            times[math.ceil(p * len(times) / 100) - 1] for p in (50, 99)
        ]


def test_a_block_has_the_bytes_that_format_2_stores(database):
    """A release's kept folder has too few traces for one to be packed."""
    names = {"model": "m", "tenant": "t", "node": "n"}
    times = {"time": 5.0, "latency_ms": 7.5, "first_token_ms": 2.5, "budget_ms": 9, "busy_ms": 1.5}
    late = {"on_time": False, "cause": "busy"}
    add_trace(database, b"1", Trace(id="a", **names, **times, streamed=True, outcome="answered", **late))
    digests = (int.from_bytes(hashlib.blake2b(x.encode(), digest_size=8).digest()) for x in names.values())
    (block,) = read_blocks(database, None, None)
    assert block.tobytes() == struct.pack("<qd3Q4b3df", 1, 5.0, *digests, 0, 2, 0, 0, 7.5, 2.5, 9, 1.5)
    assert OUTCOMES[:7] == ("answered", "refused", "missed", "cancelled", "invalid", "failed", "unreachable")
    assert CAUSES[:7] == (None, "too_slow", "busy", "share", "cache", "limit", "not_ready")


def test_a_block_that_format_1_packed_is_not_read_as_one_of_today(tmp_path):
    with contextlib.closing(open_database(path := tmp_path / "traces.sqlite", MIGRATIONS[:1])) as database:
        columns = "record, id, time, tenant, outcome, streamed, input_tokens, output_tokens, fell_back"
        database.execute(f"INSERT INTO traces ({columns}) VALUES (x'01', 'a', 5, 't', 'refused', 0, 0, 0, 0)")
        database.execute("REPLACE INTO blocks VALUES (0, 5, 5, zeroblob(67))")
    with contextlib.closing(open_database(path, MIGRATIONS)) as database:
        assert [(x["tenant"], x["refused"]) for x in report(database, Selection(), ["tenant"], None)] == [("t", 1)]


def test_each_request_is_weighed_against_its_own_budget(database):
    cases = {
        "mixed": [
            {"outcome": "answered", "budget_ms": 1000, "latency_ms": 100},
            {"outcome": "answered", "budget_ms": 20, "latency_ms": 10},
            {"outcome": "refused", "budget_ms": 50, "latency_ms": 1, "predicted_ms": 150},
            {"outcome": "answered", "latency_ms": 9000},
        ],
        "missed": [{"outcome": "missed", "budget_ms": 200, "latency_ms": 198}],
        "stream": [{"outcome": "answered", "budget_ms": 80, "streamed": True, "first_token_ms": 20, "latency_ms": 900}],
        "unbudgeted": [{"outcome": "answered", "latency_ms": 5}],
        "unreachable": [{"outcome": "unreachable", "budget_ms": 30}],
    }
    for model, traces in cases.items():
        for n, fields in enumerate(traces):
            add_trace(
                database, f"{model}{n}".encode(), Trace(id=f"{model}{n}", time=n, tenant="a", model=model, **fields)
            )
    rows = report(database, Selection(), ["model"], None)
    assert {x["model"]: (x["budget_ms_p50"], x["budget_used_p50"], x["budget_used_p99"]) for x in rows} == {
        "mixed": (50, 0.5, 3),
        "missed": (200, 1, 1),
        "stream": (80, 0.25, 0.25),
        "unbudgeted": (None, None, None),
        "unreachable": (30, None, None),
    }


def test_one_tenants_flood_erases_nobody_elses_traces(database):
    quiet = [trace for trace in fill(database, 10_000, ["loud"] * 30 + ["quiet"]) if trace.tenant == "quiet"]
    while prune(database, Retention(math.inf, 600_000), 0):
        pass
    assert read_traces(database, Selection(tenant="quiet"), None, 1000) == quiet[::-1]
    assert len(read_traces(database, Selection(tenant="loud"), None, 10_000)) < 5000
