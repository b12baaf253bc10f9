"""/v1/admin/prices. A price belongs to a name, so it may be set before the model is added, and outlives a swap."""

from typing import Any

from aiohttp import web
from msgspec.structs import asdict

from substrate.accounts.records import PerToken, Price
from substrate.api.admin.models import check_model_name
from substrate.api.decoding import changes_in
from substrate.api.http.bodies import read_json
from substrate.api.http.context import GATE, note_for_audit
from substrate.api.http.replies import json_response
from substrate.core.errors import RequestError


class NewPrice(Price, frozen=True, kw_only=True):
    """Of one token. It replaces the model's whole price."""

    input: PerToken


async def list_prices(http: web.Request) -> web.Response:
    prices = http.app[GATE].accounts.register.prices
    return json_response({"data": [{"model": model} | asdict(prices[model]) for model in sorted(prices)]})


async def put_price(http: web.Request) -> web.Response:
    check_model_name(model := http.match_info["model"])
    if "input" not in (body := await read_json(http, dict[str, Any])):
        raise RequestError("give `input` too, since this replaces the model's whole price", param="input")
    note_for_audit(http, model, **asdict(price := Price(**changes_in(body, NewPrice))))
    await http.app[GATE].accounts.register.set_price(model, price)
    return json_response({"model": model} | asdict(price))


async def delete_price(http: web.Request) -> web.Response:
    register, model = http.app[GATE].accounts.register, http.match_info["model"]
    if model not in register.prices:
        raise RequestError(f"{model[:200]!r} has no price", status=404, code="price_not_found", param="model")
    note_for_audit(http, model)
    await register.set_price(model, None)
    return json_response({"model": model, "deleted": True})
