"""What every inference route shares: a call that ends in one trace, and a budget."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.exchange import EXCHANGE, NODE
from substrate.core.budget import Budget
from substrate.core.errors import RequestError
from substrate.core.requests import Kind
from substrate.node.call import Call


def inference(kind: Kind, route: Callable[[web.Request, Call], Awaitable[web.StreamResponse]]) -> Handler:
    async def handler(http: web.Request) -> web.StreamResponse:
        exchange = http[EXCHANGE]
        call = Call(exchange.id, exchange.tenant, kind, http.headers.get("traceparent"))
        exchange.answer = call.answer
        with http.app[NODE].attend(call):
            return await route(http, call)

    return handler


def read_budget(
    http: web.Request, budget_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False
) -> Budget:
    """From the body's fields and the headers. Where both give one, the tighter holds."""
    in_body = Budget(budget_ms, token_budget_ms, streamed)
    in_headers = Budget(_header(http, "Substrate-Budget-Ms"), _header(http, "Substrate-Token-Budget-Ms"), streamed)
    return Budget(
        min(filter(None, (in_body.budget_ms, in_headers.budget_ms)), default=None),
        min(filter(None, (in_body.token_budget_ms, in_headers.token_budget_ms)), default=None),
        streamed,
    )


def _header(http: web.Request, name: str) -> float | None:
    try:
        return float(http.headers[name]) if name in http.headers else None
    except ValueError:
        param = name.removeprefix("Substrate-").lower().replace("-", "_")
        raise RequestError(f"{name} must be a plain number of milliseconds, like 250", param=param) from None
