"""/v1/retention and /v1/contents. They reach the key's own tenant alone, an admin's too."""

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from substrate.api.http import queries
from substrate.api.http.bodies import read_json
from substrate.api.http.context import CALL, GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.core.clock import parse_seconds
from substrate.core.errors import RequestError, SubstrateError


class RetentionTerms(Struct, forbid_unknown_fields=True):
    keep_for: str | float | None


class Retention(Struct):
    tenant: str
    keep_for: float | None
    routes: list[str]


class DeletedContents(Struct):
    """`pending` names the nodes of a Grid that have yet to delete theirs."""

    deleted: int
    pending: list[str] | UnsetType = UNSET


async def get_retention(http: web.Request) -> web.Response:
    gate, tenant = http.app[GATE], _own_tenant(http)
    routes = sorted(route.name for route in gate.bridge.routes_for(tenant))
    return json_response(Retention(tenant, gate.accounts.register.keep_content_s(tenant), routes))


async def put_retention(http: web.Request) -> web.Response:
    accounts, tenant = http.app[GATE].accounts, _own_tenant(http)
    given = (await read_json(http, RetentionTerms)).keep_for
    try:
        keep_s = None if given in (None, 0, "0") else parse_seconds(given or "")
    except ValueError as error:
        raise RequestError(f"keep_for: {error}; null keeps nothing", param="keep_for") from None
    note_for_audit(http, tenant, keep_for=keep_s)
    await accounts.register.change_tenant(tenant, keep_content_s=keep_s)
    if not keep_s:
        await http.app[SITE].contents.delete(tenant)
    return await get_retention(http)


async def export_contents(http: web.Request) -> web.StreamResponse:
    note_for_audit(http, tenant := _own_tenant(http))
    pages = http.app[SITE].contents.export(tenant, *queries.since_until(http))
    lines = await anext(pages, b"")  # until then, an error can still be a status
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "Cache-Control": "no-store"})
    await response.prepare(http)
    try:
        while lines:
            await response.write(lines)
            lines = await anext(pages, b"")
    except SubstrateError:
        if http.transport:  # so that a part cannot pass for the whole
            http.transport.abort()
        raise
    return response


async def delete_contents(http: web.Request) -> web.Response:
    if http.body_exists:
        raise RequestError("this takes no body; name one request's id in the path, or none to delete all")
    note_for_audit(http, tenant := _own_tenant(http))
    deleted = await http.app[SITE].contents.delete(tenant, id := http.match_info.get("id"))
    pending = grid.contents.owing(tenant) if (grid := http.app[SITE].grid) else []
    if id and not (deleted or pending):
        raise RequestError("no content is kept under this id", status=404, code="content_not_found", param="id")
    note_for_audit(http, tenant, deleted=deleted)
    return json_response(DeletedContents(deleted, pending or UNSET))


def _own_tenant(http: web.Request) -> str:
    if http.query.get("tenant", tenant := http[CALL].key.tenant) != tenant:
        message = "a tenant's content is reached only with its own owner key"
        raise RequestError(message, status=403, code="permission_denied", param="tenant")
    return tenant
