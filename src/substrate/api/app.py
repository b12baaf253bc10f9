"""The table of routes."""

from collections.abc import Collection

from aiohttp import web

from substrate.api import exchange, health, images, rerank, traces
from substrate.api.inference import inference
from substrate.api.openai import audio, chat, completions, embeddings, models
from substrate.core.requests import ROUTES
from substrate.evaluation.evaluation import Evaluation
from substrate.node.node import Node


def make_app(node: Node, evaluation: Evaluation, admin_key: str, image_hosts: Collection[str] = ()) -> web.Application:
    app = web.Application(middlewares=[exchange.guard], client_max_size=exchange.MAX_BODY_BYTES)
    app[exchange.NODE], app[exchange.ADMIN_KEY] = node, admin_key
    app[traces.EVALUATION] = evaluation
    app[images.FETCHER] = fetcher = images.Fetcher(image_hosts)
    app.on_cleanup.append(lambda _: fetcher.close())
    app.on_response_prepare.append(exchange.add_headers)
    app.add_routes(
        [
            web.get("/healthz", health.alive),
            web.get("/readyz", health.ready),
            web.get("/v1/models", models.list_models),
            web.get("/v1/models/{name:.+}", models.get_model),
            web.post(ROUTES["generate"], inference("generate", chat.create)),
            web.post("/v1/completions", inference("generate", completions.create)),
            web.post(ROUTES["embed"], inference("embed", embeddings.create)),
            web.post(ROUTES["rerank"], inference("rerank", rerank.create)),
            web.post(ROUTES["transcribe"], inference("transcribe", audio.transcribe)),
            web.post("/v1/audio/translations", inference("transcribe", audio.translate)),
            web.get("/v1/traces", traces.list_traces),
            web.post("/v1/traces/fallbacks", traces.report_fallbacks),
            web.get("/v1/traces/{id:.+}", traces.get_trace),
            web.get("/v1/report", traces.report),
            web.get("/metrics", traces.metrics),
        ]
    )
    return app
