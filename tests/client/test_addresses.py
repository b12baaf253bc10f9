"""Which of several addresses a call goes to. The servers are stand-ins, whose distance and health a test can set."""

import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from substrate import AsyncClient, Client
from substrate.client import service
from substrate.client.service import Ranking
from tests.support.servers import KEY, until


class Site(ThreadingHTTPServer):
    """Answers each chat with its own name."""

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.url = name, f"http://127.0.0.1:{self.server_port}"
        self.chat_status, self.ready_status, self.distance_s = 200, 200, 0
        self.probes, self.budgets_ms, self.thawed = [], [], threading.Event()
        self.thawed.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.probes.append((self.path, self.headers["Authorization"]))
        self.server.thawed.wait()
        time.sleep(self.server.distance_s)
        self.reply(self.server.ready_status, {})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.budgets_ms.append(self.headers["Substrate-Budget-Ms"])
        self.reply(self.server.chat_status, {"choices": [{"message": {"content": self.server.name}}]})

    def reply(self, status, body):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def sites(monkeypatch):
    monkeypatch.setattr(service, "_INTERVAL_S", 0.02)
    with Site("first") as first, Site("second") as second:
        for site in (first, second):
            threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield first, second
        for site in (first, second):
            site.thawed.set()
            site.shutdown()


@pytest.fixture
def client(sites):
    with Client(api_key=KEY, base_url=[site.url for site in sites]) as client:
        yield client


def reaches(client, name):
    return until(lambda: client.generate("chat", "a") == name)


def probed(site, times):
    enough = len(site.probes) + 2 * times
    until(lambda: len(site.probes) >= enough)


def falls_quiet(site):
    """Whether a span of many intervals comes in which there is no probe."""
    for _ in range(40):
        before = len(site.probes)
        time.sleep(0.5)
        if len(site.probes) == before:
            return True
    return False


@pytest.mark.parametrize(
    ("round_trips_ms", "order"),
    [
        ({}, "abc"),
        ({"c": 1}, "abc"),
        ({"a": 4, "b": 0.3, "c": 1}, "abc"),
        ({"a": 100, "b": 80, "c": 70}, "abc"),
        ({"a": 100, "b": 40, "c": 2}, "cba"),
        ({"a": 100, "b": 3, "c": 2}, "bca"),
    ],
)
def test_the_callers_order_holds_unless_an_address_is_clearly_faster(round_trips_ms, order):
    ranking = Ranking("abc")
    for url, ms in round_trips_ms.items():
        ranking.answered(url, ms)
    assert "".join(ranking.urls) == order


def test_a_slow_moment_moves_no_address_and_a_lasting_change_does():
    ranking, firsts = Ranking("ab"), []
    ranking.answered("b", 20)
    for ms in (1, 90, 90, 90, 1):
        ranking.answered("a", ms)
        firsts.append(ranking.urls[0])
    assert firsts == list("aaaba")


def test_the_latest_to_fail_is_last_however_fast_it_was():
    ranking = Ranking("abca")
    for url, ms in {"a": 50, "b": 1, "c": 50}.items():
        ranking.answered(url, ms)
    for url in "bab":
        ranking.demote(url)
    assert "".join(ranking.urls) == "cab"
    ranking.answered("b", 1)
    assert "".join(ranking.urls) == "bca"


def test_calls_move_to_the_nearer_address_and_probes_carry_no_key(sites, client):
    first, second = sites
    first.distance_s = 0.3
    assert client.generate("chat", "a") == "first"
    assert reaches(client, "second")
    first.distance_s, second.distance_s = 0, 0.3
    assert reaches(client, "first")
    assert set(first.probes) == {("/readyz", None)}


async def test_the_async_client_measures_while_its_callers_loop_stands_still(sites):
    first, second = sites
    first.distance_s = 0.3
    async with AsyncClient(api_key=KEY, base_url=[first.url, second.url]) as client:
        assert await client.generate("chat", "a") == "first"
        probed(first, 2)
        assert await client.generate("chat", "a") == "second"
    assert falls_quiet(second)


@pytest.mark.parametrize("fault", ["unready", "frozen", "refusing"])
def test_an_address_goes_last_while_it_fails_and_comes_back_once_it_answers(sites, client, fault):
    first, second = sites
    second.distance_s = 0.3
    if fault == "frozen":
        first.thawed.clear()
    elif fault == "unready":
        first.ready_status = 503
    else:
        first.chat_status, first.ready_status = 503, 404  # so only a call can demote it
    assert reaches(client, "second")
    calls = len(first.budgets_ms)
    assert (client.generate("chat", "a"), len(first.budgets_ms)) == ("second", calls)
    first.chat_status = first.ready_status = 200
    first.thawed.set()
    assert reaches(client, "first")


def test_a_proxy_that_hides_readyz_costs_an_address_nothing(sites, client):
    sites[0].ready_status = 404
    client.generate("chat", "a")
    probed(sites[0], 2)
    assert client.generate("chat", "a") == "first"


def test_only_a_client_that_is_in_use_and_has_a_choice_probes(sites, client, monkeypatch):
    first, _ = sites
    with Client(api_key=KEY, base_url=first.url) as single:
        single.generate("chat", "a")
        assert falls_quiet(first)
    assert not first.probes
    monkeypatch.setattr(service, "_IDLE_S", 0.3)
    for _ in range(2):
        before = len(first.probes)
        client.generate("chat", "a")
        assert until(lambda before=before: len(first.probes) > before)
        assert falls_quiet(first)


def test_an_address_that_accepts_no_connection_leaves_half_the_budget_to_the_next(sites):
    first, _ = sites
    # Once a listener's queue is full, Linux drops what else comes, as a dead host would.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        urls = [f"http://127.0.0.1:{deaf.getsockname()[1]}", first.url]
        with Client(api_key=KEY, base_url=urls) as client:
            assert client.generate("chat", "a", budget_ms=4800) == "first"
    assert float(first.budgets_ms[0]) <= 2400
