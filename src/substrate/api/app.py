"""The table of routes."""

from aiohttp import web

from substrate.api import exchange, health
from substrate.api.openai import chat, completions, models
from substrate.node.node import Node


def make_app(node: Node, admin_key: str) -> web.Application:
    app = web.Application(middlewares=[exchange.guard], client_max_size=exchange.MAX_BODY_BYTES)
    app[exchange.NODE], app[exchange.ADMIN_KEY] = node, admin_key
    app.on_response_prepare.append(exchange.add_headers)
    app.add_routes(
        [
            web.get("/healthz", health.alive),
            web.get("/readyz", health.ready),
            web.get("/v1/models", models.list_models),
            web.get("/v1/models/{name:.+}", models.get_model),
            web.post("/v1/chat/completions", chat.create),
            web.post("/v1/completions", completions.create),
        ]
    )
    return app
