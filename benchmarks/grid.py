"""What a hop costs, what a second node gives, and how soon a loss or a revocation is known. All with real processes.

python -m benchmarks.grid [--rounds 5] [SCENARIO ...]
"""

import contextlib
import os
import random
import re
import time
from statistics import median

import psutil
import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.offers import embedding, offer
from substrate.cli.bench.summary import percentile
from substrate.cli.output import print_table
from tests.support.admin import bearer, new_key, ok
from tests.support.grids import computed_by, grid_of
from tests.support.load import load_on
from tests.support.servers import serving

EMBED = f"embed={servers.MODELS['embed']}"
TOKENS, TIMES, STRETCH_S = 128, 10, 5  # the budget is TIMES a request's time alone
LOAD = 1.25  # offered, over what the nodes could do if each were as fast as one that has a caller to itself


@contextlib.contextmanager
def pinned_to(core):
    """For the processes that are started meanwhile."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[core]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def embed_ms(http, tokens, **fields):
    """Its whole time, and the part of that which was not its steps'."""
    reply = http.post("/v1/embeddings", json=embedding(tokens, encoding_format="base64", **fields))
    assert ok(reply)["usage"]["total_tokens"] == tokens
    elapsed_ms = reply.elapsed.total_seconds() * 1000
    return elapsed_ms, elapsed_ms - float(re.search(r"compute;dur=([\d.]+)", reply.headers["Server-Timing"])[1])


def hop(rounds):
    """One caller asks the node that has the model and one that has not, in turns of twenty. Steps' time is left out."""
    rows = []
    with grid_of(front=[], back=[EMBED]) as grid:
        for tokens in (16, TOKENS):
            times = {"back": [], "front": []}
            for node in [*times] * 5 * rounds:
                times[node] += [embed_ms(grid[node], tokens, budget_ms=1000)[1] for _ in range(20)]
            for p in (50, 99):
                direct, passed = (percentile(each, p) for each in times.values())
                rows.append({"tokens": tokens, "percentile": p, "direct_ms": direct, "hop_ms": passed})
                rows[-1]["added_ms"] = f"{passed - direct:.2f}"
    print_table(rows)


def scale(rounds):
    """A server that stands alone and a Grid of two take short turns, since the machine's speed drifts."""

    def stretch(urls, nodes):
        before, started = [sum(each.cpu_times()[:2]) for each in others], time.perf_counter()
        budget_ms = TIMES * alone_ms
        results = uvloop.run(offer(urls, LOAD * nodes * 1000 / alone_ms, STRETCH_S, TOKENS, budget_ms))
        span_s = time.perf_counter() - started
        shares = [100 * (sum(x.cpu_times()[:2]) - y) / span_s for x, y in zip(others, before, strict=True)]
        return sum(status == 200 and ms <= budget_ms for status, ms in results) / span_s, *shares

    earlier = set((client := psutil.Process()).children())
    with grid_of() as grid, contextlib.ExitStack() as stack:
        others = client, *set(client.children()) - earlier  # which is NATS
        with pinned_to(0):
            one = stack.enter_context(serving(EMBED, "--threads", 1))
            urls = [grid.start("a", EMBED).url]
        with pinned_to(1):
            urls.append(grid.start("b", EMBED).url)
        http, seen = stack.enter_context(one.http()), {2: [], 1: []}
        for _ in range(3 * rounds):
            with grid.frozen("a"), grid.frozen("b"):
                alone_ms = median(embed_ms(http, TOKENS)[0] for _ in range(11))
                single, *_ = stretch([one.url], 1)
            grid.wait_for_health()
            for entries, figures in seen.items():
                figures.append((single, *stretch(urls[:entries], 2)))
    rows = []
    for entries, figures in seen.items():
        ratios = sorted(double / single for single, double, *_ in figures)
        names = "one_per_s", "two_per_s", "client_percent", "nats_percent"
        rows.append({"entries": entries} | dict(zip(names, map(median, zip(*figures, strict=True)), strict=True)))
        rows[-1]["ratio"] = f"{median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    print_table(rows)


def losses(rounds):
    """Eight callers, half of them with a budget, ask a node that passes their requests on to two others."""

    @contextlib.contextmanager
    def killed(name):
        grid.kill(name)
        yield
        grid.restart(name)

    rows, chat = [], [f"chat={servers.SMALL}"]
    with grid_of(front=[], a=chat, b=chat) as grid:
        for label, fault in (("kill -9", killed), ("SIGSTOP", grid.frozen)):
            noticed, outcomes = [], []
            for _ in range(rounds):
                with load_on(grid.servers["front"].url, model="chat", budgets_ms=(None, 700) * 4, max_tokens=4) as load:
                    load.wait_for(5, "a")
                    time.sleep(random.random())
                    struck = time.monotonic()
                    with fault("a"):
                        while grid.nodes("front")["a"]["healthy"]:
                            time.sleep(0.005)
                        noticed.append((time.monotonic() - struck) * 1000)
                        load.wait_for(20)
                        outcomes += load
                grid.wait_for_health()
            late = [(x.ended_s - x.sent_s) * 1000 - x.budget_ms for x in outcomes if x.budget_ms]
            best_effort = [x.response.is_success for x in outcomes if not x.budget_ms]
            rows.append({"fault": label, "noticed_ms": median(noticed), "slowest_ms": max(noticed)})
            rows[-1] |= {"with_budget": len(late), "latest_past_deadline_ms": max(late)}
            rows[-1] |= {"best_effort": len(best_effort), "failed": best_effort.count(False)}
    print_table(rows)


def revocation(rounds):
    """From sending the revocation to one node, until the two others have refused the key. NATS has three servers."""
    times = []
    with grid_of(nats_servers=3, a=[EMBED], b=[], c=[]) as grid:
        for _ in range(20 * rounds):
            key, body = new_key(grid["a"], "t"), embedding(16)
            computed_by(grid["c"].post("/v1/embeddings", json=body, headers=bearer(key)))
            started = time.perf_counter()
            ok(grid["a"].delete(f"/v1/admin/keys/{ok(key)['id']}"))
            assert {grid[x].post("/v1/embeddings", json=body, headers=bearer(key)).status_code for x in "bc"} == {401}
            times.append((time.perf_counter() - started) * 1000)
    print_table([{"revocations": len(times), "median_ms": median(times), "slowest_ms": max(times)}])


SCENARIOS = hop, scale, losses, revocation


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for scenario in announced(options.scenarios):
        scenario(options.rounds)


if __name__ == "__main__":
    main()
