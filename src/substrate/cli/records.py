"""The commands that read a server's records: substrate traces, report, capacity, usage and audit."""

import json as json_module
import sys
from dataclasses import asdict

from substrate.accounts.meter import FIGURES, GROUPS, Interval
from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import After, Json, Names, PageSize, Selection, Since, Until
from substrate.cli.output import Row, print_page, print_result, print_table, remark
from substrate.core.errors import RequestError
from substrate.core.traces import Cause, Outcome

_NONE = "No requests match."
_TRACE_COLUMNS = ("time", "id", "tenant", "model", "outcome", "budget_ms", "latency_ms", "on_time", "fell_back", "why")
_AUDIT_COLUMNS = "time", "action", "target", "status", "error", "key", "tenant", "address", "count", "id"
_REPORT_COLUMNS = (
    *("period", "model", "tenant", "node", "offered", "unbudgeted", "on_time", "late", "refused", "missed", "invalid"),
    *("failed", "fell_back", "latency_ms_p50", "latency_ms_p99", "budget_ms_for_99", "causes"),
)


def traces(
    id: str | None = None,
    /,
    *,
    limit: PageSize = 20,
    after: After = None,
    outcome: Outcome | None = None,
    cause: Cause | None = None,
    selection: Selection = Selection(),
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """List the newest traces, or show one.

    Parameters
    ----------
    id
        A request's x-request-id.
    outcome
        Only those that ended so.
    cause
        Only those that were refused or late for this reason.
    """
    if id:
        trace = connection.get(path_of("/v1/traces", id), tenant=selection.tenant)
        print_result(trace, json, json_module.dumps(trace, indent=2))
    else:
        page = connection.get("/v1/traces", limit=limit, after=after, outcome=outcome, cause=cause, **asdict(selection))
        print_page(page, json, _TRACE_COLUMNS, _NONE, _why)
        _say_what_is_missing(page)


def report(
    *,
    by: Names | None = None,
    period: str | None = None,
    selection: Selection = Selection(),
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Show how well budgets were kept.

    Parameters
    ----------
    by
        Any of model, tenant and node. By default, model.
    period
        A row for each period of this length, like 1h.
    """
    page = connection.get("/v1/report", by=None if by is None else ",".join(by), period=period, **asdict(selection))
    print_page(page, json, [name for name in _REPORT_COLUMNS if period or name != "period"], _NONE, _causes)
    _say_what_is_missing(page)


def capacity(
    *, since: Since = None, until: Until = None, json: Json = False, connection: Connection = Connection()
) -> None:
    """Show where the devices' time went in the last day, and what more nodes or longer budgets would have kept."""
    found = connection.get("/v1/capacity", since=since, until=until)
    _say_what_is_missing(found)
    if json or not found["data"]:
        return print_result(found, json, _NONE)
    nodes = [row | {"busy": f"{row['busy']:.1%}"} for row in found["nodes"]]
    for rows in nodes, found["tenants"], list(map(_forecasts, found["data"])):
        if rows:
            print_table(rows)
            print()
    return print(f"{found['advice'][0].upper()}{found['advice'][1:]}.")


def usage(
    *,
    by: Names | None = None,
    period: Interval | None = None,
    key: str | None = None,
    selection: Selection = Selection(),
    csv: bool = False,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Show the tokens that were served, and their cost. They are counted in whole hours.

    Parameters
    ----------
    by
        Any of tenant, model, key and node. By default, tenant and model.
    period
        A row for each of these, in UTC.
    key
        Only that of the key with this id.
    csv
        Print CSV.
    """
    if csv and json:
        raise RequestError("give --csv or --json, not both")
    query = {"by": None if by is None else ",".join(by), "period": period, "key": key} | asdict(selection)
    if csv:
        page = connection.get("/v1/usage", until="1970-01-02")  # no rows, but what is missing
        sys.stdout.buffer.write(connection.get_bytes("/v1/usage", format="csv", **query))
    else:
        page = connection.get("/v1/usage", **query)
        print_page(page, json, ["period", *GROUPS, *FIGURES], "No usage matches.")
    _say_what_is_missing(page)


def audit(
    *,
    limit: PageSize = 20,
    after: After = None,
    since: Since = None,
    until: Until = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """List the newest admin actions and failed authentications."""
    page = connection.get("/v1/admin/audit", limit=limit, after=after, since=since, until=until)
    print_page(page, json, _AUDIT_COLUMNS, "No entries match.")


def _say_what_is_missing(reply: Row) -> None:
    for each in reply.get("missing", ()):
        remark(f"This may be incomplete: {each['message']}.")


def _why(trace: Row) -> Row:
    mistake = ": ".join(filter(None, (trace["param"], trace["fault"])))
    sender = f" (from {trace['address']})" * bool(trace["address"])
    return {"why": trace["cause"] or mistake + sender or trace["error"]}


def _causes(row: Row) -> Row:
    return {"causes": [f"{cause}={count}" for cause, count in row["causes"].items() if count]}


def _forecasts(row: Row) -> Row:
    return {
        **{name: row[name] for name in ("model", "requests", "busy_s")},
        "on_time": None if row["on_time"] is None else f"{row['on_time']:.1%}",
        "with_nodes": [f"{each['nodes']}={each['on_time']:.0%}" for each in row["with_nodes"]],
        "with_budgets": [f"x{each['factor']:g}={each['on_time']:.0%}" for each in row["with_budgets"]],
        "advice": row["advice"],
    }
