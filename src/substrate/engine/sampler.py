"""One choice's side of sampling: its random numbers and its penalties. The program does the arithmetic."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from substrate.backends.contract import SampleRequest
from substrate.core.generation import Sampling


class Sampler:
    def __init__(self, sampling: Sampling, seed: str, prompt: Iterable[int], alternatives: int | None) -> None:
        self._sampling, self._seed, self._alternatives = sampling, seed, alternatives
        self._penalises_repeats = sampling.repetition_penalty != 1
        self.penalises = bool(self._penalises_repeats or sampling.presence_penalty or sampling.frequency_penalty)
        self._counts: Counter[int] = Counter()
        self._biases = {token: (token, False, bias) for token, bias in sampling.logit_bias.items()}
        if self._penalises_repeats:  # as in transformers, this penalty covers the prompt; OpenAI's two do not
            self._biases |= {token: (token, True, sampling.logit_bias.get(token, 0.0)) for token in prompt}

    def request(self, row: int, position: int) -> SampleRequest:
        biases = list(self._biases.values())
        return SampleRequest(row, self._sampling, self.uniform(position), biases, alternatives=self._alternatives)

    def uniform(self, position: int) -> float:
        """The random number depends on seed, choice and position alone, so batching and recomputing change nothing."""
        if not self._sampling.temperature:
            return 0.0
        return int.from_bytes(hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=3).digest()) / 2**24

    def note(self, token: int) -> None:
        if self.penalises:
            sampling = self._sampling
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._biases[token] = token, self._penalises_repeats, sampling.logit_bias.get(token, 0.0) - penalty
