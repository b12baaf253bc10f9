"""/v1/admin/nodes"""

from typing import Any, Literal

import msgspec
from aiohttp import web

from substrate.accounts.records import check_tenant_name
from substrate.api.decoding import changes_in
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.api.rows import Deleted, Rows
from substrate.core.errors import RequestError
from substrate.frontend.gate import Gate
from substrate.grid.grid import DEFAULT_REGION, Grid
from substrate.grid.peers.member import Member
from substrate.grid.peers.messages import State


class NodeTerms(msgspec.Struct, forbid_unknown_fields=True):
    drained: bool = False
    tenant: str | None = None


class NodeRow(msgspec.Struct):
    name: str
    region: str
    healthy: bool
    state: State | Literal["lost"]
    models: list[str]
    url: str | None
    tenant: str | None
    drained: bool
    requests: int
    has_unsent: bool
    bridge_backlog: int
    round_trip_ms: float | None
    error: str | None


class Nodes(Rows[NodeRow]):
    advice: str | msgspec.UnsetType = msgspec.UNSET


async def list_nodes(http: web.Request) -> web.Response:
    if (site := http.app[SITE]).grid:
        await site.grid.members.survey()
    rows = list(map(_row, site.grid.members)) if site.grid else [_row_alone(site.gate)]
    advice = site.grid.advice if site.grid else None
    return json_response(Nodes(sorted(rows, key=lambda row: (row.region, row.name)), advice or msgspec.UNSET))


async def change_node(http: web.Request) -> web.Response:
    grid, name = _grid(http), http.match_info["name"]
    changes = changes_in(await read_json(http, dict[str, Any]), NodeTerms)
    if tenant := changes.get("tenant"):
        check_tenant_name(tenant)
        http.app[GATE].accounts.register.check_spelling(tenant)
    await grid.change_node(name, **changes | ({"tenant": tenant or ""} if "tenant" in changes else {}))
    note_for_audit(http, name, **changes)
    return json_response(next(_row(each) for each in grid.members if each.name == name))


async def remove_node(http: web.Request) -> web.Response:
    await _grid(http).remove_node(name := http.match_info["name"])
    note_for_audit(http, name)
    return json_response(Deleted(name, True))


def _grid(http: web.Request) -> Grid:
    if not (grid := http.app[SITE].grid):
        raise RequestError("this server stands alone; see --grid", status=409, code="conflict")
    return grid


def _row(member: Member) -> NodeRow:
    record, beat, healthy = member.record, member.beat, member.healthy
    return NodeRow(
        name=member.name,
        region=record.region,
        healthy=healthy and beat.state != "faulty",
        state=beat.state if healthy else "lost",
        models=sorted(name for name, each in member.stock.items() if healthy and each.card),
        url=record.url,
        tenant=record.tenant or None,
        drained=record.drained,
        requests=beat.requests * healthy,
        has_unsent=beat.is_behind,
        bridge_backlog=beat.backlog,
        round_trip_ms=round(member.round_trip_ms, 2) if member.is_linked else None,
        error=None if healthy else getattr(member, "trouble", None),
    )


def _row_alone(gate: Gate) -> NodeRow:
    node = gate.node
    return NodeRow(
        name=node.name,
        region=DEFAULT_REGION,
        healthy=not node.fault,
        state="faulty" if node.fault else "loading" if node.catalog.expected else "ready",
        models=sorted(node.catalog.served),
        url=None,
        tenant=None,
        drained=False,
        requests=node.request_count,
        has_unsent=bool((shipper := gate.evaluation.shipper) and shipper.is_behind),
        bridge_backlog=gate.bridge.waiting,
        round_trip_ms=0.0,
        error=node.fault,
    )
