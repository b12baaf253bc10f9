"""An ONNX file as a program. Its step runs while its process does: SIGSTOP pauses it, within any operator.

A step that is given up stays paused, and so costs nothing, until the next one takes its place.
"""

import asyncio
import signal
import weakref
from pathlib import Path

from substrate.backends.contract import GuestStep
from substrate.backends.onnx.child import Child, Keeper
from substrate.backends.onnx.messages import Message, Signature
from substrate.core.clock import now_ms
from substrate.core.errors import SetupError, SubstrateError, UnavailableError

MAX_RUN_S = 100.0  # after which its process is taken to hang


class OnnxProgram:
    def __init__(self, path: Path, threads: int, examine: bool = True) -> None:
        self._keeper = Keeper(path, threads, examine)
        weakref.finalize(self, self._keeper.close)
        if isinstance(child := self._keeper.state[0], str):
            raise SetupError(f"{path} cannot be served: {child}")
        assert isinstance(child.greeting, Signature)
        self.signature = child.greeting

    def prepare(self, feeds: Message) -> "OnnxStep":
        return OnnxStep(self._keeper, feeds)


class OnnxStep(GuestStep):
    def __init__(self, keeper: Keeper, feeds: Message) -> None:
        self.busy_ms = 0.0
        self.result: Message | SubstrateError = ()
        self.delayed = False  # by a restart, so that its time says nothing of the model's
        self._keeper, self._feeds = keeper, feeds
        self._running: tuple[Child, asyncio.Task[None]] | None = None

    async def run(self) -> bool:
        self._paused: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        while not self._running:
            child, news = self._keeper.state
            if isinstance(child, str):
                self.result = _down("the model's process cannot be started; the server's log says why")
                return True
            if child.crashed:
                self.delayed = True
                await asyncio.wait([asyncio.wrap_future(news), self._paused], return_when=asyncio.FIRST_COMPLETED)
            else:
                self._running = child, asyncio.create_task(self._exchange(child))
            if self._paused.done():
                return False

        (child, exchange), started_ms = self._running, now_ms()
        child.process.send_signal(signal.SIGCONT)
        limit = asyncio.get_running_loop().call_later(MAX_RUN_S - self.busy_ms / 1000, child.process.kill)
        await asyncio.wait([exchange, self._paused], return_when=asyncio.FIRST_COMPLETED)
        limit.cancel()
        self.busy_ms += now_ms() - started_ms
        return exchange.done()

    def pause(self) -> None:
        if not self._paused.done():
            self._paused.set_result(None)
            if self._running:
                self._running[0].process.send_signal(signal.SIGSTOP)

    def free(self) -> None:
        self._feeds = self.result = ()

    async def _exchange(self, child: Child) -> None:
        try:
            self.result = await child.exchange(self._feeds)
        except ConnectionError:
            self.result = _down(
                f"the model's process died on this request, or ran for {MAX_RUN_S:g} s; it is restarting"
            )


def _down(message: str) -> UnavailableError:
    return UnavailableError(message, code="model_crashed")
