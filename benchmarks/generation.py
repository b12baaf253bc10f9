"""Text generation beside llama-server, both through the API, with one client.

    python -m benchmarks.generation [--rounds 5] [--weights int8] [MODEL ...]

The two sides take turns, and each ratio is the median over the rounds, because a shared machine's speed drifts.
"""

import argparse
import time
from statistics import median

import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.servers import PEER_FORMATS
from substrate.backends.cpu.ceilings import Ceilings
from substrate.cli.bench.load import closed_loop
from substrate.cli.bench.summary import summarise
from substrate.compiler.build import best_instruction_set
from substrate.compiler.formats import PAGE_ROWS, round_up
from substrate.registry.blueprints.sources import Source

# name: streams, requests, prompt tokens, answer tokens, and the figure that counts
SCENARIOS = {
    "decode, 1 stream": (1, 2, 16, 128, "stream_tokens_per_s"),
    "512-token prompt": (1, 3, 512, 1, "prompt_tokens_per_s"),
    "decode, 16 streams": (16, 16, 16, 128, "output_tokens_per_s"),
    "decode at 4,000 tokens": (1, 1, 4000, 128, "stream_tokens_per_s"),
}


def measure(server, streams, requests, prompt_tokens, max_tokens, figure):
    time.sleep(0.2)  # the other side's threads may still be spinning
    samples, elapsed_s = uvloop.run(closed_loop(server.workload(prompt_tokens, max_tokens), streams, requests))
    assert all(sample.output_tokens == max_tokens for sample in samples)
    return summarise(samples, elapsed_s)[figure]


def most_tokens_per_s(plan, context):
    """Of one stream, if a token cost only a bare read of as many bytes as the weights and its cache."""
    memory = np.ones(plan.weights_bytes + plan.page_bytes * context // PAGE_ROWS, np.uint8)
    return Ceilings(best_instruction_set(), servers.THREADS).bytes_per_s(memory) / len(memory)


def compare(model, weights, rounds, only):
    (plan,) = Source(model, weights).read().plans
    with servers.substrate(model, weights) as ours:
        for name, scenario in [each for each in SCENARIOS.items() if only in each[0]]:
            # llama-server gets just the slots and context that the scenario needs, which is its fastest setting.
            context = round_up(scenario[2] + scenario[3] + 1, 1024)
            with servers.llama_server(model, PEER_FORMATS[weights], scenario[0], context) as peer:
                measure(peer, scenario[0], scenario[0], 16, 8, "requests")
                rates, shares = {ours: [], peer: []}, []
                for turn in range(rounds):
                    for server in (ours, peer) if turn % 2 else (peer, ours):
                        rates[server].append(measure(server, *scenario))
                    if scenario[-1] == "stream_tokens_per_s":
                        time.sleep(0.2)
                        shares.append(rates[ours][-1] / most_tokens_per_s(plan, scenario[2] + scenario[3] // 2))
            ratios = [a / b for a, b in zip(rates[ours], rates[peer], strict=True)]
            share = f"{median(shares):.0%}" if shares else ""
            print(
                f"| {model.split('/')[-1]} | {name} | {median(rates[ours]):.0f} | {median(rates[peer]):.0f} "
                f"| {median(ratios):.2f}× | {min(ratios):.2f} to {max(ratios):.2f} | {share} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[servers.SMALL, servers.MEDIUM])
    parser.add_argument("--weights", choices=PEER_FORMATS, default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the work whose name has this in it")
    options = parser.parse_args()
    print(f"{servers.hardware()}; {options.weights} against {PEER_FORMATS[options.weights]}; tokens a second\n")
    print("| model | work | Substrate | llama-server | ratio | range | of memory |\n|---|---|---|---|---|---|---|")
    for model in options.models:
        compare(model, options.weights, options.rounds, options.only)


if __name__ == "__main__":
    main()
