"""The scenarios of benchmarks.deadlines that disturb a server, and those that count what it spends on a request.

They use the light client of benchmarks.offers, which never hangs up. A request is accepted unless it gets 429 or 503.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import psutil
import uvloop

from benchmarks import servers
from benchmarks.offers import WORDS, Pool, arrivals, embedding, post, send
from substrate.cli.bench.summary import percentile
from substrate.cli.output import print_table
from tests.support.admin import bearer, new_key, ok

ADMIN = f"Bearer {servers.KEY}"
TIMES = 6  # a chat's budget, over its time alone
ROBOT_MS, ROBOT_RATE = 30, 40  # the budget and the rate of ordinary embeddings
HOPELESS_TOKENS = 4000  # of an answer that no short budget allows
FREEZE_S, STORM_S = 5, 3  # how long a server is stopped; and how long bursts or a flood go on
PAUSE_S = 1  # between a disturbance's start or end, and what is measured next


def chat(server, budget_ms=None, key=ADMIN, max_tokens=8):
    return post("/v1/completions", server.workload(24, max_tokens).body() | {"budget_ms": budget_ms}, key)


def embed(budget_ms=None, key=ADMIN, tokens=8):
    return post("/v1/embeddings", embedding(tokens, budget_ms=budget_ms, encoding_format="base64"), key)


async def together_ms(pool, make, count=1, rounds=9):
    """Until the last of `count` requests, sent at one instant with no budget, is answered."""
    times = []
    for _ in range(rounds):
        replies = await send([(0, pool, make()) for _ in range(count)])
        assert {reply.status for reply in replies} == {200}, replies
        times.append(max(reply.ms for reply in replies))
    return median(times)


async def in_turn(pool, requests, callers=1):
    """Each caller sends the next request as soon as it has its last reply. Returns the replies."""
    left, replies = iter(requests), []

    async def caller():
        replies.extend([await pool.ask(request) for request in left])

    await asyncio.gather(*(caller() for _ in range(callers)))
    return replies


async def capacity(pool, make, count=60):
    """Requests a second, with six in flight and no budget."""
    requests, started_s = [make() for _ in range(count)], time.perf_counter()
    await in_turn(pool, requests, 6)
    return count / (time.perf_counter() - started_s)


async def poisson(pool, make, rate, seconds):
    return await send([(at_s, pool, make()) for at_s in arrivals(rate, seconds)])


async def each_period(pool, make, count, seconds, period_s=1.0):
    return await send([(n * period_s, pool, make()) for n in range(int(seconds / period_s) or 1) for _ in range(count)])


def score(replies, budget_ms):
    refusals = [reply.ms for reply in replies if reply.status in (429, 503)]
    on_time = sum(reply.status == 200 and reply.ms <= budget_ms for reply in replies)
    accepted = len(replies) - len(refusals)
    return {
        "budget_ms": budget_ms,
        "offered": len(replies),
        "accepted": accepted,
        "on_time": on_time,
        "percent_of_offered": 100 * on_time / len(replies) if replies else None,
        "percent_of_accepted": 100 * on_time / accepted if accepted else None,
        "refusal_ms_p99": percentile(refusals, 99),
    }


async def embedding_bursts(server, seconds):
    """50 at one instant, each second. Their time together has two readings: all at once, and one after another."""
    async with Pool(server.url, 50) as pool:
        times = {"at once": await together_ms(pool, embed, 50), "in turn": 50 * await together_ms(pool, embed, 1, 99)}
        rows = []
        for label, ms in times.items():
            await asyncio.sleep(PAUSE_S)
            replies = await each_period(pool, partial(embed, 2 * ms), 50, seconds)
            rows.append({"twice_the_time": label} | score(replies, 2 * ms))
    print_table(rows)


async def chat_bursts(server, seconds):
    """What the device could do is the most chats that end within the budget if they are sent together without one."""
    async with Pool(server.url, 100) as pool:
        budget_ms, could, rows = TIMES * await together_ms(pool, partial(chat, server)), 1, []
        while await together_ms(pool, partial(chat, server), could + 1, 3) <= budget_ms:
            could += 1
        for count in (50, 100):
            await asyncio.sleep(period_s := max(1, budget_ms / 500))
            replies = await each_period(pool, partial(chat, server, budget_ms), count, seconds, period_s)
            figures = score(replies, budget_ms)
            used = {"could_do": could, "percent_of_that": 100 * figures["on_time"] * count / len(replies) / could}
            rows.append({"burst": count} | figures | used)
    print_table(rows)


async def overload(server, seconds):
    """Poisson arrivals of chats, up to 20 times capacity."""
    async with Pool(server.url, 50) as pool:
        rows = []
        for load in (0.5, 1, 2, 5, 20):
            budget_ms = TIMES * await together_ms(pool, partial(chat, server))
            most = await capacity(pool, partial(chat, server))
            figures = score(await poisson(pool, partial(chat, server, budget_ms), load * most, seconds), budget_ms)
            used = {"capacity": most, "percent_of_that": 100 * figures["on_time"] / seconds / most}
            rows.append({"load": load} | figures | used)
    print_table(rows)


async def recovery(server, seconds):
    """Ordinary requests begin one second after a disturbance has ended: chats at 0.2 of capacity, and embeddings."""

    async def freeze(processes):
        busy = asyncio.gather(
            pool.ask(chat(server, max_tokens=200)), poisson(pool, partial(chat, server, budget_ms), most / 2, FREEZE_S)
        )
        await asyncio.sleep(0.2)  # so that it is stopped in the middle of a step
        try:
            for process in processes:
                process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(FREEZE_S)
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)
        resumed_s = time.perf_counter()
        await asyncio.wait([busy], timeout=0.9 * PAUSE_S)
        return resumed_s, busy

    async def ended(disturbance):
        return max((x.due_s for x in await disturbance), default=time.perf_counter()), asyncio.sleep(0)

    async with Pool(server.url, 100) as pool:
        budget_ms = TIMES * await together_ms(pool, partial(chat, server))
        most, burst_ms = await capacity(pool, partial(chat, server)), 2 * await together_ms(pool, embed, 50)
        disturbances = {
            "nothing": lambda: ended(each_period(pool, embed, 1, 1)),
            "bursts of embeddings": lambda: ended(each_period(pool, partial(embed, burst_ms), 50, STORM_S)),
            "bursts of chats": lambda: ended(each_period(pool, partial(chat, server, budget_ms), 100, STORM_S)),
            "a flood": lambda: ended(poisson(pool, partial(chat, server, budget_ms), 20 * most, STORM_S)),
            "a frozen server": lambda: freeze(server.family),
            "a frozen front end": lambda: freeze(server.family[:1]),
        }
        rows, length_s = [], seconds / 8
        for label, disturb in disturbances.items():
            ended_s, rest = await disturb()
            await asyncio.sleep(ended_s + PAUSE_S - time.perf_counter())
            chats, embeddings = await asyncio.gather(
                send([(at_s, pool, chat(server, budget_ms)) for at_s in (0, *arrivals(most / 5, length_s))]),
                poisson(pool, partial(embed, ROBOT_MS), ROBOT_RATE / 2, length_s),
            )
            await rest
            rows.append({"after": label, "of": "chats"} | score(chats, budget_ms))
            rows.append({"after": label, "of": "embeddings"} | score(embeddings, ROBOT_MS))
    print_table(rows)


def be_noisy(server, key, kind, rate, budget_ms, seconds, ready):
    """Runs in a process of its own, so that it does not slow the other tenant's client. Returns the statuses."""

    def again(request):
        end_s = time.perf_counter() + seconds
        while time.perf_counter() < end_s:
            yield request

    async def run():
        async with Pool(server.url, 20) as pool:
            if rate:
                make = partial(chat, server) if kind == "chats" else embed
                noise = send([(at_s, pool, make(budget_ms, key)) for at_s in arrivals(rate, seconds)])
            elif kind == "200 callers":
                noise = in_turn(pool, again(embed(budget_ms, key)), 200)
            elif kind == "60 MB bodies":
                messages = [{"role": "user", "content": (" ".join(WORDS) * 20)[:967]}] * 60_000
                noise = in_turn(pool, again(post("/v1/chat/completions", {"model": "chat", "messages": messages}, key)))
            else:
                body = {"model": "embed", "input": [embedding(8)["input"] for _ in range(4096)]}
                noise = in_turn(pool, again(post("/v1/embeddings", body | {"encoding_format": "float"}, key)))
            gc.freeze()
            ready.set()
            return await noise

    return Counter(reply.status for reply in uvloop.run(run()))


def reserve(http, part):
    ok(http.patch("/v1/admin/tenants/robots", json={"reserved": part}))


def honesty(http, replies):
    """Of the answers that their traces call on time, how late the client had them, from when it really sent them."""
    traced, query = set(), {"tenant": "robots", "limit": 1000}
    while page := ok(http.get("/v1/traces", params=query))["data"]:
        traced |= {trace["id"] for trace in page if trace["on_time"]}
        query["after"] = page[-1]["id"]
    over = [(reply.ended_s - reply.sent_s) * 1000 - ROBOT_MS for reply in replies if reply.id in traced]
    return {"traced_on_time": len(over), "but_late": sum(ms > 0 for ms in over), "by_most_ms": max([0.0, *over])}


async def neighbours(server, seconds):
    """A tenant with half of the server reserved sends embeddings. The floods are at ten times capacity, with as
    many connections as that takes. The 200 callers send an embedding again as soon as they have a reply."""
    context, rows = multiprocessing.get_context("spawn"), []
    with (
        httpx.Client(base_url=server.url, headers=bearer(servers.KEY), timeout=60) as http,
        ProcessPoolExecutor(1, context) as process,
        context.Manager() as manager,
    ):
        loud, robots = (bearer(new_key(http, name))["Authorization"] for name in ("loud", "robots"))
        reserve(http, 0.5)
        async with Pool(server.url, 10) as pool:
            chat_ms, chats = await together_ms(pool, partial(chat, server)), await capacity(pool, partial(chat, server))
            kinds = {"none": (), "60 MB bodies": (0, None), "4,096 texts": (0, None), "200 callers": (0, ROBOT_MS)}
            kinds |= {"chats": (10 * chats, 3 * chat_ms), "embeddings": (10 * await capacity(pool, embed), ROBOT_MS)}
            for kind, terms in kinds.items():
                ready = manager.Event()
                noise = terms and process.submit(be_noisy, server, loud, kind, *terms, seconds + PAUSE_S, ready)
                while noise and not (ready.wait(0.1) or noise.done()):
                    pass
                await asyncio.sleep(PAUSE_S)
                replies = await poisson(pool, partial(embed, ROBOT_MS, robots), ROBOT_RATE, seconds)
                statuses = await asyncio.wrap_future(noise) if noise else {}
                await asyncio.sleep(PAUSE_S)
                theirs = {"its_statuses": [f"{status}:{count}" for status, count in sorted(statuses.items())]}
                rows.append({"neighbour": kind} | score(replies, ROBOT_MS) | honesty(http, replies) | theirs)
        reserve(http, 0)
    print_table(rows)


def spent_ms(server):
    """Processor time so far outside the model's threads, by thread and by whether that is an engine's."""
    spent = Counter()
    for process in server.family:
        with contextlib.suppress(OSError, psutil.Error):  # a worker may end meanwhile
            is_engine = "substrate.server.engine" in " ".join(process.cmdline())
            for task in Path(f"/proc/{process.pid}/task").iterdir():
                if (task / "comm").read_text().strip() != "substrate-pool":
                    spent[task.name, is_engine] = int((task / "schedstat").read_text().split()[0]) / 1e6
    return spent


async def costs(server, seconds):
    """Processor time outside the model's threads, in all of the server's processes and in its engines alone."""

    async def row(label, work, status=None, each=1):
        before, replies = spent_ms(server), await work
        await asyncio.sleep(0.2)  # for the traces to be written
        assert not status or {reply.status for reply in replies} == {status}, Counter(x.status for x in replies)
        spent, count = spent_ms(server) - before, each * len(replies) or 1
        engines = [ms for (_, is_engine), ms in spent.items() if is_engine]
        in_engines = {"in_engines_us": 1000 * sum(engines) / count if engines else None}
        return {"for": label, "count": count, "in_all_us": 1000 * spent.total() / count} | in_engines

    async with Pool(server.url, 50) as pool:
        chat_ms, length_s = TIMES * await together_ms(pool, partial(chat, server)), seconds / 6
        chats, embeddings = await capacity(pool, partial(chat, server)), await capacity(pool, embed, 300)
        answers = [chat(server, max_tokens=200) for _ in range(int(length_s) or 1)]
        words = [embed(tokens=3) for _ in range(int(200 * length_s))]
        hopeless = partial(chat, server, chat_ms, max_tokens=HOPELESS_TOKENS)
        rows = [
            await row("a token of an unstreamed answer", in_turn(pool, answers), 200, 200),
            await row("a lone one-word embedding", in_turn(pool, words), 200),
            await row("a refusal, 500 a second", poisson(pool, hopeless, 500, length_s), 503),
            await row("an embedding, at capacity", poisson(pool, partial(embed, 100), embeddings, length_s)),
            await row("an embedding, 32 in flight", in_turn(pool, [embed(200) for _ in 3 * words], 32)),
            await row("a chat, at 20 times", poisson(pool, partial(chat, server, chat_ms), 20 * chats, length_s)),
        ]
    print_table(rows)


async def memory(server, _):
    """After a few requests of each kind. PSS counts a page that processes share once, and RSS in each of them."""
    async with Pool(server.url) as pool:
        await in_turn(pool, [make() for make in (partial(chat, server), embed) for _ in range(20)], 4)
    sizes = {f"{x.pid} {' '.join(x.cmdline()[1:4])[:40]}": x.memory_full_info() for x in server.family}
    rows = [{"process": name, "rss_mb": size.rss / 1e6, "pss_mb": size.pss / 1e6} for name, size in sizes.items()]
    print_table([*rows, {"process": "all"} | {name: sum(row[name] for row in rows) for name in ("rss_mb", "pss_mb")}])


SCENARIOS = memory, costs, embedding_bursts, chat_bursts, overload, recovery, neighbours
