"""The requests that one speaker's connection makes: its reservation, a final for each turn, and partial hearings."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from substrate.api.calls import METADATA_HEADER, attach, inherited_headers
from substrate.api.openai.realtime.partials import LocalAgreement
from substrate.api.openai.realtime.session import Session
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.requests import Usage
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.frontend.access import INFERENCE
from substrate.frontend.call import Call
from substrate.frontend.gate import Gate
from substrate.tasks.transcribe.spectrogram import SAMPLE_RATE
from substrate.tasks.transcribe.turns import as_wav

# Time is reserved for a turn of this length, that often. Whisper takes a whole window however short a turn is.
TYPICAL_TURN_S = 5
_TYPICAL_TURN = as_wav(bytes(2 * SAMPLE_RATE * TYPICAL_TURN_S))


@dataclass(slots=True)
class Turn:
    id: str = field(default_factory=lambda: f"item_{secrets.token_hex(16)}")  # its trace's too
    deltas: LocalAgreement = field(default_factory=LocalAgreement)
    unmetered: Usage | None = None  # of the last partial hearing that gave words


class Transcriber:
    def __init__(self, gate: Gate, handshake: Call[Any]) -> None:
        self._gate, self._peer, self._key = gate, handshake.peer, handshake.key
        self._headers = inherited_headers(handshake, "traceparent")
        self._held = contextlib.ExitStack()
        self._reservation: Call[Any] | None = None
        self._terms: tuple[TranscribeRequest, Budget] | None = None

    def check(self) -> None:
        """Raises if the connection must end. It may outlive its key, or the key's terms."""
        self._gate.node.check_open()
        self._call()

    async def reserve(self, session: Session) -> None:
        """Unless what it has is still right."""
        call = self._call()
        budget = call.read_budget(session.budget_ms)
        if session.model is None:
            return
        self._gate.models_for(call).of_kind(session.model, "transcribe")
        terms = self._request(session, _TYPICAL_TURN), budget
        is_held = bool(self._reservation and self._gate.dispatcher.is_reserved(self._reservation))
        if is_held and terms == self._terms:
            return
        try:
            await self._replace_reservation(call, terms)
        except SubstrateError as error:
            if error.code != "budget_unmeetable" or not self._terms:
                raise
            if is_held and (session.model, budget) == (self._terms[0].model, self._terms[1]):
                self._terms = terms  # another language or prompt, which has been checked by now
                return
            self.release()  # the two need not fit together
            await self._replace_reservation(self._call(), terms)

    async def _replace_reservation(self, call: Call[Any], terms: tuple[TranscribeRequest, Budget]) -> None:
        with contextlib.ExitStack() as held:
            held.enter_context(self._gate.attend_unrecorded(call))
            await self._gate.dispatcher.reserve(call, *terms, 1000 * TYPICAL_TURN_S)
            self.release()
            self._held, self._reservation, self._terms = held.pop_all(), call, terms

    def release(self) -> None:
        self._held.close()
        self._reservation = None

    @contextlib.contextmanager
    def attending(self, session: Session, turn: Turn, ended_ms: float | None = None) -> Iterator[Call[Heard]]:
        """Encloses a turn's one call that is traced and metered."""
        call = self._call({"x-request-id": turn.id}, ended_ms)
        with self._gate.attend(call, "transcribe"):
            call.model, call.partial_usage, turn.unmetered = session.model, turn.unmetered, None
            attach(call, self._headers.get(METADATA_HEADER))
            call.metadata |= session.metadata
            yield call

    async def final(self, call: Call[Heard], session: Session, audio: bytes) -> str:
        call.hold_bytes(len(audio))
        return await self._hear(call, session, audio, call.read_budget(session.budget_ms))

    async def partial(self, session: Session, audio: bytes) -> tuple[str, Usage]:
        call = self._call()
        self._gate.accounts.allowances[call.key.id].check_room(now_ms(), call.key)
        with self._gate.attend_unrecorded(call):
            return await self._hear(call, session, audio, Budget()), call.usage

    def abandon(self, session: Session, turn: Turn) -> None:
        """A turn that got words and will get no final is a cancelled stream, or never committing would be free."""
        if turn.unmetered:
            with contextlib.suppress(SubstrateError), self.attending(session, turn) as call:
                call.rate_wait_s = 0  # it has had its words
                call.open(self._gate.dispatcher.cards, self._request(session, b""), Budget(streamed=True))

    async def _hear(self, call: Call[Heard], session: Session, audio: bytes, budget: Budget) -> str:
        call.reserved_at = self._reservation.reserved_at if self._reservation else None
        answer = await self._gate.infer(call, self._request(session, audio), budget)
        return "".join([piece.text async for pieces in answer for piece in pieces])

    def _request(self, session: Session, audio: bytes) -> TranscribeRequest:
        if session.model is None:
            raise RequestError("name a model in the URL, or in session.update", param="model")
        (call := Call[Any]()).key = self._key
        return session.request_for(audio, self._gate.models_for(call).defaults(session.model, "transcribe"))

    def _call(self, headers: Mapping[str, str] = {}, arrived_ms: float | None = None) -> Call[Any]:
        self._gate.admit(call := Call[Any]({**self._headers, **headers}, self._peer, arrived_ms), INFERENCE, "realtime")
        self._key = call.key
        return call
