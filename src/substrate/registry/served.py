"""One version of one model on this node, from when its config is read until the last request on it has ended."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, cast

from substrate.compiler.formats import WeightFormat
from substrate.core.requests import Kind
from substrate.engine.process import EngineProcess
from substrate.registry.blueprints.contract import Built, Footprint, Sites
from substrate.registry.blueprints.sources import Source
from substrate.registry.card import Card
from substrate.registry.forecasts import Forecasts
from substrate.registry.listing import Listing
from substrate.registry.places import Places
from substrate.tasks.act.model import Policy
from substrate.tasks.contract import Model
from substrate.tasks.tensors.model import TensorModel

_NUMBERS = itertools.count(1)


class Destination(Protocol):
    """What takes a model's requests and gives their events: this node's engines, or an upstream."""

    async def submit(self, call: Any, request: Any) -> None:
        """Returns once the request is accepted, or raises why it is not."""


class UpstreamModel(Destination, Protocol):
    kind: Kind
    version: str
    context: int
    error: str | None  # of its last request

    async def warm(self, patience_s: float | None) -> None: ...


@dataclass(eq=False)
class InEngines:
    """How far a model has come in each engine, and in which of that engine's runs, since it forgets all as it dies."""

    number: int = field(default_factory=lambda: next(_NUMBERS))
    opened_in: dict[EngineProcess, int] = field(default_factory=dict)
    warm_in: dict[EngineProcess, int] = field(default_factory=dict)
    ready_in: dict[EngineProcess, int] = field(default_factory=dict)  # until it is evicted

    @property
    def opened(self) -> list[EngineProcess]:
        return _current(self.opened_in)

    @property
    def warm(self) -> list[EngineProcess]:
        return _current(self.warm_in)

    @property
    def ready(self) -> list[EngineProcess]:
        return _current(self.ready_in)


def _current(runs: Mapping[EngineProcess, int]) -> list[EngineProcess]:
    return [engine for engine, run in runs.items() if engine.run == run]


@dataclass(eq=False)
class Served:
    name: str
    listing: Listing
    base: "Served | None" = None  # of an adapter
    places: Places = field(init=False)
    cache_entries: set[str] = field(default_factory=set)  # that it is made from
    footprint: Footprint = field(default_factory=Footprint)
    weights: WeightFormat | None = None
    context: int = 0  # when it has all the cache that it wants
    sites: Sites = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # that its checkpoint asks for
    since: float = field(default_factory=time.time)
    forecasts: Forecasts = field(default_factory=Forecasts)
    source: Source | None = None  # of its files, should they have to be built again
    built: Built = field(init=False)
    # It is made at the first load, and outlives evictions, with its tokenizer.
    model: Model | UpstreamModel = field(init=False)
    destination: Destination = field(init=False)
    engines: Sequence[EngineProcess] = ()  # that it is placed on
    in_engines: InEngines = field(default_factory=InEngines)
    pages: int = 0  # of cache, in each of them

    stage: Literal["incoming", "listed", "outgoing"] = "incoming"
    holders: int = 0  # requests, loads and swaps; while there is one, it is neither evicted nor freed
    loading: asyncio.Task[None] | None = None
    on_warming: Callable[[], None] | None = None  # of its first load
    load_ms: float = 0.0  # that its last load took
    open_ms: float = 0.0  # likewise, in an engine that had to start and measure it
    used_ms: float = 0.0
    idle_timer: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.places = Places.of(self.listing)

    @property
    def card(self) -> Card:
        model = self.model
        card = Card(
            self.name,
            model.kind,
            model.version,
            model.context,
            self.since,
            self.listing.base,
            defaults=self.defaults or None,
        )
        if isinstance(model, Policy):
            return replace(card, interface=model.interface, renames=model.reader.renames)
        if isinstance(model, TensorModel):
            return replace(card, signature=model.signature, is_down=self.is_down)
        return card

    @property
    def defaults(self) -> dict[str, Any]:
        """An adapter begins with its base's."""
        own = self.listing.defaults.fields if self.listing.defaults else {}
        return {**(self.base.defaults if self.base else self.sampling), **own}

    @property
    def with_base(self) -> tuple["Served", ...]:
        return (self.base, self) if self.base else (self,)

    @property
    def ready_engines(self) -> list[EngineProcess]:
        ready = self.in_engines.ready
        return [each for each in self.base.ready_engines if each in ready] if self.base else ready

    @property
    def loaded(self) -> bool:
        """Itself, whatever its base is. An upstream always is."""
        return bool(self.in_engines.ready) or not self.engines

    @property
    def resident(self) -> bool:
        return bool(self.ready_engines) or not self.engines

    @property
    def step_ms(self) -> float:
        """How fast it ran at its engines' last report, in a measure that nodes can compare."""
        times = [each.status.step_ms.get(self.in_engines.number) for each in self.engines]
        return 1 / (sum(1 / ms for ms in times if ms) or 1)

    @property
    def upstream_error(self) -> str | None:
        return cast(UpstreamModel, self.model).error if self.listing.is_upstream else None

    @property
    def is_down(self) -> bool:
        """Its process, or its engine, was being started again at the last report."""
        return any(not each.is_up or self.in_engines.number in each.status.down for each in self.engines)
