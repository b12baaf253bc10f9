"""Embeddings beside ONNX Runtime, and Whisper beside faster-whisper. The rivals take turns within each round.

python -m benchmarks.encoders [--rounds 9] [embeddings] [speech]
"""

import asyncio
import contextlib
import inspect
import time
from functools import partial
from statistics import median

import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.peers import runtimes
from substrate import AsyncClient
from substrate.backends.cpu.device import CpuDevice
from substrate.cli.output import print_table
from substrate.core.embedding import EmbedRequest
from substrate.engine.request import EngineRequest
from substrate.ipc.parcels import unpack
from tests.support.media import READINGS
from tests.support.programs import load_model, output_of

WORDS = ["the", "robot", "moves", "a", "heavy", "box", "from", "bay", "three", "to", "dock", "near", "door", "and"]
SETTLE_S = 0.3  # until the last rival's threads have stopped spinning


def texts(count, tokens):
    """Each word is one token, and two more frame the text."""
    return [" ".join(np.random.default_rng(seed).choice(WORDS, tokens - 2)) for seed in range(count)]


async def race(rivals, rounds, repeats):
    """Each rival's median milliseconds in each round, and its result."""
    times, results = {name: [] for name in rivals}, {}
    for _ in range(rounds):
        for name, run in rivals.items():
            await asyncio.sleep(SETTLE_S)
            samples = []
            for _ in range(repeats + 1):
                started = time.perf_counter()
                results[name] = await result if inspect.isawaitable(result := run()) else result
                samples.append((time.perf_counter() - started) * 1000)
            times[name].append(median(samples[1:]))
    return times, results


def figures(times, name, peer):
    ratios = [theirs / ours for ours, theirs in zip(times[name], times[peer], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return {"runtime": name, "ms": median(times[name]), "ratio": f"{median(ratios):.2f}", "range": spread}


def program_embedder(device):
    """The work that ONNX Runtime is given: it tokenizes and runs, with no scheduler and no trace."""
    model = load_model(servers.MODELS["embed"])
    (in_engine := model.in_engine.make()).load()
    program = in_engine.runners[0].program

    async def embed(batch):
        prepared = await model.prepare(EmbedRequest("embed", tuple(batch)), None)
        (job,) = in_engine.jobs(unpack(prepared.inputs, in_engine.Inputs), request := EngineRequest())
        while job.demand():
            job.commit_encoded(await output_of(device, program, job.encoder_spans()))
        return np.frombuffer(b"".join(each.values for each in request.outputs), "<f4").reshape(len(batch), -1)

    return embed


async def embeddings(client, rounds):
    rows = []
    with contextlib.closing(CpuDevice(servers.THREADS)) as device:
        rivals = {
            "ONNX Runtime float32": runtimes.onnx_embedder(servers.THREADS),
            "ONNX Runtime int8": runtimes.onnx_embedder(servers.THREADS, "model_quantized.onnx"),
            "Substrate's program": program_embedder(device),
            "Substrate by the API": partial(client.embed, "embed"),
        }
        for count, tokens, repeats in ((1, 16, 30), (1, 128, 10), (32, 64, 1)):
            given = {name: partial(run, texts(count, tokens)) for name, run in rivals.items()}
            times, vectors = await race(given, rounds, repeats)
            for name in rivals:
                cosine = (np.array(vectors[name]) * vectors["ONNX Runtime float32"]).sum(axis=1).min()
                row = figures(times, name, "ONNX Runtime int8")
                rows.append({"texts": f"{count} of {tokens} tokens"} | row | {"least_cosine": f"{cosine:.4f}"})
    print_table(rows)


async def speech(client, rounds):
    theirs, rows = runtimes.faster_whisper_transcriber(servers.THREADS), []
    for clip, language in ((READINGS[1], "en"), (READINGS[0], "en"), (READINGS[1], None)):
        wav = clip.read_bytes()
        rivals = {
            "faster-whisper int8": partial(theirs, wav, language),
            "Substrate by the API": partial(client.transcribe, "speech", wav, language=language),
        }
        times, _ = await race(rivals, rounds, 1)
        label = {"clip_s": len(wav) / 32000, "language": language or "detected"}
        rows += [label | figures(times, name, "faster-whisper int8") for name in rivals]
    print_table(rows)


SCENARIOS = embeddings, speech


async def compare(server, options):
    async with AsyncClient(api_key=servers.KEY, base_url=server.url) as client:
        for scenario in announced(options.scenarios):
            await scenario(client, options.rounds)


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with servers.substrate({name: servers.MODELS[name] for name in ("embed", "speech")}) as server:
        uvloop.run(compare(server, options))


if __name__ == "__main__":
    main()
