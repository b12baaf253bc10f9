"""Is the capacity report right, and what does it cost?

python -m benchmarks.capacity [--turns 3] [--traces 1000000] [SCENARIO ...]
"""

import contextlib
import dataclasses
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.grid import EMBED, embed_ms, pinned_to
from benchmarks.offers import WORDS, Pool, arrivals, embedding, offer, post, send
from substrate.cli.output import print_table
from substrate.core.traces import Trace
from tests.support.admin import ok
from tests.support.grids import grid_of
from tests.support.servers import KEY, resident_bytes, serving

CHAT = f"chat={servers.SMALL}"
TURN_S, OFFER_S = 2.5, 2
TIMES = 6  # a budget is so many times a usual request's time alone


def chat(size, **fields):
    prompt = " ".join(random.choices(WORDS, k=size))
    return {"model": "chat", "prompt": prompt, "max_tokens": size // 3, "ignore_eos": True} | fields


def forecast(options):
    """One node of one thread is overloaded with requests of mixed sizes, and two get the same, in turns."""

    async def on_time(urls, timed, budget_ms):
        async with contextlib.AsyncExitStack() as stack:
            pools = [await stack.enter_async_context(Pool(url, 16)) for url in urls]
            replies = await send([(at_s, pools[n % len(pools)], data) for n, (at_s, data) in enumerate(timed)])
        return sum(reply.status == 200 and reply.ms <= budget_ms for reply in replies)

    rows, models = [], (EMBED, CHAT, "--no-speculation")
    with grid_of() as grid, contextlib.ExitStack() as stack:
        with pinned_to(0):
            one = stack.enter_context(serving(*models, "--threads", 1))
            urls = [grid.start("a", *models).url]
        with pinned_to(1):
            urls.append(grid.start("b", *models).url)
        http = stack.enter_context(one.http())
        for path, make, size, load in (
            *(("embeddings", embedding, 128, load) for load in (2, 3)),
            *(("completions", chat, 24, load) for load in (4, 6)),
        ):
            alone_ms = 1000 * median(
                http.post(f"/v1/{path}", json=make(size)).elapsed.total_seconds() for _ in range(7)
            )
            budget_ms, since, turns = TIMES * alone_ms, time.time(), []
            for _ in range(options.turns):
                times = arrivals(load * 1000 / alone_ms, TURN_S)
                bodies = [make(random.randint(size // 2, size * 3 // 2), budget_ms=budget_ms) for _ in times]
                timed = [(at_s, post(f"/v1/{path}", x, f"Bearer {KEY}")) for at_s, x in zip(times, bodies, strict=True)]
                turns.append(
                    [
                        len(timed),
                        *map(uvloop.run, (on_time([one.url], timed, budget_ms), on_time(urls, timed, budget_ms))),
                    ]
                )
            count, single, double = map(sum, zip(*turns, strict=True))
            (found,) = ok(http.get("/v1/capacity", params={"since": since}))["data"]
            shares = [each["on_time"] for each in found["with_nodes"]] or [1, 1]  # it forecasts only after a loss
            replayed, predicted = 100 * shares[0], 100 * shares[1]
            rows.append({"route": path, "requests": count, "one": 100 * single / count, "replayed": replayed})
            rows[-1] |= {"two": 100 * double / count, "predicted": predicted, "advice": found["advice"]}
    print_table(rows)


def cost(options):
    """A report over a day of copies of an overloaded server's traces, beside embeddings at half of its capacity."""

    def kept():
        results = uvloop.run(offer([server.url], 500 / alone_ms, OFFER_S, 128, TIMES * alone_ms))
        return [status == 200 and ms <= TIMES * alone_ms for status, ms in results if status != 503], len(results)

    def copy(n):
        trace, ago_s = real[-1 - n % len(real)], 80_000 * (1 - (n - n % len(real)) / options.traces)
        return dataclasses.replace(trace, id=f"{n:09}", time=trace.time - ago_s)

    with tempfile.TemporaryDirectory() as folder:
        with serving(EMBED) as server, server.http() as http:
            alone_ms = median(embed_ms(http, 128)[0] for _ in range(11))
            count = len(uvloop.run(offer([server.url], 2000 / alone_ms, OFFER_S, 128, TIMES * alone_ms)))
            real = [Trace(**each) for each in server.traces(min(count, 1000))]
        servers.store_traces(folder, map(copy, range(options.traces)))
        with serving(EMBED, "--data-dir", folder) as server, server.http() as http, ThreadPoolExecutor() as pool:
            quiet, before, sizes, ended = [kept() for _ in range(3)], resident_bytes(server), [], threading.Event()
            asking = pool.submit(http.get, "/v1/capacity")
            asking.add_done_callback(lambda _: ended.set())
            pool.submit(lambda: [sizes.append(resident_bytes(server)) for _ in iter(lambda: ended.wait(0.1), True)])
            beside = [kept() for _ in iter(ended.is_set, True)]
        reply = asking.result()
        print(f"{ok(reply)['data'][0]['requests']:,} traces in {reply.elapsed.total_seconds():.1f} s", end=", ")
        print(f"with {(max(sizes, default=before) - before) / 1e6:.0f} MB more: {ok(reply)['advice']}")
        for name, runs in ("before", quiet), ("meanwhile", beside):
            accepted = [each for some, _ in runs for each in some]
            print(f"{name}: {sum(n for _, n in runs)} offered, {len(accepted)} accepted, {accepted.count(False)} late")


SCENARIOS = forecast, cost


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--traces", type=int, default=10**6)
    options = parser.parse_args()
    for scenario in announced(options.scenarios):
        scenario(options)


if __name__ == "__main__":
    main()
