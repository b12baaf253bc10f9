"""/v1/key: what the key that asks is, and what it may do."""

from aiohttp import web

from substrate.accounts.records import KeyTerms
from substrate.api.http.context import CALL, GATE
from substrate.api.http.replies import json_response


async def get_key(http: web.Request) -> web.Response:
    key = http[CALL].key
    terms = {name: getattr(key, name) for name in KeyTerms.__struct_fields__}
    row = {"id": key.id, "tenant": key.tenant, **terms, "spent": http.app[GATE].accounts.meter.spent(key)}
    return json_response(row, headers={"Cache-Control": "no-store"})
