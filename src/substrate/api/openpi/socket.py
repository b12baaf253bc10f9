"""/v1/openpi/{model}. A connection is one robot, and each of its observations is a request like any other."""

import asyncio
import contextlib
import secrets
from typing import Any

import numpy as np
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from substrate.api.calls import METADATA_HEADER, attach, inherited_headers
from substrate.api.connections import Connection
from substrate.api.decoding import LIGHT_BYTES, LIGHT_VALUES
from substrate.api.http.context import CALL, GATE, models_for
from substrate.api.openpi import messages
from substrate.api.openpi.keys import Keys, read_frame
from substrate.core.errors import RequestError
from substrate.core.faults import as_error
from substrate.core.requests import MAX_BODY_BYTES
from substrate.frontend.access import INFERENCE
from substrate.frontend.call import Call
from substrate.tasks.resources import in_worker

_MAX_UNANSWERED = 256  # past that, the robot's frames wait in its socket
_HEARTBEAT_S = 60  # a robot that is silent for so long is pinged, and dropped if it does not answer in half of that


class _Robot:
    def __init__(self, http: web.Request) -> None:
        self._gate, self._model, query = http.app[GATE], http.match_info["model"], dict(http.query)
        if twice := [name for name in query if len(http.query.getall(name)) > 1]:
            raise RequestError(f"the URL has {twice[0][:200]!r} twice; a state's keys go in one, between commas")
        policy = models_for(http).of_kind(self._model, "act")
        assert policy.interface
        self._budget_ms = _budget_ms(query.pop("budget_ms", None))
        http[CALL].read_budget(self._budget_ms)  # a wrong one is refused while that can still be a status
        needs_task = policy.interface.get("needs_task", True)
        self._keys = Keys.of(query, policy.interface["cameras"], policy.renames or {}, needs_task)
        self._name = f"openpi {secrets.token_hex(8)}"
        self._headers = inherited_headers(http[CALL])
        self._peer = http[CALL].peer
        self.shut_out = False
        self.metadata = {"model": self._model, "version": policy.version} | dict(policy.interface)

    async def answer(self, frame: WSMessage, arrived_ms: float) -> bytes | str:
        """An error is text, and leaves the connection open, since the stock client never makes another.

        The key is checked again each time, since a connection may outlive it or its terms.
        """
        try:
            self._gate.admit(call := Call[Any](self._headers, self._peer, arrived_ms), INFERENCE, "openpi")
            with self._gate.attend(call, "act"):
                attach(call, self._headers.get(METADATA_HEADER))
                call.model = self._model
                if frame.type != WSMsgType.BINARY:
                    raise RequestError("an observation must be a binary frame of msgpack")
                call.hold_bytes(len(frame.data))
                arguments = self._keys, self._model, frame.data, self._name
                request = None
                if len(frame.data) <= 2 * LIGHT_BYTES:  # its arrays are only copied
                    with contextlib.suppress(messages.TooManyValuesError):
                        request = read_frame(*arguments, LIGHT_VALUES // 2)
                request = request or await in_worker(read_frame, *arguments, messages.MAX_VALUES)
                actions = await self._gate.result(call, request, call.read_budget(self._budget_ms))
            return messages.encode({"actions": np.array(actions, np.float32)})
        except Exception as fault:
            error = as_error(fault)
            self.shut_out |= error.status == 401
            return f"{error.code}: {error.message}"


async def serve_robot(http: web.Request) -> web.WebSocketResponse:
    robot, connection = _Robot(http), http.protocol
    assert isinstance(connection, Connection)
    socket = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, compress=False, heartbeat=_HEARTBEAT_S, autoping=False)
    if not socket.can_prepare(http):
        raise RequestError("this route is a WebSocket; /v1/act takes a plain request")
    await socket.prepare(http)
    await socket.send_bytes(messages.encode(robot.metadata))
    replies: asyncio.Queue[asyncio.Task[bytes | str]] = asyncio.Queue(_MAX_UNANSWERED)
    tasks: set[asyncio.Task[object]] = {asyncio.create_task(_send_in_order(robot, socket, replies))}
    arrived_ms = 0.0
    try:
        async for frame in socket:
            # Pings come here too, or the next frame would count from one. Frames of one packet have one stamp, and the
            # last of them must still be the newest.
            arrived_ms = max(connection.take_frame(), arrived_ms + 1e-3)
            if frame.type == WSMsgType.PING:
                await socket.pong(frame.data)
            elif frame.type in (WSMsgType.BINARY, WSMsgType.TEXT):
                tasks.add(reply := asyncio.create_task(robot.answer(frame, arrived_ms)))
                reply.add_done_callback(tasks.discard)
                await replies.put(reply)
            del frame  # or an idle connection would keep its last images
    finally:
        for task in tasks:
            task.cancel()
    return socket


async def _send_in_order(
    robot: _Robot, socket: web.WebSocketResponse, replies: asyncio.Queue[asyncio.Task[bytes | str]]
) -> None:
    with contextlib.suppress(ConnectionError):
        while reply := await (await replies.get()):
            await (socket.send_str(reply) if isinstance(reply, str) else socket.send_bytes(reply))
            if robot.shut_out and replies.empty():
                await socket.close(code=WSCloseCode.POLICY_VIOLATION)


def _budget_ms(given: str | None) -> float | None:
    try:
        return None if given is None else float(given)
    except ValueError:
        raise RequestError("budget_ms must be a plain number of milliseconds, like 500", param="budget_ms") from None
