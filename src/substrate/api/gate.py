"""What a request goes through whatever its protocol: its id, its key, its budget, its trace and its errors."""

import contextlib
import hmac
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from substrate.api.images import Fetcher
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.faults import error_for_fault
from substrate.core.requests import Event, Kind, Request
from substrate.core.traces import ADMIN_TENANT, MAX_NAME_LENGTH
from substrate.node.answer import Answer
from substrate.node.call import Call
from substrate.node.node import Node

_REQUEST_ID = re.compile(f"[ -~]{{1,{MAX_NAME_LENGTH}}}")


class Exchange:
    """One request and its reply. `headers` are HTTP's, or gRPC's metadata."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self.headers, self.arrived_ms = headers, now_ms()
        given = headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"
        self.tenant = ""  # once its key has been checked
        self.answer: Answer[Any] | None = None

    def budget(self, *budgets_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False) -> Budget:
        """From what the request says, and its headers. Where there are several, the tightest holds."""
        budgets = [
            *(Budget(budget_ms, token_budget_ms, streamed) for budget_ms in budgets_ms),
            Budget(self._number("Substrate-Budget-Ms"), self._number("Substrate-Token-Budget-Ms"), streamed),
        ]
        return Budget(
            min(filter(None, (each.budget_ms for each in budgets)), default=None),
            min(filter(None, (each.token_budget_ms for each in budgets)), default=None),
            streamed,
        )

    def _number(self, name: str) -> float | None:
        try:
            return None if (text := self.headers.get(name.lower())) is None else float(text)
        except ValueError:
            param = name.removeprefix("Substrate-").lower().replace("-", "_")
            raise RequestError(f"{name} must be a plain number of milliseconds, like 250", param=param) from None


class Gate:
    def __init__(self, node: Node, admin_key: str, image_hosts: Collection[str] = ()) -> None:
        self.node, self._admin_key, self._fetcher = node, admin_key, Fetcher(image_hosts)

    def admit(self, exchange: Exchange, needs_key: bool = True) -> None:
        if needs_key:
            exchange.tenant = self._tenant_of(exchange.headers.get("authorization", ""))
        if exchange.headers.get("x-request-id", "") not in ("", exchange.id):
            raise RequestError("x-request-id must be at most 200 printable ASCII characters", param="x-request-id")

    @contextlib.contextmanager
    def attend(self, exchange: Exchange, kind: Kind) -> Iterator[Call]:
        """An inference, which ends in one trace."""
        call = Call(exchange.id, exchange.tenant, kind, exchange.headers.get("traceparent"))
        exchange.answer = call.answer
        with self.node.attend(call):
            yield call

    async def infer(self, call: Call, request: Request[Event], budget: Budget) -> Answer[Event]:
        if request.images:
            self.node.model_for(call, request, budget)
            request = await self._fetcher.with_files(request, call.answer)
        return await self.node.infer(call, request, budget)

    async def result(self, call: Call, request: Request[Event], budget: Budget) -> Event:
        """For a request whose answer is one event."""
        (event,) = [event async for events in await self.infer(call, request, budget) for event in events]
        return event

    def reply_headers(self, exchange: Exchange) -> dict[str, str]:
        answer, total = exchange.answer, now_ms() - exchange.arrived_ms
        queue, compute, device = (answer.queue_ms, answer.compute_ms, answer.device_ms) if answer else (0, 0, 0)
        timing = f"queue;dur={queue:.2f}, compute;dur={compute:.2f}, device;dur={device:.2f}, total;dur={total:.2f}"
        return {"Substrate-Node": self.node.name, "x-request-id": exchange.id, "Server-Timing": timing}

    async def close(self) -> None:
        await self._fetcher.close()

    def _tenant_of(self, authorization: str) -> str:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() not in ("bearer", "api-key") or not key.strip():
            raise RequestError("send a key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
        if not hmac.compare_digest(key.strip().encode(errors="surrogateescape"), self._admin_key.encode()):
            raise RequestError("the key is wrong", status=401, code="invalid_api_key")
        return ADMIN_TENANT


def as_error(fault: Exception) -> SubstrateError:
    error = fault if isinstance(fault, SubstrateError) else error_for_fault("a request failed", fault)
    # Its frames hold the prompt, in a cycle that an idle server would never collect.
    fault.__traceback__ = fault.__context__ = fault.__cause__ = None
    return error


def invalid(error: msgspec.ValidationError) -> RequestError:
    field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
    return RequestError(str(error).replace("`$.", "`"), param=field[1] if field else None)
