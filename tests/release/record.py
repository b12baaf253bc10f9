"""Makes this release's folder under data/, with a real server: `python -m tests.release.record`.

Run it once for a release that changes a stored format, and commit what it makes. A released folder is never changed.
"""

import contextlib
import json
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import httpx
import psutil

from substrate.core.traces import Outcome
from tests.release.stored import DATA, SOURCE, offline_hub, site
from tests.support import graphs
from tests.support.admin import bearer, complete, new_key, ok, put
from tests.support.checkpoints import make_checkpoint
from tests.support.destinations import declare, route_when
from tests.support.servers import run_command, until

# What expires must outlast every run of the test. So there is no denial either, since those are kept for a year.
FOR_GOOD, LAST_DAY = "36500d", "2999-01-01"
LISTS = [
    *(f"/v1/admin/{name}" for name in ("tenants", "keys", "prices", "routes", "models", "audit")),
    "/v1/usage?by=tenant,model,key,node&period=hour",
    "/v1/traces",
    "/v1/report?by=tenant,model,node&period=1h",
]
OF_THE_RUN = {
    "/v1/admin/routes": {"failures", "error"},
    "/v1/admin/models": {"version", "weights", "resident", "nodes"},
}


def set_up(http, hook):
    """Returns the keys, by name."""
    limits = {"requests_per_minute": 600, "tokens_per_minute": 90_000, "spend_cap": 10**6, "budget_ms": 60_000}
    scope = {"expires": LAST_DAY, "models": ["chat"], "networks": ["127.0.0.0/8"]}
    made = [
        new_key(http, "plant", name="owner", role="owner"),
        new_key(http, "plant", name="limited", **limits, **scope),
        new_key(http, "Büro 2", name="spent", spend_cap=100),
        new_key(http, "Büro 2", name="revoked", spend_period="month"),
    ]
    keys = {row["name"]: row["key"] for row in map(ok, made)}
    ok(http.delete(f"/v1/admin/keys/{ok(made[-1])['id']}"))
    ok(http.patch("/v1/admin/tenants/plant", json={"weight": 2.5, "reserved": 0.25}))
    ok(http.put("/v1/retention", json={"keep_for": FOR_GOOD}, headers=bearer(keys["owner"])))
    ok(http.put("/v1/admin/prices/chat", json={"input": 2, "output": 3, "cached_input": 1}))
    ok(http.put("/v1/admin/prices/gone", json={"input": 9}))
    ok(http.delete("/v1/admin/prices/gone"))
    ok(put(http, "chat", SOURCE, pinned=True))
    ok(put(http, "private", SOURCE, tenant="plant", idle="1h"))
    ok(declare(http, "mes", hook.url.replace("//", "//line:password@"), "plant", model="chat", outbox_bytes=2**20))
    return keys


def call(server, http, hook, keys):
    """A request of each outcome, each with that as its id. The first one's result is delivered, and no other."""

    def named(id, key="owner"):
        return bearer(keys[key]) | {"x-request-id": id}

    def count_for_ever(id, timeout=120, **fields):
        body = {"inputs": [{"name": "turns", "datatype": "INT64", "shape": [], "data": [2**60]}]}
        return http.post("/v2/models/counter/infer", json=body, headers=named(id) | fields, timeout=timeout)

    hook.answer = lambda result: 204 if result["data"]["request_id"] == "delivered" else 503
    ok(complete(http, "chat", named("delivered", "limited")))
    route_when(http, "mes", lambda row: row["delivered"])
    ok(complete(http, "chat", named("answered"), metadata={"order": "Größe 7"}))
    ok(complete(http, "chat", named("answered", "spent")))
    complete(http, "chat", named("refused"), budget_ms=0.01)
    complete(http, "chat", named("invalid"), max_tokens=-1)
    count_for_ever("missed", **{"Substrate-Budget-Ms": "2000"})
    with contextlib.suppress(httpx.ReadTimeout):
        count_for_ever("cancelled", timeout=2)
    threading.Timer(10, crash_the_counter, [server]).start()
    count_for_ever("failed")
    reports = [{"id": id, "model": "chat", "budget_ms": 40, "reason": id} for id in ("refused", "unreachable")]
    ok(http.post("/v1/traces/fallbacks", json={"data": reports}, headers=bearer(keys["owner"])))


def crash_the_counter(server):
    for child in psutil.Process(server.process.pid).children(recursive=True):
        if any(word.endswith(".onnx") for word in child.cmdline()):
            child.kill()


def ask(http, hook, keys):
    time.sleep(2)  # by which traces and usage are readable
    lines = http.get("/v1/contents", headers=bearer(keys["owner"])).raise_for_status().text.splitlines()
    time.sleep(2)  # the export is in the audit log
    return {
        "lists": {
            path: [
                {name: value for name, value in row.items() if name not in OF_THE_RUN.get(path, ())}
                for row in ok(http.get(path))["data"]
                if row.get("name") != "counter"  # which only this run declares
            ]
            for path in LISTS
        },
        "contents": list(map(json.loads, lines)),
        "undelivered": until(lambda: [x for *_, x in hook.tries if x not in hook.taken])[0],
        "up_since": ok(http.get("/status"))["regions"][0]["since"],
    }


def bundle_manifest(scratch, hub):
    """It stands for the bundle, whose native code could run on only some of the machines that test."""
    run_command("compile", SOURCE, "--out", scratch / "bundle", **hub).check_returncode()
    with zipfile.ZipFile(scratch / "bundle") as bundle:
        return bundle.read("bundle.json")


def record(scratch):
    hub = offline_hub(scratch / "hub", make_checkpoint(scratch / "tiny"))
    webhook = f"127.77.{secrets.randbelow(256)}.1", 28_000  # so that the releases' tests can run side by side
    folder = (made := scratch / "made") / "folder"
    with site(folder, hub, webhook, f"counter={graphs.saved(scratch, graphs.COUNTER)}") as (server, hook):
        admin = json.loads((folder / "admin-key.json").read_text())["key"]
        with httpx.Client(base_url=server.url, headers=bearer(admin), timeout=120) as http:
            keys = {"admin": admin} | set_up(http, hook)
            call(server, http, hook, keys)
            recorded = {"keys": keys, "webhook": webhook} | ask(http, hook, keys)
        server.stop()
    assert {trace["outcome"] for trace in recorded["lists"]["/v1/traces"]} == set(get_args(Outcome))
    (made / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
    (made / "bundle.json").write_bytes(bundle_manifest(scratch, hub))
    for path in (*made.glob("*.json"), *folder.iterdir()):
        for private in (scratch, Path.cwd(), Path.home(), sys.prefix, socket.gethostname()):
            assert str(private).encode() not in path.read_bytes(), f"{path.name} holds {private}"
    return made


if __name__ == "__main__":
    if (target := DATA / version("substrate-inference")).exists():
        sys.exit(f"{target} is there already")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(record(Path(scratch)), target)
