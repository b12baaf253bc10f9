"""The list of models as an admin reads and changes it, on a node that stands alone."""

from dataclasses import dataclass, replace
from typing import Any

from substrate.core.errors import RequestError
from substrate.registry.catalog import Catalog
from substrate.registry.listing import Listing


@dataclass(frozen=True, slots=True)
class Activity:
    activity: str
    fraction: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    name: str
    kind: str | None = None
    version: str | None = None
    resident: bool = False
    nodes: tuple[str, ...] = ()  # that it is resident on
    source: str = ""
    commit: str | None = None  # of a source on Hugging Face
    weights: str | None = None
    base: str | None = None
    draft: str | None = None
    tenant: str | None = None
    pinned: bool = False
    idle: float | None = None
    replicas: int | None = None
    upstream_model: str | None = None
    batch: bool | None = None
    image_size: int | None = None
    device: str | None = None
    defaults: dict[str, Any] | None = None
    progress: Activity | None = None
    error: str | None = None
    upstream_error: str | None = None  # of the last request that was sent to it
    declared: bool = False  # by a node's start, which brings it back once it has been removed


class ModelAdmin:
    def __init__(self, node: str, catalog: Catalog) -> None:
        self._node, self._catalog = node, catalog

    def rows(self) -> dict[str, Row]:
        return {name: self._row(name, listing) for name, listing in self._catalog.listings.items()}

    async def put(self, name: str, listing: Listing, replicas: int | None) -> Row:
        if replicas not in (None, 1):
            message = "replicas needs a Grid, and this server stands alone; see --grid"
            raise RequestError(message, code="unsupported_parameter", param="replicas")
        return self._row(name, (await self._catalog.put(name, listing)).listing)

    async def remove(self, name: str) -> None:
        await self._catalog.remove(name)

    def is_changing(self, name: str) -> bool:
        return any(each.name == name and not each.is_final for each in self._catalog.changes)

    def _row(self, name: str, listing: Listing) -> Row:
        catalog = self._catalog
        served, change = catalog.served.get(name), catalog.change_of(name)
        resident = bool(served and served.resident)
        return replace(
            row_for(name, listing),
            kind=served.model.kind if served else None,
            version=served.model.version if served else None,
            resident=resident,
            nodes=(self._node,) * resident,
            commit=served.places.commit if served else None,
            weights=served.weights if served else None,
            progress=Activity(change.activity, round(change.fraction, 3)) if change else None,
            error=catalog.failed[name][1] if name in catalog.failed else None,
            upstream_error=served.upstream_error if served else None,
            declared=catalog.is_declared(name),
        )


def row_for(name: str, listing: Listing) -> Row:
    return Row(
        name=name,
        source=listing.source,
        base=listing.base,
        draft=listing.draft,
        tenant=listing.tenant or None,
        pinned=bool(listing.pinned),
        idle=listing.idle_s,
        upstream_model=listing.upstream_model,
        batch=listing.batch,
        image_size=listing.image_size,
        device=listing.device,
        defaults=listing.defaults.fields if listing.defaults else None,
    )
