"""Which node gets a request, and which next if that one refuses. No I/O and no clock, so it runs in the simulator too.

A node's own admission decides whether it keeps a budget. This only has to make a good guess from news that is a
little old: it takes each node to divide its time evenly among the requests that it has.
"""

import hashlib
import random
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

_HOP_MS = 1.0  # beside the wire's own time
_MARGIN = 1.4  # by which another node must look better, or busy nodes would spend their time swapping requests
_SAMPLE = 3  # other nodes that are compared. If all were, every entry would pick the same one at the same moment.
_TRIES = 3  # in each region
_CACHED = 0.4  # of its time, that a request is taken to need where its prefix is cached
_BLOCK, _MOST_BLOCKS = 128, 256  # characters of a prefix that count as one
_REMEMBERED = 100_000  # prefixes


class Candidate(Protocol):
    name: str
    round_trip_ms: float
    requests: int

    def step_ms(self, model: str) -> float: ...

    def load_ms(self, model: str) -> float:
        """Before it can begin."""


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True, slots=True)
class Gist:
    """What is known of a request before a node has read it."""

    model: str
    prefixes: Sequence[bytes] = ()  # shortest first
    sender: bytes | None = None  # a camera or a robot: its requests go to one node, where the newer replaces the older


def prefixes_of(scope: str, text: str) -> list[bytes]:
    """Digests of ever longer beginnings."""
    digest, found = hashlib.blake2b(scope.encode(errors="replace") + b"\0", digest_size=8), []
    for end in range(_BLOCK, min(len(text), _BLOCK * _MOST_BLOCKS) + 1, _BLOCK):
        digest.update(text[end - _BLOCK : end].encode(errors="replace"))
        found.append(digest.digest())
    return found


class Router(Generic[C]):
    def __init__(self, me: C, draw: random.Random) -> None:
        self._me, self._draw = me, draw
        self._steps: dict[str, float] = {}  # that a request to each model takes, on average
        self._futility: dict[tuple[str, int], float] = {}  # by model and region: the part of later tries that failed
        self._sent_to: OrderedDict[bytes, C] = OrderedDict()

    def route(self, gist: Gist, regions: Sequence[Sequence[C]]) -> Iterator[C]:
        """`regions` has the nodes that may take it: nearest region first, and in one order at every entry."""
        passed_over: list[C] = []
        for rank, nodes in enumerate(regions):
            home = self._home(gist, nodes)
            few = list(nodes) if len(nodes) <= _SAMPLE + 1 else self._draw.sample(nodes, _SAMPLE)
            few += [each for each in {self._me, home} if each and each not in few and each in nodes]
            few.sort(key=lambda each: self._predict_ms(gist, each, each is home))
            yield from few[:1]
            place = gist.model, rank
            for node in few[1:_TRIES]:
                # A refusal costs both event loops time. If a full region had every request refused three times,
                # its loops would fall behind, and it would miss what it had accepted.
                futility = self._futility.get(place, 0.0)
                if futility > 0.5 and nodes is not regions[-1]:
                    self._futility[place] = futility * 0.99
                    passed_over.append(node)
                    continue
                self._futility[place] = futility * 0.8
                yield node
                self._futility[place] += 0.2  # it too has refused
        yield from passed_over

    def note_sent(self, gist: Gist, node: C) -> None:
        for prefix in gist.prefixes:
            self._sent_to[prefix] = node
            self._sent_to.move_to_end(prefix)
        while len(self._sent_to) > _REMEMBERED:
            self._sent_to.popitem(last=False)

    def learn(self, model: str, compute_ms: float, step_ms: float) -> None:
        steps = self._steps.get(model, compute_ms / step_ms)
        self._steps[model] = steps + (compute_ms / step_ms - steps) / 20

    def _home(self, gist: Gist, nodes: Sequence[C]) -> C | None:
        """Where its longest known prefix went. A new one has a home that all entries agree on without a word."""
        for prefix in reversed(gist.prefixes):
            if (node := self._sent_to.get(prefix)) and node in nodes:
                return node
        digest = gist.sender or next(iter(gist.prefixes), None)
        return nodes[int.from_bytes(digest) % len(nodes)] if digest else None

    def _predict_ms(self, gist: Gist, node: C, is_home: bool) -> float:
        if is_home and gist.sender:
            return 0
        alone_ms = self._steps.get(gist.model, 10) * node.step_ms(gist.model)
        work_ms = node.load_ms(gist.model) + (node.requests + 1) * alone_ms * (_CACHED if is_home else 1)
        return work_ms if node is self._me else work_ms * _MARGIN + node.round_trip_ms + _HOP_MS
