"""Processes that do the work which grows with a request, so that the event loop and its GIL stay free for the others.

A worker makes one call at a time. It is started when none is idle, and ended when it has long been so.
"""

import asyncio
import contextlib
import os
import resource
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from substrate.core.children import describe_end
from substrate.core.errors import Failure, RequestError, SubstrateError
from substrate.core.faults import log
from substrate.core.shares import SHARE
from substrate.ipc import pieces
from substrate.ipc.channel import Channel, join_parent, start_child
from substrate.ipc.parcels import find_remote
from substrate.ipc.turns import at_once, in_turns

EACH_TENANT = 2  # calls at a time, so that its short ones need not wait for a long one
MAX_BUSY = 4 * EACH_TENANT
IDLE_S = 60.0
# For a call whose caller has left. With less, a worker that is starting on a busy device would be ended each time.
GRACE_S = 5.0
MEMORY_BYTES = 2 * 2**30
_NICENESS = 10  # the models' threads have 5, so beside one of them a worker gets a quarter of a core
_MESSAGE_CHARACTERS = 8192  # a chat template's refusal may quote a whole prompt
# One thread for the tokenizer, and large blocks of memory go back to Linux as they are freed.
_VARIABLES = {"TOKENIZERS_PARALLELISM": "false", "MALLOC_MMAP_THRESHOLD_": str(2**22)}
_COPIES = 3  # of its arguments, that a worker is taken to hold while it works


class _Invocation(msgspec.Struct):
    function: str
    arguments: pieces.Serialized


class _Outcome(msgspec.Struct):
    result: pieces.Serialized | None = None
    failure: Failure | None = None
    fault: str = ""  # for the log: where it was raised, and not its message, which could quote a prompt


class _Worker:
    def __init__(self) -> None:
        self.process, self._socket = start_child(__name__, variables=_VARIABLES)
        os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + _NICENESS)  # its imports too
        self._timer: asyncio.TimerHandle | None = None
        self.was_ended = self._has_answered = False

    async def ask(self, call: _Invocation) -> _Outcome | None:
        """None if it died while it was idle, which may show only now."""
        came: asyncio.Future[_Outcome | None] = asyncio.get_running_loop().create_future()

        def settle(outcome: _Outcome | None = None) -> None:
            if not came.done():
                came.set_result(outcome)

        with contextlib.closing(
            Channel[_Invocation, _Outcome](self._socket.dup(), _Outcome, settle, settle)
        ) as channel:
            channel.send(call)
            if outcome := await came:
                self._has_answered = True
                return outcome
        if self._has_answered and channel.was_unheard and not self.was_ended:
            self.end()
            return None
        status = await asyncio.to_thread(self.process.wait)
        if not self.was_ended:
            log.error("a worker process %s in %s", describe_end(status), call.function)
        raise SubstrateError("the process that worked on this request has ended")

    def end_in(self, seconds: float) -> None:
        self.spare()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.end)

    def spare(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def end(self) -> None:
        self.spare()
        self.was_ended = True
        with contextlib.suppress(ValueError):
            _idle.remove(self)
        self.process.kill()
        pieces.start_janitor()(self._reap)

    def _reap(self) -> None:
        self.process.wait()
        self._socket.close()


_idle: list[_Worker] = []  # the one that was used last is used next, so that the others can end
_places = weakref.WeakValueDictionary[tuple[object, str | None], asyncio.Semaphore]()


async def run(function: Callable[..., Any], arguments: tuple[object, ...], hold_bytes: Callable[[int], None]) -> Any:
    """`function` is `remote`. `hold_bytes` is told of the memory that the call takes, and may refuse it."""
    call = _Invocation(f"{function.__module__}:{function.__name__}", await in_turns(pieces.write(arguments)))
    hold_bytes(_COPIES * call.arguments.size)
    taken: list[_Worker] = []
    asking = asyncio.create_task(_ask_in_turn(call, taken))
    try:
        outcome = await asyncio.shield(asking)
    except asyncio.CancelledError:  # its tenant's place stays taken for as long as the work goes on
        asking.add_done_callback(lambda task: task.cancelled() or task.exception())
        taken[0].end_in(GRACE_S) if taken else asking.cancel()
        raise
    finally:
        del asking  # or an error that passes would be in a cycle with it
    if outcome.failure:
        raise outcome.failure.as_error()
    if not outcome.result:
        log.error("a worker failed: %s", outcome.fault)
        raise SubstrateError("the server failed on this request; its log says where")
    hold_bytes(outcome.result.size)
    return await in_turns(pieces.read(outcome.result))


async def _ask_in_turn(call: _Invocation, taken: list[_Worker]) -> _Outcome:
    """A tenant's calls wait for each other first, so few of them are ever ahead of another tenant's."""
    loop = asyncio.get_running_loop()
    async with (
        _places.setdefault((loop, SHARE.get()), asyncio.Semaphore(EACH_TENANT)),
        _places.setdefault((loop, None), asyncio.Semaphore(MAX_BUSY)),
    ):
        try:
            while not (outcome := await _ask_a_worker(call, taken)):
                pass
            return outcome
        finally:
            pieces.start_janitor()(call.arguments.files.clear)


async def _ask_a_worker(call: _Invocation, taken: list[_Worker]) -> _Outcome | None:
    taken.append(worker := _idle.pop() if _idle else _Worker())
    worker.spare()
    try:
        outcome = await worker.ask(call)
    except BaseException:
        worker.end()
        raise
    finally:
        taken.clear()
    if not worker.was_ended:
        _idle.append(worker)
        worker.end_in(IDLE_S)
    return outcome


def _make(call: _Invocation) -> _Outcome:
    try:
        try:
            result = find_remote(call.function)[0](*at_once(pieces.read(call.arguments)))
            return _Outcome(at_once(pieces.write(result)))
        except MemoryError:
            message = f"working on this request takes over {MEMORY_BYTES // 2**30} GiB of memory"
            raise RequestError(message, status=413, code="request_too_large") from None
    except SubstrateError as error:
        error.message = error.message[:_MESSAGE_CHARACTERS]
        return _Outcome(failure=Failure.of(error))
    except Exception as fault:
        return _Outcome(fault=f"{type(fault).__name__} at\n{''.join(traceback.format_tb(fault.__traceback__, -20))}")


async def _serve() -> None:
    calls = asyncio.Queue[_Invocation | None]()
    channel: Channel[_Outcome, _Invocation] = Channel(
        join_parent(), _Invocation, calls.put_nowait, lambda: calls.put_nowait(None)
    )
    while call := await calls.get():
        channel.send(_make(call))  # if this fails, the process ends, so its caller does not wait for ever


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold prompts
    most = resource.getrlimit(resource.RLIMIT_DATA)[0]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES if most < 0 else min(most, MEMORY_BYTES),) * 2)
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux ends a worker first
    with Path(os.devnull).open("wb") as nothing:  # a library's complaint could quote a prompt
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    asyncio.run(_serve())


if __name__ == "__main__":
    main()
