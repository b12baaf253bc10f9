"""A request's way to an engine and back: it is prepared, submitted, and followed until it ends."""

import asyncio
import contextvars
import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, SubstrateError, UnavailableError, superseded
from substrate.core.faults import as_error
from substrate.core.requests import TEXT_KINDS, Request, Usage
from substrate.core.shares import Allotments
from substrate.engine import protocol
from substrate.engine.process import EngineProcess, crashed
from substrate.engine.scheduler.jobs import Verdict
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.frontend.cameras import Camera, Cameras
from substrate.ipc.parcels import unpack
from substrate.tasks.contract import Finish, Model, Prepared

_HOPELESS_WAIT_MS = 100  # a request whose budget is spent waits so long for a refusal that says what would do
_ALIKE = 0.95  # requests that one program makes differ by this much in their bytes and in what is left of their budgets


@dataclass(frozen=True, slots=True)
class _StandingRefusal:
    """An engine's word that it has no room for a tenant's next requests, unless they are smaller or have longer."""

    verdict: Verdict
    until_ms: float
    budget: Budget
    size: tuple[int, int]  # see `_size_of`

    def covers(self, call: Call[Any], request: Request[Any]) -> bool:
        budget, (body_bytes, outputs) = call.budget, _size_of(call, request)
        if now_ms() >= self.until_ms or budget.streamed != self.budget.streamed or not budget.budget_ms:
            return False
        is_no_smaller = body_bytes >= self.size[0] * _ALIKE and outputs >= self.size[1]
        return is_no_smaller and budget.budget_ms * _ALIKE <= (self.budget.budget_ms or 0)


def _size_of(call: Call[Any], request: Request[Any]) -> tuple[int, int]:
    """What is known of its work before it is read: the bytes that it came in, and the tokens that it asks for."""
    return call.body_bytes, request.output_tokens(call.expected_outputs)


class Engines:
    """The destination of every request that is computed on this node."""

    def __init__(self, allotments: Allotments) -> None:
        self.allotments = allotments
        self.cameras = Cameras()
        self._standing: dict[tuple[str, str], _StandingRefusal] = {}  # by tenant and model

    async def submit(self, call: Call[Any], request: Request[Any]) -> None:
        """Returns once an engine has accepted the request or a lighter one, or raises why none has."""
        if (standing := self._standing.get((call.key.tenant, request.model))) and standing.covers(call, request):
            raise promises.refusal(standing.verdict, call)
        submission = _Submission(self, call, request)
        call.on_leaving.append(submission.leave)
        while True:
            try:
                async with promises.in_time(call, "reading the input"):
                    prepared = await submission.model.prepare(request, submission)
                    await submission.wait_for_camera()  # unless `foresee` has
                call.usage.input_tokens = prepared.input_tokens
                call.hold_tokens(*prepared.tokens_to_write)
                return await submission.offer(prepared, is_trial=False)
            except BudgetError as error:
                if error.code == BudgetError.code or not (lighter := request.lighter()):
                    self._note_refusal(call, request, submission.refusal)
                    raise
                request, call.lightened = lighter, True

    def _note_refusal(self, call: Call[Any], request: Request[Any], verdict: Verdict | None) -> None:
        """The bytes of a file say little of its work, and those of a request from another node are not known."""
        if verdict and verdict.stands_ms and call.body_bytes and request.kind in TEXT_KINDS and not request.images:
            standing = _StandingRefusal(verdict, now_ms() + verdict.stands_ms, call.budget, _size_of(call, request))
            self._standing[call.key.tenant, request.model] = standing


class _Submission:
    """One call's exchange with an engine."""

    is_submitted = False  # in earnest, and not as a trial
    refusal: Verdict | None = None
    _engine: EngineProcess | None = None
    _camera: Camera | None = None  # once it is among that one's frames
    _number = 0
    _finish: Finish | None = None
    _lease: object = None
    _finishing: asyncio.Task[None] | None = None
    _backstop: asyncio.TimerHandle | None = None

    def __init__(self, engines: Engines, call: Call[Any], request: Request[Any]) -> None:
        assert call.served and isinstance(call.served.model, Model)
        self.model: Model = call.served.model
        self._engines, self._call, self._served = engines, call, call.served
        self._unfinished: deque[protocol.Progress] = deque()
        self.arrived_ms, self._model_name = call.arrived_ms, request.model
        self._is_live, self._salt, camera = request.is_live, request.prefix_salt, request.camera_or_robot
        self._camera_key = (request.model, call.key.tenant, camera) if camera else None

    @property
    def scope(self) -> bytes:
        """It names the tenant, so that the time to a first token cannot reveal another tenant's prompts."""
        return repr((self._call.key.tenant, self._salt, self.model.version)).encode()

    @property
    def is_waiting(self) -> bool:
        return not self._call.has_ended

    async def foresee(self, sketch: Prepared) -> None:
        self._call.usage.input_tokens = sketch.input_tokens
        if self._camera_key:
            await self.wait_for_camera(sketch)
        else:
            await self.offer(sketch, is_trial=True)

    async def wait_for_camera(self, sketch: Prepared | None = None) -> None:
        """A camera's frame waits here, unless it has done so. With a budget, it is first refused if it must be."""
        if not self._camera_key or self._camera:
            return
        self._camera = self._engines.cameras.find(*self._camera_key)
        turn = self._camera.add(self)
        if sketch and self._call.budget.promised:
            await self.offer(sketch, is_trial=True)
        await turn.wait()
        if self._call.error:
            raise self._call.error

    async def offer(self, prepared: Prepared, is_trial: bool) -> None:
        """To each engine that has its model, the least busy first. The caller hears the refusal that came closest."""
        call, refusals = self._call, list[Verdict]()
        for engine in sorted(self._served.ready_engines, key=lambda each: len(each.listeners)):
            if call.error:  # it was replaced meanwhile
                raise call.error
            if refusals and engine not in self._served.ready_engines:  # it died meanwhile
                continue
            self._send(engine, prepared, is_trial)
            if not (refused := await self._verdict):
                if call.error and not self._was_accepted:
                    raise call.error
                return
            refusals.append(refused.verdict)
        if not refusals:
            raise call.error or crashed()
        self.refusal = min(refusals, key=lambda each: each.predicted_ms or math.inf)
        raise promises.refusal(self.refusal, call)

    def hear(self, message: protocol.Progress | protocol.Refused) -> None:
        if isinstance(message, protocol.Refused):
            self._call.has_begun = False
            self._disconnect(message)
            return
        call, self._was_accepted = self._call, message.was_accepted
        call.predicted_ms, call.estimate = message.predicted_ms, message.estimate
        call.has_begun = message.has_begun or not message.has_ended
        if not self.is_submitted and not message.failure:  # a trial has passed
            self._disconnect()
            return
        if message.has_ended:
            self._disconnect()
            if message.has_begun:
                self._engines.cameras.note_computed(self._model_name, self, self._sent_ms)
            self._leave_camera()
        elif not self._verdict.done():
            self._verdict.set_result(None)
        if not (self._finish and message.was_accepted):
            self._take(message, self._outputs_of(message))
            return
        self._unfinished.append(message)
        self._finishing = self._finishing or asyncio.create_task(self._finish_all(self._finish), context=self._context)

    def fail(self, error: SubstrateError) -> None:
        self._call.end(UnavailableError(error.message, code=error.code))
        self._disconnect()

    def supersede(self) -> None:
        if self._engine and self.is_submitted:  # only the engine knows whether it has begun
            self._engine.send(protocol.Cancel(self._number, superseded=True))
        elif not self.is_submitted:
            self._stop(superseded())

    def leave(self) -> None:
        self._stop(None)
        self._leave_camera()
        if self._finishing:
            self._finishing.cancel()
        self._finish = self._finishing = self._lease = None

    def _leave_camera(self) -> None:
        if self._camera_key:
            self._engines.cameras.remove(*self._camera_key, self)

    def _send(self, engine: EngineProcess, prepared: Prepared, is_trial: bool) -> None:
        call, served, budget, loop = self._call, self._served, self._call.budget, asyncio.get_running_loop()
        self._verdict: asyncio.Future[protocol.Refused | None] = loop.create_future()
        self._engine, self._number, self.is_submitted, self._was_accepted = (
            engine,
            engine.open(self),
            not is_trial,
            False,
        )
        self._finish, self._lease = None if is_trial else prepared.finish, prepared.lease
        call.has_begun = not is_trial  # until the engine's last report says
        self._context, self._sent_ms = contextvars.copy_context(), now_ms()
        if self._camera and not is_trial:
            self._camera.note_submitted()
        engine.allot(self._engines.allotments)
        engine.send(
            protocol.Submit(
                self._number,
                served.with_base[0].in_engines.number,
                served.in_engines.number if served.base else None,
                prepared.inputs,
                call.key.tenant,
                call.arrived_ms,
                promises.last_moment_ms(call),
                budget.token_budget_ms and max(budget.token_budget_ms, 1e-6),  # so that its rate stays finite
                budget.streamed,
                call.expected_outputs,
                is_trial,
                is_live=self._is_live,
            )
        )
        if budget.budget_ms and not is_trial:
            left_ms = call.arrived_ms + budget.budget_ms - now_ms()
            wait_ms = max(left_ms, promises.LEAST_WAIT_MS) if left_ms > 0 else _HOPELESS_WAIT_MS
            self._backstop = loop.call_later(wait_ms / 1000, self._expire, left_ms <= 0)

    def _expire(self, was_hopeless: bool) -> None:
        """The engine keeps the deadline. This is for one that is frozen."""
        assert self._engine
        self._engine.poll()
        if self._engine and not (self._call.budget.streamed and self._call.first_token_ms):
            budget = self._call.budget
            self._stop(promises.spent("waiting to be weighed", budget) if was_hopeless else promises.missed(budget))

    def _stop(self, error: SubstrateError | None) -> None:
        self._call.end(error)
        if engine := self._engine:
            engine.send(protocol.Cancel(self._number))
            self._disconnect()
            engine.listeners[self._number] = _Cancelled(self._call, engine, self._number)

    def _disconnect(self, refused: protocol.Refused | None = None) -> None:
        if self._engine:
            self._engine.listeners.pop(self._number, None)
        if self._backstop:
            self._backstop.cancel()
        if not self._verdict.done():
            self._verdict.set_result(refused)
        self._engine = self._backstop = None
        self.is_submitted &= not refused

    def _outputs_of(self, progress: protocol.Progress) -> list[Any]:
        """Also takes its usage and its times."""
        call = self._call
        call.usage.output_tokens = max(call.usage.output_tokens, progress.output_tokens)
        call.usage.cached_tokens, call.busy_ms = progress.cached_tokens, progress.busy_ms
        call.queue_ms, call.compute_ms, call.device_ms = progress.queue_ms, progress.compute_ms, progress.device_ms
        return unpack(progress.outputs, _list_of(self.model.Output)) if progress.outputs else []

    def _take(self, progress: protocol.Progress, events: list[Any]) -> None:
        call = self._call
        for event in events:
            call.emit(event)
        if progress.has_ended:
            error = progress.failure.as_error() if progress.failure else None
            call.end(promises.missed(call.budget) if isinstance(error, BudgetError) else error)
        elif call.backlogged and not call.on_caught_up:
            self._hold(True)
            call.on_caught_up = functools.partial(self._hold, False)

    async def _finish_all(self, finish: Finish) -> None:
        try:
            while self._unfinished:
                if outputs := self._outputs_of(progress := self._unfinished.popleft()):
                    async for event in finish(outputs, self._call.usage):
                        self._call.emit(event)
                self._take(progress, [])
        except asyncio.CancelledError:  # its caller has left; the task would keep this error, and so the input
            return
        except Exception as fault:
            self._stop(as_error(fault))
        self._finishing = None

    def _hold(self, is_held: bool) -> None:
        if self._engine:
            self._engine.send(protocol.Hold(self._number, is_held))


class _Cancelled:
    """Waits for the last report on a call that has ended here. All that was computed counts against its key's rate,
    and reports on a whole answer lag behind the device."""

    def __init__(self, call: Call[Any], engine: EngineProcess, number: int) -> None:
        self._call, self._engine, self._number = call, engine, number

    def hear(self, message: protocol.Progress | protocol.Refused) -> None:
        call = self._call
        if isinstance(message, protocol.Refused):
            call.has_begun = False
        elif message.has_ended:
            call.has_begun, call.usage.output_tokens = message.has_begun, message.output_tokens
        else:
            return
        del self._engine.listeners[self._number]
        call.settle(call.usage if call.has_begun else Usage())

    def fail(self, error: SubstrateError) -> None:
        return


@functools.cache
def _list_of(kind: Any) -> Any:
    return list[kind]
