"""An engine as the front end sees it: a process that is started again whenever it dies or hangs."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from substrate.core.children import describe_end
from substrate.core.clock import now_ms
from substrate.core.errors import SetupError, SubstrateError, UnavailableError
from substrate.core.faults import as_error, log
from substrate.core.shares import Allotments
from substrate.core.threads import in_thread
from substrate.engine import protocol
from substrate.ipc.channel import Channel
from substrate.ipc.parcels import pack, unpack

T = TypeVar("T")

# No step of a model that fits a machine takes this long, unless the device hangs.
STALL_S = 120.0
# The engine is checked this often in that time. Checks are counted, and not seconds, so that a machine which was frozen
# as a whole does not seem to hang.
_CHECKS = 8
_STABLE_MS, _MOST_DELAY_S = 10_000, 30  # after each shorter life, an engine waits longer for its next start


class Child(Protocol):
    def kill(self) -> None: ...

    def wait(self) -> int: ...


Started = tuple[Child, socket.socket]


@dataclass(frozen=True)
class DeviceSpec:
    name: str  # "cuda", "cpu", or "cpu:" and a list of cores
    threads: int

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"


class Listener(Protocol):
    def hear(self, message: Any) -> None: ...

    def fail(self, error: SubstrateError) -> None:
        """Called if the engine has died, or if `hear` raised an error."""


class _Reply:
    """Waits for the one `Done` that answers a command."""

    def __init__(self) -> None:
        self.done: asyncio.Future[protocol.Done | SubstrateError] = asyncio.get_running_loop().create_future()

    def hear(self, message: protocol.Done | SubstrateError) -> None:
        if not self.done.done():
            self.done.set_result(message)

    fail = hear

    async def result(self, expected: type[T]) -> T:
        if isinstance(done := await self.done, SubstrateError):
            raise UnavailableError(done.message, code=done.code)
        if done.failure:
            raise done.failure.as_error()
        assert done.result
        return unpack(done.result, expected)


class EngineProcess:
    def __init__(self, device: DeviceSpec, launch: Callable[[], Started]) -> None:
        self.device, self._launch = device, launch
        self.hardware, self.status = protocol.Hardware(device.name), protocol.Status()
        self.listeners: dict[int, Listener] = {}  # of the exchanges that are open
        self.on_death: Callable[[EngineProcess], None] = lambda _: None
        self.run = 0  # goes up whenever the engine ends, and so loses all of its models
        self._numbers, self._revision = itertools.count(1), -1
        self._asking: asyncio.Task[None] | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._quiet_checks, self._delay_s = 0, 0.0
        self._start()
        self._set_starting(self._greet())

    @property
    def is_up(self) -> bool:
        return 0 not in self.listeners and not self._channel.is_closed

    async def started(self) -> None:
        """Waits until the engine is up, or raises the reason why it could not start."""
        await asyncio.shield(self._starting)

    def open(self, listener: Listener) -> int:
        """Opens an exchange, and returns its number. It lasts until it is taken out of `listeners`."""
        self.listeners[number := next(self._numbers)] = listener
        self._watch = self._watch or asyncio.get_running_loop().call_later(STALL_S / _CHECKS, self._check_for_stall)
        return number

    def send(self, message: protocol.ToEngine) -> None:
        self._channel.send(message)

    def allot(self, allotments: Allotments) -> None:
        if self._revision != allotments.revision:
            self._revision = allotments.revision
            self.send(protocol.Allot(0, pack(allotments)))

    def poll(self) -> None:
        """Handles the messages that have come, without waiting for the event loop to notice them."""
        while self._channel.poll():
            pass

    def ask(self, command: Callable[[int], protocol.Command], expected: type[T]) -> asyncio.Task[T]:
        """The command leaves at once, so it keeps its place among the other messages."""
        number = self.open(reply := _Reply())
        if self._channel.is_closed:
            reply.fail(crashed())
        self.send(command(number))
        task = asyncio.create_task(reply.result(expected))
        task.add_done_callback(lambda _: (self.listeners.pop(number, None), task.cancelled() or task.exception()))
        return task

    def refresh(self) -> asyncio.Task[None]:
        """Asks for a new `status`."""

        async def ask() -> None:
            with contextlib.suppress(SubstrateError):
                self.status = await self.ask(protocol.Report, protocol.Status)
                if self.status.running_ms < STALL_S * 1000 / _CHECKS:
                    self._quiet_checks = 0

        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(ask())
        return self._asking

    def close(self, reason: str) -> None:
        self._starting.cancel()
        self._stop(UnavailableError(reason))
        self._child.wait()

    def _start(self) -> None:
        self._child, end = self._launch()
        self._channel: Channel[protocol.ToEngine, protocol.FromEngine] = Channel(
            end, protocol.FromEngine, self._receive, self._restart
        )
        self.listeners[0] = self._greeting = _Reply()
        self._started_ms, self._revision, self._quiet_checks = now_ms(), -1, 0

    def _set_starting(self, starting: Coroutine[Any, Any, None]) -> None:
        self._starting = asyncio.create_task(starting)
        # Marks an error as seen, since there may be nobody who waits.
        self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _replace(self) -> None:
        """Linux may take seconds to free an engine's memory, and until then there may be no room for another."""
        fate = describe_end(await in_thread(self._child.wait))
        log.error("the engine for %s %s; starting another", self.device.name, fate)
        if now_ms() - self._started_ms > _STABLE_MS:
            self._delay_s = 0
        while self._channel.is_closed:
            await asyncio.sleep(self._delay_s)
            self._delay_s = min(2 * self._delay_s + 0.5, _MOST_DELAY_S)
            try:
                self._start()
            except OSError as error:
                log.error("the engine for %s cannot start: %s", self.device.name, error.strerror)
        await self._greet()

    async def _greet(self) -> None:
        try:
            self.hardware = await self._greeting.result(protocol.Hardware)
        except SetupError as error:
            if self.run:
                log.error("the engine for %s cannot start: %s", self.device.name, error.message)
                self._restart()
            raise
        self.listeners.pop(0, None)

    def _receive(self, message: protocol.FromEngine) -> None:
        if listener := self.listeners.get(message.number):
            try:
                listener.hear(message)
            except Exception as fault:  # the rest of the packet is for other requests
                self.send(protocol.Cancel(message.number))
                listener.fail(as_error(fault))

    def _check_for_stall(self) -> None:
        self._watch, self._quiet_checks = None, self._quiet_checks + 1 if self.listeners else 0
        if self._quiet_checks > _CHECKS:
            log.error("the engine for %s has not ended a step for %g s", self.device.name, STALL_S)
            self._restart()
        elif self.listeners:
            self._watch = asyncio.get_running_loop().call_later(STALL_S / _CHECKS, self._check_for_stall)
            self.refresh()

    def _restart(self) -> None:
        self._stop(crashed())
        self._set_starting(self._replace())
        self.on_death(self)

    def _stop(self, error: SubstrateError) -> None:
        self._channel.close()
        self._child.kill()
        self.status, self.run = protocol.Status(), self.run + 1
        if self._watch:
            self._watch.cancel()
        listeners, self.listeners, self._watch = self.listeners, {}, None
        for listener in listeners.values():
            listener.fail(error)


def crashed() -> UnavailableError:
    return UnavailableError("the model's engine has died or hung, and is being started again", code="model_crashed")
