"""What makes a function a gRPC method: the way through the gate, its messages' bytes, and the shape of its errors."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message_factory import GetMessageClass

from substrate.accounts.register import Peer
from substrate.api.arrival import LoopLag
from substrate.api.calls import METADATA_HEADER, attach
from substrate.api.grpc.messages import parse, parse_light
from substrate.core.budget import MAX_BUDGET_MS, Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, LimitError, RequestError, SubstrateError
from substrate.core.faults import as_error
from substrate.core.networks import Network, origin, parse_address
from substrate.core.requests import Kind
from substrate.frontend.access import CALLERS, Access
from substrate.frontend.call import Call
from substrate.frontend.gate import Gate
from substrate.frontend.view import View

MESSAGE_S = 120.0  # for a whole message, since gRPC does not tell how much of one has come
_KEYLESS_BYTES = 4096  # a health check has a service's name at most, and one that watches keeps it

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_OWN_NAMES = {"file": "audio"}  # of a field that has another name over HTTP
_MAX_DETAILS = 2000  # characters, even when escaped: a client drops a reply with over 8 KiB of metadata


class Rpc:
    """gRPC's side of one call."""

    response_class: Any

    def __init__(self, gate: Gate, context: Any, arrived_ms: float) -> None:
        metadata = tuple(context.invocation_metadata())
        self.gate, self._context = gate, context
        self.call = Call[Any](dict(metadata), _peer_of(context, metadata, gate.proxies), arrived_ms)
        left_s, waited_ms = context.time_remaining(), now_ms() - arrived_ms
        self._deadline_ms = None if left_s is None else min(max(left_s * 1000 + waited_ms, 0.001), MAX_BUDGET_MS)

    @property
    def models(self) -> View:
        return self.gate.models_for(self.call)

    def budget(self, budget_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False) -> Budget:
        return self.call.read_budget(budget_ms, self._deadline_ms, token_budget_ms=token_budget_ms, streamed=streamed)

    async def send(self, **fields: object) -> None:
        """One response of a stream."""
        await self.write(self.response_class(**fields))

    async def write(self, response: Any) -> None:
        if self._context.done():
            raise ConnectionError
        self.call.note_sent()
        try:
            await self._context.write(response.SerializeToString())
        except grpc.aio.BaseError:
            raise ConnectionError from None

    def trailers(self) -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in self.call.reply_headers(self.gate.node.name).items()]

    async def fail(self, error: SubstrateError) -> None:
        facts = {"substrate-code": error.code, "substrate-param": _OWN_NAMES.get(error.param or "", error.param)}
        if isinstance(error, BudgetError):  # a channel that retries would do so long after the deadline
            predicted = error.predicted_ms
            facts |= {"substrate-predicted-ms": str(predicted or ""), "grpc-retry-pushback-ms": "-1"}
        if isinstance(error, LimitError):
            facts["grpc-retry-pushback-ms"] = str(math.ceil(error.retry_after_s * 1000) if error.retry_after_s else -1)
        trailers = self.trailers() + [(name, value) for name, value in facts.items() if value]
        details = error.message.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
        await self._context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), details, tuple(trailers))


@dataclass(frozen=True, slots=True)
class Method:
    """`run` takes the request's message, which for an inference may be `Heavy`. It returns the response, its fields or
    its bytes; for a stream, it sends them."""

    run: Callable[[Rpc, Any], Awaitable[Any]]
    kind: Kind | None = None
    access: Access = CALLERS


def handler_for(gate: Gate, lag: LoopLag, descriptor: Any, method: Method) -> Any:
    """It takes its one message as a stream. Or gRPC would read that, however large or slow, before the key is seen."""
    request_class, response_class = GetMessageClass(descriptor.input_type), GetMessageClass(descriptor.output_type)

    async def answer(rpc: Rpc, messages: AsyncIterator[bytes]) -> bytes | None:
        gate.admit(rpc.call, method.access, descriptor.full_name)
        rpc.response_class = response_class
        with contextlib.ExitStack() as stack:
            if method.kind:
                stack.enter_context(gate.attend(rpc.call, method.kind))
                await gate.floods.wait(rpc.call.key.tenant)
                attach(rpc.call, rpc.call.headers.get(METADATA_HEADER))
            elif method.access.roles:
                stack.enter_context(gate.keeping_open(rpc.call))
            read = parse if method.kind else parse_light
            response = await method.run(rpc, read(await _read(rpc, messages, method.access), request_class))
            response = response_class(**response) if isinstance(response, dict) else response
            return response if isinstance(response, bytes | None) else bytes(response.SerializeToString())

    make = (
        grpc.stream_stream_rpc_method_handler if descriptor.server_streaming else grpc.stream_unary_rpc_method_handler
    )
    return make(behaviour(gate, lag, answer))


def behaviour(gate: Gate, lag: LoopLag, answer: Callable[[Rpc, AsyncIterator[bytes]], Awaitable[bytes | None]]) -> Any:
    async def behave(messages: AsyncIterator[bytes], context: Any) -> bytes | None:
        rpc = Rpc(gate, context, lag.arrival_ms())
        try:
            response = await answer(rpc, messages)
        except ConnectionError:
            return None  # the caller has gone
        except Exception as fault:
            error = as_error(fault)
        else:
            context.set_trailing_metadata(rpc.trailers())
            return response
        await rpc.fail(error)
        return None

    return behave


async def _read(rpc: Rpc, messages: Any, access: Access) -> bytes:
    """Left open, gRPC's generator would keep the message in a cycle until the next full collection."""
    try:
        async with asyncio.timeout(MESSAGE_S), contextlib.aclosing(aiter(messages)) as stream:
            data: bytes = await anext(stream)
    except TimeoutError:
        raise RequestError(f"the message has not come in {MESSAGE_S:g} s", status=408, code="request_timeout") from None
    except StopAsyncIteration:
        raise ConnectionError from None
    if not access.roles and len(data) > _KEYLESS_BYTES:
        raise RequestError(f"a health check takes up to {_KEYLESS_BYTES:,} bytes", status=413, code="request_too_large")
    rpc.call.hold_bytes(len(data))
    return data


def _peer_of(context: Any, metadata: Sequence[tuple[str, Any]], proxies: Sequence[Network]) -> Peer:
    connected = parse_address(unquote(context.peer()).partition(":")[2])  # as in ipv6:%5B::1%5D:50312
    address = origin(connected, (value for name, value in metadata if name == "x-forwarded-for"), proxies)
    facts = context.auth_context()
    names = [*facts.get("x509_common_name", ()), *facts.get("x509_subject_alternative_name", ())]
    return Peer(address, frozenset(name.decode(errors="replace").lower() for name in names))
