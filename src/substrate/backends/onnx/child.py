"""A child process as the server sees it, and the thread that starts another when it dies."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import msgspec

from substrate.backends.onnx import messages
from substrate.backends.onnx.files import OnnxFile, fill_copy
from substrate.backends.onnx.memory import HEAP_SETTINGS, Allowance, Heap
from substrate.core.children import child_environment, describe_end
from substrate.core.errors import SetupError
from substrate.core.faults import log, without_frames

_BUFFER_BYTES = 2**20  # an image goes in one piece, which takes too little time to hold up the event loop
_MOST_DELAY_S = 30  # between tries at a file that no longer loads

_Greeting = tuple[messages.Signature, Heap] | str


class Child:
    def __init__(self, path: Path, threads: int, allowance: Allowance, examine: bool) -> None:
        """Returns once it has loaded the file, or has failed to."""
        self._link, theirs = socket.socketpair()
        for end in (self._link, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        arguments = [str(theirs.fileno()), str(path), str(threads), "examine" if examine else "load"]
        arguments += [str(allowance.own), str(allowance.pool.size)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "substrate.backends.onnx.host", *arguments],
                env=child_environment() | HEAP_SETTINGS,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # ONNX Runtime's errors quote their inputs
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, which lets running requests finish
            )
        with self._link.makefile("rb") as lines:
            line = lines.readline()
        self._link.setblocking(False)
        self.crashed = not line.endswith(b"\n")
        self.greeting: _Greeting = (
            f"ONNX Runtime {self.fate()}" if self.crashed else msgspec.json.decode(line, type=_Greeting)
        )
        self.allowance = allowance
        self._sending, self._receiving = asyncio.Lock(), asyncio.Lock()
        self.asked = self.answered = 0  # steps
        self.newest = -1  # the number of steps before the last one that was no sweep
        self.wasted_ms = 0.0  # on a step that was given up, since its last answer

    @property
    def heap(self) -> Heap:
        assert not isinstance(self.greeting, str)
        return self.greeting[1]

    @property
    def borrowed(self) -> int:
        return 0 if self.crashed else max(self.heap.held - self.allowance.own, 0)

    @property
    def is_being_sent_to(self) -> bool:
        return self._sending.locked()

    async def exchange(self, feeds: messages.Message) -> messages.Message:
        """Raises ConnectionError if it dies or talks nonsense. Locks keep an exchange behind one given up."""
        try:
            async with self._sending:
                await messages.send_async(self._link, feeds)
            count, feeds = len(feeds), ()  # a step that is given up is not answered until the next one comes
            async with self._receiving:
                answer = await messages.receive_async(self._link)
            if len(answer) != count:
                raise ConnectionError
        except OSError as error:
            without_frames(error)
            self.crashed = True
            self.process.kill()
            raise ConnectionError from None
        self.answered, self.wasted_ms = self.answered + 1, 0
        return answer

    def fate(self) -> str:
        """Waits for its end."""
        return describe_end(self.process.wait())


class Keeper:
    """Keeps one child alive. Linux ends a child with the thread that started it, so they all start on this one."""

    def __init__(self, file: OnnxFile, threads: int, allowance: Allowance, examine: bool) -> None:
        self._file, self._path = file, file.path
        self._threads, self._allowance = threads, allowance
        self._closed = False
        # The newest child, or why there is none; and what is done when there is a newer.
        self.state: tuple[Child | str, Future[None]] = "", _pending()
        first = self.state[1]
        threading.Thread(target=self._keep, args=(examine,), name="substrate-keeper", daemon=True).start()
        first.result()

    def close(self) -> None:
        self._closed = True
        if isinstance(child := self.state[0], Child):
            child.process.kill()

    def _keep(self, examine: bool) -> None:
        child = self._start(examine)
        if isinstance(child, str) and examine:  # it may have been the made-up inputs
            child = self._start(examine=False)
        self._announce(child)
        while isinstance(child, Child):
            fate, child.crashed, delay_s = child.fate(), True, 1
            if self._closed:
                return
            log.warning("the process for %s %s; starting another", self._path.name, fate)
            while isinstance(child := self._start(examine=False), str) and not self._closed:
                log.error("%s cannot be loaded again: %s", self._path.name, child)
                self._announce(child)
                time.sleep(delay_s := min(2 * delay_s, _MOST_DELAY_S))
            self._announce(child)
            if self._closed:
                self.close()

    def _start(self, examine: bool) -> Child | str:
        try:
            if not (whole := self._file.is_whole) and self._file.original:
                fill_copy(self._file.original, self._path)
                whole = self._file.is_whole
            if not whole:
                return "its file in the cache is damaged; add the model again"
            child = Child(self._path, self._threads, self._allowance, examine)
        except (OSError, SetupError) as error:
            return str(error)
        if isinstance(child.greeting, str):
            child.process.kill()
            child.fate()
            return child.greeting
        return child

    def _announce(self, child: Child | str) -> None:
        awaited, self.state = self.state[1], (child, _pending())
        awaited.set_result(None)


def _pending() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it for the others
    return future
