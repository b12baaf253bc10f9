"""The table of gRPC's services."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from substrate.api import connections
from substrate.api.arrival import LoopLag
from substrate.api.grpc import inference, open_inference, schema
from substrate.api.grpc.messages import parse_light
from substrate.api.grpc.methods import Method, Rpc, behaviour, handler_for
from substrate.api.open_inference.protocol import unsupported
from substrate.core.errors import RequestError
from substrate.core.requests import MAX_BODY_BYTES
from substrate.frontend.access import ANY_KEY, OPEN
from substrate.frontend.gate import MAX_OPEN, Gate

_WATCH_EVERY_S = 0.25
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_BODY_BYTES,
    "grpc.so_reuseport": 0,  # or a second server would quietly get half of the calls
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,  # a robot pings often, to notice a dead link
    "grpc.max_allowed_incoming_connections": connections.MAX_CONNECTIONS,
    "grpc.max_concurrent_streams": MAX_OPEN,
    "grpc.server_handshake_timeout_ms": int(connections.PATIENCE_S * 1000),
    "grpc.max_connection_idle_ms": 600_000,
    "grpc.keepalive_time_ms": 60_000,
}


async def _check_health(rpc: Rpc, request: Any) -> object:
    if (status := _health_of(rpc, request.service)) == "SERVICE_UNKNOWN":
        raise RequestError("there is no such service", status=404, code="unknown_route")
    return {"status": status}


async def _watch_health(rpc: Rpc, request: Any) -> None:
    status = None
    with rpc.gate.keeping_open(rpc.call):
        while True:
            if status != (status := _health_of(rpc, request.service)):
                await rpc.send(status=status)
            await asyncio.sleep(_WATCH_EVERY_S)


def _health_of(rpc: Rpc, service: str) -> str:
    if service and service not in _SERVICES:
        return "SERVICE_UNKNOWN"
    return "NOT_SERVING" if rpc.gate.dispatcher.unready else "SERVING"


_SERVICES = {
    "substrate.v1.Inference": inference.METHODS,
    open_inference.SERVICE: open_inference.METHODS,
    "grpc.health.v1.Health": {
        "Check": Method(_check_health, access=OPEN),
        "Watch": Method(_watch_health, access=OPEN),
    },
}


class _Others(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Reflection, and the methods that do not exist. Both need a key."""

    def __init__(self, gate: Gate, lag: LoopLag) -> None:
        self._gate, self._lag = gate, lag
        self._mirror = reflection.aio.ReflectionServicer([*_SERVICES, reflection.SERVICE_NAME], schema.pool())

    def service(self, details: Any) -> Any:
        service, _, name = details.method.lstrip("/").partition("/")

        async def answer(rpc: Rpc, messages: AsyncIterator[bytes]) -> None:
            self._gate.admit(rpc.call, ANY_KEY, None)
            if service == open_inference.SERVICE:
                raise unsupported(name)
            if (service, name) != (reflection.SERVICE_NAME, "ServerReflectionInfo"):
                raise RequestError("there is no such method", status=501, code="unknown_route")
            questions = (parse_light(data, ServerReflectionRequest) async for data in messages)
            with self._gate.keeping_open(rpc.call):
                async for response in self._mirror.ServerReflectionInfo(questions, None):
                    await rpc.write(response)

        return grpc.stream_stream_rpc_method_handler(behaviour(self._gate, self._lag, answer))


def make_server(gate: Gate) -> Any:
    server, lag = grpc.aio.server(options=list(_OPTIONS.items())), LoopLag()
    for service, methods in _SERVICES.items():
        described = schema.pool().FindServiceByName(service).methods_by_name
        handlers = {name: handler_for(gate, lag, described[name], method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_generic_rpc_handlers([_Others(gate, lag)])
    return server
