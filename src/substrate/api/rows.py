"""The replies that many routes share: a list of rows, one page of a long list, and that a thing is gone."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from msgspec import UNSET, Struct, UnsetType

from substrate.store.shipping import Missing

T = TypeVar("T")


class Rows(Struct, Generic[T]):
    data: list[T]


class Page(Rows[T]):
    has_more: bool

    @classmethod
    def of(cls, rows: Sequence[T], limit: int) -> Self:
        """`rows` has one more than `limit`, if there are more."""
        return cls(list(rows[:limit]), len(rows) > limit)


class Records(Rows[T]):
    """Sums of traces or usage. `missing` is there only if they may lack some nodes' records."""

    missing: list[Missing] | UnsetType = UNSET


class RecordsPage(Page[T]):
    missing: list[Missing] | UnsetType = UNSET


class Deleted(Struct):
    name: str
    deleted: bool


class Group(Struct):
    """A row of sums has those of these fields that it was grouped by."""

    model: str | UnsetType | None = UNSET
    tenant: str | UnsetType | None = UNSET
    node: str | UnsetType | None = UNSET
    period: float | UnsetType | None = UNSET


async def rows_of(shape: Callable[..., T], rows: Sequence[Mapping[str, Any]], missing: list[Missing]) -> Records[T]:
    """In a thread, since there may be some hundred thousand."""
    return Records(await asyncio.to_thread(lambda: [shape(**row) for row in rows]), missing or UNSET)
