"""The replies that a handler of our own routes joins from several records."""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, NotRequired, TypedDict, TypeVar

from msgspec import Meta, Struct

from substrate.accounts.records import KeyTerms, Price, TenantTerms
from substrate.api.rest.rerank import Document
from substrate.bridge.routes import Ending
from substrate.core.backlogs import Backlog
from substrate.evaluation.objective import Standing

T = TypeVar("T")


class Rows(Struct, Generic[T]):
    data: list[T]


class Page(Rows[T]):
    has_more: bool


class Health(TypedDict):
    status: Literal["alive", "ready"]


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankUsage(TypedDict):
    total_tokens: int


class RerankReply(TypedDict):
    model: str
    results: list[Ranked]
    usage: RerankUsage


class OwnKey(KeyTerms, frozen=True, kw_only=True):
    id: str
    tenant: str
    spent: int


class KeyRow(OwnKey, frozen=True, kw_only=True):
    created: float
    revoked: float | None


class MadeKey(KeyRow, frozen=True, kw_only=True):
    key: Annotated[str, Meta(description="The secret, which is never shown again.")]


class TenantRow(TenantTerms, frozen=True, kw_only=True):
    name: str
    keep_for: float | None


class PriceRow(Price, frozen=True, kw_only=True):
    model: str


class Deleted(TypedDict):
    name: str
    deleted: bool


class DeletedPrice(TypedDict):
    model: str
    deleted: bool


@dataclass(frozen=True, kw_only=True)
class _Route:
    name: str
    tenant: str | None
    url: str
    model: str | None
    outcomes: list[Ending]
    outbox_bytes: int
    topic: str | None
    mqtt_version: str | None


@dataclass(frozen=True, kw_only=True)
class DeclaredRoute(_Route):
    secret: Annotated[str, Meta(description="A webhook's, if it is new.")] = ""


@dataclass(frozen=True, kw_only=True)
class RouteRow(_Route, Backlog):
    pass


class Routes(Rows[RouteRow]):
    unreached: list[str]


class Retention(TypedDict):
    tenant: str
    keep_for: float | None
    routes: list[str]


class DeletedContents(TypedDict):
    """`pending` names the nodes of a Grid that have yet to delete theirs."""

    deleted: int
    pending: NotRequired[list[str]]


class Accepted(TypedDict):
    accepted: int


class _Group(TypedDict, total=False):
    model: str | None
    tenant: str | None
    node: str | None
    period: float | None


class UsageRow(_Group):
    key: NotRequired[str]
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: int


class ReportRow(_Group):
    offered: int
    budgeted: int
    on_time: int
    late: int
    answered: int
    refused: int
    missed: int
    cancelled: int
    invalid: int
    failed: int
    unreachable: int
    fell_back: int
    latency_ms_p50: float | None
    latency_ms_p90: float | None
    latency_ms_p99: float | None
    budget_ms_for_99: float | None
    budget_ms_p50: float | None
    budget_used_p50: float | None
    budget_used_p99: float | None


@dataclass(frozen=True)
class Region(Standing):
    name: str
    up: bool


class Status(TypedDict):
    time: int
    objective_percent: float
    window_days: int
    error_budget_minutes: float
    regions: list[Region]
