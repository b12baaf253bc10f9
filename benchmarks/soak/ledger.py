"""All that a soak saw, as plain data. Times are seconds since 1970, by the one clock that the nodes use too."""

from dataclasses import dataclass, field
from typing import Literal

Tokens = tuple[int, int]  # input and output


@dataclass(slots=True, kw_only=True)
class Call:
    """One request, as its client saw it."""

    id: str
    case: str
    model: str | None  # None if the request names none that exists
    node: str  # that it entered
    key: str  # its id
    began: float
    ended: float = 0.0
    budget_ms: float | None = None
    is_reference: bool = False  # it was sent alone, before any fault
    due_error: str | None = None  # the code that bad input must get
    # "left": the client hung up, or fell back. "broken": the connection was lost.
    ending: Literal["answered", "error", "left", "broken", "hung"] = "answered"
    error: str | None = None  # its code
    answer: str = ""  # as much as came
    tokens: Tokens | None = None  # if the protocol tells


@dataclass(frozen=True, slots=True)
class Trace:
    id: str
    key: str | None
    time: float
    version: str | None
    outcome: str
    billed: Tokens | None


@dataclass(frozen=True)
class Books:
    """What one node says of the whole Grid, at the end."""

    traces: list[Trace]
    meter: dict[tuple[str, str], tuple[int, int, int]]  # by key and model: requests, input and output tokens


@dataclass(frozen=True)
class Kill:
    node: str
    began: float
    ended: float  # when it was ready again
    orphans: int = 0  # its child processes that were still running then


@dataclass(frozen=True)
class FullDisk:
    node: str
    began: float
    ended: float  # when nothing waited for the disk any more
    failed_writes: int  # by the node's metrics, as is the next
    dropped_traces: int = 0


@dataclass(frozen=True)
class Swap:
    model: str
    began: float
    ended: float
    error: str | None = None


@dataclass(frozen=True)
class Rest:
    """One node's process, with its children, while no request runs and no client is connected."""

    node: str
    pid: int
    memory: int  # bytes that no file backs
    descriptors: int
    threads: int
    children: int
    jobs: int
    pages: int


@dataclass
class Ledger:
    calls: list[Call] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    full_disks: list[FullDisk] = field(default_factory=list)
    swaps: list[Swap] = field(default_factory=list)
    rests: list[Rest] = field(default_factory=list)
    books: dict[str, Books] = field(default_factory=dict)  # by node
    logs: dict[str, str] = field(default_factory=dict)  # by node, over all of its starts
    exits: dict[str, int | None] = field(default_factory=dict)  # by node: its status after SIGTERM; None if it ran on
    deaths: list[str] = field(default_factory=list)  # nodes that ended unasked
    exposed: set[str] = field(default_factory=set)  # files that held a prompt
