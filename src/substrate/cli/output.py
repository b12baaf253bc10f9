"""What a command prints: its result on standard output, as JSON or for a person, and remarks on standard error."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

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


def print_table(rows: Sequence[Row]) -> None:
    print(format_table(rows))


def format_table(rows: Sequence[Row]) -> str:
    """No cell is ever cut, since an id must be copied whole."""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _readable(name: str, value: Any) -> object:
    if name in _TIMES and value is not None:
        zone = UTC if name == "period" else None  # in which days and months are counted
        return f"{datetime.fromtimestamp(value, zone):%Y-%m-%d %H:%M:%S}"
    return value


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return _cell(",".join(value) or None)
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)  # callers choose names, and must not steer a terminal
