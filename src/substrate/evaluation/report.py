"""Were budgets kept? Counts and percentiles over the stored traces, all computed inside SQLite."""

import sqlite3
from collections.abc import Sequence
from string import Template

from substrate.core.errors import RequestError
from substrate.evaluation.traces import Selection, read_sql

GROUPS = ("model", "tenant", "node")
MAX_ROWS = 10_000

Row = dict[str, object]


def report(database: sqlite3.Connection, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
    """One row for each period, if there is one, and each value of the columns in `by`."""
    condition, values = selection.to_sql()
    groups = ", ".join(["period", *(name for name in GROUPS if name in by)])
    query = Template(read_sql("report")).safe_substitute(selection=condition, groups=groups)
    rows = [dict(row) for row in database.execute(query, values | {"period_s": period_s, "limit": MAX_ROWS + 1})]
    if len(rows) > MAX_ROWS:
        raise RequestError(f"the report has over {MAX_ROWS} rows; choose a longer period or a later `since`")
    return rows
