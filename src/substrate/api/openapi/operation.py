"""The description of one route, in Python's types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

JSON = "application/json"
EVENTS = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Operation:
    id: str  # which a generated client names its method by
    summary: str
    reply: Any = None  # in JSON; a tuple of types is any one of them
    body: Any = None
    body_type: str = JSON
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, Any] = field(default_factory=dict)
    events: Any = None  # the data of each, if it can stream
    named_events: bool = False  # which have an error of their own, and no [DONE] after them
    other_types: Sequence[str] = ()  # of a reply that is neither JSON nor events
    statuses: Mapping[str, tuple[str, Any]] = field(default_factory=dict)  # any others, with their meaning and reply
    shown_as: str | None = None  # one method and path that stands for a route which matches many
