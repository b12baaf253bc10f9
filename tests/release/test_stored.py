"""Every release's data folder opens whole. record.py makes one; a released one is never changed."""

import base64
import json
import shutil

import httpx
import msgspec
import pytest

from substrate.registry.blueprints.sources import Source
from substrate.registry.bundles.manifest import Manifest, fingerprint
from tests.release.stored import DATA, offline_hub, site
from tests.support.admin import bearer, complete, ok, refusal
from tests.support.destinations import route_when
from tests.support.servers import until

each_release = pytest.mark.parametrize("release", sorted(DATA.iterdir()), ids=lambda path: path.name)


def as_recorded(found, recorded):
    """`found`, without the fields that later releases have added."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {name: as_recorded(found[name], recorded[name]) for name in recorded if name in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return list(map(as_recorded, found, recorded))
    return found


def check_records(http, recorded):
    for path, rows in recorded["lists"].items():
        assert rows and as_recorded(ok(http.get(path))["data"], rows) == rows, path
    export = http.get("/v1/contents?until=2999-01-01", headers=bearer(recorded["keys"]["owner"]))
    lines = list(map(json.loads, export.text.splitlines()))
    assert lines and as_recorded(lines, recorded["contents"]) == recorded["contents"]
    assert ok(http.get("/status"))["regions"][0]["since"] == recorded["up_since"]


def check_delivery(http, hook, recorded):
    """The webhook takes only what is signed with the route's secret."""
    hook.answer = lambda _: 204
    assert route_when(http, "mes", lambda row: not row["backlog"])["delivered"] == 2
    assert hook.taken == [recorded["undelivered"]]
    assert hook.tries[-1][1]["Authorization"] == f"Basic {base64.b64encode(b'line:password').decode()}"


def check_keys(http, recorded):
    def metered():
        return sum(row["requests"] for row in ok(http.get("/v1/usage"))["data"])

    keys, before = {name: bearer(key) for name, key in recorded["keys"].items()}, metered()
    ok(complete(http, "private", keys["owner"]))
    ok(complete(http, "chat", keys["limited"]))
    assert complete(http, "private", keys["limited"]).status_code in (403, 404)
    assert refusal(complete(http, "chat", keys["spent"]))[:2] == (429, "insufficient_quota")
    assert refusal(complete(http, "chat", keys["revoked"])) == (401, "invalid_api_key", "the key has been revoked")
    until(lambda: metered() == before + 2)


@each_release
def test_its_records_are_all_there_its_result_is_delivered_and_its_keys_work(release, tiny, tmp_path):
    recorded = json.loads((release / "recorded.json").read_text())
    folder, hub = shutil.copytree(release / "folder", tmp_path / "data"), offline_hub(tmp_path / "hub", tiny)
    with site(folder, hub, recorded["webhook"]) as (server, hook):
        with httpx.Client(base_url=server.url, headers=bearer(recorded["keys"]["admin"]), timeout=120) as http:
            check_records(http, recorded)
            check_delivery(http, hook, recorded)
            check_keys(http, recorded)
        assert "ERROR" not in server.log.read_text()


@each_release
def test_the_manifest_of_its_bundle_is_read_whole(release):
    text = (release / "bundle.json").read_bytes()
    read = msgspec.to_builtins(msgspec.json.decode(text, type=Manifest))
    assert as_recorded(read, json.loads(text)) == json.loads(text)


def test_the_programs_in_the_first_releases_bundles_are_still_those_that_the_server_calls(tiny):
    """The fingerprint is the one that 0.1.0 gives this model. With another, its bundles would need a migration."""
    assert fingerprint(Source(str(tiny)).read()) == "004a76f2c39b193fc4dfe099a1c7a25e2b6a98289dce060563346cc01705596f"
