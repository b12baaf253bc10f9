"""A marker goes through every route and protocol, in good requests and bad, and must be found nowhere afterwards."""

import asyncio
import contextlib
import json
import os
import socket
from pathlib import Path

import aiohttp
import grpc
import httpx
import msgpack
import pytest

from substrate.api.app import _TABLE
from substrate.frontend.access import INFERENCE
from tests.support import kinds
from tests.support.admin import bearer, new_key
from tests.support.rpc import OURS, connected, keyed
from tests.support.servers import named, serving, serving_here

MARKER = "Zq7mark"
SPELLINGS = [MARKER.encode(), MARKER.lower().encode(), MARKER.encode().hex().encode(), MARKER.encode("utf-16-le")]


def spoiled(body):
    """With the marker in place of each value in turn, as a field of its own, and in a text that is far too long."""
    for name in body:
        yield from (body | {name: each} for each in (MARKER, [MARKER], {MARKER: MARKER}))
    yield json.loads(json.dumps(body).replace(f'"{MARKER}"', f'"{MARKER * 900}"'))
    yield from (body | {MARKER: MARKER}, body | {"budget_ms": 0.001})


def every_post():
    talk = {"model": "chat", "system": MARKER, "messages": [{"role": "user", "content": MARKER}]}
    bodies = {
        "/v1/messages": talk | {"max_tokens": 4, "stop_sequences": [MARKER]},
        "/v1/messages/count_tokens": talk,
        "/v2/rerank": {"model": "rerank", "query": MARKER, "documents": [MARKER, "more"]},
        "/tokenize": {"model": "chat", "prompt": MARKER},
        "/detokenize": {"model": "chat", "tokens": [5, 6]},
    }
    return kinds.over_http(MARKER) | {path: (path, {"json": body}) for path, body in bodies.items()}


def send_over_http(http):
    http.get("/tokenizer_info", params={"model": MARKER, MARKER: MARKER})
    for name, (path, options) in every_post().items():
        assert http.post(path, **options).is_success == (name not in ("detect", "segment"))
        for body in spoiled(options["json"]) if "json" in options else ():
            assert http.post(path, json=body).status_code != 500
        for field in ("model", "language", "temperature", "response_format") if "files" in options else ():
            assert http.post(path, **options | {"data": options["data"] | {field: MARKER}}).is_client_error
        assert http.post(path, data={"model": "speech"}, files={"file": (MARKER, MARKER * 99)}).is_client_error
        assert http.post(path, content=f'{{"{MARKER}').is_client_error
        for header in ("Authorization", "Substrate-Budget-Ms", "Content-Encoding", "traceparent", "X-Forwarded-For"):
            http.post(f"{path}?{MARKER}", headers={header: MARKER}, **options)
    for path in ("", "v1/models/", "v2/models/", "v1/traces/", "v1/admin/keys/", "v1/openpi/"):
        for headers in ({}, bearer(MARKER)):
            assert not any(http.request(x, f"/{path}{MARKER}", headers=headers).is_success for x in ("GET", "DELETE"))


def send_over_grpc(server, headers):
    with connected(server) as channel:
        assert set(channel.methods(OURS)) - set(kinds.over_grpc("")) == {"ListModels"}
        for name, (service, fields) in kinds.over_grpc(MARKER).items():
            wrong = [{field: MARKER * 900} for field, value in fields.items() if isinstance(value, str)]
            wrong += [{field: MARKER.encode()} for field, value in fields.items() if isinstance(value, bytes)]
            for changes in [{}, *wrong]:
                with contextlib.suppress(*[grpc.RpcError] * bool(changes or name in ("Detect", "Segment"))):
                    channel.call(service, name, metadata=keyed(headers), **fields | changes)
            for path, key in ((f"/{service}/{name}", headers), (f"/{MARKER}/{MARKER}", bearer(MARKER))):
                with pytest.raises(grpc.RpcError):
                    channel.raw.unary_unary(path)(MARKER.encode() * 9, metadata=keyed(key))


async def send_over_a_websocket(server, headers):
    frame = kinds.observation(MARKER)
    async with (
        aiohttp.ClientSession(server.url) as session,
        session.ws_connect("/v1/openpi/arm", headers=headers) as ws,
    ):
        await ws.receive_bytes()
        for each in (frame, frame | {"state": MARKER}, frame | {"top": MARKER.encode()}, {MARKER: MARKER}, MARKER):
            await ws.send_bytes(msgpack.packb(each))
            assert isinstance((await ws.receive()).data, bytes) == (each is frame)
        await ws.send_str(MARKER)
        assert "binary" in await ws.receive_str()


def send_what_is_no_protocol(server):
    heads = ["", "GET / HTTP/1.1\r\n", "POST /v1/act HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"]
    for port in (httpx.URL(server.url).port, int(server.grpc_address.rpartition(":")[2])):
        for head in heads:
            with socket.create_connection(("127.0.0.1", port)) as connection, contextlib.suppress(ConnectionError):
                connection.sendall(f"{head}{MARKER * 9}\r\n\r\n".encode())
                connection.recv(9999)


def test_the_marker_is_in_no_file_log_metric_or_trace(every_kind, tmp_path):
    assert len(_TABLE[INFERENCE]) == len({"/tokenizer_info", *(path for path, _ in every_post().values())})
    folders = {name: str(tmp_path) for name in ("TMPDIR", "HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")}
    with serving(*named(every_kind), "--data-dir", tmp_path / "data", **folders) as server:
        with server.http() as admin, server.http() as http:
            http.headers.update(headers := bearer(new_key(admin, "t")))
            send_over_http(http)
            send_over_grpc(server, headers)
            asyncio.run(send_over_a_websocket(server, headers))
            send_what_is_no_protocol(server)
            assert {"answered", "invalid", "refused"} <= {trace["outcome"] for trace in server.traces(300)}
            pages = ["/metrics", "/v1/traces?limit=1000", "/v1/report", "/v1/usage", "/v1/admin/audit?limit=1000"]
            places = {page: admin.get(page).raise_for_status().content for page in pages}
        server.stop()
        files = [server.log, *tmp_path.rglob("*"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*")]
        for path in files:
            with contextlib.suppress(FileNotFoundError):  # other tests build in the same cache
                places |= {path: path.read_bytes()} if path.is_file() and path.stat().st_size < 2**24 else {}
    assert tmp_path / "data/traces.sqlite" in places
    assert not [place for place, data in places.items() if any(each in data for each in SPELLINGS)]


async def test_a_crash_that_quotes_the_prompt_leaves_it_in_no_log_or_trace(tiny, caplog, capfd, monkeypatch):
    def crash(*_, **__):
        raise ValueError(MARKER)

    path, options = kinds.over_http(MARKER)["chat"]
    async with serving_here(chat=tiny) as inside:
        with monkeypatch.context() as patch:
            patch.setattr(inside.node.catalog.served["chat"].model, "prepare", crash)
            replies = [await inside.http.post(path, **options)]
        inside.device.fault = ValueError(MARKER)
        replies.append(await inside.http.post(path, **options))
        traces = [await inside.trace(reply.headers["x-request-id"]) for reply in replies]
    assert ([trace["outcome"] for trace in traces], caplog.text.count("ValueError") >= 2) == (["failed"] * 2, True)
    assert MARKER not in caplog.text + json.dumps(traces) + "".join(capfd.readouterr())
