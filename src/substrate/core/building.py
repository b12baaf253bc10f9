"""Keeps slow work, such as a download or a compile, out of a process that is serving."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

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
