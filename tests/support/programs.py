"""Runs compiled programs and graphs directly, with no scheduler."""

from dataclasses import replace

import numpy as np

from substrate.backends.contract import Draw, Span
from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.pipeline import compile_program
from substrate.core.generation import Sampling
from substrate.graph.evaluate import Given, evaluate
from substrate.models.tensors import Tensors
from substrate.node.blueprints.sources import Source

GREEDY = Sampling(temperature=0)


def load_program(source, weights="int8", instruction_set=None, pages=128, index=0):
    blueprint = Source(str(source), weights).read()
    return CpuProgram(compile_program(blueprint.plans[index], tensors_of(blueprint), instruction_set), pages)


def load_model(source):
    blueprint = Source(str(source)).read()
    return blueprint.load(blueprint.build(), 8)


def tensors_of(blueprint):
    return Tensors(blueprint.checkpoint, blueprint.network.weights)


def reference(source, given, index=0):
    blueprint = Source(str(source), "bf16").read()
    return evaluate(blueprint.network.graphs[index], tensors_of(blueprint).read, given)


def reference_logits(source, tokens):
    return reference(source, Given(tokens))


async def output_of(device, program, spans):
    step = program.prepare(spans)
    assert await device.run(step)
    output = step.output()
    step.free()
    return output


def scored_span(tokens, position, pages):
    return Span(tokens, position, pages, [Draw(row, GREEDY) for row in range(len(tokens))])


async def logits_of(device, program, tokens, chunk=64, pages=None, adapter=None):
    """Every row's logits, computed `chunk` rows at a time."""
    pages = range(program.cache_pages) if pages is None else pages
    spans = (scored_span(tokens[start : start + chunk], start, pages) for start in range(0, len(tokens), chunk))
    return np.vstack([await output_of(device, program, [replace(span, adapter=adapter)]) for span in spans])


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
