"""Answers under a JSON schema, beside free ones of the same prompts and lengths.

    python -m benchmarks.structured [--rounds 10] [MODEL]

Each round asks for every schema both ways, by turns. The time includes compiling the schema.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import jsonschema

from benchmarks import servers
from benchmarks.command import parser_for
from tests.support.schemas import CASES, asking, check


def timed(http, bodies, streams):
    def ask(body):
        return http.post("/v1/chat/completions", json={"model": "chat"} | body).raise_for_status().json()

    with ThreadPoolExecutor(streams) as pool:
        started = time.perf_counter()
        return list(pool.map(ask, bodies)), time.perf_counter() - started


def fits(question, reply):
    try:
        check(question, json.loads(reply["choices"][0]["message"]["content"]))
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def compare(http, streams, rounds):
    valid, tokens, times = 0, 0, []
    for seed in range(rounds):
        held_s = free_s = 0.0
        for questions in [[each] for each in CASES] if streams == 1 else [list(CASES)]:
            replies, spent_s = timed(http, held := [asking(each, seed) for each in questions], streams)
            lengths = [reply["usage"]["completion_tokens"] for reply in replies]
            free = [
                x | {"response_format": None, "ignore_eos": True, "max_tokens": n}
                for x, n in zip(held, lengths, strict=True)
            ]
            held_s, free_s = held_s + spent_s, free_s + timed(http, free, streams)[1]
            valid, tokens = valid + sum(map(fits, questions, replies)), tokens + sum(lengths)
        times.append((held_s, free_s))
    rates, ratios = [tokens / sum(each) for each in zip(*times, strict=True)], [free / held for held, free in times]
    print(
        f"| {streams} | {valid} of {rounds * len(CASES)} | {rates[0]:.0f} | {rates[1]:.0f} "
        f"| {median(ratios):.2f}× | {min(ratios):.2f} to {max(ratios):.2f} |",
        flush=True,
    )


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model", nargs="?", default=servers.SMALL)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 20])
    options = parser.parse_args()
    headers = {"Authorization": f"Bearer {servers.KEY}"}
    with (
        servers.substrate(options.model) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=600) as http,
    ):
        timed(http, [asking(each, 0) for each in CASES], 20)  # so that both sides find the prompts in the cache
        print(f"{servers.hardware()}; tokens a second\n")
        print("| streams | valid | with a schema | free | ratio | range |\n|---|---|---|---|---|---|")
        for streams in options.streams:
            compare(http, streams, options.rounds)


if __name__ == "__main__":
    main()
