"""The figures that a load's samples add up to, and a drawing of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from substrate.cli.bench.load import Sample
from substrate.cli.bench.poisson import Offer

_WIDTH = 60
_MARKS = {"on_time": "█", "refused": "░", "missed": "x"}


def summarise(samples: Sequence[Sample], elapsed_s: float) -> dict[str, float | None]:
    paces = [(s.output_tokens - 1) / (s.total_s - s.first_token_s) for s in samples if s.output_tokens > 1]
    return {
        "requests": len(samples),
        "input_tokens": sum(s.input_tokens for s in samples),
        "output_tokens": sum(s.output_tokens for s in samples),
        "requests_per_s": len(samples) / elapsed_s,
        "output_tokens_per_s": sum(s.output_tokens for s in samples) / elapsed_s,
        "stream_tokens_per_s": percentile(paces, 50),
        "prompt_tokens_per_s": percentile([s.input_tokens / s.first_token_s for s in samples], 50),
        "first_token_ms_p50": percentile([s.first_token_s * 1000 for s in samples], 50),
        "first_token_ms_p99": percentile([s.first_token_s * 1000 for s in samples], 99),
        "latency_ms_p50": percentile([s.total_s * 1000 for s in samples], 50),
        "latency_ms_p99": percentile([s.total_s * 1000 for s in samples], 99),
    }


def score(offers: Sequence[Offer], rate: float, duration_s: float) -> dict[str, float | None]:
    on_time, refused = ([o.latency_ms for o in offers if o.outcome == outcome] for outcome in ("on time", "refused"))
    accepted = len(offers) - len(refused)
    return {
        "rate": rate,
        "offered": len(offers),
        "on_time": len(on_time),
        "refused": len(refused),
        "missed": accepted - len(on_time),
        "on_time_per_s": len(on_time) / duration_s,
        "on_time_percent": 100 * len(on_time) / len(offers) if offers else None,
        "kept_percent": 100 * len(on_time) / accepted if accepted else None,
        "latency_ms_p50": percentile(on_time, 50),
        "latency_ms_p99": percentile(on_time, 99),
        "refusal_ms_p99": percentile(refused, 99),
    }


def draw_curve(points: Sequence[Mapping[str, float | None]]) -> str:
    """One bar a rate, as long as the load. A server that keeps its deadlines keeps the solid part from shrinking."""
    longest = max(point["offered"] or 1 for point in points)
    lines = [f"{'rate':>8}  " + "   ".join(f"{mark} {name.replace('_', ' ')}" for name, mark in _MARKS.items())]
    for point in points:
        bar = "".join(mark * round((point[name] or 0) / longest * _WIDTH) for name, mark in _MARKS.items())
        lines.append(f"{point['rate']:>6.1f}/s  {bar} {point['on_time_per_s']:.1f}/s on time")
    return "\n".join(lines)


def percentile(values: Sequence[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if values else None
