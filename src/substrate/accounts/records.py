"""Tenants, keys and prices, as an admin sets them and as they are stored.

An admin's unknown field is a mistake. A stored record's is from a later release, on another node of the Grid.
"""

import re
import time
from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct

from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.clock import YEAR_3000, parse_typed_time
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.traces import MAX_NAME_LENGTH

Role = Literal["caller", "owner", "monitor", "admin"]
Period = Literal["total", "month", "day"]

MAX_RESERVED = 0.9  # of all tenants together, so that one without a reservation can still be promised something
_UNITS_S = {"minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400, "month": 30 * 86_400, "year": 365 * 86_400}

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Names = Annotated[tuple[Name, ...], Meta(max_length=1000)]
Rate = Annotated[int, Meta(ge=1, le=10**12)]
PerToken = Annotated[int, Meta(ge=0, le=10**7)]  # which leaves a 64-bit sum room for a million million tokens


class TenantTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    weight: Annotated[float, Meta(ge=0.01, le=1000)] = 1.0
    reserved: Annotated[float, Meta(ge=0, le=MAX_RESERVED)] = 0.0
    certificates: Names = ()  # with any, its keys work only with a client certificate for one of these names
    regions: Names = ()  # of a Grid, where its requests and weights may go; with none, each stays where it came in


class Tenant(TenantTerms, frozen=True, kw_only=True, forbid_unknown_fields=False):
    name: str
    keep_content_s: float | None = None  # which the tenant sets itself


class KeyTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None is no limit."""

    name: Name | None = None
    role: Role = "caller"
    expires: float | None = None
    models: Names | None = None
    networks: Names | None = None
    budget_ms: Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)] | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    spend_cap: Annotated[int, Meta(ge=0, le=10**18)] | None = None
    spend_period: Period = "total"


class Key(KeyTerms, frozen=True, kw_only=True, forbid_unknown_fields=False):
    id: str
    tenant: str
    digest: str = ""  # SHA-256 is enough, since a key is random and no dictionary holds it
    created: float = 0.0
    revoked: float | None = None


class Price(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of one token, in whatever small unit the site counts in."""

    input: PerToken = 0
    output: PerToken = 0
    cached_input: PerToken | None = None  # by default, as other input

    def of(self, usage: Usage) -> int:
        cached = 0 if self.cached_input is None else min(usage.cached_tokens, usage.input_tokens)
        fresh = usage.input_tokens - cached
        return fresh * self.input + cached * (self.cached_input or 0) + usage.output_tokens * self.output


class StoredPrice(Price, frozen=True, kw_only=True, forbid_unknown_fields=False):
    pass


def check_tenant_name(name: str) -> None:
    if not (re.fullmatch(r"\S(.{0,98}\S)?", name) and name.isprintable()) or name in (".", ".."):
        message = "a tenant's name is 1 to 100 printable characters, with no space at either end"
        raise RequestError(message, param="tenant")


def check_meant_as_name(name: str | None, known: Collection[str], param: str) -> None:
    """A name may come before its model or its tenant does, but whoever types one of these means no name."""
    if name and name not in known and name.strip().lower() in ("*", "all", "any", "everybody", "everybody's"):
        raise RequestError(f"{param}: nothing is named {name!r}; to mean all, give no name", param=param)


def parse_expiry(value: str | float) -> float | None:
    """Seconds since 1970, or None for never. A key lasts through the day that it is given."""
    text = str(value).strip()
    if text.lower() == "never":
        return None
    if length := re.fullmatch(rf"(\d{{1,9}}) *({'|'.join(_UNITS_S)}|y)s?", text.lower()):
        seconds = time.time() + int(length[1]) * _UNITS_S.get(length[2], _UNITS_S["year"])
    else:
        seconds = parse_typed_time(value, ahead=True) + 86_399 * bool(re.fullmatch(r"\d{4}-\d\d-\d\d", text))
    if seconds >= YEAR_3000:
        raise ValueError("that is after the year 2999; for a key that does not expire, give never")
    return seconds
