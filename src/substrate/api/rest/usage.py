"""/v1/key and /v1/usage: what the key that asks may do, and what its tenant has used."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from aiohttp import web
from msgspec import UNSET, UnsetType

from substrate.accounts.meter import FIGURES, GROUPS, Interval, grouped_by
from substrate.accounts.records import KeyTerms
from substrate.api.http import queries
from substrate.api.http.context import CALL, GATE
from substrate.api.http.replies import json_response
from substrate.api.rows import Group, rows_of
from substrate.tasks.resources import in_background


class OwnKey(KeyTerms, frozen=True, kw_only=True):
    id: str
    tenant: str
    spent: int


async def get_key(http: web.Request) -> web.Response:
    key = http[CALL].key
    terms = {name: getattr(key, name) for name in KeyTerms.__struct_fields__}
    row = OwnKey(**terms, id=key.id, tenant=key.tenant, spent=http.app[GATE].accounts.meter.spent(key))
    return json_response(row, headers={"Cache-Control": "no-store"})


class UsageRow(Group, kw_only=True):
    key: str | UnsetType = UNSET
    key_name: str | UnsetType = UNSET
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: int


async def get_usage(http: web.Request) -> web.Response:
    given = {name: http.query.get(name) for name in GROUPS} | {"tenant": queries.tenant_of(http)}
    only = {name: value for name, value in given.items() if value is not None}
    by, span = queries.groups(http, GROUPS, ["tenant", "model"]), queries.choice(http, "period", get_args(Interval))
    as_csv = queries.choice(http, "format", ("json", "csv")) == "csv"
    times = queries.since_until(http)
    missing = await http.app[GATE].evaluation.missing()
    rows = await http.app[GATE].accounts.usage.read(only, *times, by, span)
    if not as_csv:
        keys = http.app[GATE].accounts.register.keys
        for row in rows if "key" in by else ():
            row["key_name"] = (row["key"] in keys and keys[row["key"]].name) or UNSET
        return json_response(await rows_of(UsageRow, rows, missing))
    columns = [*grouped_by(by, span), *FIGURES]
    headers = {"Substrate-Missing": str(len(missing))} if missing else {}
    return web.Response(text=await in_background(_csv, columns, rows), content_type="text/csv", headers=headers)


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
