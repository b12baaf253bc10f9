"""/v1/admin/models, loads and failures."""

from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web

from substrate.accounts.records import check_meant_as_name
from substrate.api.admin.loads import LOADS, FailedLoad
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, SITE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.api.rows import Deleted, Rows
from substrate.core.errors import RequestError, SetupError, SubstrateError
from substrate.core.traces import MAX_NAME_LENGTH
from substrate.registry.admin import Row
from substrate.registry.listing import Listing


class ModelTerms(Listing, frozen=True, forbid_unknown_fields=True):
    replicas: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None


class Listings(Rows[Row]):
    failures: list[FailedLoad]


async def list_models(http: web.Request) -> web.Response:
    rows = http.app[SITE].model_admin.rows()
    failures = sorted(http.app[LOADS].failures.values(), key=lambda each: -each.time)
    return json_response(Listings([rows[name] for name in sorted(rows)], failures))


async def put_model(http: web.Request) -> web.Response:
    name, body = http.match_info["name"], await read_json(http, ModelTerms)
    check_model_name(name)
    listing = Listing(*msgspec.structs.astuple(body)[: len(Listing.__struct_fields__)])
    try:
        listing = listing.checked(Path())
        noted = msgspec.structs.replace(body, source=listing.source, upstream_key=None)
        note_for_audit(http, name, **msgspec.to_builtins(noted))
        (register := http.app[GATE].accounts.register).check_spelling(listing.tenant or "")
        check_meant_as_name(listing.tenant, register.tenants, "tenant")
        row = await _load(http, name, listing, body.replicas)
    except SetupError as error:
        if error.code == "storage_failed":
            raise
        code = "invalid_request" if error.param else "load_failed" if error.code == SetupError.code else error.code
        raise RequestError(error.message, code=code, param=error.param) from None
    return json_response(row)


async def _load(http: web.Request, name: str, listing: Listing, replicas: int | None) -> Row:
    try:
        row = await http.app[SITE].model_admin.put(name, listing, replicas)
    except SubstrateError as error:
        if error.code not in ("conflict", "unavailable"):  # it was cancelled, or nothing can be stored
            await http.app[LOADS].note_failure(name, listing.source, error.message)
        raise
    await http.app[LOADS].note_success(name)
    return row


async def cancel_load(http: web.Request) -> web.Response:
    await http.app[LOADS].cancel(name := http.match_info["name"])
    note_for_audit(http, name)
    return json_response(Deleted(name, True))


async def dismiss_failure(http: web.Request) -> web.Response:
    await http.app[LOADS].dismiss(name := http.match_info["name"])
    note_for_audit(http, name)
    return json_response(Deleted(name, True))


async def delete_model(http: web.Request) -> web.Response:
    gate, name = http.app[GATE], http.match_info["name"]
    note_for_audit(http, name if name in gate.dispatcher.cards.names else None)
    await http.app[SITE].model_admin.remove(name)
    await http.app[LOADS].note_success(name)
    return json_response(Deleted(name, True))


def check_model_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        message = f"a model's name is up to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        raise RequestError(message, param="name")
