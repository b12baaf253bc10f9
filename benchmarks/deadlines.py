"""Are budgets kept? Everything is measured by the client, on SmolLM2-135M and all-MiniLM-L6-v2.

    python -m benchmarks.deadlines [--seconds 20] [--source OTHER_CHECKOUT/src] [SCENARIO ...]

A request is a 24-token prompt and an 8-token answer. Its budget is a multiple of its time alone, and load is a
multiple of capacity, which is the rate with six in flight and no budget. Both are measured again before each row,
because a shared machine's speed drifts.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from statistics import mean, median

import httpx
import uvloop

from benchmarks import disturbances, servers
from benchmarks.command import announced, parser_for
from substrate import Client
from substrate.cli.bench.load import closed_loop, open_session
from substrate.cli.bench.poisson import open_loop
from substrate.cli.bench.summary import percentile, score
from substrate.cli.output import print_table

SIZES = [(8, 2), (24, 8), (24, 8), (100, 4), (16, 32)]  # of the mix: prompt and answer tokens
LONG_PROMPT = 2000  # tokens, beside a paced stream
CALLS, REPORT_S = 100, 5  # of the SDK in each state of the server; and the wait for it to report those that fell back


async def alone_ms(workload):
    return median(sample.total_s for sample in (await closed_loop(workload, 1, 9))[0]) * 1000


async def capacity(workload):
    samples, elapsed_s = await closed_loop(workload, 6, 60)
    return len(samples) / elapsed_s


async def measure(server, times=6, sizes=((24, 8),)):
    """The mix with its budgets, and the capacity for it."""
    workloads = [server.workload(*size) for size in sizes]
    mix = [(workload, times * await alone_ms(workload)) for workload in workloads]
    return mix, 1 / mean([1 / await capacity(workload) for workload in workloads])


async def row(label, mix, rate, seconds, most_in_flight=None):
    figures = score(await open_loop(mix, rate, seconds, most_in_flight), rate, seconds)
    shown = ("rate", "offered", "refused", "missed", "kept_percent", "on_time_per_s")
    await asyncio.sleep(0.5)
    return label | {"budget_ms": median(budget for _, budget in mix)} | {name: figures[name] for name in shown}


async def sweep(server, seconds, times, sizes=((24, 8),)):
    """The loads take turns, in two rounds, so that drift falls on all alike."""
    totals = {}
    for loads in ((0.5, 1, 2, 5), (5, 2, 1, 0.5)):
        mix, most = await measure(server, times, sizes)
        for load in loads:
            totals.setdefault(load, []).append(await row({}, mix, load * most, seconds / 2))
    rows = []
    for load, halves in totals.items():
        counts = {name: sum(half[name] for half in halves) for name in ("offered", "refused", "missed")}
        kept = 100 - 100 * counts["missed"] / max(counts["offered"] - counts["refused"], 1)
        means = {name: mean(half[name] for half in halves) for name in ("budget_ms", "on_time_per_s")}
        rows.append({"budget": f"{times}x", "load": load} | counts | {"kept_percent": kept} | means)
    return rows


async def budgets(server, seconds):
    """Three times a request's time alone, and ten times."""
    print_table([*await sweep(server, seconds / 2, 3), *await sweep(server, seconds / 2, 10)])


async def mixed(server, seconds):
    """Requests of several sizes, each with a budget of six times its time alone."""
    print_table(await sweep(server, seconds, 6, SIZES))


async def peer(server, seconds):
    """The same requests, budget and rate for both. The cap refuses in the client, which costs llama-server nothing."""
    with servers.llama_server(servers.SMALL) as llama:
        await alone_ms(llama.workload(24, 8))
        ((workload, budget_ms),), most = await measure(server)
        theirs = [(replace(workload, url=llama.url), budget_ms)]
        rows = []
        for cap in (1, 2, 3, 4, None):
            rows.append(await row({"server": f"llama-server, cap {cap}"}, theirs, 2 * most, seconds / 2, cap))
            if cap in (1, 3):
                rows.append(await row({"server": "Substrate"}, [(workload, budget_ms)], 2 * most, seconds / 2))
        print_table(rows)


async def pace(server, seconds):
    """A stream is promised a third of its own speed, beside one long prompt after another."""
    workload, prompts = server.workload(24, 200), []
    samples, _ = await closed_loop(workload, 1, 2)
    pace_ms = 3 * median((s.total_s - s.first_token_s) / (s.output_tokens - 1) for s in samples) * 1000

    async def long_prompts():
        while not prompts or time.monotonic() < end:
            prompts.extend((await closed_loop(server.workload(LONG_PROMPT, 1), 1, 1))[0])

    rival, tokens, late, refused, end = asyncio.create_task(long_prompts()), 0, 0, 0, time.monotonic() + seconds
    async with open_session(workload) as session:
        while time.monotonic() < end:
            # With logprobs, even a token that completes no character is an event.
            body = workload.body() | {"stream": True, "logprobs": 0, "token_budget_ms": pace_ms}
            async with session.post(f"{server.url}/v1/completions", json=body) as response:
                times = [time.monotonic() * 1000 async for line in response.content if line.startswith(b"data: {")]
            servers.check_understood(response.status)
            refused += response.status != 200
            tokens, late = tokens + len(times), late + sum(at > times[0] + n * pace_ms for n, at in enumerate(times))
            await asyncio.sleep(0.05)
    await rival
    prompt_s = median(sample.total_s for sample in prompts)
    figures = {"pace_ms": pace_ms, "tokens": tokens, "late": late, "streams_refused": refused}
    print_table([figures | {"prompts_finished": len(prompts), "prompt_s": prompt_s}])


async def overhead(server, seconds):
    """At half load. Among the requests go others that must be refused, and others to a handler that does nothing."""
    with servers.bare_handler() as bare:
        mix, most = await measure(server)
        (workload, budget_ms) = mix[0]
        answered, refused, idle = await asyncio.gather(
            open_loop(mix, most / 2, 2 * seconds),
            open_loop([(replace(workload, max_tokens=disturbances.HOPELESS_TOKENS), budget_ms)], 10, 2 * seconds),
            open_loop([(replace(workload, url=bare.url), budget_ms)], 10, 2 * seconds),
        )
    answered = [(o.latency_ms - o.server_ms["queue"], o.server_ms) for o in answered if o.outcome == "on time"]
    times = {
        "outside steps and queueing": [rest - server_ms["compute"] for rest, server_ms in answered],
        "  of it, inside the server": [ms["total"] - ms["queue"] - ms["compute"] for _, ms in answered],
        "  with the Python of its steps": [rest - server_ms["device"] for rest, server_ms in answered],
        "a refusal": [offer.latency_ms for offer in refused],
        "bare aiohttp handler": [offer.latency_ms for offer in idle],
    }
    print_table(
        [{"ms": name, "n": len(ms)} | {f"p{p}": percentile(ms, p) for p in (50, 90, 99)} for name, ms in times.items()]
    )


async def rival(server, seconds):
    """At 0.7 of capacity, a busy process for each core runs for half of `seconds`: by default, from second 6 to 16."""
    edges_s = [each * seconds / 20 for each in (0, 6, 8, 16, 18, 21, 26)]
    for own_session in (False, True):  # Linux may weigh a session as a whole
        mix, most = await measure(server)
        offers = asyncio.create_task(open_loop(mix, 0.7 * most, edges_s[-1]))
        await asyncio.sleep(edges_s[1])
        hogs = [_hog(own_session, seconds) for _ in range(servers.THREADS)]
        try:
            await asyncio.sleep(seconds / 2)
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()
        rows = []
        for start, end in itertools.pairwise(edges_s):
            figures = score([offer for offer in await offers if start <= offer.at_s < end], 0, end - start)
            shown = {name: figures[name] for name in ("offered", "refused", "missed", "on_time_per_s")}
            rows.append({"own_session": own_session, "seconds": f"{start:g} to {end:g}"} | shown)
        print_table(rows)


async def fallback(_, seconds):
    """How long after its deadline the SDK returns, and whether each such call is later in the traces exactly once."""
    hopeless = {"max_tokens": disturbances.HOPELESS_TOKENS, "budget_ms": 100}

    def calls(server):
        client, lateness = clients.enter_context(Client(api_key=servers.KEY, base_url=server.url)), []
        for _ in range(CALLS):
            started = time.perf_counter()
            assert client.generate("chat", "Hello", **hopeless, fallback=bool) is False
            lateness.append((time.perf_counter() - started) * 1000 - 100)
        return lateness

    def traces(server):
        time.sleep(REPORT_S)
        url, headers = f"{server.url}/v1/traces?limit=1000", server.workload(1, 1).headers
        return httpx.get(url, headers=headers).json()["data"]

    with tempfile.TemporaryDirectory() as data, contextlib.ExitStack() as clients:
        with servers.substrate(servers.SMALL, data=data) as server:
            lateness = {"refusing": calls(server)}
            os.kill(server.pid, signal.SIGSTOP)
            lateness["frozen"] = calls(server)
            os.kill(server.pid, signal.SIGCONT)
            traces(server)
        lateness["killed"] = calls(server)
        with servers.substrate(servers.SMALL, data=data, port=httpx.URL(server.url).port) as server:
            stored = traces(server)
    print_table(
        [{"server": name, "ms_after_deadline_p50": median(ms), "max": max(ms)} for name, ms in lateness.items()]
    )
    print(f"{3 * CALLS} calls; {len(stored)} traces, of which {sum(trace['fell_back'] for trace in stored)} fell back")


def _hog(own_session, most_s):
    spin = f"import time\nend = time.time() + {most_s}\nwhile time.time() < end: pass"
    return subprocess.Popen([sys.executable, "-Sc", spin], start_new_session=own_session)


SCENARIOS = *disturbances.SCENARIOS, budgets, mixed, peer, pace, overhead, rival, fallback


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--seconds", type=float, default=20, help="for each row")
    parser.add_argument("--threads", type=int, default=servers.THREADS, help="of the servers")
    parser.add_argument("--source", help="the src folder of another checkout, for the servers to run")
    options = parser.parse_args()
    if options.source:
        os.environ["PYTHONPATH"] = options.source
    servers.THREADS = options.threads
    with servers.substrate({name: servers.MODELS[name] for name in ("chat", "embed")}) as server:
        for scenario in announced(options.scenarios):
            uvloop.run(scenario(server, options.seconds))


if __name__ == "__main__":
    main()
