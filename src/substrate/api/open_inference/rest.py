"""/v2"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from substrate.api.calls import attach
from substrate.api.decoding import check_values, decode_json
from substrate.api.http.bodies import read_body
from substrate.api.http.context import GATE, inference, models_for
from substrate.api.http.replies import json_response
from substrate.api.open_inference import protocol
from substrate.api.open_inference.bodies import Body, is_given, read_inputs, write_outputs
from substrate.core.errors import RequestError
from substrate.core.tensors import TensorRequest
from substrate.frontend.call import Call
from substrate.tasks.media.resources import in_background

T = TypeVar("T")

JSON_LENGTH = "Inference-Header-Content-Length"
_SHORT_BYTES = 2**14  # JSON this short is done sooner than a thread would be found for it
_WRITE_BYTES = 2**20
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
    text, binary = _split(http, await read_body(http))
    await check_values(text, objects_only=True)
    body = decode_json(text, Body)
    attach(call, body.parameters.metadata if body.parameters else None)
    attach(call, bytes(body.metadata) if is_given(body.metadata) else None)
    protocol.check_parameters(body.all_parameters)
    budget = call.read_budget(body.budget_ms, body.parameters.tightest_budget_ms if body.parameters else None)
    http.app[GATE].dispatcher.check(call, TensorRequest(name, ()), budget)
    inputs = await _aside(len(text), read_inputs, body.inputs, binary)
    request = TensorRequest(name, inputs, tuple(dict.fromkeys(output.name for output in body.outputs or ())))
    outputs = await http.app[GATE].result(call, request, budget)

    spelled = sum(len(tensor.data) for tensor in outputs if not body.wants_binary(tensor.spec.name))
    return await _send(http, *await _aside(4 * spelled, write_outputs, name, outputs, body))


def _named(http: web.Request) -> tuple[str, str]:
    return http.match_info["name"], http.match_info.get("version", "")


def _split(http: web.Request, body: bytes) -> tuple[bytes, memoryview]:
    length = http.headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise RequestError(f"{JSON_LENGTH} must be the length of the JSON that the body starts with")
    return body[: int(length)], memoryview(body)[int(length) :]


async def _aside(size: int, function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments) if size < _SHORT_BYTES else await in_background(function, *arguments)


async def _send(http: web.Request, text: bytes, binary: list[memoryview]) -> web.StreamResponse:
    headers = {"Content-Type": "application/json"}
    if binary:
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    parts = [memoryview(text), *binary]
    if (size := sum(map(len, parts))) <= _WRITE_BYTES:
        return web.Response(body=b"".join(parts), headers=headers)
    response = web.StreamResponse(headers=headers | {"Content-Length": str(size)})
    await response.prepare(http)
    for part in parts:
        for at in range(0, len(part), _WRITE_BYTES):
            await response.write(part[at : at + _WRITE_BYTES])
    return response
