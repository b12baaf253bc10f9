"""substrate traces, and substrate report"""

import json as json_module
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from substrate.cli.connection import Connection
from substrate.cli.tables import print_table
from substrate.core.traces import Outcome

_TRACE_COLUMNS = ("time", "id", "model", "outcome", "budget_ms", "latency_ms", "on_time", "fell_back")
_REPORT_COLUMNS = (
    *("period", "model", "tenant", "node", "offered", "on_time", "refused", "missed", "fell_back"),
    *("latency_ms_p50", "latency_ms_p99", "budget_ms_for_99"),
)


def traces(
    id: str | None = None,
    /,
    *,
    limit: int = 20,
    after: str | None = None,
    model: str | None = None,
    outcome: Outcome | None = None,
    since: str | None = None,
    json: bool = False,
    connection: Connection = Connection(),
) -> None:
    """List the newest traces, or show one.

    Parameters
    ----------
    id
        A request's x-request-id.
    limit
        How many, up to 1000.
    after
        The last id of the page before.
    model
        Only this model's.
    outcome
        Only those that ended so.
    since
        A time, like 2026-01-31T08:00:00Z, or how long ago, like 15m.
    json
        Print every field, as JSON.
    """
    if id:
        trace = connection.get(f"/v1/traces/{quote(id, safe='')}")
        print(json_module.dumps(trace, indent=None if json else 2))
    else:
        page = connection.get("/v1/traces", limit=limit, after=after, model=model, outcome=outcome, since=since)
        _show(page, _TRACE_COLUMNS, json)


def report(
    *,
    by: str = "model",
    period: str | None = None,
    model: str | None = None,
    since: str | None = None,
    until: str | None = None,
    json: bool = False,
    connection: Connection = Connection(),
) -> None:
    """Show how well budgets were kept.

    Parameters
    ----------
    by
        Any of model, tenant and node, with commas.
    period
        A row for each period of this length, like 1h.
    model
        Only this model's requests.
    since
        A time, like 2026-01-31T08:00:00Z, or how long ago, like 15m. By default, all that is stored.
    until
        Likewise.
    json
        Print every figure, as JSON.
    """
    page = connection.get("/v1/report", by=by, period=period, model=model, since=since, until=until)
    _show(page, [name for name in _REPORT_COLUMNS if period or name != "period"], json)


def _show(page: Mapping[str, Any], columns: Sequence[str], json: bool) -> None:
    if json:
        print(json_module.dumps(page))
    elif rows := page["data"]:
        print_table([{name: _readable(name, row[name]) for name in columns if name in row} for row in rows])
    else:
        print("No requests match.")


def _readable(name: str, value: Any) -> object:
    return f"{datetime.fromtimestamp(value):%Y-%m-%d %H:%M:%S}" if name in ("time", "period") else value
