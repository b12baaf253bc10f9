"""One end of a Unix socket between two of the server's processes. Neither ever waits for the other.

Messages are msgspec structs. Those sent in one turn of the event loop travel in one packet, and so cost one wake-up.
"""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from substrate.core.children import child_environment
from substrate.core.faults import log_fault
from substrate.ipc.parcels import Parcel

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_PACKET_BYTES = 2**17  # which fits the buffer that Linux gives a socket by default
_PACKET_FILES = 64
_SET_PARENT_DEATH_SIGNAL = 1


class Channel(Generic[Sent, Received]):
    def __init__(
        self, end: socket.socket, expected: Any, receive: Callable[[Received], None], on_closed: Callable[[], None]
    ) -> None:
        """`expected` is the type of what comes. `on_closed` is called once, if the other end closes or fails first."""
        self._end, self._receive, self._on_closed = end, receive, on_closed
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, list[Parcel]]] = deque()  # each message, with its parcels that are files
        self._attached: list[Parcel] = []
        self._arrived: deque[Parcel] = deque()
        # Methods as hooks would make a cycle, in which a closed channel would keep its last message's files.
        self._encoder = msgspec.msgpack.Encoder(enc_hook=partial(_encode_parcel, self._attached))
        self._decoder = msgspec.msgpack.Decoder(list[expected], dec_hook=partial(_decode_parcel, self._arrived))
        self._is_flushing = self.is_closed = False
        self.was_unheard = False  # the other end closed before it had read all that was sent
        end.setblocking(False)
        self._loop.add_reader(end.fileno(), self.poll)

    def send(self, message: Sent) -> None:
        """Anything that may be large must be in a parcel."""
        if self.is_closed:
            return
        try:
            if len(data := self._encoder.encode(message)) > _PACKET_BYTES // 2:
                raise ValueError("a message is too large")
            self._unsent.append((data, self._attached.copy()))
        finally:
            self._attached.clear()
        if not self._is_flushing:
            self._is_flushing = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        """Sends what waits, without waiting for the end of this turn."""
        while self._unsent and not self.is_closed:
            messages: list[bytes] = []
            files: list[Any] = []
            size = 0
            for data, parcels in self._unsent:
                if (size := size + len(data)) > _PACKET_BYTES - 5 or len(files) + len(parcels) > _PACKET_FILES:
                    break
                messages.append(data)
                files += (each.content for each in parcels)
            packet = b"".join([b"\xdd", len(messages).to_bytes(4), *messages])  # the head of a list
            try:
                socket.send_fds(self._end, [packet], files) if files else self._end.send(packet)
            except BlockingIOError:
                self._loop.add_writer(self._end.fileno(), self._flush_again)
                return
            except ConnectionError:  # reading finds that out too, after all that the other end has said
                self._unsent.clear()
                self.was_unheard = True
                break
            for _ in messages:
                self._unsent.popleft()
        self._is_flushing = False

    def poll(self) -> bool:
        """Takes in one packet, and says whether one had come."""
        if self.is_closed:
            return False
        try:
            packet, files, *_ = socket.recv_fds(self._end, _PACKET_BYTES, _PACKET_FILES)
        except BlockingIOError:
            return False
        except ConnectionError:
            packet, files, self.was_unheard = b"", [], True
        if not packet or (messages := self._decode(packet, files)) is None:
            self.was_unheard |= bool(self._unsent)
            self.close()
            self._on_closed()
            return False
        for message in messages:
            self._receive(message)
        return True

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._unsent.clear()
            self._loop.remove_reader(self._end.fileno())
            self._loop.remove_writer(self._end.fileno())
            self._end.close()

    def _decode(self, packet: bytes, files: list[int]) -> list[Received] | None:
        """Whoever waits for a message that cannot be read would wait for ever, so that ends the channel for both."""
        self._arrived.extend(map(Parcel, files))
        try:
            return self._decoder.decode(packet)
        except (msgspec.DecodeError, UnicodeError) as fault:
            log_fault("another process sent what is no message", fault)
            self._end.shutdown(socket.SHUT_RDWR)
            return None
        finally:
            self._arrived.clear()

    def _flush_again(self) -> None:
        self._loop.remove_writer(self._end.fileno())
        self.flush()


def _encode_parcel(attached: list[Parcel], parcel: Parcel) -> bytes | int:
    if isinstance(parcel.content, bytes):
        return parcel.content
    attached.append(parcel)
    return 0  # the next of the packet's files


def _decode_parcel(arrived: deque[Parcel], _: type, content: bytes | int) -> Parcel:
    if isinstance(content, bytes):
        return Parcel(content)
    return arrived.popleft() if arrived else Parcel(b"")  # Linux drops files that we have no room for


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def start_child(
    module: str, *arguments: str, variables: Mapping[str, str] = {}
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs a module, which calls `join_parent`. Linux ends the child with the thread that started it."""
    ours, theirs = socket_pair()
    with theirs:
        command = [sys.executable, "-P", "-m", module, *arguments]
        # In a group of its own, since Ctrl-C is for the server, which lets running requests finish.
        environment = {**child_environment(), **variables}
        return subprocess.Popen(command, env=environment, stdin=theirs.fileno(), process_group=0), ours


def join_parent() -> socket.socket:
    """The child's end of the socket."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGINT):  # systemd sends one to every process, and requests must finish
        signal.signal(number, signal.SIG_IGN)
    end = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # or this child's own children would keep the socket open
    return end
