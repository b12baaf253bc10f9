"""The clock that budgets run on, and times as people write them."""

import re
import time
from datetime import UTC, datetime

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NAMED = {"minute": "1m", "hour": "1h", "day": "1d", "week": "1w"}
_YEAR_2001, YEAR_3000 = 10**9, 32_503_680_000


def now_ms() -> float:
    return time.monotonic() * 1000


def parse_duration(text: str) -> float:
    """Seconds."""
    plain = text.strip().lower()
    if re.fullmatch(r"[\d. ]+M", text.strip()):
        raise ValueError(f"{text[:40]!r} could be minutes or months; write it like 6m or 180d")
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *([smhdw])", _NAMED.get(plain, plain))
    if not found or not float(found[1]):
        raise ValueError(f"{text[:40]!r} is not a length of time like 90s, 15m, 12h or 30d")
    return float(found[1]) * _SECONDS[found[2]]


def parse_seconds(given: str | float) -> float:
    """From a number of them, or a length of time."""
    if isinstance(given, str):
        return parse_duration(f"{given}s" if given.isdecimal() else given)
    if not 0 < given < YEAR_3000:
        raise ValueError('it must be seconds above 0 and under a thousand years, or a length of time like "15m"')
    return given


def parse_time(value: str | float, ahead: bool = False) -> float:
    """Seconds since 1970, from that number, from ISO 8601 (UTC unless it says otherwise), or from a duration: that
    long ago, or `ahead`."""
    sign, way = (1, "from now") if ahead else (-1, "ago")
    for parse in (_from_number, _from_iso, lambda text: time.time() + sign * parse_duration(text)):
        try:
            return max(parse(str(value).strip()), 0)
        except ValueError:
            continue
    forms = f"seconds since 1970, 2026-01-31T08:00:00Z, or how long {way}, like 15m"
    raise ValueError(f"{str(value)[:40]!r} is not a time; give {forms}")


def parse_typed_time(value: str | float, ahead: bool = False) -> float:
    """A robot's clock may well say 1970, but a person who writes 90 or 20270101 means something else."""
    if 0 < (seconds := parse_time(value, ahead)) < _YEAR_2001 and re.fullmatch(r"[\d.]+", str(value).strip()):
        raise ValueError(f"{value} could be a date or a length of time; write it like 2027-01-31 or 90d")
    return seconds


def _from_number(text: str) -> float:
    if not 0 <= float(text) < YEAR_3000:  # NaN, or milliseconds
        raise ValueError
    return float(text)


def _from_iso(text: str) -> float:
    moment = datetime.fromisoformat(re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text))  # a URL's + is a space
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
