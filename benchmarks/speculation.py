"""Speculation on, beside the same server with it off. The answers must be the same.

    python -m benchmarks.speculation [--rounds 5] [MODEL ...]

The servers take turns at each request. Times are of whole requests, whose prompts are in the cache.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from benchmarks import servers
from benchmarks.command import parser_for

PROSE = (Path(__file__).parents[1] / "tests" / "data" / "prose.txt").read_text()
PASSAGES = [paragraph for paragraph in PROSE.split("\n\n") if len(paragraph) > 400][:3]
CODE = """def restock(shelves, orders):
    missing = []
    for order in orders:
        shelf = shelves.get(order.part)
        if shelf is None or shelf.count < order.count:
            missing.append(order.part)
        else:
            shelf.count -= order.count
    return sorted(set(missing))
"""
QUOTING = [
    *(f"Correct any spelling mistakes in this text, and write it out in full:\n\n{text}" for text in PASSAGES),
    f"Add a docstring to this function:\n\n```python\n{CODE}```",
]
FREE = [
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Describe a busy morning in a harbour town.",
    "What should I think about before I adopt a dog?",
]
# name: questions, streams, temperature
WORK = {"quoting": (QUOTING, 1, 0), "free": (FREE, 1, 0.7), "free, 16 streams": (FREE * 4, 16, 0.7)}


def timed(http, model, questions, temperature):
    def ask(seed, question):
        body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 128, "seed": seed}
        reply = http.post("/v1/chat/completions", json=body | {"temperature": temperature}).raise_for_status().json()
        return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(questions)) as pool:
        started = time.perf_counter()
        return list(pool.map(ask, range(len(questions)), questions)), time.perf_counter() - started


def compare(sides, questions, streams, temperature, rounds):
    times = [[], []]
    for turn in range(rounds + 1):  # the first fills the caches
        spent_s, tokens = [0.0, 0.0], 0
        for first in range(0, len(questions), streams):
            answers = [None, None]
            for side in (0, 1) if turn % 2 else (1, 0):
                answers[side], seconds = timed(*sides[side], questions[first : first + streams], temperature)
                spent_s[side] += seconds
            assert answers[0] == answers[1]
            tokens += sum(count for _, count in answers[0])
        for side in (0, 1) if turn else ():
            times[side].append(spent_s[side])
    ratios = [off / on for off, on in zip(*times, strict=True)]
    rates = " | ".join(f"{tokens / median(each):.0f}" for each in times)
    return f"{rates} | {median(ratios):.2f}× | {min(ratios):.2f} to {max(ratios):.2f}"


@contextlib.contextmanager
def client_of(model, speculates):
    with (
        servers.substrate(model, speculates=speculates) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {servers.KEY}"}, timeout=600) as http,
    ):
        yield http


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=[servers.SMALL, servers.MEDIUM])
    parser.add_argument("--draft", default=servers.SMALL, help="for every model but itself")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{servers.hardware()}; tokens a second\n")
    print("| model | guesses from | answers | off | on | ratio | range |\n|---|---|---|---|---|---|---|")
    for model in options.models:
        with client_of(model, speculates=False) as off, client_of(model, speculates=True) as on:
            sources = {"chat": "its own text"}
            if model != options.draft:
                listing = {"source": model, "draft": options.draft}
                on.put("/v1/admin/models/drafted", json=listing).raise_for_status()
                sources["drafted"] = options.draft.split("/")[-1]
            for name, source in sources.items():
                for work, how in WORK.items():
                    figures = compare([(off, "chat"), (on, name)], *how, options.rounds)
                    print(f"| {model.split('/')[-1]} | {source} | {work} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
