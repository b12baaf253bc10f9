"""The table of routes."""

from aiohttp import web

from substrate.api import act, admin, exchange, health, rerank, traces, vision
from substrate.api.exchange import inference
from substrate.api.gate import Gate
from substrate.api.open_inference import rest
from substrate.api.openai import audio, chat, completions, embeddings, models
from substrate.api.openpi.socket import serve_robot
from substrate.core.requests import MAX_BODY_BYTES, ROUTES
from substrate.evaluation.evaluation import Evaluation


def make_app(gate: Gate, evaluation: Evaluation) -> web.Application:
    app = web.Application(middlewares=[exchange.guard], client_max_size=MAX_BODY_BYTES)
    app[exchange.GATE], app[traces.EVALUATION] = gate, evaluation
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
            web.post(ROUTES["detect"], inference("detect", vision.detect)),
            web.post(ROUTES["segment"], inference("segment", vision.segment)),
            web.post(ROUTES["act"], inference("act", act.act)),
            web.get("/v1/openpi/{model:.+}", serve_robot),
            *rest.routes(),
            web.get("/v1/admin/models", admin.list_models),
            web.put("/v1/admin/models/{name:.+}", admin.put_model),
            web.delete("/v1/admin/models/{name:.+}", admin.delete_model),
            web.get("/v1/traces", traces.list_traces),
            web.post("/v1/traces/fallbacks", traces.report_fallbacks),
            web.get("/v1/traces/{id:.+}", traces.get_trace),
            web.get("/v1/report", traces.report),
            web.get("/metrics", traces.metrics),
        ]
    )
    return app
