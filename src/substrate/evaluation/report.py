"""Were budgets kept? Counts and percentiles over the stored traces."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import RequestError
from substrate.evaluation.blocks import CAUSES, NAMES, OUTCOMES, ROW, Block, digest, read_blocks
from substrate.evaluation.traces import Selection

MAX_ROWS = 50_000
_VALUE_BITS = 40  # for a time in hundredths of a millisecond
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Row = dict[str, Any]
Columns = dict[str, list[Any]]
Percentiles = dict[int, list[float | None]]  # of each group, by percent


def report(database: sqlite3.Connection, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
    """One row for each period, if there is one, and each value of the columns in `by`."""
    blocks = [_chosen(block, selection) for block in read_blocks(database, selection.since, selection.until)]
    traces = {name: np.concatenate([np.empty(0, ROW[name]), *(x[name] for x in blocks)]) for name in ROW.names or ()}
    del blocks
    names = [name for name in NAMES if name in by]
    periods = np.floor(traces["time"] / period_s) if period_s else np.zeros(len(traces["time"]))
    keys = periods.astype(np.uint64)
    for name in names:
        keys = keys * _MIXER + traces[name]
    ordered = np.sort(keys)  # several times as fast as np.unique
    check_size(len(distinct := np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])))
    groups = np.searchsorted(distinct, keys)
    (examples := np.empty(len(distinct), np.int64))[groups] = np.arange(len(groups))

    columns: dict[str, list[Any]] = {"period": [period_s and each * period_s for each in periods[examples].tolist()]}
    columns |= _names(database, traces["number"][examples].tolist(), names)
    return sorted_rows(columns, _figures(traces, groups, len(distinct)))


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise RequestError(f"the report has over {MAX_ROWS} rows; choose a longer period or a later `since`")


def sorted_rows(heads: Columns, figures: Columns) -> list[Row]:
    columns = heads | figures
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return sorted(rows, key=lambda row: [(row[name] is not None, row[name]) for name in heads])


def _chosen(block: Block, selection: Selection) -> Block:
    tests = [
        block[name] == np.uint64(digest(value)) for name in NAMES if (value := getattr(selection, name)) is not None
    ]
    if selection.outcome:
        tests.append(block["outcome"] == OUTCOMES.index(selection.outcome))
    if selection.cause:
        tests.append(block["cause"] == CAUSES.index(selection.cause))
    tests += [
        block[name] == flag for name in ("on_time", "fell_back") if (flag := getattr(selection, name)) is not None
    ]
    if selection.since is not None:
        tests.append(block["time"] >= selection.since)
    if selection.until is not None:
        tests.append(block["time"] < selection.until)
    return block if not tests or (chosen := np.logical_and.reduce(tests)).all() else block[chosen]


def _names(database: sqlite3.Connection, numbers: list[int], names: list[str]) -> dict[str, list[Any]]:
    """A block has only their digests, so they are read from one trace of each group."""
    query = f"SELECT {', '.join(NAMES)} FROM json_each(?) AS wanted JOIN traces ON number = value ORDER BY wanted.key"
    rows = database.execute(query, (json.dumps(numbers),)).fetchall()
    return {name: [row[NAMES.index(name)] for row in rows] for name in names}


def _figures(traces: dict[str, NDArray[Any]], groups: NDArray[np.intp], count: int) -> Columns:
    ways = (traces["outcome"] * 3 + traces["on_time"] + 1) * 2 + traces["fell_back"]
    return counts_of(groups, ways, traces["cause"], None, np.bincount(groups, traces["busy_ms"], count)) | times_of(
        _percentiles(traces["latency_ms"], groups, count, (50, 90, 99)),
        _percentiles(traces["needed_ms"], groups, count, (99,)),
        _percentiles(traces["budget_ms"], groups, count, (50,)),
        _percentiles(traces["needed_ms"] / traces["budget_ms"].clip(0.001), groups, count, (50, 99)),
    )


def counts_of(
    groups: NDArray[Any], ways: NDArray[Any], causes: NDArray[Any], weights: NDArray[Any] | None, busy_ms: NDArray[Any]
) -> Columns:
    """`busy_ms` is by group. The others are by trace, or by as many like traces as `weights` says."""

    def by_group(codes: NDArray[Any], width: int) -> NDArray[np.int64]:
        return np.bincount(groups * width + codes, weights, len(busy_ms) * width).astype(np.int64).reshape(-1, width)

    def tally(chosen: NDArray[np.bool] | slice) -> list[int]:
        return list(counts[:, chosen].sum(axis=1).tolist())

    # A way is a combination of these three.
    outcome, on_time, fell_back = np.indices((len(OUTCOMES), 3, 2)).reshape(3, -1) - np.array([[0], [1], [0]])
    counts = by_group(ways, len(outcome))
    return {
        "offered": tally(slice(None)),
        "budgeted": tally(on_time >= 0),
        "on_time": tally(on_time == 1),
        "late": tally((outcome == OUTCOMES.index("answered")) & (on_time == 0)),
        "unbudgeted": tally((outcome == OUTCOMES.index("answered")) & (on_time < 0)),
        **{name: tally(outcome == index) for index, name in enumerate(OUTCOMES)},
        "fell_back": tally(fell_back == 1),
        "causes": [dict(zip(CAUSES[1:], row, strict=True)) for row in by_group(causes, len(CAUSES))[:, 1:].tolist()],
        "busy_s": (busy_ms / 1000).round(3).tolist(),
    }


def times_of(latency: Percentiles, needed: Percentiles, budget: Percentiles, used: Percentiles) -> Columns:
    return {
        **{f"latency_ms_p{percent}": values for percent, values in latency.items()},
        "budget_ms_for_99": needed[99],
        "budget_ms_p50": budget[50],
        **{f"budget_used_p{percent}": values for percent, values in used.items()},
    }


def _percentiles(ms: NDArray[np.float64], groups: NDArray[np.intp], count: int, percents: Sequence[int]) -> Percentiles:
    """By nearest rank. With its group in the high bits of each value, one sort ranks every group."""
    known, most = ~np.isnan(ms), 2**_VALUE_BITS - 1
    ranked = groups[known] << _VALUE_BITS | np.rint(ms[known] * 100).clip(0, most).astype(np.int64)
    ranked.sort()
    starts = np.searchsorted(ranked, np.arange(count + 1) << _VALUE_BITS)
    places = list(zip(starts[:-1].tolist(), np.diff(starts).tolist(), strict=True))
    return {
        percent: [(ranked.item(at + (percent * n - 1) // 100) & most) / 100 if n else None for at, n in places]
        for percent in percents
    }
