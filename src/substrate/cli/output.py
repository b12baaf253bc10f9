"""What a command prints: its result on standard output, as JSON or for a person, and remarks on standard error."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from substrate.cli.tables import print_table

_TIMES = ("time", "period", "created", "expires", "revoked")

Row = Mapping[str, Any]


def print_result(result: object, as_json: bool, in_words: str) -> None:
    print(json.dumps(result) if as_json else in_words, flush=True)


def print_page(
    page: Row, as_json: bool, columns: Sequence[str], if_empty: str = "", cells: Callable[[Row], Row] = lambda _: {}
) -> None:
    """A route's list. `cells` gives those of a row that the table does not show as they came."""
    if as_json or not page["data"]:
        return print_result(page, as_json, if_empty)
    rows = [{**row, **cells(row)} for row in page["data"]]
    return print_table([{name: _readable(name, row[name]) for name in columns if name in row} for row in rows])


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _readable(name: str, value: Any) -> object:
    if name in _TIMES and value is not None:
        zone = UTC if name == "period" else None  # in which days and months are counted
        return f"{datetime.fromtimestamp(value, zone):%Y-%m-%d %H:%M:%S}"
    return value
