"""Many calls at once between two nodes. Each is one message and any number of replies, and can be held or cancelled."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Self

from substrate.core.errors import Failure, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, without_frames

Frame = list[Any]  # a call's number comes first
Send = Callable[[Frame], None]

_ASK, _HOLD, _GO_ON, _CANCEL = range(4)


class LostError(UnavailableError):
    """The other node has died, frozen or been cut off."""

    code = "node_lost"


class Replies:
    """One call, at the caller. Leaving it cancels what has not ended."""

    def __init__(self, number: int, send: Send, calls: dict[int, "Replies"]) -> None:
        self._number, self._send, self._calls = number, send, calls
        self.queue: asyncio.Queue[tuple[bool, Any]] = asyncio.Queue()
        self.ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._calls.pop(self._number, None):
            self._send([self._number, _CANCEL, None])

    async def next(self) -> Any:
        self.ended, reply = await self.queue.get()
        if isinstance(reply, LostError):
            raise LostError(reply.message)  # a copy, since this frame holds the original
        if isinstance(reply, Failure):
            raise reply.as_error()
        return reply

    def hold(self, held: bool) -> None:
        self._send([self._number, _HOLD if held else _GO_ON, None])


class Caller:
    def __init__(self, send: Send, note_load: Callable[[int], None]) -> None:
        self.calls: dict[int, Replies] = {}
        self._send, self._note_load, self._numbers = send, note_load, itertools.count()

    def ask(self, message: object) -> Replies:
        self._send([number := next(self._numbers), _ASK, message])
        self.calls[number] = replies = Replies(number, self._send, self.calls)
        return replies

    def receive(self, frame: Frame) -> None:
        number, load, is_last, reply = frame
        self._note_load(load)
        if replies := (self.calls.pop if is_last else self.calls.get)(number, None):
            replies.queue.put_nowait((is_last, reply))

    def close(self, name: str) -> None:
        while self.calls:
            self.calls.popitem()[1].queue.put_nowait((True, LostError(f"the node {name} was lost")))


class Reply:
    """One call, at the callee."""

    def __init__(self, say: Callable[[object], None]) -> None:
        self.say, self.may_go_on = say, asyncio.Event()
        self.may_go_on.set()


Attendant = Callable[[Any, Reply], Awaitable[object]]  # what it returns is the last reply


class Callee:
    """Every reply tells how loaded this node is, which is fresher than any heartbeat."""

    def __init__(self, send: Send, attend: Attendant, load: Callable[[], int]) -> None:
        self._send, self._attend, self._load = send, attend, load
        self._calls: dict[int, tuple[asyncio.Task[None], Reply]] = {}

    def receive(self, frame: Frame) -> None:
        number, verb, message = frame
        if verb == _ASK:
            reply = Reply(lambda said: self._send([number, self._load(), False, said]))
            self._calls[number] = asyncio.create_task(self._answer(number, message, reply)), reply
        elif verb == _CANCEL and number in self._calls:
            self._calls.pop(number)[0].cancel()
        elif call := self._calls.get(number):
            (call[1].may_go_on.clear if verb == _HOLD else call[1].may_go_on.set)()

    def close(self) -> None:
        while self._calls:
            self._calls.popitem()[1][0].cancel()

    async def _answer(self, number: int, message: object, reply: Reply) -> None:
        try:
            last = await self._attend(message, reply)
            self._send([number, self._load(), True, last])
        except Exception as fault:
            error = fault if isinstance(fault, SubstrateError) else error_for_fault("another node's call failed", fault)
            self._send([number, self._load(), True, Failure.of(error)])
            without_frames(fault)
        finally:
            self._calls.pop(number, None)
