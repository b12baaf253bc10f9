"""The limits on connections, heads and bodies."""

import asyncio
import contextlib
import socket
import struct
from unittest import mock

import grpc
import httpx
import pytest
from aiohttp import web

from substrate.api import arrival, connections
from substrate.api.http import events
from substrate.frontend import gate
from substrate.tasks import resources
from tests.support.admin import bearer, complete, new_key, ok, refusal
from tests.support.rpc import KEYED, OURS
from tests.support.servers import KEY, eventually, serving_here
from tests.support.stalls import check_that_time_counts_from_arrival

HEAD = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"


@contextlib.asynccontextmanager
async def opened(inside, sent=""):
    reader, writer = await asyncio.open_connection("127.0.0.1", inside.http.base_url.port)
    with contextlib.closing(writer):
        writer.write(sent.encode())
        async with asyncio.timeout(60):
            yield reader, writer


async def rest_of(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_S", 0.3)
    monkeypatch.setattr(connections, "IDLE_S", 0.3)


@pytest.mark.parametrize("sent", ["", "POST /v1/comp", HEAD, "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"])
async def test_a_silent_connection_is_closed(impatient, sent):
    async with serving_here() as inside, opened(inside, sent) as (reader, _):
        assert (await rest_of(reader)).startswith(b"HTTP/1.1 200") == ("healthz" in sent)


@pytest.mark.parametrize(
    ("start", "reply"), [(HEAD + "X-Slow: ", b""), (HEAD + "Content-Length: 99999\r\n\r\n", b"408")]
)
async def test_a_trickle_does_not_keep_a_request_open(impatient, start, reply):
    async with serving_here() as inside, opened(inside, start) as (reader, writer):
        reading = asyncio.ensure_future(reader.readline())
        while not (await asyncio.wait([reading], timeout=0.05))[0]:
            writer.write(b"x")
        assert (b"" if reading.exception() else reading.result())[9:12] == reply


async def test_a_slow_answer_is_no_slow_sender(impatient, tiny):
    async with serving_here(tiny=tiny) as inside:
        inside.device.gate.clear()
        asyncio.get_running_loop().call_later(1.5, inside.device.gate.set)
        ok(await complete(inside.http, "tiny"))


def test_a_request_that_waited_for_a_frozen_server_is_traced_from_its_arrival(server):
    check_that_time_counts_from_arrival(server, "tiny")


@pytest.mark.parametrize(
    ("waited_ms", "came_ms", "expected_ms"),
    [(400, 600, 600), (700, 500, 300), (500, 1020, 520), (0, 400, 400)],
    ids=["with the handshake's end", "after two stalls", "after the handshake", "without TLS"],
)
async def test_a_stall_in_the_handshake_counts_once(monkeypatch, waited_ms, came_ms, expected_ms):
    monkeypatch.setattr(connections, "now_ms", lambda: 1000)
    connection = connections.Connection(web.Server(None), connections._OpenConnections())
    connection.stamps.waited_ms, connection.stamps.arrived_ms = waited_ms, came_ms
    connection.connection_made(mock.Mock(get_extra_info=lambda *_: None))
    connection.data_received(f"{HEAD}\r\n".encode())
    assert connection.begin(connection._messages.popleft()[1]) == expected_ms
    connection.connection_lost(None)


async def test_a_call_that_follows_a_stall_of_the_loop_counts_from_the_stall(monkeypatch):
    clock, lag = [1000.0], arrival.LoopLag()
    monkeypatch.setattr(arrival, "now_ms", lambda: clock[0])
    assert lag.arrival_ms() == 1000
    clock[0] = 6000
    assert lag.arrival_ms() == 1010  # when its timer was due
    await eventually(lambda: lag.arrival_ms() == 6000)


async def test_connections_without_a_key_make_room_for_those_with_one(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    async with serving_here() as inside, contextlib.AsyncExitStack() as stack:
        strangers = [await stack.enter_async_context(opened(inside)) for _ in range(6)]
        ok(await inside.http.get("/v1/models"))
        await eventually(lambda: sum(bool(x.at_eof() or x.exception()) for x, _ in strangers[:3]) == 3)
        assert not any(reader.at_eof() for reader, _ in strangers[3:])


async def test_one_tenant_cannot_hold_every_open_request(monkeypatch, tiny):
    monkeypatch.setattr(gate, "MAX_OPEN", 3)
    async with serving_here(tiny=tiny) as inside:
        greedy = bearer(await new_key(inside.http, "greedy"))
        inside.device.gate.clear()
        running = [asyncio.ensure_future(complete(inside.http, "tiny", greedy)) for _ in range(3)]
        await eventually(lambda: inside.job_count == 3)
        assert refusal(await complete(inside.http, "tiny", greedy))[:2] == (503, "overloaded")
        running.append(asyncio.ensure_future(complete(inside.http, "tiny")))
        await eventually(lambda: inside.job_count == 4)
        inside.device.gate.set()
        assert all(response.is_success for response in await asyncio.gather(*running))


@pytest.mark.parametrize("headers", [{"X-Long": "x" * 9000}, {f"X-{n}": "x" for n in range(130)}])
def test_a_head_past_its_limits_is_refused(http, headers):
    assert http.get("/v1/models", headers=headers).status_code == 400
    ok(http.get("/v1/models", headers={"X-Long": "x" * 8000} | {f"X-{n}": "x" for n in range(100)}))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/act", "/v1/admin/keys", "/v1/traces/fallbacks"])
@pytest.mark.parametrize(("depth", "words"), [(5000, "nested too deeply"), (5_000_000, "over 500,000 values")])
def test_deep_json_is_refused(http, path, depth, words):
    assert words in refusal(http.post(path, content='{"x": ' + "[" * depth + "]" * depth + "}"))[2]


@pytest.mark.full
async def test_a_caller_that_is_gone_before_its_socket_opens_is_no_fault(every_kind, caplog):
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    head = HEAD.replace("POST /v1/completions", "GET /v1/openpi/arm") + f"{upgrade}Sec-WebSocket-Key: {'A' * 22}==\r\n"
    async with serving_here(arm=every_kind["arm"]) as inside:
        for linger in (struct.pack("ii", 0, 0), struct.pack("ii", 1, 0)):  # it says goodbye, or it resets
            with socket.create_connection(("127.0.0.1", inside.http.base_url.port)) as caller:
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                caller.sendall(f"{head}\r\n".encode())
            ok(await inside.http.get("/v1/models"))
    assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


async def test_a_caller_that_is_found_gone_at_a_write_is_no_fault_and_no_error_in_its_trace(tiny, monkeypatch, caplog):
    monkeypatch.setattr(events, "has_hung_up", lambda http: http.transport.abort() or True)
    async with serving_here(tiny=tiny) as inside:
        with pytest.raises(httpx.TransportError):
            await complete(inside.http, "tiny", {"x-request-id": "gone"}, stream=True, max_tokens=900, ignore_eos=True)
        trace = await inside.trace("gone")
    assert (trace["outcome"], trace["error"]) == ("cancelled", None)
    assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_a_large_request_counts_against_its_tenants_memory_until_it_ends(monkeypatch, tiny, protocol):
    monkeypatch.setattr(resources, "MAX_HELD_BYTES", 3 * 2**20)
    async with serving_here(tiny=tiny) as inside, grpc.aio.insecure_channel(inside.grpc_address) as channel:

        async def code_of_large():
            if protocol == "http":
                return (await complete(inside.http, "tiny", user="a" * 2**21)).json().get("error", {}).get("code")
            message = b"\x0a\x04tiny\x2a\x01a\x30\x01" + b"\xfa\x7f\x80\x80\x80\x01" + bytes(2**21)  # an unknown field
            call = channel.unary_unary(f"/{OURS}/Generate")(message, metadata=KEYED)
            return (await call.trailing_metadata()).get("substrate-code")

        inside.device.gate.clear()
        waiting = asyncio.ensure_future(code_of_large())
        await eventually(lambda: inside.job_count == 1)
        assert await asyncio.wait_for(code_of_large(), 60) == "overloaded"
        inside.device.gate.set()
        assert [await waiting, await code_of_large()] == [None, None]
