"""substrate traces, and substrate report"""

import json as json_module
from dataclasses import asdict

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import After, Json, Names, PageSize, Selection
from substrate.cli.output import print_page, print_result
from substrate.core.traces import Outcome

_NONE = "No requests match."
_TRACE_COLUMNS = ("time", "id", "tenant", "model", "outcome", "budget_ms", "latency_ms", "on_time", "fell_back")
_REPORT_COLUMNS = (
    *("period", "model", "tenant", "node", "offered", "on_time", "refused", "missed", "fell_back"),
    *("latency_ms_p50", "latency_ms_p99", "budget_ms_for_99"),
)


def traces(
    id: str | None = None,
    /,
    *,
    limit: PageSize = 20,
    after: After = None,
    outcome: Outcome | None = None,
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
    """
    if id:
        trace = connection.get(path_of("/v1/traces", id), tenant=selection.tenant)
        print_result(trace, json, json_module.dumps(trace, indent=2))
    else:
        page = connection.get("/v1/traces", limit=limit, after=after, outcome=outcome, **asdict(selection))
        print_page(page, json, _TRACE_COLUMNS, _NONE)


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
    print_page(page, json, [name for name in _REPORT_COLUMNS if period or name != "period"], _NONE)
