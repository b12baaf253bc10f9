"""/v1/admin/keys, tenants, prices and audit."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import asdict

from substrate.accounts.records import (
    MAX_RESERVED,
    Key,
    KeyTerms,
    PerToken,
    Price,
    Tenant,
    TenantTerms,
    check_meant_as_name,
    check_tenant_name,
    parse_expiry,
)
from substrate.api.admin.models import check_model_name
from substrate.api.decoding import changes_in
from substrate.api.http import queries
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.api.rest.usage import OwnKey
from substrate.api.rows import Deleted, Page, Rows
from substrate.api.site import Site
from substrate.core.errors import RequestError
from substrate.core.networks import parse_network


class KeyChanges(KeyTerms, frozen=True, kw_only=True):
    """Null is no limit. `expires` is seconds since 1970, a date in ISO 8601, a length like 90d, or never."""

    expires: float | str | None = None  # type: ignore[assignment]


class NewKey(KeyChanges, frozen=True, kw_only=True):
    tenant: str


class KeyRow(OwnKey, frozen=True, kw_only=True):
    created: float
    revoked: float | None


class MadeKey(KeyRow, frozen=True, kw_only=True):
    key: Annotated[str, Meta(description="The secret, which is never shown again.")]


async def list_keys(http: web.Request) -> web.Response:
    keys, tenant = http.app[GATE].accounts.register.keys.values(), http.query.get("tenant")
    chosen = sorted((key for key in keys if tenant in (None, key.tenant)), key=lambda key: key.created)
    return json_response(Rows([_key_row(http, key) for key in chosen]))


async def add_key(http: web.Request) -> web.Response:
    body = await read_json(http, dict[str, Any])
    if not isinstance(tenant := body.get("tenant"), str):
        raise RequestError("give the name of the key's tenant, as `tenant`", param="tenant")
    check_tenant_name(tenant)
    note_for_audit(http, None, **(terms := _key_terms(http, body, NewKey)))
    del terms["tenant"]
    if (expires := terms.get("expires")) is not None and expires <= time.time():
        raise RequestError("expires: that time has passed, so the key would never work", param="expires")
    key, secret = await http.app[GATE].accounts.register.add_key(tenant, KeyTerms(**terms))
    note_for_audit(http, key.id, tenant=tenant, **terms)
    return json_response(MadeKey(**asdict(_key_row(http, key)), key=secret), headers={"Cache-Control": "no-store"})


async def change_key(http: web.Request) -> web.Response:
    changes = _key_terms(http, await read_json(http, dict[str, Any]), KeyChanges)
    return await _change_key(http, changes, **changes)


async def revoke_key(http: web.Request) -> web.Response:
    return await _change_key(http, {}, revoked=time.time())


async def _change_key(http: web.Request, noted: dict[str, Any], /, **changes: Any) -> web.Response:
    register, id = http.app[GATE].accounts.register, http.match_info["id"]
    note_for_audit(http, id if id in register.keys else None, **noted)  # what is no id may be a key itself
    return json_response(_key_row(http, await register.change_key(id, **changes)))


def _key_terms(http: web.Request, body: dict[str, Any], shape: type[KeyChanges]) -> dict[str, Any]:
    terms = changes_in(body, shape)
    try:
        if terms.get(field := "expires") is not None:
            terms[field] = parse_expiry(terms[field])
        if terms.get(field := "networks"):
            terms[field] = tuple(str(parse_network(each)) for each in terms[field])
    except ValueError as error:
        raise RequestError(f"{field}: {error}", param=field) from None
    for field in ("models", "networks"):
        if terms.get(field) == ():
            raise RequestError(f"an empty list of {field} would allow none; null allows all", param=field)
    for model in terms.get("models") or ():
        check_meant_as_name(model, http.app[GATE].dispatcher.cards.names, "models")
    return terms


def _key_row(http: web.Request, key: Key) -> KeyRow:
    shown = {name: value for name, value in asdict(key).items() if name != "digest"}
    return KeyRow(**shown, spent=http.app[GATE].accounts.meter.spent(key))


class TenantRow(TenantTerms, frozen=True, kw_only=True):
    name: str
    keep_for: float | None


async def list_tenants(http: web.Request) -> web.Response:
    tenants = http.app[GATE].accounts.register.tenants
    return json_response(Rows([_tenant_row(tenants[name]) for name in sorted(tenants)]))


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
    return json_response(_tenant_row(await http.app[GATE].accounts.register.change_tenant(name, **changes)))


async def delete_tenant(http: web.Request) -> web.Response:
    site, name = http.app[SITE], http.match_info["name"]
    (register := site.gate.accounts.register).check_tenant(name)
    note_for_audit(http, name)
    owned = [f"the model {row.name}" for row in site.model_admin.rows().values() if row.tenant == name]
    owned += [f"the route {route.name}" for route in site.gate.bridge.routes.values() if route.tenant == name]
    owned += [f"the node {x.name}" for x in site.grid.members if x.record.tenant == name] if site.grid else []
    if owned:
        message = f"{name} still has {', '.join(owned[:20])}; a tenant is deleted once it has no model, route or node"
        raise RequestError(message, status=409, code="conflict")
    await register.delete_tenant(name)
    return json_response(Deleted(name, True))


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


def _tenant_row(tenant: Tenant) -> TenantRow:
    terms = {name: getattr(tenant, name) for name in TenantTerms.__struct_fields__}
    return TenantRow(name=tenant.name, **terms, keep_for=tenant.keep_content_s)


class NewPrice(Price, frozen=True, kw_only=True):
    """Of one token. It replaces the model's whole price."""

    input: PerToken


class PriceRow(Price, frozen=True, kw_only=True):
    model: str


class DeletedPrice(Struct):
    model: str
    deleted: bool


async def list_prices(http: web.Request) -> web.Response:
    prices = http.app[GATE].accounts.register.prices
    return json_response(Rows([PriceRow(model=model, **asdict(prices[model])) for model in sorted(prices)]))


async def put_price(http: web.Request) -> web.Response:
    """A price belongs to a name, so it may be set before the model is added, and outlives a swap."""
    check_model_name(model := http.match_info["model"])
    if "input" not in (body := await read_json(http, dict[str, Any])):
        raise RequestError("give `input` too, since this replaces the model's whole price", param="input")
    note_for_audit(http, model, **asdict(price := Price(**changes_in(body, NewPrice))))
    await http.app[GATE].accounts.register.set_price(model, price)
    return json_response(PriceRow(model=model, **asdict(price)))


async def delete_price(http: web.Request) -> web.Response:
    register, model = http.app[GATE].accounts.register, http.match_info["model"]
    if model not in register.prices:
        raise RequestError(f"{model[:200]!r} has no price", status=404, code="price_not_found", param="model")
    note_for_audit(http, model)
    await register.set_price(model, None)
    return json_response(DeletedPrice(model, True))


async def list_entries(http: web.Request) -> web.Response:
    audit, limit = http.app[GATE].accounts.audit, queries.page_size(http)
    entries = await audit.read(*queries.since_until(http), http.query.get("after"), limit + 1)
    return json_response(Page.of(entries, limit))
