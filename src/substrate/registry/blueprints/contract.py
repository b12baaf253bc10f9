"""A blueprint is a model whose config has been read, and whose weights have not. So all that is quick to check is
checked before anything slow begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from substrate.compiler.formats import WeightFormat
from substrate.compiler.lower import Site
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.tasks.adapted import TextSettings
from substrate.tasks.contract import Model
from substrate.tasks.generate.vocabulary import Vocabulary

# Where an adapter may change a model: the sites of each of its programs, by the program's `site_layout`.
Sites = Mapping[str, Sequence[Site]]


@dataclass(frozen=True)
class Footprint:
    """The memory that a model takes."""

    kept_bytes: int = 0  # even while it is not resident: its tokenizer, mostly
    fixed_bytes: int = 0
    page_bytes: int = 0
    least_pages: int = 0  # of cache, that it can serve with
    fair_pages: int = 0  # that are worth evicting another model for
    most_pages: int = 0  # that it has a use for
    is_rigid: bool = False  # it takes its whole cache when it is loaded, and gives none of it back
    mapped_bytes: int = 0  # the part of `fixed_bytes` that a machine's engines share

    def in_each_of(self, engines: int) -> Self:
        return replace(
            self,
            fixed_bytes=self.fixed_bytes + (engines - 1) * (self.fixed_bytes - self.mapped_bytes),
            least_pages=engines * self.least_pages,
            fair_pages=engines * self.fair_pages,
            most_pages=engines * self.most_pages,
        )


@dataclass(frozen=True)
class Built:
    version: str
    files: Mapping[str, Path]
    text: TextSettings | None = None  # an adapter's own

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())


class Blueprint(Protocol):
    kind: Kind
    weights: WeightFormat | None = None
    context: int = 0  # of a decoder that has all the cache it wants

    @property
    def sites(self) -> Sites:
        return {}

    @property
    def sampling(self) -> Mapping[str, Any]:
        """The fields of a request that its checkpoint has defaults for."""
        return {}

    @property
    def text_vocabulary(self) -> Vocabulary | None:
        """Of a language model. No other can draft, or be drafted for."""
        return None

    def footprint(self, built: Built | None = None) -> Footprint:
        """Before it is built, as much as is known."""

    def build(self, progress: Progress) -> Built:
        """Does only what the cache lacks."""

    def load(self, built: Built, cache_pages: int) -> Model:
        """The front end's half, which has the recipe for an engine's."""
