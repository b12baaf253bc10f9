"""What a node is told at its start."""

import socket

import pytest

from substrate.core.errors import SetupError
from substrate.grid import grid as wiring
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.server.wiring import assemble
from tests.server.test_tls import over_tls, pems  # noqa: F401
from tests.support.admin import bearer, complete, new_key
from tests.support.grids import computed_by, grid_of
from tests.support.servers import KEY, EnginesHere, run_command, serving


@pytest.fixture(scope="module")
def grid(tiny):
    with grid_of(a=[f"tiny={tiny}"]) as grid:
        yield grid


def failure(*arguments, **variables):
    done = run_command("serve", *arguments, **{"SUBSTRATE_ADMIN_KEY": KEY} | variables)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return " ".join(done.stderr.split())


def test_a_node_with_another_secret_name_or_model_is_turned_away(grid, reciter, tmp_path):
    assert "begun with another secret" in failure(*grid.arguments("b"), SUBSTRATE_ADMIN_KEY="sk-other")
    assert "a node named a is running" in failure(*grid.arguments("b")[:-6], "--node", "a", "--grid", grid.nats.url)
    assert "its own --data-dir" in failure("--port", 0, "--data-dir", grid.folder / "a", "--grid", grid.nats.url)
    (config := tmp_path / "b.toml").write_text(f'[models.tiny]\nsource = "{reciter}"\ntenant = "acme"')
    assert "the node a serves tiny from" in failure(*grid.arguments("b", "--config", config))
    assert computed_by(complete(grid["a"], "tiny", bearer(new_key(grid["a"], "other")))) == "a"
    assert grid.nodes("a").keys() == {"a"}
    assert grid.nodes("a")["a"]["url"] == grid.servers["a"].url


def test_a_node_that_cannot_be_reached_is_named_and_its_keys_use_still_counts(grid):
    key = bearer(new_key(grid["a"], "paced", requests_per_minute=2))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        grid.start("hidden", "--advertise", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert [computed_by(complete(grid["hidden"], "tiny", key)) for _ in range(2)] == ["a", "a"]
        grid.servers["a"].wait_for("the node hidden runs, but is out of reach at .* see --advertise")
        grid.stop("hidden")
    assert complete(grid["a"], "tiny", key).status_code == 429


async def joining_error(tmp_path, **options):
    settings = settle([], Options(data_dir=str(tmp_path), **options), None)
    async with assemble(settings, KEY, launch=EnginesHere()) as site:
        with pytest.raises(SetupError) as raised:
            await site.grid.join()
    return raised.value.message


async def test_a_nats_with_no_room_for_the_traces_stops_a_first_start(tmp_path, monkeypatch):
    monkeypatch.setattr(wiring, "FIRST_JOIN_S", 3)
    with grid_of() as empty:
        assert "must hold --trace-size" in await joining_error(tmp_path, grid=empty.nats.url, trace_size="900000GiB")


async def test_a_first_start_without_nats_says_so_and_quotes_no_password(tmp_path, monkeypatch):
    monkeypatch.setattr(wiring, "FIRST_JOIN_S", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        message = await joining_error(tmp_path, grid=f"nats://me:hunter2@{place}")
    assert (f"NATS at {place} cannot be used" in message, "hunter2" in message) == (True, False)


@pytest.mark.parametrize("typed", ["h:4222,nats://i", " nats://h:4222/ , i ,", ["nats://h", "i:4222"]])
def test_addresses_are_read_as_people_type_them(typed):
    assert settle([], Options(grid=typed), None).grid.urls == ("nats://h:4222", "nats://i:4222")


def test_an_address_may_be_of_ipv6():
    assert settle([], Options(grid="nats://[::1]"), None).grid.urls == ("nats://[::1]:4222",)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"grid": "http://h:4222"}, "--grid: it takes the addresses of NATS"),
        ({"grid": "nats://h:port"}, "--grid: it takes the addresses of NATS"),
        ({"grid": "nats://a..b"}, "--grid: it takes the addresses of NATS"),
        ({"grid": "h", "advertise": "http://a%b:8000"}, "--advertise: it takes the URL"),
        ({"region": "eu"}, "--region: it is for a node of a Grid"),
        ({"grid": "h", "region": "eu west"}, "--region: it takes letters"),
        ({"grid": "h", "advertise": "10.0.0.7:8000"}, "--advertise: it takes the URL"),
        ({"grid": "h", "grid_ca": __file__}, "no readable file of certificates"),
    ],
)
def test_a_mistaken_option_is_named(options, said):
    with pytest.raises(SetupError, match=said):
        settle([], Options(**options), None)


def test_nodes_reach_nats_and_each_other_over_tls(pems, tiny):  # noqa: F811
    certificate, key = pems / "server.pem", pems / "server.key"
    flags = (
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
        "--grid-ca",
        pems / "ca.pem",
        "--tls-client-ca",
        pems / "ca.pem",
    )
    with grid_of(nats_flags=["--tls", "--tlscert", certificate, "--tlskey", key, "--auth", "t@k/n"]) as grid:
        grid.nats.url = grid.nats.url.replace("nats://", "tls://t%40k%2Fn@")
        with (
            serving(*grid.arguments("back", f"tiny={tiny}", *flags)),
            serving(*grid.arguments("front", *flags)) as front,
            over_tls(front, pems) as http,
        ):
            assert computed_by(complete(http, "tiny")) == "back"
            assert {row["url"][:6] for row in http.get("/v1/admin/nodes").json()["data"]} == {"https:"}
