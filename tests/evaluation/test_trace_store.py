"""Traces and usage in ClickHouse, against the same ones in SQLite."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
import time

import pytest

from substrate.accounts.accounts import open_accounts
from substrate.accounts.records import Key
from substrate.core.errors import RequestError, SetupError
from substrate.core.requests import Usage
from substrate.core.traces import Fallback, Trace
from substrate.evaluation.blocks import CAUSES, OUTCOMES
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.traces import Retention, Sample, Selection
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.store.clickhouse import TraceStoreError, parse_address
from substrate.store.shipping import Sender
from tests.support.clickhouse import Chdb, ClickHouse, clickhouse
from tests.support.servers import eventually

HOSTILE = "a'\\\"); DROP TABLE traces; -- {x}\n✓"
NOW, DAY = time.time(), 86_400


@pytest.fixture(scope="module", params=[ClickHouse, pytest.param(Chdb, marks=pytest.mark.full)])
def server(request):
    with clickhouse(request.param) as server:
        yield server


@contextlib.asynccontextmanager
async def nodes_of(server, folder):
    """Gives a function that starts a node. No node ships unless it is told to."""
    address = parse_address(server.url_of(f"test-{secrets.token_hex(4)}"))

    def start(name, has_store=True, age_s=30 * DAY, size=2**30):
        node = Evaluation(folder / name, Retention(age_s, size), name, address if has_store else None)
        stack.push_async_callback(node.close)
        return node

    async with contextlib.AsyncExitStack() as stack:
        yield start


def seeded(count):
    def ms():
        return draw.choice([None, *[draw.uniform(0.01, 900)] * 5])

    draw = random.Random(0)
    times = "budget_ms", "predicted_ms", "first_token_ms", "latency_ms"
    return [
        Trace(
            id=draw.choice([f"r{n}", f"{HOSTILE}{n}"]),
            time=NOW - draw.choice([draw.uniform(0, 3 * DAY), 50]),
            **{
                name: draw.choice(["a", HOSTILE, "", None][: 4 - (name == "tenant")])
                for name in ("tenant", "model", "node")
            },
            **{name: ms() for name in times},
            busy_ms=draw.randrange(500),
            outcome=draw.choice(OUTCOMES[:-1]),
            cause=draw.choice(CAUSES),
            on_time=draw.choice([None, True, False]),
            streamed=draw.random() < 0.5,
        )
        for n in range(count)
    ]


async def ship(*nodes):
    for node in nodes:
        while await node.shipper.ship():
            pass


async def offered(node):
    return sum(row["offered"] for row in await node.report(Selection(), [], None))


async def test_answers_are_those_of_sqlite_wherever_and_whenever_a_fallback_is_reported(server, tmp_path):
    async def tell(node, traces):
        for tenant in {x.tenant for x in traces}:
            reports = [Fallback(x.id, x.time + 1, "a", DAY * 1000, HOSTILE) for x in traces if x.tenant == tenant]
            for each in lone, node:
                await each.add_fallbacks(tenant, reports)

    async with nodes_of(server, tmp_path) as start:
        lone, a, b, traces = start("lone", has_store=False), start("a"), start("b"), seeded(700)
        assert await ship(a) is None and await a.report(Selection(), [], None) == []
        await tell(a, traces[:60] + traces[650:])
        await ship(a)
        for n, trace in enumerate(traces[:650]):
            lone.record(trace, None)
            (a, b)[n % 2].record(trace, None)
        await tell(b, traces[40:120] + traces[680:])
        await tell(a, traces[100:140])
        await asyncio.gather(ship(a), ship(b))
        await tell(b, traces[130:200])
        await ship(b)

        filters = [{}, {"tenant": HOSTILE, "on_time": False}, {"model": "", "node": "a"}, {"fell_back": True}]
        filters += [{"outcome": "missed", "cause": "busy"}, {"since": traces[300].time, "until": NOW - 50}]
        shapes = [([], None), (["model"], None), (["tenant", "model", "node"], None), (["node"], 3600.0)]
        for n, selection in enumerate(Selection(**each) for each in [*filters, {"tenant": "nobody"}, {"until": -5.0}]):
            for shape in shapes[n % 4], shapes[(n + 1) % 4]:
                assert await b.report(selection, *shape) == await lone.report(selection, *shape)
            after = None
            while page := await lone.traces(selection, after, 250):
                assert await a.traces(selection, after, 250) == page
                after = page[-1].id
        for trace in traces[0], traces[300], traces[699]:
            for named in Selection(trace.id), Selection(trace.id, trace.tenant), Selection(trace.id, "nobody"):
                assert await a.traces(named, None, 1) == await lone.traces(named, None, 1)
        for is_back in True, False:
            sample = Selection(until=NOW - 100), Sample(("a", HOSTILE), NOW - DAY, is_back, 1, 30)
            assert await a.sample(*sample) == await lone.sample(*sample) != []
        with pytest.raises(RequestError, match="names no trace"):
            await a.traces(Selection(), "unknown", 1)

        # Of two requests with one id, the earlier keeps it.
        b.record(dataclasses.replace(first := traces[300], time=NOW + 1), None)
        await ship(b)
        (repeat,) = await a.traces(Selection(), None, 1)
        assert repeat.id.startswith(f"{first.id}~")
        assert [await a.traces(Selection(x.id, x.tenant), None, 1) for x in (first, repeat)] == [[first], [repeat]]


async def test_a_trace_counts_once_though_it_is_sent_twice_or_by_two_nodes(server, tmp_path, monkeypatch):
    async def unacknowledged(table, rows):
        await insert(table, rows)
        late.append((table, rows))
        raise TraceStoreError("it did not answer in time")

    async with nodes_of(server, tmp_path) as start:
        traces, late = seeded(300), []
        for name in "ab":
            earlier = Evaluation(tmp_path / name, Retention(30 * DAY, 2**30), name)
            await earlier.shared.merge([(bytes([n]) * 16, trace) for n, trace in enumerate(traces[:200])], 0)
            await earlier.close()
        a, b = start("a"), start("b")
        await asyncio.gather(ship(a), ship(b))
        assert await offered(a) == 200

        insert = a.shipper.clickhouse.insert_binary
        for trace in traces[200:]:
            a.record(trace, None)
        with monkeypatch.context() as patch, pytest.raises(TraceStoreError):
            patch.setattr(a.shipper.clickhouse, "insert_binary", unacknowledged)
            await ship(a)
        await ship(a)
        await insert(*late[0])
        assert await offered(b) == len(await b.traces(Selection(), None, 1000)) == 300

        # The age holds at once in answers, and whole days leave the disk.
        young = start("young", age_s=DAY)
        await ship(young)
        assert await offered(young) == pytest.approx(sum(x.time > time.time() - DAY for x in traces), abs=1)
        assert await offered(a) == sum(x.time // DAY >= NOW // DAY - 1 for x in traces)

        a.senders = lambda: [Sender("a", True, True), Sender("b", False, True), Sender("c", True, False)]
        assert [(x.node, x.reason) for x in await a.missing()] == [("b", "silent"), ("c", "no_trace_store")]
        await b.shipper.ship(is_last=True)
        assert [x.node for x in await a.missing()] == ["c"]


async def test_usage_is_that_of_sqlite_and_spending_is_summed_over_nodes_and_restarts(server, tmp_path):
    @contextlib.asynccontextmanager
    async def accounts_of(name, node=None):
        async with open_accounts(tmp_path / name, "sk") as accounts:
            if node:
                accounts.ship_usage(node.shipper)
            yield accounts

    def spend(accounts, cost):
        for each in lone, accounts:
            each.meter.add(key, HOSTILE, f"n{cost}", Usage(3, 4), cost)

    key = Key(id="k", tenant=HOSTILE, spend_period="month")
    async with nodes_of(server, tmp_path) as start, accounts_of("lone") as lone:
        async with accounts_of("a") as before:
            spend(before, 1)
        async with accounts_of("a", a := start("a")) as at_a, accounts_of("b", b := start("b")) as at_b:
            for cost in 10, 100:
                spend(at_a, cost)
                spend(at_b, 2 * cost)
                await ship(a, b, a)
            assert at_a.meter.spent(key) == at_b.meter.spent(key) == 331
            await lone.flush()
            for question in [
                ({}, None, None, [], None),
                ({"tenant": HOSTILE}, NOW, NOW + DAY, ["node", "model"], "month"),
                ({"node": "n10"}, None, None, ["key"], "hour"),
                ({}, None, None, ["tenant"], "day"),
                ({}, None, 5.0, [], None),
            ]:
                assert await at_b.usage.read(*question) == await lone.usage.read(*question)
        async with accounts_of("a", start("unheard")) as again:
            assert again.meter.spent(key) == 331


async def test_what_waited_for_a_store_is_kept_when_the_flag_is_dropped(tmp_path):
    retention = Retention(30 * DAY, 2**30)
    node = Evaluation(tmp_path, retention, "a", parse_address("http://127.0.0.1"))  # which is never called
    node.record(trace := seeded(1)[0], None)
    await node.close()
    node = Evaluation(tmp_path, retention, "a")
    assert await node.traces(Selection(), None, 5) == [trace]
    await node.close()


@pytest.mark.parametrize(
    "url", ["tcp://u:secret@h", "http://u:secret#@h", "http://u:secret/x@h", "http://u:secret@h/a`"]
)
def test_a_wrong_url_is_refused_without_its_password(url, monkeypatch):
    monkeypatch.setenv("SUBSTRATE_TRACE_STORE", url)
    with pytest.raises(SetupError, match="SUBSTRATE_TRACE_STORE") as raised:
        settle([], Options(), None)
    assert "secret" not in str(raised.value)


async def test_traces_that_wait_past_the_size_limit_are_counted_as_lost(server, tmp_path):
    async with nodes_of(server, tmp_path) as start:
        node = start("a", size=2**20)
        for trace in seeded(200) * 50:
            node.record(trace, None)
        pending = node.store.pending["traces"]
        await eventually(lambda: pending.lost)
        await ship(node)
        assert 0 < await offered(node) == 10_000 - pending.lost
