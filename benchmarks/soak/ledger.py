"""All that a soak saw, as plain data. Times are seconds since 1970, by the one clock that the nodes use too."""

from dataclasses import dataclass, field
from typing import Literal

Tokens = tuple[int, int]  # input and output
ROBOTS = "openpi", "lerobot"  # a case of these protocols, which have no ids for requests, is named for it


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
    is_request: bool = True  # a live speaker makes none before its turn has ended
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
    node: str | None  # that computed
    version: str | None
    outcome: str
    billed: Tokens | None
    error: str | None = None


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
    orphans: int = 0  # its child processes that ran on


@dataclass(frozen=True)
class ChildKill:
    node: str
    role: str
    began: float
    ended: float  # when a request that needs such a process had been made again
    serves: bool = True  # that one was answered
    orphans: int = 0


@dataclass(frozen=True)
class FullDisk:
    node: str
    began: float
    ended: float  # when nothing waited for the disk any more
    failed_writes: int  # by the node's metrics, as is the next
    dropped_traces: int = 0


@dataclass(kw_only=True)
class Swap:
    model: str
    source: int  # which of the model's two
    node: str  # that was asked
    began: float
    ended: float = 0.0
    error: str | None = None  # its code, or "broken" or "hung" as for a call
    reason: str | None = None  # the error's message; or if it is done, why some node lacks the new version
    version: str | None = None
    nodes: list[str] = field(default_factory=list)  # that hold the model


@dataclass(frozen=True)
class Report:
    """Of capacity."""

    began: float
    ended: float
    requests: int  # that it counts
    error: str | None = None


@dataclass(frozen=True)
class Process:
    pid: int
    role: str
    memory: int  # resident bytes that no file backs, but for those of an engine's buffers
    shared: int  # bytes of the files in memory that it has open
    descriptors: int
    threads: int  # but for those of pools
    # An engine's caches and workspaces are mapped whole, within --memory, and fill as bursts reach new peaks. So one
    # that leaks shows in what is mapped, and a page that leaks in a rest's `pages`.
    buffers: int = 0
    buffers_filled: int = 0
    heap: int = 0  # bytes that a front end says it has allocated and not freed
    started: int = 0  # in ticks since boot, since Linux gives a process's id to another within minutes


@dataclass(frozen=True)
class Rest:
    """One node, while no request runs and no client is connected. Its first is from before the load."""

    node: str
    processes: list[Process]
    jobs: int = 0
    pages: int = 0
    lacking: list[str] = field(default_factory=list)  # models that it should hold


@dataclass
class Ledger:
    calls: list[Call] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    child_kills: list[ChildKill] = field(default_factory=list)
    full_disks: list[FullDisk] = field(default_factory=list)
    swaps: list[Swap] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    rests: list[Rest] = field(default_factory=list)
    books: dict[str, Books] = field(default_factory=dict)  # by node
    logs: dict[str, str] = field(default_factory=dict)  # by node, over all of its starts
    exits: dict[str, int | None] = field(default_factory=dict)  # by node: its status after SIGTERM; None if it ran on
    deaths: list[str] = field(default_factory=list)  # nodes that ended unasked
    exposed: set[str] = field(default_factory=set)  # places that held a prompt
