"""Whatever the trace store's URL or its reply is, it is read or else refused in our own words. Nothing is called."""

import contextlib
import json
import random
from unittest import mock

from yarl import URL

from substrate.store.clickhouse import ClickHouse, TraceStoreError, parse_address
from tests.support.spoiling import or_refused, quick_and_long, spoiled, spoiled_bytes


@quick_and_long
def test_a_url_can_be_called_or_is_refused_and_its_password_is_never_shown(share):
    chance, splinters = random.Random(0), [*"/:@?#[]%. \\\n\0é℀\udcff", "..", "%40", "::1", "9" * 70, ""]
    for _ in range(int(20_000 * share)):
        parts = [
            "http",
            "://",
            "user",
            ":",
            "hunter2",
            "@",
            chance.choice(["store.test", "[::1]"]),
            ":",
            "80",
            "/",
            "a",
        ]
        for _ in range(chance.randint(1, 2)):
            parts[at := chance.choice([2, 4, 6, 6, 8, 10])] += chance.choice(splinters)
            parts[at] = parts[at][:: 1 if at == 4 else chance.choice([1, -1])]
        with or_refused(url := "".join(parts), ()):
            try:
                address = parse_address(url)
            except ValueError as error:
                assert "hunter2" not in str(error) and type(error) is ValueError
            else:
                assert "hunter2" not in repr(address) and URL(address.url).raw_host.encode("idna")


@quick_and_long
async def test_a_reply_is_rows_or_is_not_clickhouses(share):
    good = {"meta": [{"name": "a"}], "data": [[1, "a"]], "rows": 1}
    replies = [json.dumps(each).encode() for each in spoiled(good, 10 * share)]
    replies += [*spoiled_bytes(json.dumps(good).encode(), 2000 * share), b'{"data": [' + b"[" * 9999, b'{"data": "ab"}']
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((clickhouse := ClickHouse(parse_address("http://127.0.0.1"))).close)
        for reply in replies:
            clickhouse._post = mock.AsyncMock(return_value=reply)
            with or_refused(reply, TraceStoreError):
                assert all(isinstance(row, list) for row in await clickhouse.rows("SELECT 1"))
