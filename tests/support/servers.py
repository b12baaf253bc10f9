"""Servers for tests: the real command in a process of its own, or the same parts inside the test's event loop."""

import asyncio
import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil

from substrate.api.app import make_app
from substrate.api.connections import serving_http
from substrate.api.grpc.server import make_server
from substrate.api.site import Site
from substrate.backends.cpu.device import CpuDevice
from substrate.core.faults import log_fault
from substrate.core.progress import silent
from substrate.engine.engine import Engine
from substrate.engine.process import DeviceSpec
from substrate.engine.protocol import Hardware
from substrate.ipc.channel import socket_pair
from substrate.registry.listing import Listing
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.server.wiring import assemble

KEY = "sk-test"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
COMMAND = [sys.executable, "-m", "substrate"]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""
    grpc_address: str = ""

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.02)
        return found

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def traces(self, count, **query):
        """Waits until there are at least `count`."""
        with self.http() as http:

            def enough():
                traces = http.get("/v1/traces", params={"limit": 1000} | query).json()["data"]
                return traces if len(traces) >= count else None

            return until(enough)

    def trace(self, response):
        """Waits until it is written."""
        with self.http() as http:
            path = f"/v1/traces/{response.headers['x-request-id']}"
            return until(lambda: (found := http.get(path)).is_success and found.json())

    def http(self):
        return httpx.Client(base_url=self.url, headers=AUTHORIZED, timeout=120)


@contextlib.contextmanager
def serving(*arguments, until="Ready at", **variables):
    environment = os.environ | {"SUBSTRATE_ADMIN_KEY": KEY} | variables
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [*COMMAND, "serve", *map(str, arguments)]
        for flag, default in {"--port": "0", "--data-dir": f"{folder}/data"}.items():
            command += [] if flag in command else [flag, default]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            try:
                server = Server(process, Path(log.name))
                server.url, server.grpc_address = server.wait_for(r"Listening on (\S+)\ngRPC on (\S+)\n").groups()
                server.wait_for(until)
                yield server
            finally:
                process.kill()


def family_of(server):
    return [front := psutil.Process(server.process.pid), *front.children(recursive=True)]


def engines_of(server):
    """In the order of their devices' names."""
    engines = (
        each for each in psutil.Process(server.process.pid).children() if "substrate.server.engine" in each.cmdline()
    )
    return sorted(engines, key=psutil.Process.cmdline)


def resident_bytes(server):
    return sum(each.memory_info().rss for each in family_of(server))


def named(sources):
    return [f"{name}={source}" for name, source in sources.items()]


def run_command(*arguments, stdin="", **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, input=stdin, capture_output=True, text=True)


class GatedDevice(CpuDevice):
    """The real device, behind a gate that a test can shut, and with faults that a test can plant."""

    def __init__(self):
        super().__init__(2)
        self.gate, self.fault, self.steps, self.waiting, self.endless = asyncio.Event(), None, 0, False, False
        self._shuts_at, self._paused = None, asyncio.Event()
        self.gate.set()

    def shut_after(self, steps):
        self._shuts_at = self.steps + steps

    def pause(self):
        self._paused.set()
        super().pause()

    async def run(self, step):
        if self.endless:
            self.endless = False
            self._paused.clear()
            await self._paused.wait()
            return False
        if self.steps == self._shuts_at:
            self.gate.clear()
        self.waiting = True
        await self.gate.wait()
        self.waiting = False
        if self.fault:
            raise self.fault
        self.steps += 1
        return await super().run(step)


class EnginesHere:
    """Launches engines in the test's own event loop, where it can reach their devices and their models."""

    def __init__(self, open_device=lambda spec: (GatedDevice(), Hardware(spec.name))):
        self._open_device, self.running, self.devices = open_device, {}, {}

    def __call__(self, spec, speculates):
        async def run():
            try:
                await engine.run()
            except Exception as fault:
                log_fault("the engine failed", fault)

        @functools.cache
        def stop():
            task.cancel()
            task.add_done_callback(lambda _: device.close())

        (ours, theirs), (device, hardware) = socket_pair(), self._open_device(spec)
        self.running[spec.name] = engine = Engine(theirs, device, hardware, speculates)
        self.devices[spec.name], task = device, asyncio.create_task(run())
        return SimpleNamespace(kill=stop, wait=lambda: 0), ours


@dataclass
class Inside:
    site: Site
    engines: EnginesHere
    http: httpx.AsyncClient
    grpc_address: str

    @property
    def node(self):
        return self.site.node

    @property
    def gate(self):
        return self.site.gate

    @property
    def device(self):
        return next(iter(self.engines.devices.values()))

    @property
    def engine(self):
        return next(iter(self.engines.running.values()))

    @property
    def job_count(self):
        return self.engine.steps.job_count

    def model(self, name="tiny"):
        """The engine's half."""
        return self.engine.models[self.node.catalog.served[name].in_engines.number]

    def allow(self, name, pages):
        self.node.residency.allow(self.node.catalog.served[name], pages)

    def pages_held(self, name="tiny"):
        return sum(runner.pages_held for runner in self.model(name).runners)

    async def trace(self, id):
        async with asyncio.timeout(60):
            while not (response := await self.http.get(f"/v1/traces/{id}")).is_success:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return response.json()


@contextlib.asynccontextmanager
async def serving_here(
    pages=None,
    image_hosts=(),
    weights=None,
    memory=2**40,
    devices=("cpu",),
    engines=None,
    speculates=True,
    repeats=False,
    data_dir=None,
    cache_size=None,
    **sources,
):
    """A test that counts on one token a step turns speculation off. Unless it `repeats`, that is off too."""
    async with contextlib.AsyncExitStack() as stack:
        folder, engines = stack.enter_context(tempfile.TemporaryDirectory()), engines or EnginesHere()
        listings = {name: x if isinstance(x, Listing) else Listing(str(x)) for name, x in sources.items()}
        options = Options(
            data_dir=str(data_dir or folder),
            node="test",
            image_hosts=list(image_hosts),
            weights=weights,
            cache_size=cache_size,
        )
        specs = tuple(DeviceSpec(name, 2) for name in devices)
        settings = replace(
            settle([], options, None), models=listings, memory=memory, speculates=speculates, devices=specs
        )
        site = await stack.enter_async_context(assemble(settings, KEY, launch=engines))
        stack.push_async_callback((node := site.node).aclose)
        await node.catalog.start(lambda _: silent)
        for engine in () if speculates or repeats else engines.running.values():
            for runner in (runner for model in engine.models.values() for runner in model.runners):
                runner.program.can_repeat = False
        for served in node.catalog.served.values() if pages else ():
            if served.footprint.most_pages:
                node.residency.allow(served, pages)
        grpc_port = (grpc_server := make_server(site.gate)).add_insecure_port("127.0.0.1:0")
        await grpc_server.start()
        stack.push_async_callback(grpc_server.stop, 0)
        http = await stack.enter_async_context(http_to(site))
        yield Inside(site, engines, http, f"127.0.0.1:{grpc_port}")


@contextlib.asynccontextmanager
async def http_to(site):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            serving_http(make_app(site), listener, shutdown_s=0.1),
            httpx.AsyncClient(base_url=url, headers=AUTHORIZED, timeout=120) as http,
        ):
            yield http


def until(find):
    """What `find` returns, once that is true."""
    for _ in range(3000):
        if found := find():
            return found
        time.sleep(0.02)
    raise TimeoutError


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
