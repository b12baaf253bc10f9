"""Text generation beside llama-server and OpenVINO GenAI, which both read one GGUF file.

    python -m benchmarks.generation [--rounds 3] [--weights int8] [MODEL ...] [--peers llama-server OpenVINO]

The two servers are called through their API, and OpenVINO in this process. The three take turns, and each ratio is the
median over the rounds, to the peer that is faster at that work, because a shared machine's speed drifts.
"""

import contextlib
import time
from functools import partial
from statistics import median

import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.command import parser_for
from benchmarks.peers import runtimes
from benchmarks.servers import PEER_FORMATS
from substrate.backends.cpu.ceilings import Ceilings
from substrate.cli.bench.load import Workload, closed_loop
from substrate.cli.bench.summary import summarise
from substrate.compiler.build import best_instruction_set
from substrate.compiler.formats import PAGE_ROWS, round_up
from substrate.registry.blueprints.sources import Source

PEERS = "llama-server", "OpenVINO"
# name: streams, requests, prompt tokens, answer tokens, and the figure that counts
SCENARIOS = {
    "decode, 1 stream": (1, 1, 16, 128, "stream_tokens_per_s"),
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


def measure_in_process(generate, streams, requests, prompt_tokens, max_tokens, figure):
    time.sleep(0.2)
    workload = Workload("", {}, "", prompt_tokens, max_tokens)
    batches = ([workload.body()["prompt"] for _ in range(streams)] for _ in range(requests // streams))
    return median(generate(prompts, max_tokens)[figure] for prompts in batches)


def race(sides, scenario, rounds, plan):
    """Each side's rate in each round, and Substrate's as a share of a bare read just before and after it."""
    streams, _, prompt_tokens, max_tokens, figure = scenario
    rates, shares = {name: [] for name in sides}, []

    def bare():
        return most_tokens_per_s(plan, prompt_tokens + max_tokens // 2) if figure == "stream_tokens_per_s" else np.inf

    for run in sides.values():
        run(streams, streams, 16, 8, figure)
    for turn in range(rounds):
        for name in np.roll(list(sides), turn):
            before = bare() if name == "Substrate" else 0
            rates[name].append(sides[name](*scenario))
            if before:
                shares.append(2 * rates[name][-1] / (before + bare()))
    return rates, shares


def compare(model, options):
    (plan,), quantisation = Source(model, weights := options.weights).read().plans, PEER_FORMATS[weights]
    sides = dict.fromkeys(["Substrate", *options.peers])
    if "OpenVINO" in sides:
        openvino = runtimes.openvino_generator(servers.llama_weights(model, quantisation), servers.THREADS)
        sides["OpenVINO"] = partial(measure_in_process, openvino)
    with servers.substrate(model, weights) as ours:
        sides["Substrate"] = partial(measure, ours)
        for name, scenario in [each for each in SCENARIOS.items() if options.only in each[0]]:
            with contextlib.ExitStack() as stack:
                if "llama-server" in sides:
                    # It gets just the slots and context that the scenario needs, which is its fastest setting.
                    context = round_up(scenario[2] + scenario[3] + 1, 1024)
                    llama = stack.enter_context(servers.llama_server(model, quantisation, scenario[0], context))
                    sides["llama-server"] = partial(measure, llama)
                rates, shares = race(sides, scenario, options.rounds, plan)
            own, *peers = rates.values()
            ratios = np.divide(own, max(peers, key=median))
            cells = [
                f"`{weights}`",
                name,
                *(f"{median(each):.1f}" for each in rates.values()),
                f"{median(ratios):.2f}×",
            ]
            cells += [f"{min(ratios):.2f} to {max(ratios):.2f}", f"{median(shares):.0%}" if any(shares) else ""]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=[servers.LARGE])
    parser.add_argument("--weights", choices=PEER_FORMATS, default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the work whose name has this in it")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    columns = "weights", "work", "Substrate", *options.peers, "ratio", "range", "of memory"
    for model in options.models:
        print(f"\n{model}; {servers.hardware()}; against {PEER_FORMATS[options.weights]}; tokens a second\n")
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        compare(model, options)


if __name__ == "__main__":
    main()
