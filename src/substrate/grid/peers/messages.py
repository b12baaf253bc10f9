"""What nodes say to each other. A new field needs a default; `codec` says how two releases work together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from substrate.accounts.records import Role
from substrate.compiler.formats import WeightFormat
from substrate.core.budget import Budget
from substrate.core.requests import Request, Usage
from substrate.core.traces import Estimate
from substrate.registry.admin import Row
from substrate.registry.card import Card

State = Literal["loading", "ready", "leaving", "faulty"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Beat:
    name: str
    run: str  # tells this start of the node from others
    number: int = 0
    state: State = "loading"
    stock: int = 0  # the number of its Stock, which rises when that changes
    requests: int = 0  # accepted, and not yet answered
    free_bytes: int = 0
    is_behind: bool = False  # it has records that NATS or the trace store has not
    backlog: int = 0  # results that wait for the bridge
    step_ms: Mapping[str, float] = field(default_factory=dict)  # by model, but for adapters
    busy: Mapping[str, float] = field(default_factory=dict)  # the part of its recent time that each had requests
    replicas: Mapping[str, int] = field(default_factory=dict)  # that demand calls for, of the models that it reckons
    used: Sequence[tuple[int, str, int, int]] = ()  # in its last few beats: the beat, a key, requests and tokens


@dataclass(frozen=True, slots=True)
class Holding:
    """One model on one node."""

    row: Row
    card: Card | None = None  # once it serves
    load_ms: float = 0.0
    revision: str | None = None  # of the record that it serves
    failed: str | None = None  # and of one that it could not load


Stock = Mapping[str, Holding]  # all that one node holds, by name


@dataclass(frozen=True, slots=True)
class Notice:
    """What all nodes know of one, though they do not follow it. It is stored in NATS."""

    beat: Beat
    stock: Stock
    is_lost: bool = False  # then it is the word of a node that watches it


@dataclass(frozen=True, slots=True)
class Used:
    """To the node that tallies these keys, which answers with their Levels."""

    node: str
    keys: Sequence[tuple[str, int, int]]  # a key, requests and tokens
    known: Sequence[tuple[str, float, float]] = ()  # the sender's Levels, of those that it tells this node of first


@dataclass(frozen=True, slots=True)
class Levels:
    keys: Sequence[tuple[str, float, float]]  # likewise, but all that still counts against its rates


@dataclass(frozen=True, slots=True)
class Hello:
    """Is answered with a beat, and with the stock unless this is its number."""

    stock: int = -1


@dataclass(frozen=True, slots=True)
class Work:
    """Is answered with an Accepted and some Outputs. It names no moment, so the two clocks need not agree."""

    tenant: str
    role: Role
    request: Request[Any]
    budget: Budget
    spent_ms: float  # of the budget: so far, and on the way there and back


@dataclass(frozen=True, slots=True)
class Reserve:
    """Is answered with an Accepted, and holds until it is cancelled or fails."""

    tenant: str
    role: Role
    request: Request[Any]
    budget: Budget
    every_ms: float


@dataclass(frozen=True, slots=True)
class Accepted:
    version: str | None
    predicted_ms: float | None
    held: tuple[int, int, int]
    lightened: bool
    estimate: Estimate | None = None


@dataclass(frozen=True, slots=True)
class Output:
    events: Sequence[Any]
    usage: Usage
    first_token_ms: float | None
    queue_ms: float
    compute_ms: float
    device_ms: float
    busy_ms: float = 0.0


@dataclass(frozen=True, slots=True)
class Changed:
    """Is answered once the register has come as far as `last`."""

    last: int
    lines: Sequence[tuple[str, str, str | None, int]]


@dataclass(frozen=True, slots=True)
class Trial:
    """Load a model that is not listed yet. Is answered with a Tried."""

    record: bytes


@dataclass(frozen=True, slots=True)
class Tried:
    weights: WeightFormat | None
    bytes: int


@dataclass(frozen=True, slots=True)
class Settle:
    """Is answered once the node holds of this model what the list says."""

    name: str


@dataclass(frozen=True, slots=True)
class Look:
    """Is answered once the node has seen what these nodes hold."""

    nodes: Sequence[str]


@dataclass(frozen=True, slots=True)
class Export:
    tenant: str
    since: float | None
    until: float | None


@dataclass(frozen=True, slots=True)
class Erase:
    tenant: str
    id: str | None


@dataclass(frozen=True, slots=True)
class Backlogs:
    """Is answered with a Backlog for each of the bridge's routes."""
