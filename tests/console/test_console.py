"""The console, as a person uses it in Chromium.

The tests are in cases/, by page. They are gathered here, since a file's tests go to one worker, and so share one
server and one browser.
"""
# ruff: noqa: F403

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.console.cases.accounts import *
from tests.console.cases.bridge import *
from tests.console.cases.models import *
from tests.console.cases.pictures import *
from tests.console.cases.playground import *
from tests.console.cases.reports import *
from tests.console.cases.session import *
from tests.support import graphs
from tests.support.admin import ok, put
from tests.support.servers import named, serving


@pytest.fixture(scope="module")
def server(every_kind, reciter, tagger, vit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    own = {"acme/affine": graphs.saved(folder, graphs.AFFINE), "counter": graphs.saved(folder, graphs.COUNTER)}
    sources = {
        name: every_kind[name] for name in ("embed", "rerank", "speech", "voice", "see", "arm", "classify", "depth")
    }
    with serving(
        *named(sources | own | {"chat": reciter, "entities": tagger, "things": vit}), "--node", "dock-1"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def far(server):
    with contextlib.closing(Upstream()) as upstream, server.http() as http:
        ok(put(http, "far", upstream.url))
        yield upstream


@pytest.fixture
def upstream(far):
    yield far
    far.may_go_on.set()


class Upstream:
    """It says three words, and after the first waits until it `may_go_on`."""

    def __init__(self):
        self.status, self.may_go_on, upstream = 200, threading.Event(), self
        self.may_go_on.set()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(upstream.status)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    for end in (None, None, "stop"):
                        choice = {"index": 0, "delta": {"content": "word "}, "finish_reason": end}
                        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                        upstream.may_go_on.wait()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
