"""Sets an engine's time aside for requests like a given one, for as long as a call lasts."""

import asyncio
from typing import Any

from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.clock import now_ms
from substrate.core.errors import SubstrateError, UnavailableError
from substrate.core.requests import Request
from substrate.core.shares import Allotments
from substrate.engine import protocol
from substrate.engine.process import EngineProcess, crashed
from substrate.engine.scheduler.jobs import Verdict
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.tasks.contract import Model, Prepared


async def reserve(call: Call[Any], request: Request[Any], every_ms: float, allotments: Allotments) -> None:
    """In the least busy engine that has room, or raises why none has. The call ends if that engine dies."""
    served, refusal = call.served, None
    assert served and isinstance(served.model, Model)
    sketch = await _Sketcher().sketch(served.model, request)
    for engine in sorted(served.ready_engines, key=lambda each: len(each.listeners)):
        if engine not in served.ready_engines:  # it died meanwhile
            continue
        call.arrived_ms, exchange = now_ms(), _Exchange(call, engine)
        engine.allot(allotments)
        terms = call.key.tenant, call.arrived_ms, promises.last_moment_ms(call) or call.arrived_ms + MAX_BUDGET_MS
        model = served.with_base[0].in_engines.number
        engine.send(
            protocol.Submit(exchange.number, model, None, sketch.inputs, *terms, None, False, 0, False, every_ms)
        )
        verdict = await exchange.verdict
        if call.error:
            raise call.error
        if not (refusal := verdict):
            return
    raise promises.refusal(refusal, call) if refusal else crashed()


class _SketchedError(Exception):
    pass


class _Sketcher:
    """A caller for whom a request is checked, and prepared only as far as tells its cost."""

    scope, is_waiting = b"", True

    async def sketch(self, model: Model, request: Request[Any]) -> Prepared:
        try:
            return await model.prepare(request, self)
        except _SketchedError:
            return self._sketch

    async def foresee(self, sketch: Prepared) -> None:
        self._sketch = sketch
        raise _SketchedError


class _Exchange:
    def __init__(self, call: Call[Any], engine: EngineProcess) -> None:
        self._call, self._engine, self.number = call, engine, engine.open(self)
        self.verdict: asyncio.Future[Verdict | None] = asyncio.get_running_loop().create_future()
        call.on_leaving.append(self._leave)

    def hear(self, message: protocol.Progress | protocol.Refused) -> None:
        if isinstance(message, protocol.Refused):
            self._engine.listeners.pop(self.number, None)
            self._decide(message.verdict)
        elif message.failure:
            self.fail(message.failure.as_error())
        else:
            self._decide(None)

    def fail(self, error: SubstrateError) -> None:
        self._engine.listeners.pop(self.number, None)
        self._call.end(UnavailableError(error.message, code=error.code))
        self._decide(None)

    def _decide(self, refusal: Verdict | None) -> None:
        if not self.verdict.done():
            self.verdict.set_result(refusal)

    def _leave(self) -> None:
        if self._engine.listeners.pop(self.number, None):
            self._engine.send(protocol.Cancel(self.number))
