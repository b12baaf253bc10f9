"""Draws what became of the requests at each rate."""

from collections.abc import Mapping, Sequence

_WIDTH = 60
_MARKS = {"on_time": "█", "refused": "░", "missed": "x"}


def draw_curve(points: Sequence[Mapping[str, float | None]]) -> str:
    """One bar a rate, as long as the load. A server that keeps its deadlines keeps the solid part from shrinking."""
    longest = max(point["offered"] or 1 for point in points)
    lines = [f"{'rate':>8}  " + "   ".join(f"{mark} {name.replace('_', ' ')}" for name, mark in _MARKS.items())]
    for point in points:
        bar = "".join(mark * round((point[name] or 0) / longest * _WIDTH) for name, mark in _MARKS.items())
        lines.append(f"{point['rate']:>6.1f}/s  {bar} {point['on_time_per_s']:.1f}/s on time")
    return "\n".join(lines)
