"""The table of routes, by who may use them."""

from collections.abc import Collection
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.admin import accounts, nodes, routes
from substrate.api.admin import models as model_list
from substrate.api.admin.loads import LOADS, Loads
from substrate.api.anthropic import routes as messages
from substrate.api.console import files as console
from substrate.api.http.context import GATE, SITE, inference
from substrate.api.http.cors import ANY_ORIGIN, CORS, Cors
from substrate.api.http.guard import ACCESS, add_headers, guard
from substrate.api.http.queries import taking_only
from substrate.api.open_inference import rest as tensors
from substrate.api.openai import audio, chat, completions, embeddings, models, speech
from substrate.api.openai.realtime.partials import Hearings
from substrate.api.openai.realtime.socket import HEARINGS, serve_speaker
from substrate.api.openai.responses import routes as responses
from substrate.api.openapi.document import describing, name_of
from substrate.api.openapi.operations import OPERATIONS
from substrate.api.openpi.socket import serve_robot
from substrate.api.rest import act, classify, health, link, rerank, retention, tokenize, traces, usage, vision
from substrate.api.site import Site
from substrate.api.status import page as status
from substrate.core.requests import MAX_BODY_BYTES, ROUTES
from substrate.frontend import access
from substrate.grid.peers.link import ROUTE

_TABLE: dict[access.Access, list[web.RouteDef]] = {
    access.OPEN: [
        web.get("/healthz", health.alive),
        web.get("/readyz", health.ready),
        *tensors.health_routes(),
        *console.routes(),
        web.get("/status", status.show),
    ],
    access.INFERENCE: [
        web.post(ROUTES["generate"], inference("generate", chat.create)),
        web.post("/v1/completions", inference("generate", completions.create)),
        web.post("/v1/responses", inference("generate", responses.create)),
        web.post("/v1/messages", inference("generate", messages.create)),
        web.post("/v1/messages/count_tokens", inference("tokenize", messages.count_tokens)),
        web.post("/tokenize", inference("tokenize", tokenize.tokenize)),
        web.post("/detokenize", inference("tokenize", tokenize.detokenize)),
        web.get("/tokenizer_info", inference("tokenize", tokenize.describe), allow_head=False),
        web.post(ROUTES["embed"], inference("embed", embeddings.create)),
        web.post(ROUTES["rerank"], inference("rerank", rerank.create)),
        web.post("/v2/rerank", inference("rerank", partial(rerank.create, as_cohere=True))),
        web.post(ROUTES["classify"], inference("classify", classify.create)),
        web.post("/classify", inference("classify", classify.create)),
        web.post(ROUTES["transcribe"], inference("transcribe", audio.transcribe)),
        web.post("/v1/audio/translations", inference("transcribe", partial(audio.transcribe, translate=True))),
        web.post(ROUTES["speak"], inference("speak", speech.create)),
        web.post(ROUTES["detect"], inference("detect", vision.detect)),
        web.post(ROUTES["segment"], inference("segment", vision.segment)),
        web.post(ROUTES["depth"], inference("depth", vision.depth)),
        web.post(ROUTES["act"], inference("act", act.act)),
        *tensors.inference_routes(),
    ],
    access.CALLERS: [
        web.get("/v1/models", models.list_models),
        web.get("/v1/models/{name:.+}", models.get_model),
        *(web.route(method, "/v1/responses/{id:.+}", responses.refuse_stored) for method in ("GET", "POST", "DELETE")),
        web.get("/v1/realtime", serve_speaker),
        web.get("/v1/openpi/{model:.+}", serve_robot),
        web.post("/v1/traces/fallbacks", traces.report_fallbacks),
        *tensors.routes(),
    ],
    access.ANY_KEY: [
        web.get("/v1/key", usage.get_key),
        web.get("/v1/traces", traces.list_traces),
        web.get("/v1/traces/{id:.+}", traces.get_trace),
        web.get("/v1/report", traces.report),
        web.get("/v1/usage", usage.get_usage),
        describing(lambda: _TABLE),
    ],
    access.OWNER_READS: [web.get("/v1/retention", retention.get_retention)],
    access.OWNER_ACTS: [
        web.put("/v1/retention", retention.put_retention),
        web.get("/v1/contents", retention.export_contents, allow_head=False),
        web.delete("/v1/contents", retention.delete_contents),
        web.delete("/v1/contents/{id:.+}", retention.delete_contents),
    ],
    access.MONITORS: [
        web.get("/metrics", traces.metrics),
        web.get("/v1/capacity", taking_only(OPERATIONS["GET /v1/capacity"].query, traces.get_capacity)),
    ],
    access.ADMIN_READS: [
        web.get("/v1/admin/models", model_list.list_models),
        web.get("/v1/admin/nodes", nodes.list_nodes),
        web.get("/v1/admin/keys", accounts.list_keys),
        web.get("/v1/admin/tenants", accounts.list_tenants),
        web.get("/v1/admin/prices", accounts.list_prices),
        web.get("/v1/admin/routes", routes.list_routes),
        web.get("/v1/admin/routes/{name}/refused", routes.list_refused),
        web.get("/v1/admin/audit", accounts.list_entries),
    ],
    access.ADMIN_ACTS: [
        web.put("/v1/admin/models/{name:.+}", model_list.put_model),
        web.delete("/v1/admin/models/{name:.+}", model_list.delete_model),
        web.delete("/v1/admin/loads/{name:.+}", model_list.cancel_load),
        web.delete("/v1/admin/failures/{name:.+}", model_list.dismiss_failure),
        web.patch("/v1/admin/nodes/{name}", nodes.change_node),
        web.delete("/v1/admin/nodes/{name}", nodes.remove_node),
        web.post("/v1/admin/keys", accounts.add_key),
        web.patch("/v1/admin/keys/{id}", accounts.change_key),
        web.delete("/v1/admin/keys/{id}", accounts.revoke_key),
        web.patch("/v1/admin/tenants/{name:.+}", accounts.change_tenant),
        web.delete("/v1/admin/tenants/{name:.+}", accounts.delete_tenant),
        web.post("/v1/admin/routes/{name}/secret", routes.renew_secret),
        web.delete("/v1/admin/routes/{name}/refused", routes.discard_refused),
        web.put("/v1/admin/routes/{name:.+}", routes.put_route),
        web.delete("/v1/admin/routes/{name:.+}", routes.delete_route),
        web.put("/v1/admin/prices/{model:.+}", accounts.put_price),
        web.delete("/v1/admin/prices/{model:.+}", accounts.delete_price),
    ],
}
# The other routes are for stock clients, browsers and probes, which add parameters of their own.
_STRICT = access.ANY_KEY, access.OWNER_READS, access.OWNER_ACTS, access.ADMIN_READS, access.ADMIN_ACTS


def make_app(site: Site, origins: Collection[str] = (ANY_ORIGIN,)) -> web.Application:
    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[SITE], app[GATE], app[HEARINGS] = site, site.gate, Hearings()
    app[LOADS] = Loads(site)
    table = _TABLE | {each: list(map(_with_only_its_query, _TABLE[each])) for each in _STRICT}
    app[ACCESS] = {route.handler: access for access, group in table.items() for route in group}
    app[CORS] = Cors(origins, {*(x.handler for x in _TABLE[access.INFERENCE]), models.list_models, models.get_model})
    app.on_response_prepare.append(add_headers)
    app.add_routes(route for group in table.values() for route in group)
    if site.grid:
        app.router.add_get(ROUTE, link.attend, allow_head=False)
        app.on_shutdown.append(site.grid.hang_up)
        app[ACCESS] = {**app[ACCESS], link.attend: access.OPEN}  # it has a check of its own
    return app


def _with_only_its_query(route: web.RouteDef) -> web.RouteDef:
    handler = taking_only(OPERATIONS[name_of(route)].query, cast(Handler, route.handler))
    return web.route(route.method, route.path, handler, **route.kwargs)
