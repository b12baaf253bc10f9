"""Plain tables. No cell is ever cut, since an id must be copied whole."""

from collections.abc import Mapping, Sequence


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    print(format_table(rows))


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return _cell(",".join(value) or None)
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)  # callers choose names, and must not steer a terminal
