"""Each number format beside llama.cpp's: mean KL divergence from transformers in float32, and size.

python -m benchmarks.accuracy [MODEL ...]
"""

import contextlib
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers
import uvloop

from benchmarks import servers
from benchmarks.command import parser_for
from substrate.backends.cpu.device import CpuDevice
from tests.support.programs import load_program, log_softmax, logits_of

PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"
TOKENS = 2000


def llama_logits(weights, tokens):
    program, source = servers.LLAMA / "llama_logits", servers.LLAMA.with_name("source") / "vendor" / "llama.cpp"
    includes = [f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}"]
    linking = [f"-L{servers.LLAMA}", f"-Wl,-rpath,{servers.LLAMA}", "-lllama"]
    code = Path(__file__).with_name("peers") / "llama_logits.cpp"
    subprocess.run(["g++", "-w", code, "-o", program, *includes, *linking], check=True)
    command, given = [program, weights, str(servers.THREADS)], " ".join(map(str, tokens)).encode()
    logits = subprocess.run(command, input=given, capture_output=True, check=True).stdout
    return np.frombuffer(logits, np.float32).reshape(len(tokens), -1)


def reference(model):
    """The text's tokens, and their log-probabilities in float32."""
    tokens = transformers.AutoTokenizer.from_pretrained(model)(PROSE.read_text()).input_ids[:TOKENS]
    with torch.no_grad():
        original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return tokens, log_softmax(original(torch.tensor([tokens])).logits[0].numpy())


def divergence(expected, logits):
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1).mean()


async def compare(device, model):
    tokens, expected = reference(model)

    def cells(logits, size):
        return f"{divergence(expected, logits):.2g} | {size / 1e6:.0f} MB"

    for ours, theirs in servers.PEER_FORMATS.items():
        program, peer = load_program(model, ours), servers.llama_weights(model, theirs)
        own = cells(await logits_of(device, program, tokens), program.plan.weights.stat().st_size)
        other = cells(llama_logits(peer, tokens), peer.stat().st_size)
        print(f"| {model.split('/')[-1]} | `{ours}` | {own} | {theirs} | {other} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=[servers.LARGE])
    models = parser.parse_args().models
    print("| model | Substrate | KL | size | llama.cpp | KL | size |\n|---|---|---|---|---|---|---|")
    with contextlib.closing(CpuDevice(servers.THREADS)) as device:
        for model in models:
            uvloop.run(compare(device, model))


if __name__ == "__main__":
    main()
