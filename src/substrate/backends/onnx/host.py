"""The child process. It loads one file, says what that takes, and then answers each message with one of its own."""

import contextlib
import ctypes
import os
import queue
import resource
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec

from substrate.backends.onnx import messages
from substrate.backends.onnx.memory import IDLE_S, Heap
from substrate.core.heap import trim_heap

_NICENESS = 5  # that of the compiled programs' threads
_SET_PARENT_DEATH_SIGNAL = 1


def main(descriptor: str, path: str, threads: str, examine: str, own_bytes: str, pool_bytes: str) -> None:
    _become_expendable()
    from onnxruntime import RunOptions  # after that, so that all of its threads are as nice

    from substrate.backends.onnx.session import Session, reason_of

    link = socket.socket(fileno=int(descriptor))
    waiting: queue.SimpleQueue[tuple[messages.Message, RunOptions]] = queue.SimpleQueue()

    def listen() -> None:
        """The server sends a step before the last one is answered only if it has given that one up."""
        options = RunOptions()
        try:
            while feeds := messages.receive(link):
                options.terminate = True
                waiting.put((feeds, options := RunOptions()))
                del feeds  # or they would stay until the next step
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        session, heap = Session(path, int(threads)), Heap.after_loading(os.getpid())
        heap.limit(int(own_bytes) + int(pool_bytes))
        signature = session.signature(examine == "examine")
    except Exception as error:
        link.sendall(msgspec.json.encode(reason_of(error)) + b"\n")
        return
    trim_heap()
    link.sendall(msgspec.json.encode((signature, heap)) + b"\n")
    while True:
        try:
            step = waiting.get(timeout=IDLE_S)
        except queue.Empty:
            trim_heap()
            step = waiting.get()
        answer = session.answer(*step)
        del step
        heap.give_back_if_large(int(own_bytes))  # before the answer, since another model's step may follow it at once
        messages.send(link, answer)
        del answer
        heap.give_back_if_large(int(own_bytes))


def _become_expendable() -> None:
    os.nice(_NICENESS)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # a paused process would not see its link close
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and running requests must finish
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold callers' data
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    main(*sys.argv[1:])
