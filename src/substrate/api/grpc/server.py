"""The table of gRPC's services."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from substrate.api.gate import Exchange, Gate, as_error
from substrate.api.grpc import inference, open_inference, schema
from substrate.api.grpc.methods import Method, Rpc, handler_for, refusal
from substrate.api.open_inference.protocol import unsupported
from substrate.core.errors import RequestError
from substrate.core.requests import MAX_BODY_BYTES

_WATCH_EVERY_S = 0.25
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_BODY_BYTES,
    "grpc.so_reuseport": 0,  # or a second server would quietly get half of the calls
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,  # a robot pings often, to notice a dead link
}


async def _check_health(rpc: Rpc, request: Any) -> object:
    if (status := _health_of(rpc, request.service)) == "SERVICE_UNKNOWN":
        raise RequestError("there is no such service", status=404, code="unknown_route")
    return {"status": status}


async def _watch_health(rpc: Rpc, request: Any) -> None:
    status = None
    while True:
        if status != (status := _health_of(rpc, request.service)):
            await rpc.send(status=status)
        await asyncio.sleep(_WATCH_EVERY_S)


def _health_of(rpc: Rpc, service: str) -> str:
    if service and service not in _SERVICES:
        return "SERVICE_UNKNOWN"
    return "NOT_SERVING" if rpc.gate.node.unready else "SERVING"


_SERVICES = {
    "substrate.v1.Inference": inference.METHODS,
    open_inference.SERVICE: open_inference.METHODS,
    "grpc.health.v1.Health": {
        "Check": Method(_check_health, needs_key=False),
        "Watch": Method(_watch_health, needs_key=False),
    },
}


class _Door(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Sees every call, reflection's too, before any of its messages is read."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def intercept_service(self, find: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        service, _, name = details.method.lstrip("/").partition("/")
        method = _SERVICES.get(service, {}).get(name)
        try:
            self._gate.admit(Exchange(dict(details.invocation_metadata)), not method or method.needs_key)
        except RequestError as error:
            return refusal(self._gate, as_error(error))
        if not method and service == open_inference.SERVICE:
            return refusal(self._gate, unsupported(name))
        return await find(details)


def make_server(gate: Gate) -> Any:
    server = grpc.aio.server(interceptors=[_Door(gate)], options=list(_OPTIONS.items()))
    for service, methods in _SERVICES.items():
        described = schema.pool().FindServiceByName(service).methods_by_name
        handlers = {name: handler_for(gate, described[name], method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    reflection.enable_server_reflection([*_SERVICES, reflection.SERVICE_NAME], server, schema.pool())
    return server
