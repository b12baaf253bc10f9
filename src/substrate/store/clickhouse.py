"""A client of ClickHouse's HTTP interface. All SQL that is sent through it runs on 18.16 and on current releases."""

import asyncio
import base64
import functools
import io
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec
from numpy.typing import NDArray
from yarl import URL

from substrate.core.errors import UnavailableError
from substrate.core.hosts import check_host
from substrate.core.shares import SHARE

PATIENCE_S = 60.0
_QUERIES_AT_ONCE = 2  # of one tenant
_SETTINGS = {
    "wait_end_of_query": 1,  # or an error could follow a status of 200
    "output_format_json_quote_64bit_integers": 0,
    "max_query_size": 2**22,  # a list may have a number for each row of a report
    "max_ast_elements": 10**6,
    "max_execution_time": int(PATIENCE_S),
}


@dataclass(frozen=True)
class Address:
    url: str
    database: str
    authorization: str = field(repr=False)


class _Reply(msgspec.Struct):
    data: list[list[Any]]


class TraceStoreError(UnavailableError):
    """Callers get the message. The `reason` may name hosts and users, so it is only for the log."""

    def __init__(self, reason: str) -> None:
        message = "the trace store cannot be read just now; traces and usage wait on each node's disk, and arrive later"
        super().__init__(message, code="trace_store_unavailable")
        self.reason = reason


def parse_address(url: str) -> Address:
    """An error never quotes it, since it may hold a password."""
    try:
        parts = urlsplit(url.strip())
        is_plain = parts.port != 0 and not (parts.query or parts.fragment or re.search(r"\s|@", parts.path))
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError
        host = parts.netloc.rpartition("@")[2].removesuffix(":")
        check_host(URL(f"//{host}"))
    except ValueError:
        example = "http://USER:PASSWORD@10.0.0.9:8123/substrate"
        raise ValueError(f"it takes ClickHouse's URL, like {example}; percent-encode a password's / ? # @") from None
    if not re.fullmatch(r"[\w-]{1,100}", database := parts.path.strip("/") or "substrate", re.ASCII):
        raise ValueError("a database's name is letters, digits, - and _")
    port = "" if parts.port else ":8443" if parts.scheme == "https" else ":8123"
    login = f"{unquote(parts.username or 'default')}:{unquote(parts.password or '')}".encode(errors="surrogateescape")
    return Address(f"{parts.scheme}://{host}{port}/", database, f"Basic {base64.b64encode(login).decode()}")


def text(value: str) -> str:
    """A literal that no character of the value can end."""
    return f"unhex('{value.encode(errors='surrogatepass').hex()}')"


def among(column: str, numbers: Iterable[float]) -> str:
    listed = msgspec.json.encode(list(set(numbers)))[1:-1].decode()
    return f"{column} IN ({listed})" if listed else "0"


def native_block(columns: Mapping[str, NDArray[Any]]) -> bytes:
    """For `insert_binary`. A column of objects has bytes, and is of the type String."""

    def strings(values: Sequence[bytes]) -> list[bytes]:
        both = [b""] * (2 * len(values))
        both[::2], both[1::2] = map(_varint, map(len, values)), values
        return both

    parts = [_varint(len(columns)), _varint(len(next(iter(columns.values()))))]
    for name, values in columns.items():
        if kind := {"u": "UInt", "i": "Int", "f": "Float"}.get(values.dtype.kind):
            parts += [*strings([name.encode(), f"{kind}{8 * values.itemsize}".encode()]), values.tobytes()]
        else:
            parts += strings([name.encode(), b"String", *values.tolist()])
    return b"".join(parts)


@functools.cache
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


class ClickHouse:
    def __init__(self, address: Address) -> None:
        self.address = address
        timeout = aiohttp.ClientTimeout(total=PATIENCE_S, sock_connect=5)
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # the server's own is 3 s or more
        headers = {"Authorization": address.authorization}
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def create(self, scripts: Iterable[str]) -> None:
        """The database, unless it is there, since that takes a further right; and then what the scripts create."""
        name = self.address.database
        if not (await self._post(f"SELECT name FROM system.databases WHERE name = {text(name)}", database="system")):
            await self._post(f"CREATE DATABASE IF NOT EXISTS `{name}`", database="system")
        for script in scripts:
            for statement in filter(str.strip, script.format(database=f"`{name}`").split(";\n")):
                await self.run(statement)

    async def run(self, statement: str) -> None:
        await self._post(statement)

    async def rows(self, query: str) -> list[list[Any]]:
        async with self._turns.setdefault(SHARE.get(), asyncio.Semaphore(_QUERIES_AT_ONCE)):
            reply = await self._post(f"{query} FORMAT JSONCompact")
        try:
            return msgspec.json.decode(reply, type=_Reply).data
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise TraceStoreError("its reply is not ClickHouse's") from None

    async def insert(self, table: str, rows: Sequence[Mapping[str, object]]) -> None:
        if rows:  # 18.16 gives a column its default only if the list leaves it out
            query = f"INSERT INTO {table} ({', '.join(rows[0])}) FORMAT JSONEachRow"
            await self._post(msgspec.json.Encoder().encode_lines(rows), query=query)

    async def insert_binary(self, table: str, rows: bytes) -> None:
        await self._post(rows, query=f"INSERT INTO {table} FORMAT Native")

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, body: str | bytes, **parameters: str) -> bytes:
        query: dict[str, Any] = _SETTINGS | {"database": self.address.database} | parameters
        data = io.BytesIO(body.encode() if isinstance(body, str) else body)  # which is written a piece at a time
        try:
            async with self._session.post(self.address.url, params=query, data=data, allow_redirects=False) as response:
                reply = await response.read()
        except TimeoutError:
            raise TraceStoreError("it did not answer in time") from None
        except aiohttp.ClientError as error:  # its repr would show the headers
            raise TraceStoreError(str(error)) from None
        if response.status != 200:
            raise TraceStoreError(f"{response.status} {' '.join(reply[:400].decode(errors='replace').split())}")
        return reply
