"""/v1/admin/tenants"""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from substrate.accounts.records import MAX_RESERVED, Tenant, TenantTerms, check_tenant_name
from substrate.api.decoding import changes_in
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.api.site import Site
from substrate.core.errors import RequestError


async def list_tenants(http: web.Request) -> web.Response:
    tenants = http.app[GATE].accounts.register.tenants
    return json_response({"data": [_row(tenants[name]) for name in sorted(tenants)]})


async def change_tenant(http: web.Request) -> web.Response:
    check_tenant_name(name := http.match_info["name"])
    body = await read_json(http, dict[str, Any])
    if isinstance(part := body.get("reserved"), int | float) and part > MAX_RESERVED:
        raise RequestError(f"reserved is a fraction like 0.25, and at most {MAX_RESERVED}", param="reserved")
    note_for_audit(http, name, **(changes := changes_in(body, TenantTerms)))
    if changes.get("certificates") and not getattr(http.get_extra_info("sslcontext"), "verify_mode", None):
        message = "this server asks for no client certificate, so no key of the tenant would work; see --tls-client-ca"
        raise RequestError(message, status=409, code="conflict", param="certificates")
    _check_regions(http.app[SITE], name, changes.get("regions", ()))
    return json_response(_row(await http.app[GATE].accounts.register.change_tenant(name, **changes)))


def _check_regions(site: Site, name: str, regions: Sequence[str]) -> None:
    """A slip of the pen would leave the tenant with no node."""
    gate, grid = site.gate, site.grid
    if regions and not grid:
        raise RequestError("regions needs a Grid, and this server stands alone; see --grid", param="regions")
    known = {each.record.region for each in grid.members} if grid else set()
    had = tenant.regions if (tenant := gate.accounts.register.tenants.get(name)) else ()
    if unknown := sorted({*regions} - known - {*had}):
        message = f"no node is in the region {unknown[0]!r}; the Grid has: {', '.join(sorted(known))}"
        raise RequestError(message, param="regions")


def _row(tenant: Tenant) -> dict[str, Any]:
    terms = {name: getattr(tenant, name) for name in TenantTerms.__struct_fields__}
    return {"name": tenant.name, **terms, "keep_for": tenant.keep_content_s}
