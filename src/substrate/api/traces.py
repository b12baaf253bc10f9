"""/v1/traces, /v1/report and /metrics."""

import time
from collections.abc import Callable
from typing import Annotated, TypeVar, get_args

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.exchange import EXCHANGE, json_response, read_json
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.clock import parse_duration, parse_time
from substrate.core.errors import RequestError
from substrate.core.traces import MAX_NAME_LENGTH, Fallback, Outcome
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.report import GROUPS
from substrate.evaluation.traces import Selection

T = TypeVar("T")

EVALUATION = web.AppKey("evaluation", Evaluation)
MAX_PAGE = 1000

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class _Fallback(msgspec.Struct):
    id: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
    time: float | str | None = None
    model: Name | None = None
    budget_ms: Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)] | None = None
    reason: Name | None = None


class _Fallbacks(msgspec.Struct):
    data: Annotated[list[_Fallback], Meta(max_length=10 * MAX_PAGE)]


async def list_traces(http: web.Request) -> web.Response:
    limit = _query(http, "limit", _page_size) or 100
    traces = await http.app[EVALUATION].traces(_selection(http), http.query.get("after"), limit + 1)
    return json_response({"object": "list", "data": traces[:limit], "has_more": len(traces) > limit})


async def get_trace(http: web.Request) -> web.Response:
    if traces := await http.app[EVALUATION].traces(Selection(id=http.match_info["id"]), None, 1):
        return json_response(traces[0])
    raise RequestError("there is no trace with this id", status=404, code="trace_not_found", param="id")


async def report_fallbacks(http: web.Request) -> web.Response:
    """Answers only once they are stored, so a caller may forget what has been acknowledged."""
    now, fallbacks = time.time(), []
    for each in (await read_json(http, _Fallbacks)).data:
        try:
            when = now if each.time is None else min(parse_time(each.time), now)  # a robot's clock may be ahead
        except ValueError as error:
            raise RequestError(str(error), param="time") from None
        fallbacks.append(Fallback(each.id, when, each.model, each.budget_ms, each.reason or "unknown"))
    await http.app[EVALUATION].add_fallbacks(http[EXCHANGE].tenant, fallbacks)
    return json_response({"accepted": len(fallbacks)})


async def report(http: web.Request) -> web.Response:
    by = _query(http, "by", _groups)
    period_s = _query(http, "period", parse_duration)
    rows = await http.app[EVALUATION].report(_selection(http), ["model"] if by is None else by, period_s)
    return json_response({"object": "list", "data": rows})


async def metrics(http: web.Request) -> web.Response:
    body, content_type = http.app[EVALUATION].metrics.render()
    return web.Response(body=body, headers={"Content-Type": content_type})


def _selection(http: web.Request) -> Selection:
    return Selection(
        tenant=http.query.get("tenant"),
        model=http.query.get("model"),
        node=http.query.get("node"),
        outcome=_query(http, "outcome", lambda text: _one_of(text, get_args(Outcome))),
        since=_query(http, "since", parse_time),
        until=_query(http, "until", parse_time),
    )


def _query(http: web.Request, name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(http.query[name]) if name in http.query else None
    except ValueError as error:
        raise RequestError(f"{name}: {error}", param=name) from None


def _page_size(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_PAGE):
        raise ValueError(f"it takes a whole number from 1 to {MAX_PAGE}")
    return int(text)


def _groups(text: str) -> list[str]:
    return [_one_of(name.strip().replace("caller", "tenant"), GROUPS) for name in text.split(",") if name.strip()]


def _one_of(text: str, allowed: tuple[str, ...]) -> str:
    if text not in allowed:
        raise ValueError(f"{text[:40]!r} is not one of {', '.join(allowed)}")
    return text
