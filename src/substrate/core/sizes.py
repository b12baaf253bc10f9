"""Sizes as people write them."""

import re
from decimal import Decimal

_UNITS = {
    "": 1,
    "k": 1000,
    "m": 1000**2,
    "g": 1000**3,
    "t": 1000**4,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def parse_size(given: str | int) -> int:
    if not (size := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *((?:[kmgt]i?)?)b?", str(given).strip().lower())):
        raise ValueError(f"{given!r} is not a size; write it like 8GiB or 500MB")
    return int(Decimal(size[1]) * _UNITS[size[2]])
