"""A tenant's requests and weights go only where an admin has allowed."""

import pytest

from tests.support.admin import bearer, complete, new_key, ok, put, refusal
from tests.support.grids import computed_by, grid_of
from tests.support.hub import running_hub
from tests.support.servers import KEY, run_command, until


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with running_hub(tmp_path_factory.mktemp("hf")) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.variables.items():
            patch.setenv(name, value)
        yield hub


@pytest.fixture(scope="module")
def grid(tiny, hub):
    nodes = {name: [f"tiny={tiny}", "--region", name] for name in ("eu", "us")}
    with grid_of(**nodes, gate=["--region", "eu"]) as grid:
        yield grid


def tenant(grid, name, *regions):
    key = bearer(new_key(grid["gate"], name))
    ok(grid["gate"].patch(f"/v1/admin/tenants/{name}", json={"regions": regions}))
    return key


def test_the_nearest_allowed_region_serves(grid):
    keys = tenant(grid, "home"), tenant(grid, "both", "us", "eu"), tenant(grid, "american", "us")
    served = [[computed_by(complete(grid[node], "tiny", key)) for node in ("gate", "eu", "us")] for key in keys]
    assert served == [["eu", "eu", "us"], ["eu", "eu", "us"], ["us", "us", "us"]]


def test_another_region_takes_over_only_for_a_tenant_that_may_use_it(grid):
    home, both = tenant(grid, "home"), tenant(grid, "both", "us", "eu")
    with grid.frozen("eu"):
        assert computed_by(complete(grid["gate"], "tiny", both)) == "us"
        assert refusal(complete(grid["gate"], "tiny", home, budget_ms=5000))[:2] == (503, "model_unavailable")
    until(lambda: computed_by(complete(grid["gate"], "tiny", both)) == "eu")


def test_another_region_takes_what_the_near_one_refuses(grid):
    home, both = tenant(grid, "home"), tenant(grid, "both", "us", "eu")
    paced = {"model": "tiny", "prompt": "x", "max_tokens": 2000, "ignore_eos": True, "stream": True, "budget_ms": 5000}
    streams = []
    try:
        while (response := open_stream(grid["gate"], paced, home)).is_success:  # until the cache is promised away
            streams.append(response)
        assert response.status_code == 503
        streams.append(response := open_stream(grid["gate"], paced, both))
        assert response.headers["Substrate-Node"] == "us"
    finally:
        for each in streams:
            each.close()


def open_stream(http, body, key):
    return http.send(
        http.build_request("POST", "/v1/completions", json=body | {"token_budget_ms": 20, "n": 8}, headers=key),
        stream=True,
    )


def test_private_weights_follow_their_tenants_regions(grid, reciter):
    def has_weights(region):
        stored = grid.nats.bucket_bytes(region) > 100_000
        return stored, any(
            list(grid.folder.glob(f"{x}/models/*")) for x in {"eu": ("eu", "gate"), "us": ("us",)}[region]
        )

    key = tenant(grid, "vendor", "us")
    assert ok(put(grid["eu"], "own", reciter, tenant="vendor"))["nodes"] == ["us"]
    assert (has_weights("us"), has_weights("eu")) == ((True, True), (False, False))
    variables = {"SUBSTRATE_BASE_URL": grid.servers["gate"].url, "SUBSTRATE_API_KEY": KEY}
    assert run_command("tenants", "set", "vendor", "--regions", "eu", **variables).returncode == 0
    assert computed_by(complete(grid["us"], "own", key)) != "us"  # which waits for the move
    until(lambda: grid.models("us")["own"]["nodes"] == ["eu", "gate"])
    until(lambda: (has_weights("us"), has_weights("eu")) == ((False, False), (True, True)))


def test_a_node_outside_a_tenants_regions_does_not_download_its_weights(grid, hub, tiny):
    hub.push("org/own", tiny)
    tenant(grid, "remote", "us")
    status, _, message = refusal(put(grid["eu"], "fetched", "org/own", tenant="remote"))
    assert (status, "ask one that is" in message, hub.fetched) == (409, True, [])


def test_a_model_that_nobody_has_asked_for_is_still_known_while_it_moves(grid, reciter):
    key = tenant(grid, "mover", "us")
    ok(put(grid["eu"], "moved", reciter, tenant="mover"))
    with grid.frozen("eu"), grid.frozen("gate"):  # so that the move cannot end
        ok(grid["us"].patch("/v1/admin/tenants/mover", json={"regions": ["eu"]}))
        until(lambda: "moved" not in grid.nodes("us")["us"]["models"])
        assert "moved" in [each["id"] for each in ok(grid["us"].get("/v1/models", headers=key))["data"]]
    grid.wait_for_health()
    assert computed_by(complete(grid["us"], "moved", key)) != "us"


def test_an_upstream_stays_in_its_region_when_it_is_swapped_from_another(grid, server):
    for node in ("us", "eu"):
        assert ok(put(grid[node], "far", f"{server.url}/v1", upstream_model="tiny", upstream_key=KEY))["nodes"] == [
            "us"
        ]


def test_a_region_that_no_node_is_in_is_refused_as_a_slip(grid):
    status, _, message = refusal(grid["gate"].patch("/v1/admin/tenants/t", json={"regions": ["EU"]}))
    assert (status, "eu, us" in message) == (400, True)
