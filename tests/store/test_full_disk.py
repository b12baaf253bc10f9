"""A real server whose disk fills up, and has room again."""

import contextlib
import re
import resource

import pytest

from tests.support import graphs
from tests.support.admin import bearer, complete, new_key, ok, put, refusal
from tests.support.destinations import Hook, declare, route_when
from tests.support.servers import serving, until

COUNT = 5


@contextlib.contextmanager
def full_disk(server):
    """No file may grow past a page, which leaves the server's log some room and its stores none."""
    before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)


def metric(http, name):
    """Those of its series that are not 0, by their label."""
    series = re.findall(rf'^substrate_{name}{{\w+="(\w+)"}} (\S+)$', http.get("/metrics").text, re.MULTILINE)
    assert series
    return {label: float(value) for label, value in series if float(value)}


def waiting(http):
    """But for uptime, which adds a record whenever a minute begins."""
    return {kind: count for kind, count in metric(http, "records_waiting").items() if kind != "uptime"}


def listed(http, path, **options):
    return ok(http.get(path, **options))["data"]


def all_that_is_set(http):
    names = "keys", "tenants", "prices", "models"
    return [row | {"spent": None} for name in names for row in listed(http, f"/v1/admin/{name}")]


def test_requests_are_served_changes_are_refused_and_every_record_is_stored_later_or_counted(tiny, tmp_path):
    spare = graphs.saved(tmp_path, graphs.AFFINE)
    with contextlib.closing(Hook().start()) as hook, serving(f"chat={tiny}") as server, server.http() as http:
        key = ok(new_key(http, "plant", role="owner"))
        owner = bearer(key["key"])
        ok(http.put("/v1/retention", json={"keep_for": "1h"}, headers=owner))
        ok(http.put("/v1/admin/prices/chat", json={"input": 1}))
        ok(declare(http, "mes", hook.url, "plant"))
        ok(put(http, "spare", spare))
        until(lambda: len(listed(http, "/v1/admin/audit")) == 5)
        before = all_that_is_set(http)

        with full_disk(server):
            changes = [
                new_key(http, "other"),
                http.delete(f"/v1/admin/keys/{key['id']}"),
                http.put("/v1/retention", json={"keep_for": None}, headers=owner),
                http.put("/v1/admin/prices/chat", json={"input": 2}),
                http.delete("/v1/admin/routes/mes"),
            ]
            for status, _, message in map(refusal, changes):
                assert status == 503 and re.fullmatch(r"accounts cannot be stored just now: .*disk.*", message)
            changes += [put(http, "new", spare), http.delete("/v1/admin/models/spare")]
            for _, code, message in map(refusal, changes[-2:]):
                assert code == "storage_failed" and re.search(r"models\.sqlite: .*disk", message)
            assert all_that_is_set(http) == before
            assert http.post("/v1/traces/fallbacks", json={"data": [{"id": "x"}]}).status_code == 503

            for number in range(COUNT):
                ok(complete(http, "chat", owner | {"x-request-id": str(number)}))
                assert complete(http, "chat", bearer("sk-wrong")).status_code == 401
            assert route_when(http, "mes", lambda row: row["backlog"] == COUNT)["error"].startswith("the disk is full")
            until(lambda: metric(http, "records_lost_total") == {"contents": COUNT})
            assert waiting(http) == {"traces": COUNT, "usage": COUNT, "audit": len(changes) + COUNT}
            until(lambda: metric(http, "write_failures_total").keys() >= {"traces", "accounts", "contents", "outbox"})
            server.wait_for("traces cannot be stored in")

        until(lambda: not waiting(http))
        server.wait_for("traces are being stored again")
        assert sorted(trace["id"] for trace in listed(http, "/v1/traces")) == list(map(str, range(COUNT)))
        assert [(row["requests"], row["cost"]) for row in listed(http, "/v1/usage")] == [(COUNT, 41 * COUNT)]
        failed = [entry for entry in listed(http, "/v1/admin/audit") if entry["status"] >= 400]
        assert sum(entry["count"] for entry in failed) == len(changes) + COUNT
        assert all_that_is_set(http) == before

        ok(complete(http, "chat", owner | {"x-request-id": "after"}))
        row = route_when(http, "mes", lambda row: row["delivered"] == COUNT + 1)
        assert (row["dropped"], row["error"], len({each["id"] for each in hook.taken})) == (0, None, COUNT + 1)
        assert until(lambda: http.get("/v1/contents", headers=owner).text).count('"kind"') == 1
        ok(new_key(http, "other"))
        ok(put(http, "new", spare))
        assert metric(http, "records_lost_total") == {"contents": COUNT}
        assert "Traceback" not in server.log.read_text()


@pytest.mark.full
def test_a_minute_that_was_up_while_the_disk_was_full_is_stored_later(tiny, tmp_path):
    def minutes_up(http):
        (region,) = ok(http.get("/status"))["regions"]
        return region["minutes"] - region["down_minutes"]

    with serving(f"chat={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        until(lambda: minutes_up(http) and not metric(http, "records_waiting"))
        with full_disk(server):
            server.wait_for("uptime records cannot be stored")
            assert metric(http, "records_waiting") == {"uptime": 1}
        until(lambda: not metric(http, "records_waiting"))
        assert (up := minutes_up(http)) >= 2
    with serving(f"chat={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        assert minutes_up(http) >= up
