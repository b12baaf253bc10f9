"""A lone caller's wait for its first token, beside llama-server; and how much of a request is not the model.

    python -m benchmarks.latency [--requests 300] [MODEL ...]

No prompt repeats. The servers take turns of ten requests.
"""

import asyncio
import re
import time

import uvloop

from benchmarks import servers
from benchmarks.command import parser_for
from substrate.cli.bench.load import open_session, stream_one
from substrate.cli.bench.summary import percentile

_TURN = 10


def cells(times_ms):
    return f"{percentile(times_ms, 50):.1f} | {percentile(times_ms, 99):.1f}"


async def first_tokens(session, sides, prompt_tokens, requests):
    times_ms = {side: [] for side in sides}
    for _ in range(requests // _TURN):
        for side in sides:
            await asyncio.sleep(0.05)  # the other side's threads may still be spinning
            samples = [await stream_one(session, side.workload(prompt_tokens, 1)) for _ in range(_TURN)]
            times_ms[side] += [sample.first_token_s * 1000 for sample in samples]
    return " | ".join(map(cells, times_ms.values()))


async def spent_ms(session, workload):
    """By the client's clock, with the server's own account."""
    started = time.perf_counter()
    async with session.post(f"{workload.url}/v1/completions", json=workload.body(), raise_for_status=True) as response:
        await response.read()
    timing = re.findall(r"(\w+);dur=([\d.]+)", response.headers["Server-Timing"])
    return {"client": (time.perf_counter() - started) * 1000} | {name: float(ms) for name, ms in timing}


async def compare(name, ours, peer, requests):
    async with open_session(ours.workload(1, 1)) as session:
        print("| model | prompt tokens | p50 | p99 | llama-server: p50 | p99 |\n|---|---|---|---|---|---|")
        for tokens in (8, 16, 32, 128):
            print(f"| {name} | {tokens} | {await first_tokens(session, (ours, peer), tokens, requests)} |", flush=True)
        short = [await spent_ms(session, ours.workload(16, 1)) for _ in range(requests)]
        long = [await spent_ms(session, ours.workload(16, 64)) for _ in range(requests // _TURN)]
    print(f"\n| {name} | p50 | p99 |\n|---|---|---|")
    print(f"| a request, less the device's time | {cells([x['client'] - x['device'] for x in short])} |")
    print(f"| of that, inside the server | {cells([x['total'] - x['device'] for x in short])} |")
    print(f"| between two steps | {percentile([(x['compute'] - x['device']) / 64 for x in long], 50):.2f} | |")
    print(f"| a step itself | {percentile([x['device'] / 64 for x in long], 50):.2f} | |\n")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=[servers.SMALL, servers.MEDIUM])
    parser.add_argument("--requests", type=int, default=300)
    options = parser.parse_args()
    print(f"{servers.hardware()}; milliseconds\n")
    for model in options.models:
        with servers.substrate(model) as ours, servers.llama_server(model, slots=1) as peer:
            uvloop.run(compare(model.split("/")[-1], ours, peer, options.requests))


if __name__ == "__main__":
    main()
