"""Soaks a Grid, and ends with status 1 unless all was well.

python -m benchmarks.soak [--minutes 30] [--seed 0] [--rate 60] [--tiny] [--keep FILE]
"""

import argparse
import asyncio
import itertools
import random
import sys
import time
from collections import Counter
from pathlib import Path

import msgspec

from benchmarks.soak.disk import enter_own_namespace

if __name__ == "__main__":
    enter_own_namespace()  # before the slow imports, which would be done twice

from benchmarks.soak import evidence
from benchmarks.soak.cases import COUNT, MARKS, all_cases
from benchmarks.soak.faults import Faults
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.load import Load
from benchmarks.soak.protocols import noting_sdk_ids
from benchmarks.soak.stage import NODES, staged
from benchmarks.soak.verdict import MIB, judge

ROUND_S = 60
_SHOWN = 10  # findings of one check


async def soak(stage, ledger, options):
    draw, cases = random.Random(options.seed), all_cases(not options.tiny)
    load = Load(stage, ledger, cases, draw)
    faults = Faults(stage, load, ledger, draw)
    for node in NODES:
        await load.renew_keys(node)
    async with load.connected():
        for referred in ([case for case in cases if case.model in stage.versions], [*cases, COUNT]):
            for model in stage.versions:
                await faults.swap(model)
            await load.take_references(referred)
    await rest(stage, ledger, "before the load")

    harms = faults.kill_node, faults.fill_disk, faults.kill_children  # however short a soak, each has a round
    seconds, end = min(ROUND_S, options.minutes * 60 / len(harms)), time.monotonic() + options.minutes * 60
    for number, harm in enumerate(itertools.cycle(harms), 1):
        async with load.connected(), asyncio.TaskGroup() as tasks:
            stop, whole = asyncio.Event(), tasks.create_task(asyncio.sleep(seconds))
            tasks.create_task(load.run(options.rate, stop))
            tasks.create_task(faults.keep_swapping(stop))
            await asyncio.sleep(draw.uniform(0.1, 0.3) * seconds)
            tasks.create_task(faults.ask_for_capacity())
            await harm(seconds / 5)
            await whole
            stop.set()
        ledger.deaths += [node for node, server in stage.grid.servers.items() if server.process.poll() is not None]
        if ledger.deaths:
            return
        for model in stage.versions:  # with the harm over, these must reach every node
            await faults.swap(model)
        await rest(stage, ledger, f"round {number}")
        if number >= len(harms) and time.monotonic() > end:
            return


async def rest(stage, ledger, title):
    rests = await asyncio.gather(*(asyncio.to_thread(evidence.rest_of, stage, node) for node in NODES))
    ledger.rests += rests
    look_for_prompts(stage, ledger)
    print(f"{title}: {len(ledger.calls):,} requests")
    for each in rests:
        sums = (
            sum(getattr(x, what) for x in each.processes) for what in ("memory", "shared", "descriptors", "threads")
        )
        memory, shared, descriptors, threads = sums
        memory += sum(x.buffers_filled for x in each.processes)
        sizes = f"{memory // MIB} MiB, {shared // MIB} shared, {descriptors} descriptors, {threads} threads"
        print(f"  {each.node:6} {len(each.processes):2} processes, {sizes}", flush=True)


def look_for_prompts(stage, ledger):
    """In the nodes' data, NATS's, the logs, and shared memory, where nothing of a request that has ended may stay."""
    places = {path: str(path) for path in [*stage.grid.folder.rglob("*"), *(path for _, path in stage.logs)]}
    for node in stage.grid.servers:
        for process, role in stage.processes(node).items():
            places |= dict.fromkeys(evidence.shared_files(process), f"the shared memory of {node}'s {role}")
    ledger.exposed |= {places[path] for path in evidence.files_holding(MARKS, places)}


def run(options):
    ledger = Ledger()
    with staged(not options.tiny) as stage, noting_sdk_ids():
        print("The nodes are ready.", flush=True)
        try:
            asyncio.run(soak(stage, ledger, options))
            for node in ledger.deaths:
                stage.grid.kill(node)
            ledger.books = evidence.books_of(stage.grid)
            ledger.exits = evidence.stop(stage.grid)
            look_for_prompts(stage, ledger)
        finally:
            for node, path in stage.logs:
                ledger.logs[node] = ledger.logs.get(node, "") + path.read_text()
            if options.keep:
                options.keep.write_bytes(msgspec.msgpack.encode(ledger))
    return ledger


def report(ledger):
    """Whether it passed."""
    faults = ["node killed"] * len(ledger.kills) + ["disk full"] * len(ledger.full_disks)
    for name, endings in {
        "requests": [call.error or call.ending for call in ledger.calls],
        "swaps": [swap.error or ("done but for a node" if swap.reason else "done") for swap in ledger.swaps],
        "faults": faults + [f"{kill.role} killed" for kill in ledger.child_kills],
    }.items():
        print(f"\n{len(endings):,} {name}:", ", ".join(f"{n:,} {what}" for what, n in Counter(endings).most_common()))
    print()
    findings = judge(ledger)
    for check, found in findings.items():
        print(f"FAILED  {check} ({len(found):,})" if found else f"passed  {check}")
        for finding in found[:_SHOWN]:
            print(f"        {finding}")
    return not any(findings.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of what is sent, and when; timing is the machine's")
    parser.add_argument("--rate", type=float, default=60, help="requests a second, beside the bursts")
    parser.add_argument("--tiny", action="store_true", help="only seeded models, so no segmentation")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="where to write the ledger, as MessagePack")
    sys.exit(0 if report(run(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
