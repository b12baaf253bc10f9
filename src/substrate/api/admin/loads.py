"""How adds and swaps of models ended, where that was not well. It is kept in the register, so that a failure outlives
the request and the server, and a cancellation reaches whichever node of a Grid is doing the work."""

import contextlib
import time

import msgspec
from aiohttp import web

from substrate.accounts.record_store import Records
from substrate.api.site import Site
from substrate.core.errors import RequestError, UnavailableError

_FAILED, _CANCELLED = "failed_load", "cancelled_load"
_MAX_FAILURES = 100


class FailedLoad(msgspec.Struct, frozen=True):
    name: str
    source: str
    error: str
    time: float


class _Cancellation(msgspec.Struct):
    time: float


class Loads:
    def __init__(self, site: Site) -> None:
        self.failures: dict[str, FailedLoad] = {}  # the last of each name
        self._site, self._record_store = site, site.gate.accounts.register.record_store
        self._record_store.follow(self._take)

    async def note_failure(self, name: str, source: str, error: str) -> None:
        def decide() -> Records:
            newest = sorted(self.failures.values(), key=lambda each: -each.time)
            return {(_FAILED, each.name): None for each in newest[_MAX_FAILURES - 1 :]} | {(_FAILED, name): failure}

        source, error = (each.encode(errors="backslashreplace").decode()[:2000] for each in (source, error))
        failure = FailedLoad(name, source, error, time.time())
        with contextlib.suppress(UnavailableError):  # the caller must hear of the load's fault, not of the disk's
            await self._record_store.change(decide)

    async def note_success(self, name: str) -> None:
        if name in self.failures:
            with contextlib.suppress(UnavailableError, RequestError):
                await self.dismiss(name)

    async def dismiss(self, name: str) -> None:
        if name not in self.failures:
            raise RequestError(
                f"no load of {name[:200]!r} has failed", status=404, code="model_not_found", param="name"
            )
        await self._record_store.change(lambda: {(_FAILED, name): None})

    async def cancel(self, name: str) -> None:
        if not self._site.model_admin.is_changing(name):
            raise RequestError(f"no add or swap of {name[:200]!r} is under way", status=409, code="conflict")
        await self._record_store.change(lambda: {(_CANCELLED, name): _Cancellation(time.time())})

    def _take(self, kind: str, name: str, body: str | None) -> None:
        if kind == _CANCELLED:
            self._site.node.catalog.cancel(name)
            if self._site.grid:
                self._site.grid.model_admin.cancel(name)
        elif kind == _FAILED and body:
            self.failures[name] = msgspec.json.decode(body, type=FailedLoad)
        elif kind == _FAILED:
            self.failures.pop(name, None)


LOADS = web.AppKey("loads", Loads)
