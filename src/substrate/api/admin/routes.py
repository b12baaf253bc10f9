"""/v1/admin/routes, of the bridge."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from aiohttp import web
from yarl import URL

from substrate.api.decoding import changes_in
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.bridge.routes import Route, RouteTerms
from substrate.core.backlogs import Backlog
from substrate.core.errors import RequestError
from substrate.grid.peers.messages import Backlogs


async def list_routes(http: web.Request) -> web.Response:
    gate = http.app[GATE]
    grid = http.app[SITE].grid
    by_node = await grid.members.ask_all(Backlogs(), patience_s=1) if grid else {"": gate.bridge.backlogs}
    reached: list[Mapping[str, Backlog]] = [each for each in by_node.values() if each is not None]
    rows = [
        _row(route) | asdict(sum((each[name] for each in reached if name in each), Backlog()))
        for name, route in sorted(gate.bridge.routes.items())
    ]
    return json_response({"data": rows, "unreached": sorted(node for node, each in by_node.items() if each is None)})


async def put_route(http: web.Request) -> web.Response:
    gate, name, body = http.app[GATE], http.match_info["name"], await read_json(http, dict[str, Any])
    if "tenant" not in body:
        raise RequestError("give the `tenant` whose results it takes, or null for every tenant's", param="tenant")
    terms, old = RouteTerms(**changes_in(body, RouteTerms)), gate.bridge.routes.get(name)
    if terms.tenant and terms.tenant not in (tenants := gate.accounts.register.tenants):
        message = f"there is no tenant {terms.tenant!r}; there are: {', '.join(sorted(tenants)[:20])}"
        raise RequestError(message, status=404, code="tenant_not_found", param="tenant")
    row = _row(route := await gate.bridge.put(name, terms))
    note_for_audit(http, name, **row | {"url": str(URL(route.url).origin())})  # a path may be a secret too
    shown = {"secret": route.secret} if route.secret and not (old and old.secret == route.secret) else {}
    return json_response(row | shown, headers={"Cache-Control": "no-store"})


async def delete_route(http: web.Request) -> web.Response:
    await http.app[GATE].bridge.remove(name := http.match_info["name"])
    note_for_audit(http, name)
    return json_response({"name": name, "deleted": True})


def _row(route: Route) -> dict[str, Any]:
    terms = {name: getattr(route, name) for name in RouteTerms.__struct_fields__ if name != "secret"}
    return {"name": route.name} | terms | {"url": route.shown_url}
