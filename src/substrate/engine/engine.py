"""The engine's side of the protocol. It turns messages into jobs for the step loop, and reports on them."""

import asyncio
import gc
import socket
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from substrate.backends.contract import Device, Loadable
from substrate.core.clock import now_ms
from substrate.core.errors import Failure, superseded
from substrate.core.faults import as_error
from substrate.core.heap import trim_heap
from substrate.core.shares import SHARE, Allotments
from substrate.core.threads import in_thread
from substrate.engine import protocol
from substrate.engine.contract import EngineModel, Job
from substrate.engine.loop import StepLoop
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Verdict
from substrate.ipc.channel import Channel
from substrate.ipc.parcels import NOTHING, Recipe, pack, unpack

# News that nobody waits for, such as an acceptance or the first tokens of an unstreamed answer, is held back this long
# to gather more. Each report wakes the front end, which costs as much as several tokens do.
_GATHERING_S = 0.05
# Jobs get at least this long to be made, so that refusing a tiny budget can name one that would do.
_LEAST_MAKING_S = 0.01
_LARGE_BYTES = 2**20  # larger outputs are copied in a thread, since the device would have to wait


class Engine:
    def __init__(self, end: socket.socket, device: Device, hardware: protocol.Hardware, speculates: bool) -> None:
        self._loop, self._speculates, self._allotments = asyncio.get_running_loop(), speculates, Allotments()
        self._closed = asyncio.Event()
        self._channel: Channel[protocol.FromEngine, protocol.ToEngine] = Channel(
            end, protocol.ToEngine, self._receive, self._closed.set
        )
        self.steps = StepLoop(device, self._allotments, self._note_news)
        self.models: dict[int, EngineModel] = {}
        self._loadables: dict[int, Loadable] = {}  # the models and the adapters
        self._requests: dict[int, EngineRequest] = {}
        # The requests that have news, in order: those to report at once, and those that may wait for more.
        self._urgent: dict[EngineRequest, None] = {}
        self._gathering: dict[EngineRequest, None] = {}
        self._gathered: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._channel.send(protocol.Done(0, pack(hardware), None))

    async def run(self) -> None:
        """Runs until the front end has gone. A fault of the step loop is raised."""
        try:
            async with asyncio.TaskGroup() as group:
                stepping = group.create_task(self.steps.run())
                await self._closed.wait()
                stepping.cancel()
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        finally:
            self._channel.close()
            for task in self._tasks:
                task.cancel()

    def _receive(self, message: protocol.ToEngine) -> None:
        request = self._requests.get(message.number)
        match message:
            case protocol.Submit():
                self._open(message)
            case protocol.Cancel(superseded=False):
                if request:
                    self.steps.catch_up()
                    request.outputs, request.output_bytes = [], 0  # its last report says only what was computed
                    self.steps.end(request)
            case protocol.Cancel():
                if request and not request.has_begun:
                    self.steps.end(request, superseded())
            case protocol.Hold():
                if request:
                    request.is_held = message.is_held
                    self.steps.review_holds(request)
            case protocol.Allow():
                if model := self.models.get(message.number):
                    model.runners[0].allow(message.pages)
            case protocol.Allot():
                vars(self._allotments).update(vars(unpack(message.allotments, Allotments)))
            case _:
                self._spawn(self._answer(message))

    def _open(self, terms: protocol.Submit) -> None:
        self._requests[terms.number] = request = EngineRequest(terms, self._speculates)
        SHARE.set(terms.tenant)
        try:
            model = self.models[terms.model]
            jobs = model.jobs(unpack(terms.inputs, model.Inputs), request)
            if isinstance(jobs, list):
                self._admit(request, jobs)
            else:
                request.making = asyncio.ensure_future(jobs)
                self._spawn(self._admit_later(request, request.making))
        except Exception as fault:
            self.steps.end(request, as_error(fault))
        terms.inputs = NOTHING  # frees the parcel, since the request keeps its terms to the end

    async def _admit_later(self, request: EngineRequest, making: Awaitable[Sequence[Job]]) -> None:
        due_ms = request.terms.due_ms
        try:
            jobs = await asyncio.wait_for(making, due_ms and max((due_ms - now_ms()) / 1000, _LEAST_MAKING_S))
            if not request.has_ended:
                self._admit(request, jobs)
        except TimeoutError:
            self._refuse(request, Verdict("unready"))
        except Exception as fault:
            self.steps.end(request, as_error(fault))
        finally:
            request.making = None  # whose jobs hold the request, so its prompt would wait for a collection

    def _admit(self, request: EngineRequest, jobs: Sequence[Job]) -> None:
        terms = request.terms
        if terms.adapter:
            for job in jobs:
                job.adapter = self._loadables[terms.adapter]
        if (verdict := self.steps.submit(self.models[terms.model].runners[0], jobs, request)).refusal:
            self._refuse(request, verdict)

    def _refuse(self, request: EngineRequest, verdict: Verdict) -> None:
        self._requests.pop(request.terms.number, None)
        self._channel.send(protocol.Refused(request.terms.number, verdict))

    def _note_news(self, request: EngineRequest) -> None:
        if self._requests.get(request.terms.number) is not request:
            return
        streams = request.terms.streamed and request.outputs
        if streams and not (request.has_sent_output or request.has_ended):  # a first token, which is worth a delay
            self._report({request: self._gathering.pop(request, None)})
        elif streams or request.has_ended or request.terms.every_ms:
            if not self._urgent:
                self._loop.call_soon(self._report, self._urgent)
            self._urgent[request] = self._gathering.pop(request, None)
        elif request not in self._urgent:
            self._gathering[request] = None
            if not self._gathered:
                self._gathered = self._loop.call_later(_GATHERING_S, self._report, self._gathering)

    def _report(self, requests: dict[EngineRequest, None]) -> None:
        for request in requests:
            if request.terms.number not in self._requests:
                continue
            if request.has_ended:
                del self._requests[request.terms.number]
            if request.has_ended and request.output_bytes > _LARGE_BYTES:
                self._spawn(self._report_from_a_thread(request))
            else:
                self._channel.send(request.take_progress())
        requests.clear()
        self._channel.flush()
        if self._gathered and not self._gathering:
            self._gathered.cancel()
            self._gathered = None

    async def _report_from_a_thread(self, request: EngineRequest) -> None:
        self._channel.send(await in_thread(request.take_progress))

    async def _answer(self, command: protocol.Command) -> None:
        try:
            self._channel.send(protocol.Done(command.number, pack(await self._obey(command)), None))
        except Exception as fault:
            self._channel.send(protocol.Done(command.number, None, Failure.of(as_error(fault))))

    async def _obey(self, command: protocol.Command) -> object:
        match command:
            case protocol.Load():
                return await self._load(command)
            case protocol.Warm():
                for runner in self.models[command.model].runners:
                    await self.steps.add(runner)
            case protocol.Probe():
                self.steps.stop_probes()
                runner = self.models[command.model].runners[0]
                await self.steps.probe(runner, runner.probe())
            case protocol.Unload():
                await self._unload(command)
                # Ctypes keeps a library in a reference cycle, and a full collection is rare in an engine.
                if command.forget:
                    gc.collect()
                await in_thread(trim_heap)
            case protocol.Report():
                return self._status()
        return None

    async def _load(self, command: protocol.Load) -> object:
        def load() -> Loadable:
            made = unpack(command.recipe, Recipe[Any]).make() if command.recipe else self._loadables[command.model]
            made.load()
            return made

        self._loadables[command.model] = loaded = await in_thread(load)
        if not isinstance(loaded, EngineModel):
            return []
        self.models[command.model] = loaded
        return loaded.signatures

    async def _unload(self, command: protocol.Unload) -> None:
        self.steps.stop_probes()
        if not (loaded := self._loadables.get(command.model)):
            return
        for runner in loaded.runners if isinstance(loaded, EngineModel) else ():
            runner.allow(0)
            if command.forget:
                self.steps.remove(runner)
        if command.forget:
            del self._loadables[command.model]
            self.models.pop(command.model, None)
        await in_thread(loaded.unload)

    def _status(self) -> protocol.Status:
        models = self.models
        return protocol.Status(
            jobs=self.steps.job_count,
            pages_held=sum(runner.pages_held for model in models.values() for runner in model.runners),
            step_ms={number: self.steps.step_ms(model.runners[0]) for number, model in models.items()},
            down=[number for number, model in models.items() if any(runner.is_down for runner in model.runners)],
            running_ms=self.steps.running_ms,
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
