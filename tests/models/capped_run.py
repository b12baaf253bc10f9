"""Reads and plans models in little memory, and prints what became of each. test_limits.py runs it."""

import json
import resource
import sys

from substrate.compiler.plan import plan_program
from substrate.core.errors import SetupError
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors


def outcome(folder):
    try:
        checkpoint = Checkpoint.open(folder)
        network = build_network(checkpoint)
        for graph in network.graphs:
            plan_program(graph, 8)
        checkpoint.read_text("tokenizer.json")
        checkpoint.settings_digest()
        Tensors(checkpoint, network.weights)
    except SetupError as error:
        return error.message
    return "read"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    print(json.dumps(list(map(outcome, sys.argv[1:]))))
