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
from benchmarks.soak.cases import MARKER, all_cases
from benchmarks.soak.faults import Faults
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.load import Load
from benchmarks.soak.protocols import noting_sdk_ids
from benchmarks.soak.stage import NODES, staged
from benchmarks.soak.verdict import MIB, judge

ROUND_S, FEWEST_ROUNDS = 60, 3
_SHOWN = 10  # findings of one check


async def soak(stage, ledger, options):
    draw, cases = random.Random(options.seed), all_cases(not options.tiny)
    load = Load(stage, ledger, cases, draw)
    faults = Faults(stage, load, ledger, draw)
    for node in NODES:
        await load.renew_keys(node)
    async with load.connected():
        for version in (0, 1):
            for model in stage.versions:
                await faults.swap(model, version)
            await load.take_references([case for case in cases if version or case.model in stage.versions])

    seconds = min(ROUND_S, options.minutes * 60 / FEWEST_ROUNDS)
    end = time.monotonic() + options.minutes * 60
    for number, fault in enumerate(itertools.cycle((faults.kill, faults.fill_disk)), 1):
        async with load.connected(), asyncio.TaskGroup() as tasks:
            stop, whole = asyncio.Event(), tasks.create_task(asyncio.sleep(seconds))
            tasks.create_task(load.run(options.rate, stop))
            tasks.create_task(faults.keep_swapping(stop))
            await asyncio.sleep(draw.uniform(0.1, 0.3) * seconds)
            await fault(seconds / 5)
            await whole
            stop.set()
        ledger.deaths += [node for node, server in stage.grid.servers.items() if server.process.poll() is not None]
        if ledger.deaths:
            return
        rests = await asyncio.gather(*(asyncio.to_thread(evidence.rest_of, stage, node) for node in NODES))
        ledger.rests += rests
        look_for_prompts(stage, ledger)
        sizes = (f"{x.node} {x.memory // MIB} MiB, {x.descriptors} descriptors, {x.threads} threads" for x in rests)
        print(f"round {number}: {len(ledger.calls):,} requests; {'; '.join(sizes)}", flush=True)
        if number >= FEWEST_ROUNDS and time.monotonic() > end:
            return


def look_for_prompts(stage, ledger):
    """In the nodes' data, NATS's and the logs."""
    paths = [*stage.grid.folder.rglob("*"), *(path for _, path in stage.logs)]
    ledger.exposed |= evidence.files_holding(MARKER, paths)


def run(options):
    ledger = Ledger()
    with staged(not options.tiny) as stage, noting_sdk_ids():
        print(f"Three nodes are ready. The disk that fills is a {type(stage.disk).__name__}.", flush=True)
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
    endings = Counter(call.error or call.ending for call in ledger.calls)
    print(f"\n{len(ledger.calls):,} requests:", ", ".join(f"{count:,} {what}" for what, count in endings.most_common()))
    swapped = sum(not swap.error for swap in ledger.swaps)
    print(
        f"{swapped} of {len(ledger.swaps)} swaps done, {len(ledger.kills)} kills, {len(ledger.full_disks)} full disks\n"
    )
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
    parser.add_argument("--rate", type=float, default=60, help="requests a second")
    parser.add_argument("--tiny", action="store_true", help="only seeded models, so no detection or segmentation")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="where to write the ledger, as MessagePack")
    sys.exit(0 if report(run(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
