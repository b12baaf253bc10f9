"""One version of one model on this node, from when its config is read until the last request on it has ended."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from substrate.backends.contract import Loadable
from substrate.compiler.formats import WeightFormat
from substrate.engine.contract import Runner
from substrate.frontend.forecasts import Forecasts
from substrate.frontend.relay import Relay
from substrate.registry.blueprints.contract import Built, Footprint, Sites
from substrate.registry.blueprints.sources import Source
from substrate.registry.card import Card
from substrate.registry.listing import Listing
from substrate.tasks.act.model import Policy
from substrate.tasks.adapted import AdaptedModel
from substrate.tasks.contract import Model
from substrate.tasks.tensors import TensorModel


@dataclass(eq=False)
class Served:
    name: str
    listing: Listing
    base: "Served | None" = None  # of an adapter
    footprint: Footprint = field(default_factory=Footprint)
    weights: WeightFormat | None = None
    context: int = 0  # when it has all the cache that it wants
    sites: Sites = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # that its checkpoint asks for
    since: float = field(default_factory=time.time)
    forecasts: Forecasts = field(default_factory=Forecasts)
    source: Source | None = None  # of its files, should they have to be built again
    built: Built = field(init=False)
    # It is made at the first load, and outlives evictions, with its tokenizer and all that is known of its costs.
    model: Model | Relay = field(init=False)

    stage: Literal["incoming", "listed", "outgoing"] = "incoming"
    holders: int = 0  # requests, loads and swaps; while there is one, it is neither evicted nor freed
    loaded: bool = False
    loading: asyncio.Task[None] | None = None
    load_ms: float = 0.0  # that its last load took
    used_ms: float = 0.0
    idle_timer: asyncio.TimerHandle | None = None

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
            return replace(card, signature=model.signature, is_down=model.runners[0].program.is_down)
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
    def resident(self) -> bool:
        return self.loaded and (not self.base or self.base.loaded)

    @property
    def runners(self) -> Sequence[Runner]:
        """Its own, and not its base's."""
        return self.model.runners if hasattr(self, "model") and not self.base else ()

    @property
    def parts(self) -> Sequence[Loadable]:
        if isinstance(model := getattr(self, "model", None), AdaptedModel):
            return [model.adapter]
        return [runner.program for runner in self.runners]
