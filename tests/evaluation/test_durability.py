"""Traces through a stop and a kill, and on their way to a collector."""

import contextlib
import itertools
import queue
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.servers import serving

ASK = {"model": "tiny", "prompt": "SECRET", "max_tokens": 1}


def stored_ids(data_dir):
    with contextlib.closing(sqlite3.connect(data_dir / "traces.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        return [id for (id,) in database.execute("SELECT id FROM traces ORDER BY time")]


def ask(http, id):
    return http.post("/v1/completions", json=ASK, headers={"x-request-id": str(id)})


def test_a_clean_stop_loses_no_trace_and_leaves_no_content_on_disk(tiny, tmp_path):
    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        for id in range(50):
            ask(http, id)
        server.process.terminate()
        server.process.wait()
    assert stored_ids(tmp_path) == list(map(str, range(50)))
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.full
def test_a_kill_under_load_keeps_the_store_whole_and_loses_only_the_newest(tiny, tmp_path):
    def flood(server):
        with server.http() as http, contextlib.suppress(httpx.TransportError):
            for id in itertools.count():
                ask(http, id)

    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server:
        (caller := threading.Thread(target=flood, args=[server])).start()
        seen = len(server.traces(100))
    caller.join()
    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server:
        assert server.traces(seen)
    assert (ids := stored_ids(tmp_path)) == list(map(str, range(len(ids))))


def test_old_traces_are_deleted(tiny, tmp_path):
    with serving(f"tiny={tiny}", "--data-dir", tmp_path, "--trace-age", "1h") as server, server.http() as http:
        http.post("/v1/traces/fallbacks", json={"data": [{"id": "old", "time": "2h"}, {"id": "new", "time": "5m"}]})
        assert [trace["id"] for trace in server.traces(1)] == ["new"]


def test_spans_reach_a_collector_under_the_callers_traceparent(tiny):
    bodies = queue.Queue()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.put((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}"
        with serving(f"tiny={tiny}", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint) as server, server.http() as http:
            http.post("/v1/completions", json=ASK, headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
            server.process.terminate()
            path, body = bodies.get(timeout=60)
    (span,) = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    assert (path, span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "/v1/traces",
        "generate",
        "a" * 32,
        "b" * 16,
    )
    assert {each.key: each.value.string_value for each in span.attributes}["substrate.outcome"] == "answered"
    assert b"SECRET" not in body
