"""/v1/usage"""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from aiohttp import web

from substrate.accounts.meter import FIGURES, GROUPS, Span, grouped_by
from substrate.api.http import queries
from substrate.api.http.context import GATE
from substrate.api.http.replies import json_response
from substrate.tasks.media.resources import in_background


async def get_usage(http: web.Request) -> web.Response:
    given = {name: http.query.get(name) for name in GROUPS} | {"tenant": queries.tenant_of(http)}
    only = {name: value for name, value in given.items() if value is not None}
    by, span = queries.groups(http, GROUPS, ["tenant", "model"]), queries.choice(http, "period", get_args(Span))
    as_csv = queries.choice(http, "format", ("json", "csv")) == "csv"
    rows = await http.app[GATE].accounts.meter.read(only, *queries.since_until(http), by, span)
    if not as_csv:
        return json_response({"data": rows})
    columns = [*grouped_by(by, span), *FIGURES]
    return web.Response(text=await in_background(_csv, columns, rows), content_type="text/csv")


def _csv(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows([_cell(name, row[name]) for name in columns] for row in rows)
    return text.getvalue()


def _cell(column: str, value: Any) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if column == "period":
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(value))
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
