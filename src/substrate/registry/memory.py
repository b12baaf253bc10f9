"""The arithmetic of --memory: which models fit together, and how many pages of cache each one gets."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from substrate.backends.onnx.memory import POOL_PAGE_BYTES
from substrate.core.errors import SetupError
from substrate.registry.blueprints.contract import Footprint
from substrate.registry.blueprints.foreign import BorrowingFootprint
from substrate.registry.served import Served

SERVER_BYTES = 220 * 2**20  # Python and its libraries, in the front end and in one engine
_ENGINE_BYTES = 50 * 2**20  # in each further one
_FAIR_POOL_BYTES = 512 * 2**20  # for ONNX Runtime to compute with, which are worth evicting another model for


class MemoryBudget:
    def __init__(self, memory: int, engines: int = 1) -> None:
        self.memory, self._own_bytes = memory, SERVER_BYTES + (engines - 1) * _ENGINE_BYTES
        self.resident: set[Served] = set()  # or being loaded
        self.known: set[Served] = set()  # every version, resident or not

    def pinned(self, among: Iterable[Served] | None = None) -> set[Served]:
        """A pinned adapter pins its base."""
        models = self.known if among is None else among
        return {part for each in models if each.listing.pinned and each.stage != "outgoing" for part in each.with_base}

    def evictable(self) -> set[Served]:
        return {each for each in self.resident if not each.holders} - self.pinned()

    def fits(self, resident: Iterable[Served], fairly: bool = False) -> bool:
        return self.needed(resident, fairly) <= self.memory

    def check(self, new: Served, old: Served | None) -> None:
        """Refuses `new` unless it fits beside what cannot leave, and every other model can still come back."""
        beside = self.pinned() | {*new.with_base, *(old.with_base if old and old.loaded else ())}
        staying = [each for each in self.known if each.stage != "outgoing" and old not in each.with_base]
        pinned = self.pinned(staying)
        largest = max(staying, key=lambda each: _bytes_of({*each.with_base} - pinned), default=new)
        for together in (beside, pinned | {*largest.with_base}):
            if (needed := self.needed(together)) > self.memory:
                others = sorted(f"the old {x.name}" if x is old else x.name for x in together if x is not new)
                names = f" with {', '.join(others[:8])}" + ", ..." * (len(others) > 8) if others else ""
                raise SetupError(
                    f"{new.name}{names} needs {needed / 2**30:.2f} GiB of memory, and there is "
                    f"{self.memory / 2**30:.2f} GiB; try int4 weights, a smaller model, fewer pinned ones "
                    "or a higher --memory",
                    code="insufficient_memory",
                )

    def settle(self, new: Served, old: Served | None) -> Footprint:
        """A rigid cache gets its size once: half of what all the known models leave, so that others can still come. It
        gets its fair part in any case, if that fits beside those that cannot leave."""
        if not (footprint := new.footprint).is_rigid or not footprint.page_bytes:
            return footprint

        def spare_pages(beside: Iterable[Served]) -> int:
            return (self.memory - self.needed({new, *beside})) // footprint.page_bytes

        least, staying = footprint.least_pages, self.pinned() | ({old} if old and old.loaded else set())
        fair = min(footprint.fair_pages, least + spare_pages(staying))
        pages = min(max(least + spare_pages(self.known) // 2, fair, least), footprint.most_pages)
        return replace(footprint, least_pages=pages, fair_pages=pages, most_pages=pages)

    def most_pages(self, served: Served) -> int:
        if isinstance(footprint := served.footprint, BorrowingFootprint):
            return max(self.memory - self.needed({served, *self.pinned()}), 0) // POOL_PAGE_BYTES
        return footprint.most_pages and min(footprint.most_pages, self.memory // footprint.page_bytes)

    def share(self, resident: Collection[Served]) -> dict[Served, int]:
        """Equal parts of what the weights leave. What one model has no use for goes to the others, and last of all to
        a version that a swap is bringing in or has taken out. The pool of all ONNX models counts as one cache that
        has a use for everything."""

        def wanted(served: Served) -> int:
            return self.most_pages(served) - served.footprint.least_pages

        left, pages = max(self.memory - self.needed(resident), 0), dict[Served, int]()
        borrowers = [each for each in resident if isinstance(each.footprint, BorrowingFootprint)]
        caching = [each for each in resident if each.footprint.most_pages and self.most_pages(each)]
        caching.sort(key=lambda each: wanted(each) * each.footprint.page_bytes)
        serving = {each.name for each in resident if each.stage == "listed"}
        twins = [each for each in caching if each.stage != "listed" and each.name in serving]
        for group in ([each for each in caching if each not in twins], twins):
            for index, each in enumerate(group):
                more = min(left // (len(group) - index + bool(borrowers)) // each.footprint.page_bytes, wanted(each))
                pages[each], left = each.footprint.least_pages + more, left - more * each.footprint.page_bytes
        pools = len({each.engines[0] for each in borrowers if each.engines}) or 1  # engines compute at the same time
        return pages | dict.fromkeys(borrowers, left // POOL_PAGE_BYTES // pools)

    def needed(self, resident: Iterable[Served], fairly: bool = False) -> int:
        return self._own_bytes + sum(each.footprint.kept_bytes for each in self.known) + _bytes_of(resident, fairly)


def _bytes_of(models: Iterable[Served], fairly: bool = False) -> int:
    footprints = [each.footprint for each in models]
    pool = _FAIR_POOL_BYTES if fairly and any(isinstance(x, BorrowingFootprint) for x in footprints) else 0
    return pool + sum(x.fixed_bytes + x.page_bytes * (x.fair_pages if fairly else x.least_pages) for x in footprints)
