"""The WebSocket of /v1/realtime: its handshake, its frames, and what ends it."""

import asyncio
import contextlib
import functools
import secrets
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from substrate.api.calls import METADATA_HEADER, checked_metadata
from substrate.api.connections import PATIENCE_S, Connection
from substrate.api.decoding import checked
from substrate.api.http.context import CALL, GATE, subprotocols_of
from substrate.api.http.replies import error_body
from substrate.api.openai.realtime.partials import Hearings
from substrate.api.openai.realtime.session import Session
from substrate.api.openai.realtime.speaker import MAX_EVENT_BYTES, Speaker
from substrate.api.openai.realtime.transcriber import Transcriber
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.faults import as_error
from substrate.ipc.turns import take_turn

HEARINGS = web.AppKey("hearings", Hearings)
IDLE_S = 300.0  # without audio
CHECK_EVERY_S = 1.0
_LAST_TURNS_S = 30.0  # that committed turns get when the server ends a connection
_HURRIED_MS = 5  # between frames; a microphone's are further apart
_SUBPROTOCOL = "realtime"


class _Query(msgspec.Struct):
    model: str | None = None
    intent: str = "transcription"
    budget_ms: float | None = None
    metadata: str | None = None


async def serve_speaker(http: web.Request) -> web.WebSocketResponse:
    gate, session = http.app[GATE], _session_of(http)
    if (offered := subprotocols_of(http)) and _SUBPROTOCOL not in offered:  # aiohttp would log them, and so the key
        raise RequestError(f"offer the subprotocol {_SUBPROTOCOL!r} too")
    socket = web.WebSocketResponse(
        protocols=[_SUBPROTOCOL], max_msg_size=2 * MAX_EVENT_BYTES, compress=False, autoping=False, decode_text=False
    )
    if not socket.can_prepare(http):
        raise RequestError("this route is a WebSocket; /v1/audio/transcriptions takes a file")
    transcriber, send = Transcriber(gate, http[CALL]), functools.partial(_send, http, socket)
    with gate.node.attend(http[CALL]), contextlib.ExitStack() as stack:  # so a draining server waits for its end
        stack.callback(transcriber.release)
        transcriber.check()
        await transcriber.reserve(session)
        await socket.prepare(http)
        await send("session.created", session=session.told())
        stack.callback((speaker := Speaker(session, transcriber, http.app[HEARINGS], send)).close)
        reading = asyncio.create_task(_read(http, socket, speaker))
        tasks = [
            reading,
            asyncio.create_task(_watch(speaker, transcriber)),
            asyncio.create_task(speaker.answer_turns()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if (fault := done.pop().exception()) and not isinstance(fault, ConnectionError):
                assert isinstance(fault, Exception)
                reading.cancel()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(speaker.catch_up(), _LAST_TURNS_S)
                await send("error", **error_body(error := as_error(fault)))
                await socket.close(code=_close_code(error), message=error.code.encode())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    return socket


def _session_of(http: web.Request) -> Session:
    query = checked(dict(http.query), _Query, strict=False)
    if query.intent != "transcription":
        raise RequestError("the only intent is transcription", code="unsupported_parameter", param="intent")
    checked_metadata(http.headers.get(METADATA_HEADER))  # a wrong one is refused while that can still be a status
    http[CALL].read_budget(query.budget_ms)
    metadata = checked_metadata(query.metadata)
    return Session(f"sess_{secrets.token_hex(16)}", query.model or None, budget_ms=query.budget_ms, metadata=metadata)


async def _read(http: web.Request, socket: "web.WebSocketResponse[Any]", speaker: Speaker) -> None:
    connection, taken_ms = http.protocol, 0.0
    assert isinstance(connection, Connection)
    async for frame in socket:
        arrived_ms = connection.take_frame()
        if frame.type == WSMsgType.PING:
            await socket.pong(frame.data)
        elif frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await speaker.take(frame.data, arrived_ms)
        del frame
        if now_ms() - taken_ms < _HURRIED_MS:  # frames that have come already would be read without a wait
            await take_turn()
        taken_ms = now_ms()


async def _watch(speaker: Speaker, transcriber: Transcriber) -> None:
    """Raises why the connection must end."""
    while now_ms() - speaker.heard_ms < IDLE_S * 1000:
        await asyncio.sleep(CHECK_EVERY_S)
        transcriber.check()
        await speaker.keep_reserved()
    raise RequestError(f"no audio has come for {IDLE_S:g} s", status=408, code="session_expired")


async def _send(http: web.Request, socket: "web.WebSocketResponse[Any]", type: str, /, **fields: object) -> None:
    """A caller that does not read is dropped, which cancels the route."""
    event = msgspec.json.encode({"type": type, "event_id": f"event_{secrets.token_hex(12)}", **fields})
    try:
        async with asyncio.timeout(PATIENCE_S):
            await socket.send_frame(event, WSMsgType.TEXT)
    except (TimeoutError, ConnectionError):
        if http.transport:
            http.transport.abort()


def _close_code(error: SubstrateError) -> WSCloseCode:
    if error.code == "shutting_down":
        return WSCloseCode.GOING_AWAY
    return WSCloseCode.TRY_AGAIN_LATER if error.status >= 500 else WSCloseCode.POLICY_VIOLATION
