"""Which nodes hold which models. Nobody leads: every node works this out from the same news, and does its own part.

What is held already stays where it is, so nodes whose news differ for a moment make a spare replica at worst.
"""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_BUSY = 0.7  # a model gets another replica when those that it has are busy with it for more of their time


@dataclass(frozen=True, slots=True)
class Wish:
    name: str
    replicas: float  # at least
    bytes: int
    allowed: Collection[str]  # the nodes that may hold it, and have not failed to
    base: str | None = None
    demand: float = 0.0  # in nodes that it keeps busy


@dataclass(frozen=True, slots=True)
class Site:
    name: str
    free_bytes: int
    holds: Collection[str] = ()  # or is loading
    pins: Collection[str] = ()


def place(wishes: Sequence[Wish], sites: Sequence[Site]) -> dict[str, list[str]]:
    """Each model's nodes. The largest choose first, and adapters last, among the nodes of their bases."""
    free, placed = {site.name: site.free_bytes for site in sites}, dict[str, list[str]]()
    for wish in sorted(wishes, key=lambda wish: (wish.base is not None, -wish.bytes, wish.name)):
        able = [site for site in sites if site.name in wish.allowed]
        if wish.base in placed:
            able = [site for site in able if site.name in placed[wish.base]]
        elif wish.base:
            able = [site for site in able if wish.base in site.holds]
        able.sort(key=lambda site: _rank(wish.name, site, free[site.name]))
        count = max(wish.replicas, math.ceil(wish.demand / _BUSY), sum(wish.name in site.pins for site in able))
        chosen = able[: int(min(count, len(able)))]
        for site in chosen:
            free[site.name] -= 0 if wish.name in site.holds else wish.bytes
        placed[wish.name] = [site.name for site in chosen]
    return placed


def _rank(model: str, site: Site, free_bytes: int) -> tuple[bool, bool, int, bytes]:
    holds, lot = model in site.holds, hashlib.sha256(f"{model}\0{site.name}".encode()).digest()
    return model not in site.pins, not holds, 0 if holds else -free_bytes, lot
