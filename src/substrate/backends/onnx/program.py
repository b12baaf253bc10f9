"""An ONNX file as a program. Its step runs while its process does: SIGSTOP pauses it, within any operator.

A step that is given up stays paused, and so takes no time, until the next one takes its place; an idle engine sends a
sweep for that. It then ends with the operator that it is in; or with its process, if that takes long, or if it holds
borrowed memory and no request's step comes.
"""

import asyncio
import signal
import weakref
from collections.abc import Sequence

from substrate.backends.contract import GuestStep
from substrate.backends.onnx.child import Child, Keeper
from substrate.backends.onnx.files import OnnxFile
from substrate.backends.onnx.memory import IDLE_S, OUT_OF_MEMORY, Allowance, Pool
from substrate.backends.onnx.messages import SWEEP, Message, Signature
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SetupError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault
from substrate.ipc.parcels import remote

MAX_RUN_S = 100.0  # after which its process is taken to hang
_MAX_WASTED_S = 1.0  # about what a new process costs

_borrowers: weakref.WeakSet[Child] = weakref.WeakSet()  # that held borrowed memory when they last stopped


class OnnxProgram:
    def __init__(self, file: OnnxFile, threads: int, allowance: Allowance, examine: bool = True) -> None:
        self._file, self._threads, self.allowance = file, threads, allowance
        self.signature = self._start(examine)

    def load(self) -> None:
        if not self._stop.alive:
            self._start(examine=False)

    def unload(self) -> None:
        self._stop()

    @property
    def is_down(self) -> bool:
        return isinstance(self._keeper.state[0], str)

    @property
    def has_unanswered(self) -> bool:
        return isinstance(child := self._keeper.state[0], Child) and not child.crashed and child.answered < child.asked

    def prepare(self, feeds: Message) -> "OnnxStep":
        return OnnxStep(self._keeper, feeds)

    def _start(self, examine: bool) -> Signature:
        self._keeper = Keeper(self._file, self._threads, self.allowance, examine)
        if isinstance(child := self._keeper.state[0], str):
            path, shown = self._file.path, self._file.original or self._file.path
            raise SetupError(f"{shown} cannot be served: {child.replace(str(path.parent), str(shown.parent))}")
        self._stop = weakref.finalize(self, self._keeper.close)
        assert not isinstance(child.greeting, str)
        return child.greeting[0]


@remote
def open_programs(
    files: list[tuple[OnnxFile, int]], threads: int, pool_bytes: int, examine: bool
) -> Sequence[OnnxProgram]:
    """Each file comes with the memory that it has to itself. To `examine` it is to try it on made-up inputs."""
    pool = Pool(pool_bytes)
    return [OnnxProgram(file, threads, Allowance(own, pool), examine) for file, own in files]


class OnnxStep(GuestStep):
    def __init__(self, keeper: Keeper, feeds: Message) -> None:
        self.busy_ms = 0.0
        self.result: Message | SubstrateError = ()
        self.delayed = False  # by a restart or an earlier step, so that its time says nothing of its own
        self._keeper, self._feeds = keeper, feeds
        self._running: tuple[Child, int, asyncio.Task[None]] | None = None  # with the number of steps before it
        self._is_sweep, self._was_stopped = all(feed is SWEEP for feed in feeds), False
        self._lent = 0  # bytes of the pool that others held when it last ran

    async def run(self) -> bool:
        self._paused: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        while not (self.result or self._paused.done()):
            await (self._go_on(*self._running) if self._running else self._begin())
        return bool(self.result)

    def pause(self) -> None:
        if not self._paused.done():
            self._paused.set_result(None)
            if self._running:
                self._was_stopped = True
                self._running[0].process.send_signal(signal.SIGSTOP)

    def free(self) -> None:
        if self._running and self._was_stopped:
            asyncio.get_running_loop().call_later(IDLE_S, _reclaim, *self._running[:2])
        self.result = self._feeds = ()

    def error_for(self, reason: str) -> SubstrateError:
        """For a feed that the model could not run on."""
        if reason != OUT_OF_MEMORY:
            return RequestError(f"the model cannot run on this input: {reason}", param="inputs")
        assert self._running
        if self._lent:
            message = "other requests hold the memory that this one needs; try again shortly"
            return UnavailableError(message, code="overloaded")
        mib = ((allowance := self._running[0].allowance).own + allowance.pool.size) // 2**20
        message = f"this input needs more than the {mib:,} MiB that the model may compute with; "
        message += "send less at a time, or start the server with a higher --memory"
        return RequestError(message, status=413, code="request_too_large")

    async def _begin(self) -> None:
        child, news = self._keeper.state
        if isinstance(child, str):
            self.result = _down("the model's process cannot be started; the server's log says why")
        elif child.crashed and self._is_sweep:
            self.result = _down("the model's process is restarting")
        elif child.crashed:
            self.delayed = True
            await asyncio.wait([asyncio.wrap_future(news), self._paused], return_when=asyncio.FIRST_COMPLETED)
        else:
            self.delayed |= child.answered < child.asked
            self._running = child, child.asked, asyncio.create_task(self._exchange(child, child.asked))
            child.newest = child.newest if self._is_sweep else child.asked
            child.asked += 1

    async def _go_on(self, child: Child, earlier: int, exchange: asyncio.Task[None]) -> None:
        started_ms, behind = now_ms(), child.answered < earlier
        left_s = _MAX_WASTED_S - child.wasted_ms / 1000 if behind else MAX_RUN_S - self.busy_ms / 1000
        self._limit(child)
        child.process.send_signal(signal.SIGCONT)
        done, _ = await asyncio.wait([exchange, self._paused], timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
        self.busy_ms += (ran_ms := now_ms() - started_ms)
        (_borrowers.add if child.borrowed else _borrowers.discard)(child)
        if still_behind := child.answered < earlier:
            child.wasted_ms += ran_ms
        if not done and behind == still_behind:
            child.process.kill()
            await asyncio.wait([exchange, self._paused], return_when=asyncio.FIRST_COMPLETED)

    def _limit(self, child: Child) -> None:
        """The inputs come on top, since waiting inputs have a limit of their own."""
        self._lent = sum(each.borrowed for each in _borrowers if each is not child)
        inputs = sum(len(tensor.data) for feed in self._feeds for tensor in feed.tensors)
        if not child.crashed:
            child.heap.limit(child.allowance.own + max(child.allowance.pool.size - self._lent, 0) + inputs)

    async def _exchange(self, child: Child, earlier: int) -> None:
        try:
            self.result = await child.exchange(self._feeds)
        except ConnectionError:
            if child.answered < earlier:  # it never came to this step, which waits for the next process
                self._running = None
            else:
                self.result = _down(
                    f"the model's process died on this request, or ran for {MAX_RUN_S:g} s; it is restarting"
                )
        except Exception as fault:  # half a message may have gone
            child.crashed, self.result = True, error_for_fault("a step could not be sent", fault)
            child.process.kill()


def _reclaim(child: Child, earlier: int) -> None:
    """A stopped process gives no memory back and reads no inputs, and stays so if no step has come since this one."""
    if child.newest > earlier:
        return
    if child.answered == child.asked:
        child.process.send_signal(signal.SIGCONT)
    elif child.borrowed or child.is_being_sent_to:
        child.crashed = True
        child.process.kill()


def _down(message: str) -> UnavailableError:
    return UnavailableError(message, code="model_crashed")
