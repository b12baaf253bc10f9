"""Grids for tests: real NATS servers, and nodes in processes of their own."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from substrate.core.progress import silent
from substrate.grid.models.bucket import bucket_name
from substrate.grid.secret import Key
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.server.wiring import assemble
from tests.support.admin import ok, rows
from tests.support.servers import KEY, EnginesHere, serving, until

NATS = shutil.which("nats-server") or "/usr/sbin/nats-server"
# Each worker has ports of its own, below those that Linux hands out, so that none is taken before its server binds it.
_FIRST_PORT = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1")[2:]) + 1)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


class Nats:
    """One server, or a cluster. A server that is started again has its ports and its files."""

    def __init__(self, folder, count, flags=()):
        self.folder, self.flags, self._processes = folder, flags, {}
        ports = free_ports(3 * count)
        self.ports, self._monitors, self._routes = ports[::3], ports[1::3], ports[2::3]
        self.url = ",".join(f"nats://127.0.0.1:{port}" for port in self.ports)

    def start(self):
        routes = [f"nats://127.0.0.1:{port}" for port in self._routes]
        for number in set(range(len(routes))) - self._processes.keys():
            line = f"-js -a 127.0.0.1 -p {self.ports[number]} -m {self._monitors[number]} -n {number}"
            if len(routes) > 1:
                line += f" --cluster_name test --cluster {routes[number]} --routes {','.join(routes)}"
            command = [NATS, *line.split(), "-sd", self.folder / str(number), *self.flags]
            self._processes[number] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(lambda: all(self._ask(number, "healthz").get("status") == "ok" for number in self._processes))

    def kill(self, *numbers):
        for number in numbers or list(self._processes):
            (process := self._processes.pop(number)).kill()
            process.wait()

    def streams(self):
        (account,) = self._ask(next(iter(self._processes)), "jsz?streams=true")["account_details"]
        return {each["name"]: each for each in account["stream_detail"]}

    def bucket_bytes(self, region):
        return self.streams()[f"OBJ_{bucket_name(Key(KEY), region)}"]["state"]["bytes"]

    def stored(self):
        """The names and the bytes of all its files."""
        found = []
        for path in self.folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                found += [bytes(path.relative_to(self.folder)), path.read_bytes()]
        return b"\0".join(found)

    def messages(self, address):
        """That the client at this address has sent and been sent."""
        clients = self._ask(0, "connz?limit=10000")["connections"]
        return sum(each["in_msgs"] + each["out_msgs"] for each in clients if each["port"] == address[1])

    def leader_of(self, stream):
        return int(until(lambda: self.streams()[stream]["cluster"].get("leader")))

    def _ask(self, number, path):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self._monitors[number]}/{path}").json()
        return {}


class Grid:
    """`grid[name]` is a client of a node. A node that is started again has its port and its files."""

    def __init__(self, folder, nats, stack):
        self.folder, self.nats, self.servers, self._stack = folder, nats, {}, stack
        self._clients, self._ports, self._arguments = {}, {}, {}

    def __getitem__(self, name):
        return self._clients[name]

    def arguments(self, name, *more):
        port = self._ports.setdefault(name, *free_ports(1))
        places = "--port", port, "--grpc-port", 0, "--data-dir", self.folder / name
        return [*more, *places, "--node", name, "--threads", 1, "--grid", self.nats.url]

    def start(self, name, *arguments, **variables):
        self.servers[name] = server = self._stack.enter_context(serving(*self.arguments(name, *arguments), **variables))
        self._clients[name], self._arguments[name] = self._stack.enter_context(server.http()), arguments
        return server

    def start_all(self, **nodes):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: self.start(name, *nodes[name]), nodes))
        self.wait_for_health()

    def restart(self, name):
        self.start(name, *self._arguments[name])
        self.wait_for_health()

    def kill(self, name):
        (process := self.servers.pop(name).process).kill()
        process.wait()

    def stop(self, name):
        self.servers.pop(name).stop()

    @contextlib.contextmanager
    def frozen(self, name):
        (server := self.servers.pop(name)).process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.process.send_signal(signal.SIGCONT)
            self.servers[name] = server

    def nodes(self, at):
        return rows(self[at].get("/v1/admin/nodes"))

    def models(self, at):
        return rows(self[at].get("/v1/admin/models"))

    def traces(self, at, **query):
        found = []
        while page := ok(self[at].get("/v1/traces", params=query | {"limit": 1000}))["data"]:
            found, query = found + page, query | {"after": page[-1]["id"]}
        return found

    def wait_for_health(self):
        """Until every running node sees just the running ones."""

        def ready(at):
            return {name for name, row in self.nodes(at).items() if row["state"] == "ready"}

        until(lambda: all(ready(at) == self.servers.keys() for at in self.servers))


@contextlib.contextmanager
def grid_of(nats_servers=1, nats_flags=(), **nodes):
    """Each node is given by its own arguments."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((nats := Nats(folder / "nats", nats_servers, nats_flags)).kill)
        nats.start()
        grid = Grid(folder, nats, stack)
        try:
            grid.start_all(**nodes)
            yield grid
        finally:
            logs = [server.log.read_text() for server in grid.servers.values()]
            if failure := sys.exception():
                failure.add_note("\n".join(logs))
        for text in logs:
            assert " ERROR " not in text, text
            assert "Traceback" not in text, text


@contextlib.asynccontextmanager
async def joined(grid, *models):
    """A further node, inside the test."""
    settings = settle(models, Options(data_dir=str(grid.folder / "inside"), grid=grid.nats.url), None)
    async with assemble(settings, KEY, launch=EnginesHere()) as site, contextlib.aclosing(site.node):
        await site.grid.join()
        async with site.grid.loading():
            await site.node.catalog.start(lambda _: silent)
        yield site


def computed_by(response):
    assert response.status_code == 200, response.text
    return response.headers["Substrate-Node"]
