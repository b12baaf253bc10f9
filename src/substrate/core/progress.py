"""Slow work, such as a download or a compile: how it tells of its progress, and is kept out of a serving process."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# Called with what is being done, and the fraction of it that is done, from 0 to 1.
Progress = Callable[[str, float], None]


def silent(activity: str, fraction: float) -> None:
    """For when nobody is watching."""


_FORBIDDEN = ContextVar("building is forbidden", default=False)


class NotBuiltError(Exception):
    """What was asked for is in no cache, and another process must make it."""


@contextlib.contextmanager
def from_caches_only() -> Iterator[None]:
    token = _FORBIDDEN.set(True)
    try:
        yield
    finally:
        _FORBIDDEN.reset(token)


def begin_building() -> None:
    """Comes before all slow work."""
    if _FORBIDDEN.get():
        raise NotBuiltError
