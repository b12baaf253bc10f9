"""/v1/admin/routes, of the bridge."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any

from aiohttp import web
from msgspec import UNSET, Meta, UnsetType
from yarl import URL

from substrate.accounts.records import check_meant_as_name
from substrate.api.decoding import changes_in
from substrate.api.http import queries
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.api.rows import Deleted, Page, Rows
from substrate.bridge.routes import Ending, Route, RouteTerms
from substrate.core.backlogs import Backlog
from substrate.core.errors import RequestError
from substrate.grid.peers.messages import Backlogs


@dataclass(frozen=True, kw_only=True)
class _Route:
    name: str
    tenant: str | None
    url: str
    model: str | None
    outcomes: list[Ending]
    outbox_bytes: int
    topic: str | None
    mqtt_version: str | None


@dataclass(frozen=True, kw_only=True)
class DeclaredRoute(_Route):
    secret: Annotated[str, Meta(description="A webhook's, if it is new.")] | UnsetType = UNSET


@dataclass(frozen=True, kw_only=True)
class RouteRow(_Route, Backlog):
    pass


class Routes(Rows[RouteRow]):
    unreached: list[str]


async def list_routes(http: web.Request) -> web.Response:
    gate = http.app[GATE]
    grid = http.app[SITE].grid
    by_node = await grid.members.ask_all(Backlogs(), patience_s=1) if grid else {"": gate.bridge.backlogs}
    reached: list[Mapping[str, Backlog]] = [each for each in by_node.values() if each is not None]
    rows = [
        RouteRow(**_row(route), **asdict(sum((each[name] for each in reached if name in each), Backlog())))
        for name, route in sorted(gate.bridge.routes.items())
    ]
    return json_response(Routes(rows, sorted(node for node, each in by_node.items() if each is None)))


async def put_route(http: web.Request) -> web.Response:
    gate, name, body = http.app[GATE], http.match_info["name"], await read_json(http, dict[str, Any])
    if "tenant" not in body:
        raise RequestError("give the `tenant` whose results it takes, or null for every tenant's", param="tenant")
    terms, old = RouteTerms(**changes_in(body, RouteTerms)), gate.bridge.routes.get(name)
    if terms.tenant:
        gate.accounts.register.check_tenant(terms.tenant)
    check_meant_as_name(terms.model, gate.dispatcher.cards.names, "model")
    row = _row(route := await gate.bridge.put(name, terms))
    note_for_audit(http, name, **row | {"url": str(URL(route.url).origin())})  # a path may be a secret too
    shown = route.secret if route.secret and not (old and old.secret == route.secret) else UNSET
    return json_response(DeclaredRoute(**row, secret=shown), headers={"Cache-Control": "no-store"})


async def delete_route(http: web.Request) -> web.Response:
    await http.app[GATE].bridge.remove(name := http.match_info["name"])
    note_for_audit(http, name)
    return json_response(Deleted(name, True))


async def renew_secret(http: web.Request) -> web.Response:
    route = await http.app[GATE].bridge.renew_secret(http.match_info["name"])
    note_for_audit(http, route.name)
    reply = DeclaredRoute(**_row(route), secret=route.secret or UNSET)
    return json_response(reply, headers={"Cache-Control": "no-store"})


async def list_refused(http: web.Request) -> web.Response:
    limit = queries.page_size(http)
    return json_response(Page.of(await http.app[GATE].bridge.refused(http.match_info["name"], limit + 1), limit))


async def discard_refused(http: web.Request) -> web.Response:
    name, id = http.match_info["name"], http.query.get("id")
    if id is not None and not re.fullmatch(r"msg_[0-9a-f]{32}", id):
        raise RequestError("give a result's id, which starts with msg_", param="id")
    await http.app[GATE].bridge.discard(name, id)
    note_for_audit(http, name, id=id)
    return json_response(Deleted(name, True))


def _row(route: Route) -> dict[str, Any]:
    return {each.name: getattr(route, each.name) for each in fields(_Route)} | {"url": route.shown_url}
