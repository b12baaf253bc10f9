"""Servers for tests: the real command in a process of its own, or the same parts inside the test's event loop."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
from aiohttp import web

from substrate.api.app import make_app
from substrate.backends.cpu.device import CpuDevice
from substrate.node.loading import Blueprint
from substrate.node.node import Node

KEY = "sk-test"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
COMMAND = [sys.executable, "-m", "substrate"]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.02)
        return found

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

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
                server.url = server.wait_for(r"Listening on (\S+)\n")[1]
                server.wait_for(until)
                yield server
            finally:
                process.kill()


def run_command(*arguments, stdin="", **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, input=stdin, capture_output=True, text=True)


class GatedDevice(CpuDevice):
    """The real device, behind a gate that a test can shut, and with a fault that a test can plant."""

    def __init__(self):
        super().__init__(2)
        self.gate, self.fault, self.steps, self.waiting = asyncio.Event(), None, 0, False
        self.gate.set()

    async def run(self, step):
        self.waiting = True
        await self.gate.wait()
        self.waiting = False
        if self.fault:
            raise self.fault
        self.steps += 1
        return await super().run(step)


@dataclass
class Inside:
    node: Node
    device: GatedDevice
    http: httpx.AsyncClient

    def pages_held(self, name="tiny"):
        return self.node.residents[name].model.pages.held


@contextlib.asynccontextmanager
async def serving_here(pages=512, **sources):
    node, device = Node("test", sources), GatedDevice()
    runner = web.AppRunner(make_app(node, KEY), handler_cancellation=True, shutdown_timeout=0.1)
    async with node.running_on(device):
        for name, source in sources.items():
            await node.add(name, Blueprint.read(str(source), "int8").load(pages))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            async with httpx.AsyncClient(base_url=url, headers=AUTHORIZED, timeout=120) as http:
                yield Inside(node, device, http)
        finally:
            await runner.cleanup()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
