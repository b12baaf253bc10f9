"""SmolVLA beside PyTorch; its budget beside chat; and the example arm while its server is frozen, killed and restarted.

python -m benchmarks.robots [--rounds 7] [speed] [chat] [tiny] [smolvla]
"""

import argparse
import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import torch
import uvloop

from benchmarks import servers
from benchmarks.encoders import figures, race
from substrate import AsyncClient, BudgetError
from substrate.cli.output import print_table
from tests.support.policies import CASE, OBSERVATION, make_smolvla, make_tiny_policy
from tests.support.torch_policy import TorchPolicy

UP_S, DOWN_S = 25, 8  # each stretch, for a chunk that is shorter than these


async def speed(server, folder, rounds):
    async with AsyncClient(api_key=servers.KEY, base_url=server.url) as client:
        given = OBSERVATION | {"noise": CASE["noise"][0]}
        rivals = {"PyTorch": partial(TorchPolicy(folder), **given), "Substrate": partial(client.act, "arm", **given)}
        times, _ = await race(rivals, rounds, 1)
    print_table([figures(times, name, "PyTorch") for name in rivals])


async def beside_chat(server, count=40):
    async with AsyncClient(api_key=servers.KEY, base_url=server.url) as client:

        async def timed(**budget):
            started = time.perf_counter()
            await client.act("arm", **OBSERVATION, **budget)
            return (time.perf_counter() - started) * 1000

        async def keep_chatting(index):
            for turn in itertools.count():
                await client.generate("chat", f"{index} {turn}: tell a story", max_tokens=64, ignore_eos=True)
                outcomes["chats"] += 1

        alone_ms, outcomes, times = median([await timed() for _ in range(5)]), Counter(), []
        chats = [asyncio.create_task(keep_chatting(index)) for index in range(8)]
        for _ in range(count):
            await asyncio.sleep(alone_ms / 1000)
            try:
                times.append(await timed(budget_ms=3 * alone_ms))
            except BudgetError as error:
                outcomes[error.code] += 1
        for chat in chats:
            chat.cancel()
    row = {"alone_ms": alone_ms, "budget_ms": 3 * alone_ms, "offered": count, "on_time": len(times)}
    print_table([row | {"median_ms": median(times), "worst_ms": max(times)} | outcomes])


def outages(folder, rate):
    """The server counts as up from its readiness or its thaw, so the wait for the first chunk counts against it."""
    with tempfile.TemporaryDirectory() as data, servers.substrate({"arm": folder}, data=data) as first:
        port, seconds = int(first.url.rpartition(":")[2]), 3 * UP_S + 2 * DOWN_S + 15
        command = [sys.executable, "-u", "examples/arm.py", "--rate", str(rate), "--seconds", str(seconds)]
        environment = os.environ | {"SUBSTRATE_BASE_URL": first.url, "SUBSTRATE_API_KEY": servers.KEY}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as arm:
            lines, started, moments = [arm.stdout.readline()], time.monotonic(), [0.0]
            for wait_s, number in ((UP_S, signal.SIGSTOP), (DOWN_S, signal.SIGCONT), (UP_S, signal.SIGKILL)):
                time.sleep(wait_s)
                os.kill(first.pid, number)
                moments.append(time.monotonic() - started)
            time.sleep(DOWN_S)
            with servers.substrate({"arm": folder}, data=data, port=port) as second:
                moments += [time.monotonic() - started, seconds]
                lines += arm.stdout
                time.sleep(3)
                headers = {"Authorization": f"Bearer {servers.KEY}"}
                traces = httpx.get(f"{second.url}/v1/traces?limit=1000", headers=headers).json()["data"]
    changes = [(float(at), "service" in rest) for at, rest in re.findall(r"([\d.]+) s: (.*)", "".join(lines))]
    served = [(at, end) for (at, yes), (end, _) in itertools.pairwise([*changes, (seconds, False)]) if yes]
    up = list(zip(moments[::2], moments[1::2], strict=True))
    shared = sum(max(min(b, d) - max(a, c), 0) for (a, b), (c, d) in itertools.product(served, up))
    print(f"up during {[(round(a, 1), round(b, 1)) for a, b in up]}\n{''.join(lines)}", end="")
    print(f"served while up: {shared / sum(b - a for a, b in up):.1%}")
    print("fallbacks in the traces:", dict(Counter(each["fallback_reason"] for each in traces if each["fell_back"])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "chat", "tiny", "smolvla"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rate", type=float, default=10, help="of the arm with SmolVLA")
    options = parser.parse_args()
    torch.set_num_threads(servers.THREADS)
    print(servers.hardware())
    with tempfile.TemporaryDirectory() as folder:
        large, tiny = make_smolvla(Path(folder, "large")), make_tiny_policy(Path(folder, "tiny"))
        if {"speed", "chat"} & set(options.parts):
            with servers.substrate({"arm": large, "chat": servers.SMALL}) as server:
                if "speed" in options.parts:
                    uvloop.run(speed(server, large, options.rounds))
                if "chat" in options.parts:
                    uvloop.run(beside_chat(server))
        for name, policy, rate in (("tiny", tiny, 30), ("smolvla", large, options.rate)):
            if name in options.parts:
                print(f"\n{name} at {rate:g} Hz", flush=True)
                outages(policy, rate)


if __name__ == "__main__":
    main()
