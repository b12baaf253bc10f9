"""Every route and method, with keys that must not reach it; and what one tenant can see of another."""

import re
from unittest.mock import Mock

import aiohttp
import grpc
import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.api.app import make_app
from substrate.core.networks import origin, parse_address, parse_network
from tests.support import kinds
from tests.support.adapters import make_adapter
from tests.support.admin import bearer, cached_tokens, complete, new_key, ok, put, refusal
from tests.support.rpc import HEALTH, OURS, TENSORS, connected, keyed
from tests.support.servers import serving, until

OPEN_PATHS = {"/healthz", "/readyz", "/status", "/v2/health/live", "/v2/health/ready", "/console", "/console/{file}"}
OPEN_METHODS = {"Check", "Watch", "ServerLive", "ServerReady"}
EXTENSIONS = {
    "/v2/{extension}{rest}": "repository",
    "/v2/models/{name}{extension}": "chat/stats",
    "/v2/models/{name}/{extension}/setting": "trace",
}
ROUTES = sorted(
    {(x.method.replace("*", "POST"), x.resource.canonical) for x in make_app(Mock(grid=None)).router.routes()}
)


@pytest.fixture(scope="module")
def server(every_kind):
    """All but the model `shared` is the tenant `vendor`'s, which has used it, and kept its content."""
    with serving(f"shared={every_kind['chat']}") as server, server.http() as http:
        server.vendor = bearer(new_key(http, "vendor", role="owner"))
        server.rival = bearer(new_key(http, "rival", role="owner"))
        server.revoked = bearer((key := ok(new_key(http, "vendor", role="admin")))["key"])
        ok(http.delete(f"/v1/admin/keys/{key['id']}"))
        for name, source in every_kind.items():
            ok(put(http, name, source, tenant="vendor"))
        ok(http.put("/v1/retention", json={"keep_for": "1h"}, headers=server.vendor))
        server.trace(complete(http, "chat", server.vendor | {"x-request-id": "chat"}))
        until(lambda: ok(http.get("/v1/usage"))["data"] and http.get("/v1/contents", headers=server.vendor).text)
        yield server


def walk(http, headers):
    """Each name or id in a path is `chat`: that of the vendor's model, and of its trace."""
    for method, pattern in ROUTES:
        path = pattern.replace("{extension}", EXTENSIONS.get(pattern, "generate")).replace("{version}", "1")
        path = re.sub(r"{\w+}", "chat", path.replace("{file}", "theme.css"))
        request = http.build_request(method, path, json={"model": "chat"}, headers=headers)
        if not headers:
            del request.headers["Authorization"]
        yield method, pattern, http.send(request)


def failure(channel, service, name, headers, /, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        channel.call(service, name, metadata=keyed(headers), **fields)
    return raised.value.code()


def test_without_a_good_key_every_route_is_401_but_for_health(server, http):
    assert len(ROUTES) > 60
    for headers in ({}, server.revoked, bearer("sk-wrong")):
        for method, pattern, response in walk(http, headers):
            assert response.status_code == (200 if pattern in OPEN_PATHS else 401), (method, pattern)
            assert "vendor" not in response.text
        assert http.get("/nothing", headers=headers or {"Authorization": ""}).status_code == 401


def test_without_a_good_key_every_method_is_unauthenticated_but_for_health(server):
    with connected(server) as channel:
        names = [(service, name) for service in (OURS, TENSORS, HEALTH) for name in channel.methods(service)]
        assert len(names) > 15
        for headers in ({}, server.revoked):
            for service, name in [*names, ("grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo")]:
                if name not in OPEN_METHODS:
                    assert failure(channel, service, name, headers) == grpc.StatusCode.UNAUTHENTICATED, name


def test_another_tenants_key_gets_nothing_of_the_vendors_from_any_route(server, http):
    for method, pattern, response in walk(http, server.rival):
        status = response.status_code
        if pattern.startswith(("/v1/admin", "/metrics")):
            assert status == 403, (method, pattern)
        elif "{" in pattern and "contents" not in pattern and pattern not in OPEN_PATHS:
            assert status in (400, 404, 501), (method, pattern)
        assert "vendor" not in response.text, (method, pattern)
        assert not response.is_success or '"chat"' not in response.text, (method, pattern)
    for path in ("/v1/traces", "/v1/traces/chat", "/v1/report", "/v1/usage", "/v1/contents", "/v1/retention"):
        assert http.get(path, params={"tenant": "vendor"}, headers=server.rival).status_code == 403
        assert re.search("chat|vendor", http.get(path, headers=server.vendor).raise_for_status().text)


def test_a_private_model_is_to_others_as_one_that_does_not_exist(server, http):
    for path, options in kinds.with_tiny_models(kinds.over_http("hello")).values():
        assert http.post(path, headers=server.vendor, **options).is_success
        assert http.post(path, headers=server.rival, **options).status_code == 404
    with connected(server) as channel:
        for name, (service, fields) in kinds.with_tiny_models(kinds.over_grpc("hello")).items():
            assert failure(channel, service, name, server.rival, **fields) == grpc.StatusCode.NOT_FOUND
        for name in ("ModelMetadata", "ModelConfig"):
            assert failure(channel, TENSORS, name, server.rival, name="words") == grpc.StatusCode.NOT_FOUND
        assert [x.name for x in channel.call(OURS, "ListModels", metadata=keyed(server.rival)).models] == ["shared"]
    assert complete(http, "chat", server.rival).text == complete(http, "chit", server.rival).text.replace(
        "chit", "chat"
    )


def test_a_swap_keeps_a_model_private_and_so_must_its_adapters_be(server, http, tiny, tmp_path):
    adapter = make_adapter(tmp_path, tiny)
    assert ok(put(http, "chat", tiny))["tenant"] == "vendor"
    assert "private to vendor" in refusal(put(http, "theft", adapter, base="chat", tenant="rival"))[2]
    ok(put(http, "tuned", adapter, base="shared", tenant="rival"))
    assert [complete(http, "tuned", headers).status_code for headers in (server.rival, server.vendor)] == [200, 404]
    ok(http.delete("/v1/admin/models/tuned"))


def test_a_prefix_is_cached_for_its_tenant_alone(server, http):
    second_key = bearer(new_key(http, "vendor"))
    keys = server.vendor, server.rival, second_key
    assert [cached_tokens(complete(http, "shared", each, prompt="y" * 40)) for each in keys] == [0, 0, 32]


def test_two_tenants_may_use_one_request_id(server, http):
    for count, headers in enumerate([server.vendor, server.rival], 1):
        ok(complete(http, "shared", headers | {"x-request-id": "same"}, max_tokens=count))
    ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": "same"}]}, headers=server.rival))
    traces = [ok(http.get("/v1/traces/same", headers=headers)) for headers in (server.vendor, server.rival)]
    assert [(trace["output_tokens"], trace["fell_back"]) for trace in traces] == [(1, False), (2, True)]


def test_a_caller_decides_nothing_and_a_monitor_only_reads(server, http):
    caller, monitor = bearer(new_key(http, "vendor")), bearer(new_key(http, "ops", role="monitor"))
    assert http.get("/v1/contents", headers=caller).status_code == 403
    assert http.put("/v1/retention", json={"keep_for": "1h"}, headers=caller).status_code == 403
    reached = {(method, path) for method, path, response in walk(http, monitor) if response.status_code != 403}
    assert {method for method, _ in reached} == {"GET", "HEAD"}
    assert {path for _, path in reached} - OPEN_PATHS == {"/metrics", "/v1/capacity", "/v1/report", "/v1/usage"} | {
        "/openapi.json",
        "/v1/key",
        "/v1/traces",
        "/v1/traces/{id}",
    }


async def test_a_robots_connection_does_not_outlive_its_key_or_its_terms(server, http):
    key, frame = ok(new_key(http, "vendor")), msgpack.packb(kinds.observation("pick"))
    async with aiohttp.ClientSession(server.url) as session:
        for headers, status in (({}, 401), (server.revoked, 401), (server.rival, 404)):
            with pytest.raises(aiohttp.WSServerHandshakeError, match=str(status)):
                await session.ws_connect("/v1/openpi/arm", headers=headers)
        async with session.ws_connect("/v1/openpi/arm", headers=bearer(key["key"])) as socket:
            await socket.receive_bytes()
            await socket.send_bytes(frame)
            await socket.receive_bytes()
            ok(http.patch(f"/v1/admin/keys/{key['id']}", json={"budget_ms": 0.001}))
            await socket.send_bytes(frame)
            assert (await socket.receive_str()).startswith("budget_")
            ok(http.delete(f"/v1/admin/keys/{key['id']}"))
            await socket.send_bytes(frame)
            assert "revoked" in await socket.receive_str()
            assert (await socket.receive()).type == aiohttp.WSMsgType.CLOSE


@given(st.lists(st.text() | st.ip_addresses().map(str)), st.integers(0, 3))
def test_what_a_caller_writes_before_the_proxies_is_never_believed(claims, more_proxies):
    proxies, caller = [parse_network("10.0.0.0/8")], parse_address("192.0.2.7")
    assert origin(parse_address("10.0.0.1"), [*claims, "192.0.2.7" + ", 10.0.0.2" * more_proxies], proxies) == caller
    assert origin(caller, claims, proxies) == caller
