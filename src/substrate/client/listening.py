"""One call of `listen`: it sends audio over a WebSocket, follows each turn, and times it. Both clients share it."""

import asyncio
import base64
import contextlib
import itertools
import json
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from substrate.client import wire
from substrate.client.attempt import Attempt
from substrate.client.service import Service
from substrate.core.errors import SubstrateError, UnavailableError

T = TypeVar("T", covariant=True)

_APPEND_BYTES = 2**16
_PING_EVERY_S = 0.5
_LAST_READ_S = 1.0
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


@dataclass(frozen=True, slots=True)
class Transcript(Generic[T]):
    """All of a turn's words so far; or, with an `error`, the fallback's value in their place."""

    turn: int  # from 0
    text: T
    is_final: bool
    error: SubstrateError | None = None


@dataclass(frozen=True, slots=True)
class Unanswered:
    """A turn whose client must now give it up, since fallbacks run where the caller does."""

    turn: int
    attempt: Attempt[Any, Any]
    error: SubstrateError


@dataclass(slots=True)
class _Turn:
    number: int
    id: str | None = None  # the server's, which its trace has too
    text: str = ""
    attempt: Attempt[Any, Any] | None = None  # from its end on
    timer: asyncio.TimerHandle | None = None
    is_settled: bool = False


class ChunkReader:
    """Reads an iterator that may block, as a microphone's does. An executor's thread would delay the exit."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._wanted = chunks, queue.SimpleQueue[Future[bytes | None] | None]()
        self._thread = threading.Thread(target=self._run, name="substrate-audio", daemon=True)
        self._thread.start()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self._wanted.put(future := Future[bytes | None]())
        if (chunk := await asyncio.wrap_future(future)) is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        """Waits for a read that has begun, so that the caller can give the same generator to its next call."""
        self._wanted.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs in any thread
            self._thread.join(_LAST_READ_S)

    def _run(self) -> None:
        while (future := self._wanted.get()) is not None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(next(self._chunks, None))
                except Exception as error:
                    future.set_exception(error)


class Listener:
    """`new_attempt` is called for the connection, and then at the end of each turn."""

    def __init__(self, service: Service, new_attempt: Callable[[], Attempt[Any, Any]], detects_turns: bool) -> None:
        self._service, self._new_attempt, self._detects_turns = service, new_attempt, detects_turns
        self._connection = new_attempt()
        self._patience_s = wire.patience_for(self._connection.budget.budget_ms)
        self._numbers = itertools.count()
        self._turns: list[_Turn] = []  # until the server's last word on each, which may come after its fallback
        self._spoken: _Turn | None = None  # the one that the server has not yet closed
        self._news = asyncio.Queue[Transcript[str] | Unanswered | None]()
        self._caught_up, self._has_heard, self._audio_has_ended = asyncio.Event(), False, False

    async def news(self, audio: AsyncIterable[bytes]) -> AsyncGenerator[Transcript[str] | Unanswered]:
        """The work goes on in a task, so audio is sent and turns are timed while the caller is busy."""
        running = asyncio.create_task(self._run(audio))
        running.add_done_callback(lambda _: self._news.put_nowait(None))
        try:
            while (news := await self._news.get()) is not None:
                yield news
        finally:
            running.cancel()
            for turn in self._turns:
                self._settle(turn, None)
            await asyncio.wait([running])
            fault = None if running.cancelled() else running.exception()
        if fault:
            raise fault

    async def _run(self, audio: AsyncIterable[bytes]) -> None:
        try:
            socket = await self._service.connect(self._connection, self._patience_s)
        except SubstrateError as error:
            self._news.put_nowait(Unanswered(0, self._connection, error))
            return
        watching = [asyncio.create_task(each) for each in (self._receive(socket), self._ping(socket))]
        tasks = [*watching, sending := asyncio.create_task(self._send(socket, audio))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()  # what the caller's audio raises is no failure of the service's
            done, _ = await asyncio.wait(watching, return_when=asyncio.FIRST_COMPLETED)
            self._lose(done.pop().result())
        finally:
            for task in tasks:
                task.cancel()
            socket.transport.abort()  # a closing handshake would wait for a server that hangs
            await asyncio.wait(tasks)

    async def _send(self, socket: ClientConnection, audio: AsyncIterable[bytes]) -> None:
        async def send(type: str, **fields: object) -> bool:
            with contextlib.suppress(ConnectionClosed):  # `_receive` tells why
                await socket.send(json.dumps({"type": type, **fields}))
                return True
            return False

        has_audio = False
        async for chunk in audio:
            for at in range(0, len(chunk), _APPEND_BYTES):
                piece, has_audio = base64.b64encode(chunk[at : at + _APPEND_BYTES]).decode(), True
                if not await send("input_audio_buffer.append", audio=piece):
                    return
                await asyncio.sleep(0)  # a send seldom waits, and the timers must run
        if self._detects_turns:  # the answer to this comes after all that the server has to say of that audio
            await send("session.update", session={"type": "transcription"})
            await self._caught_up.wait()
        if self._spoken or (has_audio and not self._detects_turns):
            self._end(self._spoken or self._begin())
            await send("input_audio_buffer.commit")
        self._audio_has_ended = True
        self._finish_if_settled()

    async def _receive(self, socket: ClientConnection) -> SubstrateError:
        try:
            while True:
                message, self._has_heard = await socket.recv(), True
                with wire.expecting_substrate():
                    self._follow(json.loads(message))
        except ConnectionClosed:
            return self._broken("broke off")
        except SubstrateError as error:
            return error

    async def _ping(self, socket: ClientConnection) -> SubstrateError:
        """A server that hangs ends no turn, so no turn's timer would notice it. A pong may wait behind much audio."""
        while True:
            await asyncio.sleep(_PING_EVERY_S)
            self._has_heard = False
            try:
                async with asyncio.timeout(self._patience_s):
                    await (await socket.ping())
            except ConnectionClosed:  # `_receive` tells why
                pass
            except TimeoutError:
                if not self._has_heard:
                    return self._broken(f"has been silent for {self._patience_s:g} s")

    def _follow(self, event: dict[str, Any]) -> None:
        kind = event["type"]
        if kind == "session.updated":
            self._caught_up.set()
        elif kind == "input_audio_buffer.speech_started":
            self._turn(event["item_id"])
        elif kind == "input_audio_buffer.committed":
            self._end(self._turn(event["item_id"]))
            self._spoken = None
        elif kind == f"{_TRANSCRIPTION}.delta":
            (turn := self._turn(event["item_id"])).text += event["delta"]
            if not turn.attempt:
                self._news.put_nowait(Transcript(turn.number, turn.text.strip(), False))
        elif kind == f"{_TRANSCRIPTION}.completed":
            turn = self._turn(event["item_id"])
            self._settle(turn, Transcript(turn.number, event["transcript"].strip(), True))
            self._turns.remove(turn)
        elif kind == f"{_TRANSCRIPTION}.failed":
            self._give_up(turn := self._turn(event["item_id"]), wire.error_in_stream(event["error"]))
            self._turns.remove(turn)
        elif kind == "error":
            if event["error"].get("code") != "input_audio_buffer_commit_empty":
                raise wire.error_in_stream(event["error"])
            if turn_too_short := self._spoken:
                self._settle(turn_too_short, Transcript(turn_too_short.number, "", True))

    def _turn(self, id: str) -> _Turn:
        turn = next((each for each in self._turns if each.id == id), None) or self._spoken or self._begin()
        turn.id = id
        return turn

    def _begin(self) -> _Turn:
        self._turns.append(turn := _Turn(next(self._numbers)))
        self._spoken = turn
        return turn

    def _end(self, turn: _Turn) -> Attempt[Any, Any]:
        if not turn.attempt:
            turn.attempt = attempt = self._new_attempt()
            attempt.url = self._connection.url
            if (left_s := attempt.left_s) is not None:
                turn.timer = asyncio.get_running_loop().call_later(left_s, self._give_up, turn, attempt.late())
        return turn.attempt

    def _give_up(self, turn: _Turn, error: SubstrateError) -> None:
        attempt = self._end(turn)
        attempt.id = turn.id or attempt.id
        self._settle(turn, Unanswered(turn.number, attempt, error))

    def _settle(self, turn: _Turn, news: Transcript[str] | Unanswered | None) -> None:
        if turn.timer:
            turn.timer.cancel()
        if not turn.is_settled:
            turn.is_settled = True
            self._news.put_nowait(news)
            self._finish_if_settled()

    def _finish_if_settled(self) -> None:
        if self._audio_has_ended and all(turn.is_settled for turn in self._turns):
            self._news.put_nowait(None)

    def _lose(self, error: SubstrateError) -> None:
        """Between turns too, the caller must learn that nobody is listening."""
        if isinstance(error, UnavailableError):
            self._service.demote(self._connection)
        for turn in [each for each in self._turns if not each.is_settled] or [self._begin()]:
            self._give_up(turn, error)

    def _broken(self, how: str) -> SubstrateError:
        return UnavailableError(f"the connection to {self._connection.url} {how}", code="unreachable")
