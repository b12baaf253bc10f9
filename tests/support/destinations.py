"""Where the bridge delivers in tests: a webhook that checks signatures with the stock library, and Mosquitto."""

import contextlib
import getpass
import json
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import paho.mqtt.client as mqtt
from standardwebhooks import Webhook

from tests.support.admin import ok, rows
from tests.support.grids import free_ports
from tests.support.servers import until

SECRET = "whsec_" + "c2VjcmV0" * 5


def declare(http, name, url, tenant="admin", **fields):
    signed = {"secret": SECRET} if url.startswith("http") else {}
    return http.put(f"/v1/admin/routes/{name}", json={"tenant": tenant, "url": url} | signed | fields)


def route_when(http, name, condition):
    return until(lambda: condition(row := rows(http.get("/v1/admin/routes"))[name]) and row)


def remove_routes(http):
    for name in rows(http.get("/v1/admin/routes")):
        ok(http.delete(f"/v1/admin/routes/{name}"))


class Hook:
    """`answer` gives the status for a result, or the status and headers."""

    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port, self._server = host, port or free_ports(1)[0], None
        self.url, self.answer = f"http://{host}:{self.port}/results", lambda result: 204
        self.tries, self.taken = [], []

    def start(self):
        hook = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.0"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                result = Webhook(SECRET).verify(body, dict(self.headers))
                assert result["id"] == self.headers["webhook-id"]
                hook.tries.append((self.path, dict(self.headers), result))
                status, headers = answer if isinstance(answer := hook.answer(result), tuple) else (answer, {})
                hook.taken += [result] * (status < 300)
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server((self.host, self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def close(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def result_of(self, id):
        return until(lambda: [each for each in self.taken if each["data"]["request_id"] == id])[0]


class Mosquitto:
    """It keeps its one subscriber's session over a restart. `taken` has each message's topic and result."""

    def __init__(self, folder, *settings):
        (self.port,), self._config, self.taken = free_ports(1), folder / "mosquitto.conf", []
        self.url, self._stack = f"mqtt://127.0.0.1:{self.port}", contextlib.ExitStack()
        lines = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1", "allow_anonymous true"]
        lines += ["persistence true", f"persistence_location {folder}/", "max_queued_messages 0", *settings]
        self._config.write_text("\n".join(lines) + "\n")

    def start(self):
        command = [shutil.which("mosquitto") or "/usr/sbin/mosquitto", "-c", self._config]
        process = self._stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self._stack.callback(process.terminate)
        until(lambda: is_listening(self.port))
        self._stack.enter_context(subscribed(self.port, self.taken))
        return self

    def close(self):
        self._stack.close()


@contextlib.contextmanager
def subscribed(port, taken, topics="#"):
    client, ready = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "reader", clean_session=False), threading.Event()
    client.on_message = lambda _, __, message: taken.append((message.topic, json.loads(message.payload)))
    client.on_connect, client.on_subscribe = lambda *_: client.subscribe(topics, 1), lambda *_: ready.set()
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        assert ready.wait(60)
        yield
    finally:
        client.disconnect()
        client.loop_stop()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def files_with(text, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
