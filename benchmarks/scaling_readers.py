"""The scenarios of scaling.py that only read an input, as the front end does. They run in this process, with no model.

Their tokenizer has a token for each byte, but for the one that comes from a GGUF file.
"""

import contextlib
import ctypes
import gc
import itertools
import json
import os
import random
import re
import string
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from substrate.api.anthropic.parameters import MessageParameters
from substrate.api.decoding import decode_json
from substrate.api.rest.rerank import CohereParameters
from substrate.api.rest.tokenize import DetokenizeParameters, TokenizeParameters
from substrate.core.embedding import EmbedRequest
from substrate.core.errors import RequestError
from substrate.core.generation import Constraint
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.sources import Source
from substrate.tasks.classify.entities import Labelled, entities_in
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.generate.grammar.grammars import constraint_grammar, fits
from substrate.tasks.generate.prompts import PromptReader
from tests.support.checkpoints import CONFIG, make_checkpoint
from tests.support.raw_gguf import BYTES, raw_gguf
from tests.support.scripted import make_scripted

WORDS = (Path(__file__).parents[1] / "tests" / "data" / "prose.txt").read_text().split()
_ENOUGH_S, _MOST_RUNS = 0.2, 20  # of the runs that a time is the least of
_CONTEXT = 8192


@dataclass(frozen=True)
class Cost:
    cpu_ms: float
    peak_mib: float


def cost_of(work):
    def mib(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def run():
        began_s = time.process_time()
        work()
        return time.process_time() - began_s

    times_s = [run()]  # which also imports and caches what any size needs
    gc.freeze()  # or a collection would walk all that is imported
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which sets the peak back to the present
    resident_mib = mib("VmRSS")
    while len(times_s) < 2 or (sum(times_s) < _ENOUGH_S and len(times_s) < _MOST_RUNS):
        times_s.append(run())
    return Cost(1000 * min(times_s), mib("VmHWM") - resident_mib)


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def cost_of_body(shape, read, **body):
    """From its bytes on. The job is their number."""
    text = json.dumps({"model": "m"} | body).encode()
    return cost_of(lambda: read(decode_json(text, shape).to_request())), len(text)


def chat_reader():
    with tempfile.TemporaryDirectory() as folder:
        return PromptReader(Checkpoint.open(str(make_scripted(Path(folder), "qwen"))))


def text_reader():
    with tempfile.TemporaryDirectory() as folder:
        make_checkpoint(Path(folder), model_type="bert", max_position_embeddings=_CONTEXT)
        blueprint = Source(folder).read()
        return TextReader(blueprint.checkpoint, blueprint.plans[0].limits)


def messages(size):
    def read(request):
        (tokens,) = reader.read(request, CONFIG["vocab_size"], 2**20)
        reader.form_for(request, tokens, CONFIG["vocab_size"])

    def calls(first, count):
        ids = [f"call-{n}" for n in range(first, first + count)]
        uses = [{"type": "tool_use", "id": id, "name": "tool-0", "input": {"query": prose(5)}} for id in ids]
        results = [{"type": "tool_result", "tool_use_id": id, "content": prose(30)} for id in ids]
        thought = {"type": "thinking", "thinking": prose(20)}
        return [{"role": "assistant", "content": [thought, *uses]}, {"role": "user", "content": results}]

    def tool(n):
        properties = {f"{name}{n}": {"type": "string", "description": prose(8)} for name in ("query", "place", "unit")}
        return {"name": f"tool-{n}", "description": prose(20), "input_schema": {"properties": properties}}

    reader, question = chat_reader(), [{"role": "user", "content": "Why?"}]
    bodies = {
        "rounds of a Messages conversation": {"messages": question + [x for n in range(size) for x in calls(n, 1)]},
        "blocks of a message": {"messages": question + calls(0, size)},
        "tools of a message": {"messages": question, "tools": list(map(tool, range(size)))},
    }
    return {name: cost_of_body(MessageParameters, read, **body) for name, body in bodies.items()}


def rerank(size):
    def cost(documents):
        return cost_of_body(CohereParameters, lambda x: list(reader.read(x)), query=prose(10), documents=documents)

    reader = text_reader()
    return {
        "documents of /v2/rerank": cost([prose(60, seed) for seed in range(size)]),
        "hundreds of words in one, which is cut": (cost([prose(100 * size)])[0], 1),
    }


def tokenizing(size):
    read, text = chat_reader().tokenize, prose(size)[:size]
    return {
        "characters to tokenize": cost_of_body(TokenizeParameters, read, prompt=text, return_token_strs=True),
        "tokens to detokenize": cost_of_body(DetokenizeParameters, read, tokens=list(text.encode())),
    }


def entities(size):
    def find(text):
        request, labels = EmbedRequest("m", (text,), 2**31), itertools.cycle(["B-X", "I-X", "O"])
        list(reader.read(request))
        assert entities_in(text, [Labelled(*place, next(labels), 0.5) for place in reader.offsets(request, text)])

    reader, text, accents = text_reader(), prose(size)[:size], "a" + "\u0301" * (size // 2)
    return {
        "characters whose tokens are labelled": (cost_of(lambda: find(text)), size),
        "the same, all accents": (cost_of(lambda: find(accents)), size),
    }


def constraints(size):
    def refuse():
        with contextlib.suppress(RequestError):
            constraint_grammar(Constraint("regex", "[" * 16 * size))

    def cost(answer, **given):
        def work():
            assert fits(Constraint("given", **given), answer)

        return cost_of(work), size

    words = [f"{word}{n}" for n, word in enumerate(random.Random(0).choices([*filter(str.isalpha, WORDS)], k=size))]
    return {
        "choices": cost(words[-1], choices=tuple(words)),
        "branches of a regex": cost(words[-1], regex="|".join(words)),
        "fields of a regex": cost("ab 12," * size, regex=r"\w+ \d{1,3}," * size),
        "open brackets of a regex, in 16s": (cost_of(refuse), size),
    }


def cost_of_gguf(layers, pieces, read):
    """Of a tiny Qwen3 with 64 experts. Each run translates its header anew."""

    def work():
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            read(Source(file.name).read())

    sizes = {"block_count": layers, "context_length": 64, "embedding_length": 8, "feed_forward_length": 8}
    sizes |= {"attention.head_count": 1, "expert_count": 64, "expert_used_count": 2, "expert_feed_forward_length": 8}
    keys = {"general.architecture": "qwen3moe"} | {f"qwen3moe.{name}": size for name, size in sizes.items()}
    keys |= {f"tokenizer.ggml.{name}": value for name, value in pieces.items()}
    own = {f"attn_{x}": [8, 8] for x in ("q", "k", "v", "output")} | {"ffn_gate_inp": [64, 8]}
    own |= {f"{x}_norm": [8] for x in ("attn", "attn_q", "attn_k", "ffn")}
    own |= {f"ffn_{x}_exps": [64, 8, 8] for x in ("gate", "up", "down")}
    shapes = {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in own.items()}
    shapes |= {"token_embd.weight": [len(pieces["tokens"]), 8], "output_norm.weight": [8]}
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        Path(file.name).write_bytes(raw_gguf(keys, shapes))
        return cost_of(work)


def gguf_vocabulary(size):
    """One token in a hundred is a control token."""
    words = ("".join(each) for length in (2, 3, 4) for each in itertools.product(string.ascii_lowercase, repeat=length))
    words, controls = list(itertools.islice(words, size)), [f"<unused{n}>" for n in range(size // 100)]
    pieces = {"tokens": BYTES + words + controls, "token_type": [1] * (256 + size) + [3] * len(controls)}
    kinds = {
        "byte-level": {"model": "gpt2", "pre": "qwen2", "merges": [f"{word[:-1]} {word[-1]}" for word in words]},
        "SentencePiece": {"model": "llama", "bos_token_id": 256 + size},
    }
    return {
        f"tokens of a GGUF file, {name}": (cost_of_gguf(1, pieces | own, lambda found: found.read_task()), size)
        for name, own in kinds.items()
    }


def gguf_tensors(size):
    cost = cost_of_gguf(size, {"tokens": BYTES, "model": "gpt2", "pre": "qwen2"}, lambda found: found.find_version())
    return {"layers of a GGUF file, with 64 experts": (cost, size)}


# As in scaling.py: each one's usual size, and the one for --quick.
SIZES = {
    messages: (25, 1),
    rerank: (100, 2),
    tokenizing: (20_000, 100),
    entities: (800, 20),
    constraints: (100, 2),
    gguf_vocabulary: (15_000, 100),
    gguf_tensors: (8, 1),
}
