"""/v1/admin/audit"""

from aiohttp import web

from substrate.api.http import queries
from substrate.api.http.context import GATE


async def list_entries(http: web.Request) -> web.Response:
    audit, limit = http.app[GATE].accounts.audit, queries.page_size(http)
    return queries.page(await audit.read(*queries.since_until(http), http.query.get("after"), limit + 1), limit)
