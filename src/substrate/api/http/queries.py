"""Reads the query of a route that lists or sums."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.http.context import CALL
from substrate.core.clock import parse_typed_time
from substrate.core.errors import RequestError
from substrate.frontend.access import MONITORS

T = TypeVar("T")
S = TypeVar("S", bound=str)

MAX_PAGE = 1000


def query(http: web.Request, name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(http.query[name]) if name in http.query else None
    except ValueError as error:
        raise RequestError(f"{name}: {error}", param=name) from None


def taking_only(names: Collection[str], handler: Handler) -> Handler:
    """A filter that was passed over would give a wrong answer that looks right, and could never be added later."""

    async def checked(http: web.Request) -> web.StreamResponse:
        for name in http.query:
            if name not in names:
                others = f", only {', '.join(names)}" if names else ""
                raise RequestError(f"this takes no {name[:40]!r} in its query{others}", param=name[:40])
            if len(http.query.getall(name)) > 1:
                raise RequestError(f"the query has {name} more than once", param=name)
        return await handler(http)

    return checked


def tenant_of(http: web.Request) -> str | None:
    """Whose records are wanted; None for everybody's."""
    key, wanted = http[CALL].key, http.query.get("tenant")
    if key.role in MONITORS.roles:
        return wanted
    if wanted not in (None, key.tenant):
        message = "this key sees only its own tenant; leave `tenant` out"
        raise RequestError(message, status=403, code="permission_denied", param="tenant")
    return key.tenant


def since_until(http: web.Request) -> tuple[float | None, float | None]:
    return query(http, "since", parse_typed_time), query(http, "until", parse_typed_time)


def choice(http: web.Request, name: str, allowed: Sequence[S]) -> S | None:
    return query(http, name, lambda text: _one_of(text, allowed))


def groups(http: web.Request, allowed: Sequence[str], default: Sequence[str]) -> Sequence[str]:
    def parse(text: str) -> list[str]:
        return [_one_of(name.strip(), allowed) for name in text.split(",") if name.strip()]

    return default if (names := query(http, "by", parse)) is None else names


def page_size(http: web.Request) -> int:
    return query(http, "limit", _page_size) or 100


def _page_size(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_PAGE):
        raise ValueError(f"it takes a whole number from 1 to {MAX_PAGE}")
    return int(text)


def _one_of(text: str, allowed: Sequence[S]) -> S:
    if text not in allowed:
        raise ValueError(f"{text[:40]!r} is not one of {', '.join(allowed)}")
    return allowed[allowed.index(text)]
