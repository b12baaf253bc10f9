"""The memory that a program will take of the GPU. The front end asks, so this does without PyTorch."""

import numpy as np

from substrate.backends.cuda.checks import MAX_BANS, most_spans
from substrate.backends.packing import SAMPLED_BYTES, most_bytes
from substrate.compiler.cuda.operands import Buffer
from substrate.compiler.cuda.tiles import TICKETS, partial_floats
from substrate.compiler.plan import Plan


def buffer_bytes(plan: Plan, cache_pages: int) -> dict[Buffer, int]:
    limits = plan.limits
    dtype, width = limits.features or ("B", 0)
    return {
        "step": most_bytes(limits, plan.width, plan.width + MAX_BANS, most_spans(limits)),
        "cache": cache_pages * plan.page_bytes,
        "features": limits.max_rows * width * np.dtype(dtype).itemsize,
        "sampled": limits.max_samples * SAMPLED_BYTES,
        "partials": 4 * partial_floats(plan),
        "tickets": 4 * TICKETS,
    }


def fixed_bytes(plan: Plan) -> int:
    """All that it takes of the GPU, but for a decoder's cache."""
    return plan.weights_bytes + plan.scratch_bytes + sum(buffer_bytes(plan, plan.limits.cache_pages(0)).values())
