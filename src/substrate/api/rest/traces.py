"""/v1/traces, /v1/report, /v1/capacity and /metrics."""

import dataclasses
import functools
import time
from typing import Annotated, get_args

from aiohttp import web
from msgspec import UNSET, Meta, Struct

from substrate.api.http import queries
from substrate.api.http.bodies import read_json
from substrate.api.http.context import CALL, GATE, SITE
from substrate.api.http.replies import json_response
from substrate.api.rows import Group, RecordsPage, rows_of
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.clock import parse_duration, parse_time
from substrate.core.errors import RequestError
from substrate.core.traces import MAX_NAME_LENGTH, Cause, Fallback, Outcome
from substrate.evaluation.blocks import NAMES
from substrate.evaluation.capacity import capacity
from substrate.evaluation.traces import Selection

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
_FLAGS = {"true": True, "false": False}


class FallbackReport(Struct):
    id: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
    time: float | str | None = None
    model: Name | None = None
    budget_ms: Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)] | None = None
    reason: Name | None = None


class FallbackReports(Struct):
    data: Annotated[list[FallbackReport], Meta(max_length=10_000)]


class Accepted(Struct):
    accepted: int


class ReportRow(Group, kw_only=True):
    offered: int
    budgeted: int
    on_time: int
    late: int
    unbudgeted: int
    answered: int
    refused: int
    missed: int
    cancelled: int
    invalid: int
    failed: int
    unreachable: int
    fell_back: int
    causes: dict[Cause, int]
    busy_s: float
    latency_ms_p50: float | None
    latency_ms_p90: float | None
    latency_ms_p99: float | None
    budget_ms_for_99: float | None
    budget_ms_p50: float | None
    budget_used_p50: float | None
    budget_used_p99: float | None


async def list_traces(http: web.Request) -> web.Response:
    evaluation, limit, selection = http.app[GATE].evaluation, queries.page_size(http), _selection(http)
    missing = await evaluation.missing()  # first, or what arrives meanwhile would be in neither
    page = RecordsPage.of(await evaluation.traces(selection, http.query.get("after"), limit + 1), limit)
    page.missing = missing or UNSET
    return json_response(page)


async def get_trace(http: web.Request) -> web.Response:
    selection = Selection(http.match_info["id"], queries.tenant_of(http))
    if traces := await http.app[GATE].evaluation.traces(selection, None, 1):
        return json_response(traces[0])
    lacks = [each.message for each in await http.app[GATE].evaluation.missing()][:3]
    raise RequestError(
        "; ".join(["there is no trace with this id", *lacks]), status=404, code="trace_not_found", param="id"
    )


async def report_fallbacks(http: web.Request) -> web.Response:
    """Answers only once they are stored, so a caller may forget what has been acknowledged."""
    now, fallbacks = time.time(), []
    key, models = http[CALL].key, http.app[GATE].models_for(http[CALL])

    @functools.cache
    def usable(name: str | None) -> str | None:
        """Any other name could be any text, and would be a row of everybody's report."""
        return name if name and models.has(name) and (key.models is None or name in key.models) else None

    for each in (await read_json(http, FallbackReports)).data:
        try:
            when = now if each.time is None else min(parse_time(each.time), now)  # a robot's clock may be ahead
        except ValueError as error:
            raise RequestError(str(error), param="time") from None
        fallbacks.append(Fallback(each.id, when, usable(each.model), each.budget_ms, each.reason or "unknown"))
    await http.app[GATE].evaluation.add_fallbacks(key.tenant, fallbacks)
    return json_response(Accepted(len(fallbacks)))


async def report(http: web.Request) -> web.Response:
    by, period_s = queries.groups(http, NAMES, ["model"]), queries.query(http, "period", parse_duration)
    evaluation, selection = http.app[GATE].evaluation, _selection(http)
    missing = await evaluation.missing()
    return json_response(await rows_of(ReportRow, await evaluation.report(selection, by, period_s), missing))


async def get_capacity(http: web.Request) -> web.Response:
    gate, grid = http.app[GATE], http.app[SITE].grid
    engines = (
        {x.name: x.record.engines or 1 for x in grid.members} if grid else {gate.node.name: len(gate.node.engines)}
    )
    allotments, times = gate.accounts.register.allotments, queries.since_until(http)
    missing = await gate.evaluation.missing()
    found = await capacity(gate.evaluation, *times, engines, allotments)
    return json_response(dataclasses.replace(found, missing=missing))


async def metrics(http: web.Request) -> web.Response:
    await http.app[GATE].node.refresh()
    body, content_type = http.app[GATE].evaluation.metrics.render()
    return web.Response(body=body, headers={"Content-Type": content_type})


def _selection(http: web.Request) -> Selection:
    place = queries.tenant_of(http), http.query.get("model"), http.query.get("node")
    outcome, cause = queries.choice(http, "outcome", get_args(Outcome)), queries.choice(http, "cause", get_args(Cause))
    on_time, fell_back = (_FLAGS.get(queries.choice(http, name, [*_FLAGS]) or "") for name in ("on_time", "fell_back"))
    return Selection(None, *place, outcome, *queries.since_until(http), cause, on_time, fell_back)
