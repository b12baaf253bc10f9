"""TLS, client certificates and proxies, with certificates from openssl."""

import contextlib
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import httpx
import pytest

from substrate import Client, RequestError, UnavailableError
from substrate.core.errors import SetupError
from substrate.server.tls import load_tls
from tests.support.admin import bearer, new_key, ok, refusal
from tests.support.certificates import make_certificates
from tests.support.rpc import OURS, Channel, connected, keyed
from tests.support.servers import AUTHORIZED, KEY, run_command, serving
from tests.support.stalls import check_that_time_counts_from_arrival


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pems"))


@pytest.fixture(scope="module")
def server(pems, reciter, policy):
    flags = "--tls-cert", pems / "server.pem", "--tls-key", pems / "server.key", "--tls-client-ca", pems / "ca.pem"
    with serving(f"chat={reciter}", f"arm={policy}", *flags) as server, over_tls(server, pems) as http:
        server.bound, server.free = bearer(new_key(http, "fleet")), bearer(new_key(http, "office"))
        ok(http.patch("/v1/admin/tenants/fleet", json={"certificates": ["Robot"]}))
        yield server


def context_for(pems, name=None):
    context = ssl.create_default_context(cafile=pems / "ca.pem")
    if name:
        context.load_cert_chain(pems / f"{name}.pem", pems / f"{name}.key")
    return context


def over_tls(server, pems, name=None):
    return httpx.Client(base_url=server.url, headers=AUTHORIZED, verify=context_for(pems, name))


@contextlib.contextmanager
def grpc_over_tls(server, pems, name):
    files = [(pems / each).read_bytes() for each in ("ca.pem", f"{name}.key", f"{name}.pem")]
    with grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(*files)) as channel:
        yield Channel(channel)


@pytest.mark.parametrize(
    ("name", "statuses"), [(None, [403, 200]), ("visitor", [403, 200]), ("robot", [200, 403])], ids=str
)
def test_a_bound_tenants_keys_and_certificates_work_only_together(server, pems, name, statuses):
    with over_tls(server, pems, name) as http:
        assert [http.get("/v1/models", headers=key).status_code for key in (server.bound, server.free)] == statuses


def test_grpc_binds_certificates_too(server, pems):
    with grpc_over_tls(server, pems, "robot") as channel:
        assert channel.call(OURS, "ListModels", metadata=keyed(server.bound)).models
    with grpc_over_tls(server, pems, "visitor") as channel, pytest.raises(grpc.RpcError, match="certificate of its"):
        channel.call(OURS, "ListModels", metadata=keyed(server.bound))


def test_plain_text_and_a_certificate_from_elsewhere_get_nowhere(server, pems):
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/healthz")
    with over_tls(server, pems, "forged") as http, pytest.raises((httpx.TransportError, ssl.SSLError)):
        http.get("/v1/models", headers=server.bound)
    for connect in (connected(server), grpc_over_tls(server, pems, "forged")):
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"), connect:
            pass


async def test_a_websocket_goes_over_tls(server, pems):
    session = aiohttp.ClientSession(server.url, headers=server.bound)
    async with session, session.ws_connect("/v1/openpi/arm", ssl=context_for(pems, "robot")) as socket:
        assert b"arm" in await socket.receive_bytes()


def test_the_sdk_takes_a_context_or_the_environments_files_and_trusts_no_stranger(server, pems, monkeypatch):
    settings = {"base_url": server.url, "api_key": server.bound["Authorization"].split()[1]}
    with Client(**settings, ssl_context=context_for(pems, "robot")) as client:
        assert client.generate("chat", "Hello", temperature=0).startswith("Hi")
    with Client(**settings) as client, pytest.raises(UnavailableError, match="certificate verify failed"):
        client.generate("chat", "Hello")
    with Client(**settings, ssl_context=context_for(pems, "forged")) as client, pytest.raises(UnavailableError):
        client.generate("chat", "Hello")
    for variable, name in {"CA_FILE": "ca.pem", "CLIENT_CERT": "robot.pem", "CLIENT_KEY": "robot.key"}.items():
        monkeypatch.setenv(f"SUBSTRATE_{variable}", str(pems / name))
    with Client(**settings) as client:
        assert client.generate("chat", "Hello", temperature=0).startswith("Hi")
    monkeypatch.setenv("SUBSTRATE_CA_FILE", str(pems / "none.pem"))
    with pytest.raises(RequestError, match="SUBSTRATE_CA_FILE: No such file"):
        Client(**settings)


def test_the_commands_go_over_tls(server, pems):
    variables = {"SUBSTRATE_BASE_URL": server.url, "SUBSTRATE_API_KEY": KEY, "SUBSTRATE_CA_FILE": str(pems / "ca.pem")}
    assert len(json.loads(run_command("keys", "--json", **variables).stdout)["data"]) == 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ((None, "server.key", None), "--tls-key needs --tls-cert"),
        (("server.pem", None, None), "holds no private key"),
        (("server.key", "server.pem", None), "holds no certificate"),
        (("server.pem", "robot.key", None), "are no pair"),
        (("server.pem", "server.key", "none.pem"), "--tls-client-ca: cannot read"),
    ],
)
def test_a_wrong_file_is_named(pems, files, words):
    with pytest.raises(SetupError, match=words):
        load_tls(*(name and pems / name for name in files))


def test_files_as_windows_saves_them_serve_grpc_too(pems, tmp_path):
    files = [tmp_path / name for name in ("server.pem", "server.key", "ca.pem")]
    for file in files:
        file.write_text((pems / file.name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert grpc.server(ThreadPoolExecutor(1)).add_secure_port("127.0.0.1:0", load_tls(*files).for_grpc)


def test_a_listed_proxy_is_believed_over_http_and_grpc():
    with serving("--trusted-proxies", "127.0.0.1") as server, server.http() as http, connected(server) as channel:
        key = bearer(new_key(http, "t", networks=["192.0.2.0/24"]))
        inside, outside = (key | {"X-Forwarded-For": hops} for hops in ("192.0.2.7", "192.0.2.7, 198.51.100.1"))
        ok(http.get("/v1/models", headers=inside))
        assert "from 198.51.100.1" in refusal(http.get("/v1/models", headers=outside))[2]
        channel.call(OURS, "ListModels", metadata=keyed(inside))
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            channel.call(OURS, "ListModels", metadata=keyed(outside))


def test_a_request_that_waited_for_a_frozen_server_is_traced_from_its_arrival(server, pems):
    check_that_time_counts_from_arrival(server, "chat", context_for(pems))
