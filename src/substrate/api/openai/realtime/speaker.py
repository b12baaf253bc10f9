"""One connection's side of the protocol: it takes the caller's events, and sends those of each turn in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from substrate.api.decoding import decode_json, is_heavy
from substrate.api.http.replies import error_body
from substrate.api.openai.audio import TokenUsage
from substrate.api.openai.realtime.partials import Hearings
from substrate.api.openai.realtime.session import CODECS, Session
from substrate.api.openai.realtime.transcriber import Transcriber, Turn
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.faults import as_error
from substrate.ipc.turns import take_turn
from substrate.tasks.resources import in_background
from substrate.tasks.transcribe.turns import PER_MS, Ended, PcmDecoder, Started, TurnBuffer

MAX_EVENT_BYTES = 2**22  # a minute of PCM at 24 kHz
MAX_WAITING_TURNS = 4  # past that, audio waits in its socket
_MAX_SESSION_BYTES = 2**17
_LEAST_COMMIT_MS = 100
_PARTIAL_EVERY_MS, _LONGEST_PARTIAL_MS = 700, 30_000  # of audio
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Send(Protocol):
    def __call__(self, type: str, /, **fields: object) -> Awaitable[None]: ...


class _Envelope(msgspec.Struct):
    type: str = ""
    event_id: str | None = None


class _Append(msgspec.Struct):
    audio: bytes


class _Update(msgspec.Struct):
    session: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Committed:
    turn: Turn
    session: Session
    audio: bytes
    ended_ms: float
    previous_id: str | None


class Speaker:
    def __init__(self, session: Session, transcriber: Transcriber, hearings: Hearings, send: Send) -> None:
        self.session, self._transcriber, self._hearings, self._send = session, transcriber, hearings, send
        self.heard_ms = now_ms()  # when audio last came
        self._decoder, self._buffer = PcmDecoder(CODECS[session.format], session.rate), TurnBuffer()
        self._turn = Turn()
        self._previous_id: str | None = None
        self._waiting = deque[_Committed]()  # the first is being transcribed
        self._changed, self._settling = asyncio.Condition(), asyncio.Lock()
        self._partial: asyncio.Task[None] | None = None
        self._partial_until, self._rests_until_ms = 0, 0.0  # in the audio, and on the clock
        self._was_answered = True  # its last turn. After a failure no partial words are sent, since they are not billed

    async def take(self, data: bytes, arrived_ms: float) -> None:
        event_id = None
        try:
            if len(data) > MAX_EVENT_BYTES:
                message = f"an event may have {MAX_EVENT_BYTES // 2**20} MiB; append the audio in smaller pieces"
                raise RequestError(message, code="request_too_large")
            if await is_heavy(data):
                raise RequestError("the event has far more values or escapes than any needs", code="request_too_large")
            event = decode_json(data, _Envelope)
            event_id = event.event_id and event.event_id[:512]
            await self._obey(event.type, data, arrived_ms)
        except SubstrateError as error:
            await self._send("error", error=error_body(error)["error"] | {"event_id": event_id})

    async def answer_turns(self) -> None:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
            await self._answer(self._waiting[0])
            async with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    async def catch_up(self, to: int = 0) -> None:
        """Waits until no more than so many turns are unanswered."""
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._waiting) <= to)

    async def keep_reserved(self) -> None:
        """After a swap, or the loss of an engine or a node, it reserves again."""
        async with self._settling:
            await self._transcriber.reserve(self.session)

    def close(self) -> None:
        self._transcriber.abandon(self.session, self._next_turn())
        while self._waiting:
            self._transcriber.abandon((left := self._waiting.pop()).session, left.turn)

    async def _obey(self, kind: str, data: bytes, arrived_ms: float) -> None:
        match kind:
            case "input_audio_buffer.append":
                await self._append(decode_json(data, _Append).audio, arrived_ms)
            case "input_audio_buffer.commit":
                await self._follow(self._buffer.add(self._decoder.flush()), arrived_ms)
                if (length_ms := self._buffer.length_ms) < _LEAST_COMMIT_MS:
                    message = f"the buffer has {length_ms:.0f} ms of audio, and a turn needs {_LEAST_COMMIT_MS}"
                    raise RequestError(message, code="input_audio_buffer_commit_empty")
                await self._follow([self._buffer.end()], arrived_ms)
            case "input_audio_buffer.clear":
                self._buffer.add(self._decoder.flush())
                self._buffer.end()
                self._transcriber.abandon(self.session, self._next_turn())
                await self._send("input_audio_buffer.cleared")
            case "session.update":
                if len(data) > _MAX_SESSION_BYTES:
                    message = f"session.update may have {_MAX_SESSION_BYTES // 2**10} KiB"
                    raise RequestError(message, code="request_too_large", param="session")
                await self._update(self.session.updated(decode_json(data, _Update).session))
            case _:
                known = "session.update, and input_audio_buffer.append, .commit and .clear"
                message = f"{kind[:100]!r} is no event of a transcription; there are {known}"
                raise RequestError(message, code="invalid_event", param="type")

    async def _update(self, session: Session) -> None:
        async with self._settling:
            try:
                await self._transcriber.reserve(session)
            except SubstrateError:
                with contextlib.suppress(SubstrateError):  # `keep_reserved` tries again
                    await self._transcriber.reserve(self.session)
                raise
            before, self.session = self.session, session
        if (session.format, session.rate) != (before.format, before.rate):
            self._decoder = PcmDecoder(CODECS[session.format], session.rate)
        self._buffer.detection = session.detection
        await self._send("session.updated", session=session.told())

    async def _append(self, audio: bytes, arrived_ms: float) -> None:
        """A second at a time, so that a long piece holds no thread for long, and waits for its turns' answers."""
        if self.session.model is None:
            raise RequestError("name a model in the URL or in session.update, before any audio", param="model")
        for at in range(0, len(audio), step := self._decoder.bytes_per_s):
            await self._follow(await in_background(self._listen, audio[at : at + step]), arrived_ms)
            self.heard_ms = now_ms()
            if len(audio) >= step:
                await take_turn()
        self._consider_partial()

    def _listen(self, audio: bytes) -> list[Started | Ended]:
        return self._buffer.add(self._decoder.decode(audio))

    async def _follow(self, changes: list[Started | Ended], arrived_ms: float) -> None:
        for change in changes:
            if isinstance(change, Started):
                await self._send(
                    "input_audio_buffer.speech_started", item_id=self._turn.id, audio_start_ms=change.at_ms
                )
                continue
            turn, previous_id = self._next_turn(), self._previous_id
            self._previous_id = turn.id
            if change.was_started:
                await self._send("input_audio_buffer.speech_stopped", item_id=turn.id, audio_end_ms=change.at_ms)
            await self._send("input_audio_buffer.committed", item_id=turn.id, previous_item_id=previous_id)
            await self._send("conversation.item.added", item=_item(turn, None), previous_item_id=previous_id)
            async with self._changed:
                self._waiting.append(_Committed(turn, self.session, change.audio, arrived_ms, previous_id))
                self._changed.notify_all()
            await self.catch_up(MAX_WAITING_TURNS - 1)

    def _next_turn(self) -> Turn:
        """Returns the one that is over."""
        if self._partial:
            self._partial.cancel()
        over, self._turn, self._partial = self._turn, Turn(), None
        return over

    async def _answer(self, committed: _Committed) -> None:
        turn, session, text = committed.turn, committed.session, None
        place = {"item_id": turn.id, "content_index": 0}
        try:
            with self._transcriber.attending(session, turn, committed.ended_ms) as call:
                with self._hearings.final(session.model or ""):
                    text = await self._transcriber.final(call, session, committed.audio)
                if rest := turn.deltas.finish(text):
                    await self._send(f"{_TRANSCRIPTION}.delta", **place, delta=rest)
                usage = TokenUsage.of(call.usage)
                await self._send(f"{_TRANSCRIPTION}.completed", **place, transcript=text, usage=usage)
        except Exception as fault:
            await self._send(f"{_TRANSCRIPTION}.failed", **place, **error_body(as_error(fault)))
        self._was_answered = text is not None
        await self._send("conversation.item.done", item=_item(turn, text), previous_item_id=committed.previous_id)

    def _consider_partial(self) -> None:
        buffer, session = self._buffer, self.session
        is_due = buffer.voiced_until - self._partial_until >= _PARTIAL_EVERY_MS * PER_MS
        is_wanted = buffer.is_speaking and _PARTIAL_EVERY_MS < buffer.length_ms <= _LONGEST_PARTIAL_MS
        if is_due and is_wanted and self._was_answered and not self._waiting and now_ms() >= self._rests_until_ms:
            turn = self._turn
            if task := self._hearings.start_partial(
                session.model or "", lambda: self._hear_partial(session, turn, buffer.so_far())
            ):
                self._partial, self._partial_until = task, buffer.voiced_until

    async def _hear_partial(self, session: Session, turn: Turn, audio: bytes) -> None:
        started_ms = now_ms()
        try:
            text, usage = await self._transcriber.partial(session, audio)
        except SubstrateError:  # the turn's final will tell
            return
        finally:  # as long again is left to other speakers and other work
            self._rests_until_ms = 2 * now_ms() - started_ms
        if delta := turn.deltas.add(text):
            turn.unmetered = usage
            await self._send(f"{_TRANSCRIPTION}.delta", item_id=turn.id, content_index=0, delta=delta)


def _item(turn: Turn, transcript: str | None) -> dict[str, object]:
    names = {"id": turn.id, "object": "realtime.item", "type": "message", "role": "user", "status": "completed"}
    return {**names, "content": [{"type": "input_audio", "transcript": transcript}]}
