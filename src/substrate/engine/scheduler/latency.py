"""What is known of an upstream's speed: the wait for a first token and the pace after it, against its load.

The load is the number of sequences that we have in flight there. Other callers' load is seen only as slowness.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from substrate.engine.scheduler.costs import interpolate

LONG_PROMPT = 200  # tokens; from this length on, an idle server's wait is mostly the time that the prompt takes

_BANDS_PER_DOUBLING = 2
_SAMPLES = 24  # that are kept for each band of loads
_RECENT_MS = 10_000  # older samples count only while a band has fewer than _LEAST_SAMPLES newer ones
_LEAST_SAMPLES = 3
_FORGOTTEN_MS = 60_000  # without this, a load that was once slow would be refused for ever and never measured again
_QUANTILE = 0.9
_MARGIN = 1.15


@dataclass(frozen=True, slots=True)
class Speed:
    """High estimates, at one load."""

    wait_ms: float
    prompt_ms: float  # for each of a prompt's tokens
    pace_ms: float

    def first_ms(self, prompt_tokens: int) -> float:
        return self.wait_ms + self.prompt_ms * prompt_tokens


class Latency:
    def __init__(self) -> None:
        self._waits, self._prompts, self._paces = _ByLoad(), _ByLoad(), _ByLoad()

    @property
    def known(self) -> bool:
        return bool(self._waits.bands and self._paces.bands)

    def speed(self, now_ms: float, load: float) -> Speed:
        times = self._waits.at(now_ms, load), self._prompts.at(now_ms, 1), self._paces.at(now_ms, load)
        return Speed(*(ms * _MARGIN for ms in times))

    def learn_first(self, now_ms: float, load: float, prompt_tokens: int, ms: float) -> None:
        if load == 1 and prompt_tokens >= LONG_PROMPT and self._waits.bands:
            self._prompts.add(now_ms, 1, max(ms - self._waits.at(now_ms, 1), ms / 2) / prompt_tokens)
        else:
            self._waits.add(now_ms, load, max(ms - self._prompts.at(now_ms, 1) * prompt_tokens, 0))

    def learn_pace(self, now_ms: float, load: float, ms: float) -> None:
        self._paces.add(now_ms, load, ms)


class _ByLoad:
    def __init__(self) -> None:
        self.bands: dict[int, deque[tuple[float, float, float]]] = {}  # when, at what load, and how long

    def add(self, now_ms: float, load: float, ms: float) -> None:
        band = round(_BANDS_PER_DOUBLING * math.log2(max(load, 1)))
        self.bands.setdefault(band, deque(maxlen=_SAMPLES)).append((now_ms, max(load, 1), ms))

    def at(self, now_ms: float, load: float) -> float:
        """A high estimate of the time at this load. Above the greatest load seen, it assumes that nothing is
        batched."""
        if not self.bands:
            return 0.0
        fresh = (x for band, x in self.bands.items() if band == min(self.bands) or now_ms - x[-1][0] < _FORGOTTEN_MS)
        return interpolate(sorted(_point(now_ms, samples) for samples in fresh), load)


def _point(now_ms: float, samples: deque[tuple[float, float, float]]) -> tuple[float, float]:
    used = list(samples)[-max(sum(now_ms - at_ms < _RECENT_MS for at_ms, _, _ in samples), _LEAST_SAMPLES) :]
    times = sorted(ms for _, _, ms in used)
    return fmean(load for _, load, _ in used), times[math.ceil(_QUANTILE * len(times)) - 1]
