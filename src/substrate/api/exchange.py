"""One request and its reply, whatever the protocol: who sent it, its id, its budget and the memory that it holds."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from substrate.accounts.audit import Entry
from substrate.accounts.records import Key
from substrate.accounts.register import Peer
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.traces import MAX_NAME_LENGTH
from substrate.node.answer import Answer
from substrate.tasks.media.resources import Lease

_REQUEST_ID = re.compile(f"[ -~]{{1,{MAX_NAME_LENGTH}}}")
_NOBODY = Key(id="", tenant="", models=())
_FREE_BYTES = 2**16  # so that a tenant's uploads never shut out its small requests


class Exchange:
    """`headers` are HTTP's, or gRPC's metadata."""

    def __init__(self, headers: Mapping[str, str], peer: Peer) -> None:
        self.headers, self.peer, self.arrived_ms = headers, peer, now_ms()
        given = headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"
        self.key = _NOBODY  # until the gate has found it
        self.answer: Answer[Any] | None = None
        self._bytes = 0
        self._lease: Lease | None = None

    def hold(self, size: int) -> None:
        """Counts more of its bytes against its tenant's memory, since it keeps them in some form until it ends."""
        self._bytes += size
        if self._bytes > _FREE_BYTES:
            self._lease = self._lease or Lease()
            self._lease.grow(size)

    def let_go(self) -> None:
        self._lease = None

    def entry(
        self, action: str, error: SubstrateError | None, target: str | None, details: dict[str, Any] | None = None
    ) -> Entry:
        """For the audit log."""
        return Entry(
            action=action,
            status=error.status if error else 200,
            error=error.code if error else None,
            key=self.key.id or None,
            tenant=self.key.tenant or None,
            address=str(self.peer.address or "") or None,
            target=target,
            details=details or None,
        )

    def budget(self, *budgets_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False) -> Budget:
        """The tightest that the request and its headers give, or with none its key's."""
        budgets = [
            *(Budget(budget_ms, token_budget_ms, streamed) for budget_ms in budgets_ms),
            Budget(self._number("Substrate-Budget-Ms"), self._number("Substrate-Token-Budget-Ms"), streamed),
        ]
        budget = Budget(
            min(filter(None, (each.budget_ms for each in budgets)), default=None),
            min(filter(None, (each.token_budget_ms for each in budgets)), default=None),
            streamed,
        )
        return Budget(self.key.budget_ms, None, streamed) if self.key.budget_ms and not budget.promised else budget

    def _number(self, name: str) -> float | None:
        try:
            return None if (text := self.headers.get(name.lower())) is None else float(text)
        except ValueError:
            param = name.removeprefix("Substrate-").lower().replace("-", "_")
            raise RequestError(f"{name} must be a plain number of milliseconds, like 250", param=param) from None
