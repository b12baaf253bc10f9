"""What a report needs of the traces, a few thousand to a NumPy array.

SQLite takes seconds to rank a million rows, and NumPy a fraction of one. A block is only ever a copy: a trigger
drops it when one of its traces changes, and until it is packed again, a report reads those traces themselves.
"""

import hashlib
import math
import sqlite3
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from substrate.store.database import read_sql

Block = NDArray[np.void]

NAMES = ("model", "tenant", "node")
OUTCOMES = ("answered", "refused", "missed", "cancelled", "invalid", "failed", "unreachable")
CAUSES = (None, "too_slow", "busy", "share", "cache", "limit", "not_ready")
_CHOICES: dict[str, tuple[str | None, ...]] = {"outcome": OUTCOMES, "cause": CAUSES}
# It is stored, so a change to it, or to the orders above, needs a migration that empties the blocks.
ROW = np.dtype(
    [("number", "<i8"), ("time", "<f8"), *((name, "<u8") for name in NAMES)]
    + [(name, "i1") for name in ("outcome", "cause", "on_time", "fell_back")]  # on_time is -1 without a budget
    + [("latency_ms", "<f8"), ("needed_ms", "<f8"), ("budget_ms", "<f8")]  # NaN for none
    + [("busy_ms", "<f4")]
)

_QUERY = read_sql(__package__, "block")
_STALE_ALLOWED = 8  # the newest block and the oldest change all the time, and are not worth packing


def digest(name: str | None) -> int:
    if name is None:
        return 0
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest())


def read_blocks(database: sqlite3.Connection, since: float | None, until: float | None) -> Iterator[Block]:
    """Those that may have a trace between the two times."""
    query = "SELECT number, packed FROM blocks WHERE packed IS NULL OR (latest >= ? AND earliest < ?)"
    window = -math.inf if since is None else since, math.inf if until is None else until
    for number, packed in database.execute(query, window):
        yield _from_traces(database, number, *window) if packed is None else np.frombuffer(packed, ROW)


def pack_one(database: sqlite3.Connection) -> bool:
    """Whether there was one to pack."""
    query = "SELECT number FROM blocks WHERE packed IS NULL ORDER BY number DESC LIMIT ?"
    if len(stale := database.execute(query, (_STALE_ALLOWED + 1,)).fetchall()) <= _STALE_ALLOWED:
        return False
    if len(block := _from_traces(database, number := stale[1][0])):
        row = number, block["time"].min(), block["time"].max(), block.tobytes()
        database.execute("REPLACE INTO blocks VALUES (?, ?, ?, ?)", row)
    else:
        database.execute("DELETE FROM blocks WHERE number = ?", (number,))
    return True


def _from_traces(database: sqlite3.Connection, number: int, since: float = -math.inf, until: float = math.inf) -> Block:
    rows = database.execute(_QUERY, {"block": number, "since": since, "until": until}).fetchall()
    block = np.empty(len(rows), ROW)
    for name, values in zip(ROW.names or (), zip(*rows, strict=True), strict=False):
        if name in NAMES or name in _CHOICES:
            codes = {value: digest(value) if name in NAMES else _CHOICES[name].index(value) for value in set(values)}
            values = tuple(map(codes.__getitem__, values))
        block[name] = np.array(values, ROW[name])
    return block
