"""Requests that wait in the kernel while their server is frozen."""

import contextlib
import http.client
import json
import signal
import threading
import time
from urllib.parse import urlsplit

from tests.support.servers import AUTHORIZED, until

FREEZE_S = 0.25


def check_that_time_counts_from_arrival(server, model, tls=None):
    """In the queue of connections to accept, on a connection that is kept alive, and with more than a socket holds."""
    address = urlsplit(server.url).netloc
    connection = http.client.HTTPSConnection(address, context=tls) if tls else http.client.HTTPConnection(address)

    def ask(path, body=None):
        connection.request("POST" if body else "GET", path, body and json.dumps(body), AUTHORIZED)
        return (response := connection.getresponse()), json.load(response)

    with contextlib.closing(connection):
        for padding in (0, 0, 2**20):
            time.sleep(FREEZE_S)  # which must not count
            server.process.send_signal(signal.SIGSTOP)
            threading.Timer(2 * FREEZE_S, server.process.send_signal, [signal.SIGCONT]).start()
            sent = time.time()
            body = {"model": model, "prompt": "a", "max_tokens": 1, "user": "a" * padding}
            path = "/v1/traces/" + ask("/v1/completions", body)[0].headers["x-request-id"]
            trace = until(lambda: (found := ask(path))[0].status == 200 and found[1])  # noqa: B023
            assert trace["outcome"] == "answered"
            assert sent <= trace["time"] + 0.001
            assert 1000 * FREEZE_S < trace["latency_ms"] < 1000 * (time.time() - sent)
