"""What makes a function a gRPC method: the way through the gate, its messages' bytes, and the shape of its errors."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from substrate.api.gate import Exchange, Gate, as_error
from substrate.core.budget import MAX_BUDGET_MS, Budget
from substrate.core.errors import BudgetError, RequestError, SubstrateError
from substrate.core.requests import Kind
from substrate.node.call import Call

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MAX_DETAILS = 2000  # characters, even when escaped: a client drops a reply with over 8 KiB of metadata


class Rpc:
    """One call. `call` is there if its method is an inference."""

    call: Call

    def __init__(self, gate: Gate, context: Any, response_class: Any = None) -> None:
        self.gate, self.exchange = gate, Exchange(dict(context.invocation_metadata()))
        self.response_class, self._context = response_class, context
        left_s = context.time_remaining()
        self._deadline_ms = None if left_s is None else min(max(left_s * 1000, 0.001), MAX_BUDGET_MS)

    def budget(self, budget_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False) -> Budget:
        return self.exchange.budget(budget_ms, self._deadline_ms, token_budget_ms=token_budget_ms, streamed=streamed)

    async def send(self, **fields: object) -> None:
        """One response of a stream."""
        try:
            await self._context.write(self.response_class(**fields).SerializeToString())
        except grpc.aio.BaseError:
            raise ConnectionError from None

    def trailers(self) -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in self.gate.reply_headers(self.exchange).items()]

    async def fail(self, error: SubstrateError) -> None:
        facts = {"substrate-code": error.code, "substrate-param": error.param}
        if isinstance(error, BudgetError):  # a channel that retries would do so long after the deadline
            predicted = error.predicted_ms
            facts |= {"substrate-predicted-ms": str(predicted or ""), "grpc-retry-pushback-ms": "-1"}
        trailers = self.trailers() + [(name, value) for name, value in facts.items() if value]
        details = error.message.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
        await self._context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), details, tuple(trailers))


@dataclass(frozen=True, slots=True)
class Method:
    """`run` takes the request's message, and returns the response or its fields; for a stream, it sends them."""

    run: Callable[[Rpc, Any], Awaitable[Any]]
    kind: Kind | None = None
    needs_key: bool = True


def handler_for(gate: Gate, descriptor: Any, method: Method) -> Any:
    request_class, response_class = GetMessageClass(descriptor.input_type), GetMessageClass(descriptor.output_type)

    async def answer(rpc: Rpc, data: bytes) -> Any:
        gate.admit(rpc.exchange, method.needs_key)
        with contextlib.ExitStack() as stack:
            if method.kind:
                rpc.call = stack.enter_context(gate.attend(rpc.exchange, method.kind))
            try:
                request = request_class.FromString(data)
            except DecodeError:
                raise RequestError(f"the message is not a {descriptor.input_type.full_name}") from None
            return await method.run(rpc, request)

    async def behave(data: bytes, context: Any) -> bytes | None:
        rpc = Rpc(gate, context, response_class)
        try:
            response = await answer(rpc, data)
            response = response_class(**response) if isinstance(response, dict) else response
        except ConnectionError:
            return None  # the caller has gone
        except Exception as fault:
            error = as_error(fault)
        else:
            context.set_trailing_metadata(rpc.trailers())
            return None if response is None else bytes(response.SerializeToString())
        del data  # or the traceback of the abort would keep it
        await rpc.fail(error)
        return None

    make = grpc.unary_stream_rpc_method_handler if descriptor.server_streaming else grpc.unary_unary_rpc_method_handler
    return make(behave)


def refusal(gate: Gate, error: SubstrateError) -> Any:
    """A handler for a method of any form, which reads none of its messages."""

    async def behave(_: object, context: Any) -> None:
        await Rpc(gate, context).fail(error)

    return grpc.stream_stream_rpc_method_handler(behave)
