"""Runs compiled programs and graphs directly, with no scheduler."""

import shutil
from dataclasses import replace

import numpy as np

from substrate.backends.contract import Recurrence, SampleRequest, Span
from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.pipeline import compile_program
from substrate.core.folders import cache_folder
from substrate.core.generation import Sampling
from substrate.graph.evaluate import Given, evaluate
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.sources import Source

GREEDY = Sampling(temperature=0)
# For the tiny Llama, with 128 pages, on any device.
OUT_OF_RANGE = [
    [Span([], 0, [0])],
    [Span([0], 2048, [0] * 129)],
    [Span([264], 0, [0])],
    [Span([-1], 0, [0])],
    [Span([0], -1, [0])],
    [Span([0], 16, [0])],
    [Span([0], 0, [128])],
    [Span([0], 0, [-1])],
    [Span([0], 0, [])],
    [Span([0], 20, []), Span([0], 0, [0, 1])],
    [Span([0] * 1025, 0, range(65))] * 2,
    [Span([0], 0, [0], [SampleRequest(0, GREEDY)] * 257)],
    [Span([0], 0, [0], [SampleRequest(1, GREEDY)])],
    [Span([0], 0, [0], [SampleRequest(0, GREEDY, given=264)])],
    [Span([0], 0, [0], [SampleRequest(0, GREEDY, alternatives=21)])],
    [Span([0], 0, [0], [SampleRequest(0, GREEDY, biases=[(264, False, 1)])])],
    [Span([0], 0, [0], [SampleRequest(0, GREEDY, banned=[range(200, 265)])])],
    [Span([0], 0, [0], [SampleRequest(0, GREEDY, bloc=264)])],
    [Span([0], 0, [0], features=np.zeros((1, 96), np.float32))],
]


def load_program(source, weights="int8", instruction_set=None, pages=128, index=0):
    if instruction_set == "cuda":
        return load_on_the_gpu(source, weights, pages, index)
    blueprint = Source(str(source), weights).read()
    return CpuProgram(compiled_program(blueprint, instruction_set, index).executable, pages)


def compiled_program(blueprint, instruction_set=None, index=0):
    plan = blueprint.plans[index]
    return compile_program(plan, tensors_of(blueprint), blueprint.sample_for(plan), instruction_set)


def load_on_the_gpu(source, weights="bf16", pages=128, index=0):
    blueprint = Source(str(source), weights, capability=90).read()
    (program := blueprint.programs(blueprint.find_version(), pages)[index]).load()
    return program


def load_model(source):
    blueprint = Source(str(source)).read()
    return blueprint.load(blueprint.build(), 8)


def cache_with_programs(folder):
    """An XDG_CACHE_HOME of a test's own. It begins with the shared cache's programs, which take long to compile."""
    for kind in ("programs", "runtimes"):
        if (shared := cache_folder() / kind).exists():
            shutil.copytree(shared, folder / "substrate" / kind, ignore=shutil.ignore_patterns("*.partial", "*.lock"))
    return str(folder)


def tensors_of(blueprint):
    return Tensors(blueprint.checkpoint, blueprint.network.weights)


def reference(source, given, index=0, output=0):
    blueprint = Source(str(source), "bf16").read()
    return evaluate(blueprint.network.graphs[index], tensors_of(blueprint).read, given, output)


def reference_logits(source, tokens):
    return reference(source, Given(tokens))


async def output_of(device, program, spans):
    step = program.prepare(spans)
    assert await device.run(step)
    output = step.output()
    step.free()
    return output


def scored_span(tokens, position, pages):
    return Span(tokens, position, pages, [SampleRequest(row, GREEDY) for row in range(len(tokens))])


async def logits_of(device, program, tokens, chunk=64, pages=None, adapter=None):
    """Every row's logits, computed `chunk` rows at a time."""
    spans = chunks_of(program, tokens, chunk, range(program.cache_pages) if pages is None else pages)
    return np.vstack([await output_of(device, program, [replace(span, adapter=adapter)]) for span in spans])


def chunks_of(program, tokens, chunk, pages):
    """Recurrent states take the last pages, in turn."""
    size, spans = program.limits.state_pages, []
    states = [pages[-size:], pages[-2 * size : -size]]
    for index, start in enumerate(range(0, len(tokens), chunk)):
        span = scored_span(tokens[start : start + chunk], start, pages)
        recurrence = Recurrence(states[index % 2 - 1] if index else (), 0, states[index % 2], len(span.tokens))
        spans.append(replace(span, recurrence=recurrence) if size else span)
    return spans


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def typical_error(actual, expected):
    """Nine rows in ten have less. Rounding gives the odd row another expert."""
    return np.quantile(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1), 0.9)


def visible(program, pages, position):
    """Without those that have left their windows."""
    windows = program.limits.windows
    return [
        -1 if 0 < windows[place % len(windows)] <= position - place // len(windows) * 16 - 15 else page
        for place, page in enumerate(pages)
    ]
