"""/v1/admin/keys"""

import time
from typing import Any

from aiohttp import web
from msgspec.structs import asdict

from substrate.accounts.records import Key, KeyTerms, check_tenant_name
from substrate.api.decoding import changes_in
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.core.clock import parse_typed_time
from substrate.core.errors import RequestError
from substrate.core.networks import parse_network


class KeyChanges(KeyTerms, frozen=True, kw_only=True):
    """Null is no limit. `expires` is seconds since 1970, a date in ISO 8601, or how long from now, like 90d."""

    expires: float | str | None = None  # type: ignore[assignment]


class NewKey(KeyChanges, frozen=True, kw_only=True):
    tenant: str


async def list_keys(http: web.Request) -> web.Response:
    keys, tenant = http.app[GATE].accounts.register.keys.values(), http.query.get("tenant")
    chosen = sorted((key for key in keys if tenant in (None, key.tenant)), key=lambda key: key.created)
    return json_response({"data": [_row(http, key) for key in chosen]})


async def add_key(http: web.Request) -> web.Response:
    body = await read_json(http, dict[str, Any])
    if not isinstance(tenant := body.get("tenant"), str):
        raise RequestError("give the name of the key's tenant, as `tenant`", param="tenant")
    check_tenant_name(tenant)
    note_for_audit(http, None, **(terms := _terms(body, NewKey)))
    del terms["tenant"]
    if (expires := terms.get("expires")) is not None and expires <= time.time():
        raise RequestError("expires: that time has passed, so the key would never work", param="expires")
    key, secret = await http.app[GATE].accounts.register.add_key(tenant, KeyTerms(**terms))
    note_for_audit(http, key.id, tenant=tenant, **terms)
    return json_response(_row(http, key) | {"key": secret}, headers={"Cache-Control": "no-store"})


async def change_key(http: web.Request) -> web.Response:
    changes = _terms(await read_json(http, dict[str, Any]), KeyChanges)
    return await _change(http, changes, **changes)


async def revoke_key(http: web.Request) -> web.Response:
    return await _change(http, {}, revoked=time.time())


async def _change(http: web.Request, noted: dict[str, Any], /, **changes: Any) -> web.Response:
    register, id = http.app[GATE].accounts.register, http.match_info["id"]
    note_for_audit(http, id if id in register.keys else None, **noted)  # what is no id may be a key itself
    return json_response(_row(http, await register.change_key(id, **changes)))


def _terms(body: dict[str, Any], shape: type[KeyChanges]) -> dict[str, Any]:
    terms = changes_in(body, shape)
    try:
        if terms.get(field := "expires") is not None:
            terms[field] = parse_typed_time(terms[field], ahead=True)
        if terms.get(field := "networks"):
            terms[field] = tuple(str(parse_network(each)) for each in terms[field])
    except ValueError as error:
        raise RequestError(f"{field}: {error}", param=field) from None
    for field in ("models", "networks"):
        if terms.get(field) == ():
            raise RequestError(f"an empty list of {field} would allow none; null allows all", param=field)
    return terms


def _row(http: web.Request, key: Key) -> dict[str, Any]:
    row = {"id": key.id, "tenant": key.tenant} | asdict(key) | {"spent": http.app[GATE].accounts.meter.spent(key)}
    del row["digest"]
    return row
