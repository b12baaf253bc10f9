"""A policy beside LeRobot; SmolVLA's budget beside chat; and the example arm while its server is frozen, killed and
restarted. The checkpoints that LeRobot saves for `speed` are kept with the peers, and π0.5's takes 9 GB.

python -m benchmarks.robots [speed] [chat] [tiny] [smolvla] [--policy smolvla|pi05|act] [--weights int8 bf16]
"""

import asyncio
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.peers.seeded_policies import DELAY, seeded_request
from substrate import AsyncClient, BudgetError, Client
from substrate.cli.bench.summary import percentile
from substrate.cli.output import print_table
from tests.support.policies import OBSERVATION, make_smolvla, make_tiny_policy

UP_S, DOWN_S = 25, 8  # each stretch, for a chunk that is shorter than these
RESTART_S = 15  # that the arm allows for the server's second start
ARM = Path(__file__).parents[1] / "examples" / "arm.py"
LEROBOT = ".venv/lerobot/bin/python", "-m", "benchmarks.peers.lerobot_policies"


def saved_by_lerobot(policy):
    if not (folder := servers.PEERS / f"lerobot-{policy}").exists():
        subprocess.run([*LEROBOT, "make", policy, unfinished := folder.with_suffix(".partial")], check=True)
        unfinished.rename(folder)
    return folder


def lerobots_answers(folder, dtype, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "answers.npz")
        subprocess.run([*LEROBOT, "time", folder, dtype, str(rounds), str(servers.THREADS), out], check=True)
        return dict(np.load(out))


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def our_figures(folder, weights, rounds, expected):
    """Guided chunks and plain ones take turns. The jump is at the first action of the new chunk that would run."""
    config, times = json.loads((folder / "config.json").read_text()), {"plain": [], "guided": []}
    with (
        servers.substrate({"arm": folder}, weights) as server,
        Client(api_key=servers.KEY, base_url=server.url) as client,
    ):

        def timed(kind, request):
            started = time.perf_counter()
            actions = np.array(client.act("arm", **request))
            times[kind].append((time.perf_counter() - started) * 1000)
            return actions

        actions, later = np.array(client.act("arm", **seeded_request(config))), seeded_request(config, 1)
        previous = expected["actions"][len(actions) // 2 :]
        for _ in range(rounds):
            plain = timed("plain", later)
            if "guided" in expected:
                guided = timed("guided", later | {"previous": previous, "delay": DELAY})
    row = {"median_ms": median(times["plain"]), "error_%": error_of(actions, expected["actions"])}
    if "guided" in expected:
        row["guided_error_%"] = error_of(guided, expected["guided"])
        row["jump_%"] = 100 * rms(guided[DELAY] - previous[DELAY]) / rms(plain[DELAY] - previous[DELAY])
        row["guidance_time_%"] = 100 * (median(times["guided"]) / row["median_ms"] - 1)
    return row


def error_of(actions, expected):
    return 100 * rms(actions - expected) / rms(expected)


def speed(options):
    """One side runs at a time. Errors are against LeRobot in float32, its only type for ACT on a processor."""
    policy, rounds = options.policy, options.rounds
    folder, is_flow = saved_by_lerobot(policy), policy != "act"
    theirs = {dtype: lerobots_answers(folder, dtype, rounds) for dtype in ["float32", *["bfloat16"] * is_flow]}
    expected = theirs["float32"]
    rows = {
        f"LeRobot {dtype}": {
            "median_ms": 1000 * median(x["times_s"]),
            "error_%": error_of(x["actions"], expected["actions"]),
        }
        for dtype, x in theirs.items()
    }
    fastest_ms = min(row["median_ms"] for row in rows.values())
    for weights in options.weights if is_flow else [None]:
        rows[f"Substrate {weights or 'float32'}"] = our_figures(folder, weights, rounds, expected)
    for name, row in rows.items():
        figures = row | {"time_ratio": row["median_ms"] / fastest_ms}
        print(f"{policy}, {name}:", ", ".join(f"{key} {value:.2f}" for key, value in figures.items()), flush=True)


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
        for task in chats:
            task.cancel()
    row = {"alone_ms": alone_ms, "budget_ms": 3 * alone_ms, "offered": count, "on_time": len(times)}
    print_table([row | {"median_ms": percentile(times, 50), "worst_ms": max(times, default=None)} | outcomes])


def outages(folder, rate):
    """The server counts as up from its readiness or its thaw, so the wait for the first chunk counts against it."""
    with tempfile.TemporaryDirectory() as data, servers.substrate({"arm": folder}, data=data) as first:
        port, seconds = int(first.url.rpartition(":")[2]), 3 * UP_S + 2 * DOWN_S + RESTART_S
        command = [sys.executable, "-u", ARM, "--rate", str(rate), "--seconds", str(seconds)]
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


def chat(_):
    """SmolVLA has a budget of three times its time alone, beside eight chats."""
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.substrate({"arm": make_smolvla(Path(folder)), "chat": servers.SMALL}) as server,
    ):
        uvloop.run(beside_chat(server))


def tiny(_):
    """The arm at 30 Hz, with a tiny policy."""
    with tempfile.TemporaryDirectory() as folder:
        outages(make_tiny_policy(Path(folder)), 30)


def smolvla(options):
    """The arm at --rate, with SmolVLA."""
    with tempfile.TemporaryDirectory() as folder:
        outages(make_smolvla(Path(folder)), options.rate)


SCENARIOS = speed, chat, tiny, smolvla


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--policy", choices=["smolvla", "pi05", "act"], default="smolvla")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", nargs="+", default=["int8"])
    parser.add_argument("--rate", type=float, default=10, help="of the arm with SmolVLA")
    options = parser.parse_args()
    for scenario in announced(options.scenarios):
        scenario(options)


if __name__ == "__main__":
    main()
