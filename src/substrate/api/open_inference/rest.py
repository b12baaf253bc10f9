"""/v2"""

from typing import Any

import msgspec
from aiohttp import web

from substrate.api.calls import encode_reply
from substrate.api.http.bodies import read_body
from substrate.api.http.context import GATE, inference, models_for
from substrate.api.http.replies import json_response, send_parts
from substrate.api.open_inference import protocol
from substrate.api.open_inference.bodies import read_head, read_tensors, write_outputs
from substrate.core.errors import RequestError
from substrate.core.tensors import Tensor, TensorRequest
from substrate.frontend.call import Call
from substrate.tasks.resources import in_worker

JSON_LENGTH = "Inference-Header-Content-Length"
# A model's name may hold slashes, so the longer paths come first.
_MODELS = ("/v2/models/{name:.+}/versions/{version}", "/v2/models/{name:.+}")
_EXTENSIONS = {
    "repository": "model_repository",
    "systemsharedmemory": "system_shared_memory",
    "cudasharedmemory": "cuda_shared_memory",
    "trace": "trace",
    "logging": "logging",
    "stats": "statistics",
    "generate": "generate",
    "generate_stream": "generate",
}


class Live(msgspec.Struct):
    live: bool


class Ready(msgspec.Struct):
    ready: bool


class ModelReady(Ready):
    name: str


def health_routes() -> list[web.RouteDef]:
    return [web.get("/v2/health/live", _live), web.get("/v2/health/ready", _ready)]


def inference_routes() -> list[web.RouteDef]:
    return [web.post(f"{model}/infer", inference("infer", _infer)) for model in _MODELS]


def routes() -> list[web.RouteDef]:
    return [
        web.get("/v2", _server),
        web.route("*", "/v2/{extension:repository|(?:system|cuda)sharedmemory|trace|logging}{rest:.*}", _refuse),
        web.route("*", "/v2/models/{name:(?:.+/)?}{extension:stats}", _refuse),
        web.route("*", "/v2/models/{name:.+}/{extension:trace}/setting", _refuse),
        web.post("/v2/models/{name:.+}/{extension:generate|generate_stream}", _refuse),
        *(web.get(f"{model}/ready", _model_ready) for model in _MODELS),
        *(web.get(f"{model}/config", _config) for model in _MODELS),
        *(web.get(model, _metadata) for model in _MODELS),
    ]


async def _server(http: web.Request) -> web.Response:
    return json_response(protocol.ServerMetadata.here())


async def _live(http: web.Request) -> web.Response:
    return json_response(Live(live := not http.app[GATE].node.fault), 200 if live else 503)


async def _ready(http: web.Request) -> web.Response:
    return json_response(Ready(ready := not http.app[GATE].dispatcher.unready), 200 if ready else 503)


async def _model_ready(http: web.Request) -> web.Response:
    name, version = _named(http)
    protocol.check_version(name, version)
    models_for(http).find(name)
    ready = await protocol.is_ready(http.app[GATE].node, models_for(http), name, version)
    return json_response(ModelReady(ready, name), 200 if ready else 503)


async def _metadata(http: web.Request) -> web.Response:
    return json_response(protocol.ModelMetadata.of(models_for(http), *_named(http)))


async def _config(http: web.Request) -> web.Response:
    return json_response(protocol.ModelConfig.of(models_for(http), *_named(http)))


async def _refuse(http: web.Request) -> web.Response:
    if http.method == "GET" and (name := http.path.removeprefix("/v2/models/")) in models_for(http).served:
        return json_response(protocol.ModelMetadata.of(models_for(http), name, ""))
    raise protocol.unsupported(_EXTENSIONS[http.match_info["extension"]])


async def _infer(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    name, version = _named(http)
    call.model = name
    protocol.check_version(name, version)
    body = memoryview(await read_body(http))
    length = http.headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise RequestError(f"{JSON_LENGTH} must be the length of the JSON that the body starts with", param=JSON_LENGTH)
    text, binary, is_long = body[: int(length)], body[int(length) :], int(length) > protocol.SHORT_BYTES
    head = await in_worker(read_head, text, offload=is_long)
    call.metadata |= head.metadata
    protocol.check_parameters(head.parameters)
    budget = call.read_budget(*head.budgets_ms)
    http.app[GATE].dispatcher.check(call, TensorRequest(name, ()), budget)
    inputs = await in_worker(read_tensors, text, binary, offload=is_long)
    del body, text, binary
    outputs = await http.app[GATE].result(call, TensorRequest(name, inputs, tuple(head.outputs)), budget)

    raw = [tensor.data for tensor in outputs if head.wants_binary(tensor.spec.name)]
    entries = [(x.spec, len(x.data)) if head.wants_binary(x.spec.name) else x for x in outputs]
    json_bytes = 4 * sum(len(each.data) for each in entries if isinstance(each, Tensor)) + len(head.id or "")
    text = await encode_reply(call, json_bytes / protocol.SHORT_BYTES, write_outputs, name, head.id, entries)
    call.hold_bytes(len(text))
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))} if raw else None
    return await send_parts(http, [text, *raw], headers)


def _named(http: web.Request) -> tuple[str, str]:
    return http.match_info["name"], http.match_info.get("version", "")
