"""substrate keys, tenants, prices, usage and audit"""

import contextlib
import json
import time

import pytest

from substrate.cli import make_app
from substrate.core.errors import RequestError
from tests.support.admin import bearer, complete, ok, put
from tests.support.destinations import Hook, declare, route_when
from tests.support.servers import KEY, run_command, serving, until


@pytest.fixture(scope="module")
def server(tiny):
    with serving(f"tiny={tiny}") as server:
        yield server


@pytest.fixture
def run(server):
    def run(line, *more, fails=False):
        done = run_command(*line.split(), *more, SUBSTRATE_BASE_URL=server.url, SUBSTRATE_API_KEY=KEY)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    return run


def test_a_tenant_is_set_up_served_billed_and_shut_out(run, http, tiny):
    key = run("keys add acme --models tiny,own --expires 90d --spend-cap 1000 --budget-ms 60000").strip()
    assert "0.25 reserved" in run("tenants set acme --weight 2 --reserved 0.25")
    run("prices set own --input 2 --output 10")
    run(f"models add own {tiny} --tenant acme")
    ok(complete(http, "own", bearer(key)))
    until(lambda: ok(http.get("/v1/usage"))["data"])
    assert run("usage --csv").splitlines()[1] == "acme,own,1,41,6,0,142"
    assert run("usage --by tenant").splitlines()[1].split() == ["acme", "1", "41", "6", "0", "142"]
    assert run("tenants").splitlines()[1].split()[:3] == ["acme", "2", "0.25"]
    assert run("prices").splitlines()[1].split() == ["own", "2", "10", "-"]
    id = run("keys --tenant acme").splitlines()[1].split()[0]
    row = json.loads(run(f"keys set {id} --lift models,spend-cap --name Dock --json"))
    assert (row["models"], row["spend_cap"], row["name"], row["budget_ms"]) == (None, None, "Dock", 60_000)
    run(f"keys revoke {id}")
    assert complete(http, "own", bearer(key)).status_code == 401
    assert f"DELETE /v1/admin/keys/{{id}} {id} 200" in " ".join(run("audit").split())


def test_a_mistake_gets_one_line(run):
    assert run("keys revoke sk-123", fails=True).startswith("error: give the key's id")
    assert run("keys add acme --networks 10.0.0.0/40", fails=True).startswith("error: networks: ")
    assert run("tenants set acme --reserved 25", fails=True).count("\n") == 1
    assert "whole number" in run("prices set tiny --input 0.15", fails=True)
    assert "whole number" in run("keys add acme --spend-cap 1.5", fails=True)


def test_a_period_is_shown_in_utc_in_any_time_zone(server, http):
    ok(complete(http, "tiny"))
    until(lambda: ok(http.get("/v1/usage?model=tiny"))["data"])
    shown = run_command("usage", "--period", "month", SUBSTRATE_BASE_URL=server.url, SUBSTRATE_API_KEY=KEY, TZ="PST8")
    assert "-01 00:00:00" in shown.stdout


def test_what_is_stuck_or_no_longer_wanted_is_cleared_away(server, http, tiny, request, capsys):
    def said(line):
        """In this process, which saves each command's start."""
        with contextlib.suppress(SystemExit):
            make_app()([*line.split(), "--base-url", server.url, "--api-key", KEY], exit_on_error=False)
        return "".join(capsys.readouterr())

    request.addfinalizer((hook := Hook().start()).close)
    assert "there is no model 'caht' yet" in said("keys add brief --models caht,tiny --expires 2999-01-31")
    assert time.localtime(ok(http.get("/v1/admin/keys?tenant=brief"))["data"][0]["expires"])[:4] == (2999, 1, 31, 23)

    hook.answer = lambda _: 400
    ok(declare(http, "erp", hook.url))
    ok(complete(http, "tiny", {"x-request-id": "unwanted"}))
    route_when(http, "erp", lambda row: row["error"])
    id, *cells = said("routes refused erp").splitlines()[1].split()
    assert "unwanted" in cells
    said(f"routes discard erp {id}")
    assert route_when(http, "erp", lambda row: not row["error"])["dropped"] == 1
    assert said("routes renew erp").startswith("whsec_")
    said("routes remove erp")

    assert not put(http, "absent", tiny / "absent").is_success
    assert "absent could not be loaded" in said("models")
    said("models dismiss absent")
    assert "absent" not in said("models")
    with pytest.raises(RequestError, match="no add or swap of 'tiny' is under way"):
        said("models cancel tiny")
    said("tenants remove brief")
    assert "brief" not in said("tenants")
    with pytest.raises(RequestError, match="a deleted tenant was named 'brief'"):
        said("tenants set brief --weight 2")
