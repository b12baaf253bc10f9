"""Many members of a Grid in one process. All of each is real but its device, and the catalog of what is on that."""

import asyncio
import contextlib
import socket
import time
from types import SimpleNamespace
from unittest import mock

import httpx

from substrate.api.app import make_app
from substrate.api.connections import serving_http
from substrate.core.budget import Budget
from substrate.core.embedding import EmbedRequest, Vectors
from substrate.core.errors import BudgetError, SubstrateError
from substrate.frontend.access import INFERENCE
from substrate.frontend.call import Call
from substrate.frontend.node import Node
from substrate.grid.shared.records import ModelRecord
from substrate.registry.card import Card
from substrate.registry.listing import Listing
from substrate.server import wiring
from substrate.server.config import Options
from substrate.server.settings import settle
from tests.support.servers import AUTHORIZED, KEY


def nothing(*_):
    return None


class StandInCatalog:
    expected, failed, changes = {}, {}, ()
    on_damage = change_of = is_declared = staticmethod(nothing)

    def __init__(self):
        self.served = {}

    @property
    def listings(self):
        return {name: each.listing for name, each in self.served.items()}

    names = listings

    async def put(self, name, listing):
        same = dict.fromkeys(["base", "weights", "upstream_error"]) | {"resident": True, "load_ms": 0.0, "step_ms": 1.0}
        parts = {"model": SimpleNamespace(kind="embed", version="1"), "places": SimpleNamespace(commit=None)}
        card = Card(name, "embed", "1", 512, time.time())
        self.served[name] = SimpleNamespace(listing=listing, card=card, holders=0, **same, **parts)

    async def remove(self, name):
        del self.served[name]


class StandInNode(Node):
    """It runs so many requests at a time, each for `work_s`, and refuses more."""

    work_s, seats = 0.005, 1000
    free_bytes = 2**30

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cards = self.catalog = StandInCatalog()
        self.engines = [SimpleNamespace(refresh=nothing, is_up=True, device=SimpleNamespace(is_gpu=False))]

    async def infer(self, call, request, budget):
        def answer():
            self.request_count, served.holders = self.request_count - 1, served.holders - 1
            call.emit(Vectors(bytes(4 * 384), 384))
            call.end()

        if self.request_count >= self.seats or not (served := self.catalog.served.get(request.model)):
            raise BudgetError("it is full", status=503, code="budget_unmeetable")
        self.request_count, served.holders = self.request_count + 1, served.holders + 1
        call.version, call.usage.input_tokens = "1", 16
        call.hold_tokens()
        asyncio.get_running_loop().call_later(self.work_s, answer)


class StandIn:
    def __init__(self, site, url, stack):
        self.site, self.url, self.grid, self.node, self._stack = site, url, site.grid, site.node, stack
        self.name, self.members = site.node.name, site.grid.members

    async def embed(self, model, key=KEY):
        """The node that answered, or the code of the error."""
        gate, call = self.site.gate, Call({"authorization": f"Bearer {key}"})
        try:
            gate.admit(call, INFERENCE, None)
            with gate.attend(call, "embed"):
                await gate.result(call, EmbedRequest(model, ("a text",)), Budget(5000))
        except SubstrateError as error:
            return error.code
        return call.node or self.name

    async def add_model(self, name, replicas):
        record = ModelRecord(name=name, revision="1", listing=Listing("/m"), region="default", replicas=replicas)
        await self.site.gate.accounts.register.record_store.change(lambda: {("model", name): record})

    def http(self):
        return httpx.AsyncClient(base_url=self.url, headers=AUTHORIZED, timeout=60)

    async def stop(self):
        """Without saying first that it is leaving."""
        await self._stack.aclose()


async def start_member(name, nats_url, folder, is_front=False, **options):
    stack = contextlib.AsyncExitStack()
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    given = Options(data_dir=str(folder / name), node=name, grid=nats_url, device="none", **options)
    with mock.patch.object(wiring, "Node", Node if is_front else StandInNode):  # nothing in here waits
        site = await stack.enter_async_context(wiring.assemble(settle([], given, None), KEY, url))
    await site.grid.join()
    await stack.enter_async_context(serving_http(make_app(site), listener, shutdown_s=0.1))
    async with site.grid.loading():
        pass
    return StandIn(site, url, stack)
