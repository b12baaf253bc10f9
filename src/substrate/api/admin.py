"""/v1/admin/models"""

from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from substrate.api.exchange import GATE, json_response, read_json
from substrate.core.errors import RequestError, SetupError
from substrate.core.traces import MAX_NAME_LENGTH
from substrate.node.listing import Listing
from substrate.node.node import Node


class _Body(Listing, frozen=True, forbid_unknown_fields=True):
    tenant: str | None = None
    replicas: int | None = None


async def list_models(http: web.Request) -> web.Response:
    node = http.app[GATE].node
    catalog = node.catalog
    listings = {each.name: each.listing for each in catalog.changes} | catalog.expected
    listings |= {name: listing for name, (listing, _) in catalog.failed.items()}
    listings |= {name: each.listing for name, each in catalog.served.items()}
    return json_response({"data": [_row(node, name, listings[name]) for name in sorted(listings)]})


async def put_model(http: web.Request) -> web.Response:
    node, name, body = http.app[GATE].node, http.match_info["name"], await read_json(http, _Body)
    if len(name) > MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        message = f"a model's name is up to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        raise RequestError(message, param="name")
    for key, harmless in {"tenant": (None,), "replicas": (None, 1)}.items():
        if getattr(body, key) not in harmless:
            raise RequestError(f"{key} is not supported; leave it out", code="unsupported_parameter", param=key)
    listing = Listing(*msgspec.structs.astuple(body)[: len(Listing.__struct_fields__)])
    try:
        served = await node.catalog.put(name, listing.checked(Path()))
    except SetupError as error:
        if error.code == "storage_failed":
            raise
        code = "invalid_request" if error.param else "load_failed" if error.code == SetupError.code else error.code
        raise RequestError(error.message, code=code, param=error.param) from None
    return json_response(_row(node, name, served.listing))


async def delete_model(http: web.Request) -> web.Response:
    await http.app[GATE].node.catalog.remove(name := http.match_info["name"])
    return json_response({"name": name, "deleted": True})


def _row(node: Node, name: str, listing: Listing) -> dict[str, Any]:
    catalog = node.catalog
    served, change = catalog.served.get(name), next((each for each in catalog.changes if each.name == name), None)
    resident = bool(served and served.resident)
    return {
        "name": name,
        "kind": served and served.model.kind,
        "version": served and served.model.version,
        "resident": resident,
        "nodes": [node.name] * resident,
        "source": listing.source,
        "weights": served and served.weights,
        "base": listing.base,
        "pinned": bool(listing.pinned),
        "idle": listing.idle_s,
        "upstream_model": listing.upstream_model,
        "progress": change and {"activity": change.activity, "share": round(change.share, 3)},
        "error": catalog.failed[name][1] if name in catalog.failed else None,
    }
