"""Flags that several commands read alike."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token, convert


def _whole_number(_: type, tokens: Sequence[Token]) -> int:
    """The default would round 0.15 to 0, which makes a model free."""
    try:
        return int(tokens[-1].value)
    except ValueError:
        raise ValueError("it takes a whole number") from None


def _split_at_commas(kind: type, tokens: Sequence[Token]) -> Any:
    words = [token.evolve(value=word.strip()) for token in tokens for word in token.value.split(",") if word.strip()]
    return convert(kind, words) if words else []


def _from_home(_: type, tokens: Sequence[Token]) -> Path:
    """A shell leaves the ~ of --out=~/file as it is."""
    return Path(os.path.expanduser(tokens[-1].value))  # noqa: PTH111  (Path's raises for an unknown user)


WITH_COMMAS = Parameter(converter=_split_at_commas)

Whole = Annotated[int, Parameter(converter=_whole_number)]
Names = Annotated[list[str], WITH_COMMAS]
File = Annotated[Path, Parameter(converter=_from_home)]
Json = Annotated[bool, Parameter(help="Print JSON, with every field.", show_default=False)]

PageSize = Annotated[Whole, Parameter(help="How many, up to 1000.")]
After = Annotated[str | None, Parameter(help="The last id of the page before.")]
Since = Annotated[str | None, Parameter(help="A time, like 2026-01-31T08:00:00Z, or how long ago, like 15m.")]
Until = Annotated[str | None, Parameter(help="A time, as for --since.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which requests count."""

    tenant: Annotated[str | None, Parameter(help="Only this tenant's.")] = None
    model: Annotated[str | None, Parameter(help="Only this model's.")] = None
    node: Annotated[str | None, Parameter(help="Only this node's.")] = None
    since: Since = None
    until: Until = None
