"""Which results go where, as an admin declares it."""

import base64
import re
import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from yarl import URL

from substrate.accounts.records import Name
from substrate.bridge.topics import check_template
from substrate.core.errors import RequestError
from substrate.core.hosts import check_host
from substrate.core.traces import Trace

Ending = Literal["answered", "refused", "missed", "cancelled", "invalid", "failed"]  # all that a server sees

SECRET_PREFIX = "whsec_"
_HIDDEN = "***"


class RouteTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tenant: Name | None  # None is every tenant, and so has to be said
    url: Annotated[str, Meta(max_length=4000)]
    model: Name | None = None
    outcomes: Annotated[tuple[Ending, ...], Meta(min_length=1, max_length=6)] = ("answered",)
    outbox_bytes: Annotated[int, Meta(ge=2**10, le=2**40)] = 256 * 2**20
    secret: str | None = None  # of a webhook
    topic: Annotated[str, Meta(max_length=1000)] | None = None
    mqtt_version: Literal["5", "3.1.1"] | None = None


class Route(RouteTerms, frozen=True, kw_only=True, forbid_unknown_fields=False):  # a later release may add some
    name: str
    id: str  # its backlog's, so that a later route of the same name never gets this one's results

    @property
    def shown_url(self) -> str:
        if (url := URL(self.url)).password:
            return str(url.with_password(_HIDDEN))
        return str(url.with_user(_HIDDEN)) if url.user else self.url  # which is then a token

    def takes(self, trace: Trace) -> bool:
        return (
            self.tenant in (None, trace.tenant) and self.model in (None, trace.model) and trace.outcome in self.outcomes
        )


def declared(name: str, terms: RouteTerms, old: Route | None) -> Route:
    """A route that is declared again keeps its backlog, and the secrets that were not shown."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise RequestError("a route's name is up to 100 letters, digits, '.', '-' and '_'", param="name")
    if old and old.tenant != terms.tenant:
        message = f"{name} may hold another tenant's results; remove it first, or choose another name"
        raise RequestError(message, status=409, code="conflict", param="tenant")
    url = old.url if old and terms.url == old.shown_url else terms.url.strip()
    fields = asdict(terms)
    fields.update(url=url, name=name, id=old.id if old else secrets.token_hex(8))
    if _parsed(url).scheme.startswith("mqtt"):
        _refuse(terms, "an MQTT route", "secret")
        check_template(terms.topic)
    else:
        _refuse(terms, "a webhook", "topic", "mqtt_version")
        fields["secret"] = _secret(terms.secret or (old.secret if old else None))
    return Route(**fields)


def renewed(route: Route) -> Route:
    if not route.secret:
        raise RequestError(
            "an MQTT route has no secret; a broker's password is in its url", status=409, code="conflict"
        )
    return replace(route, secret=_secret(None))


def _parsed(text: str) -> URL:
    """An error never quotes it, since it may hold a password."""
    try:
        check_host(url := URL(text))
        is_plain = url.port != 0 and not re.search(r"[\s#]", text)
    except (ValueError, IndexError):  # yarl raises the second for brackets before a missing host
        is_plain = False
    if not is_plain or url.scheme not in ("http", "https", "mqtt", "mqtts"):
        examples = "https://mes.example.com/results or mqtt://user:password@10.0.0.5:1883"
        raise RequestError(f"url must be like {examples}, with any / # ? or space in a password escaped", param="url")
    if url.scheme.startswith("mqtt") and url.path_qs not in ("", "/"):
        raise RequestError("a broker's url has no path; give the topic as `topic`", param="url")
    if ":" in (url.user or "") and url.scheme.startswith("http"):
        raise RequestError("HTTP cannot send a user's name that has a colon", param="url")
    if _HIDDEN in (url.user, url.password):
        raise RequestError(f"url has {_HIDDEN} in place of its password; give the password again", param="url")
    return url


def _refuse(terms: RouteTerms, what: str, *names: str) -> None:
    for name in names:
        if getattr(terms, name) is not None:
            raise RequestError(f"{what} takes no {name}", param=name)


def _secret(given: str | None) -> str:
    text = given.strip().removeprefix(SECRET_PREFIX) if given else base64.b64encode(secrets.token_bytes(32)).decode()
    try:
        if 24 <= len(base64.b64decode(text, validate=True)) <= 64:
            return SECRET_PREFIX + text
    except ValueError:
        pass
    message = f"secret is {SECRET_PREFIX} and then 24 to 64 bytes in base64; leave it out, and one is made"
    raise RequestError(message, param="secret")
