"""Keys and their terms, tenants and the audit log, through the admin routes."""

import asyncio
import json
import time

import openai
import pytest

from substrate.accounts.accounts import open_accounts
from substrate.accounts.audit import DENIED
from substrate.accounts.records import KeyTerms, Tenant, parse_expiry
from substrate.core.errors import RequestError
from tests.support.admin import bearer, complete, new_key, ok, refusal
from tests.support.servers import eventually, serving, serving_here, until


@pytest.fixture(scope="module")
def server(tiny, reciter):
    with serving(f"tiny={tiny}", f"reciter={reciter}") as server:
        yield server


def test_keys_tenants_prices_and_spending_outlive_a_kill_and_no_key_is_stored(tiny, tmp_path):
    lists = [f"/v1/admin/{name}" for name in ("keys", "tenants", "prices")]
    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        kept, gone = ok(new_key(http, "a", spend_cap=50)), ok(new_key(http, "a"))
        ok(http.delete(f"/v1/admin/keys/{gone['id']}"))
        ok(http.patch("/v1/admin/tenants/a", json={"weight": 2, "reserved": 0.25}))
        ok(http.put("/v1/admin/prices/tiny", json={"input": 1, "output": 1}))
        ok(complete(http, "tiny", bearer(kept["key"])))
        until(lambda: ok(http.get("/v1/usage"))["data"])
        before, log = [ok(http.get(path)) for path in lists], server.log.read_text()
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert kept["id"].encode() in stored
    assert kept["key"].encode() not in stored + json.dumps(before).encode() + log.encode()
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.iterdir())
    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        assert [ok(http.get(path)) for path in lists] == before
        assert refusal(complete(http, "tiny", bearer(kept["key"])))[:2] == (429, "insufficient_quota")
        assert refusal(complete(http, "tiny", bearer(gone["key"]))) == (
            401,
            "invalid_api_key",
            "the key has been revoked",
        )


def test_a_key_expires_and_can_be_renewed_but_a_revoked_one_cannot(http):
    key = ok(new_key(http, "t", expires="1h"))
    path, headers = f"/v1/admin/keys/{key['id']}", bearer(key["key"])
    assert key["expires"] == pytest.approx(time.time() + 3600, abs=120)
    ok(http.patch(path, json={"expires": "2020-01-01"}))
    assert refusal(http.get("/v1/models", headers=headers)) == (401, "invalid_api_key", "the key has expired")
    ok(http.patch(path, json={"expires": None}))
    ok(http.get("/v1/models", headers=headers))
    assert ok(http.delete(path))["revoked"] == ok(http.delete(path))["revoked"]
    assert http.patch(path, json={"expires": None}).status_code == 409


def test_a_key_sees_and_uses_only_its_models(http):
    headers = bearer(new_key(http, "t", models=["tiny"]))
    assert [model["id"] for model in ok(http.get("/v1/models", headers=headers))["data"]] == ["tiny"]
    ok(complete(http, "tiny", headers))
    assert refusal(complete(http, "reciter", headers))[:2] == (403, "model_not_allowed")


def test_a_key_works_only_from_its_networks_whatever_the_caller_claims(http):
    ok(complete(http, "tiny", bearer(new_key(http, "t", networks=["127.0.0.0/8", "::1"]))))
    headers = bearer(new_key(http, "t", networks=["10.0.0.0/8"])) | {"X-Forwarded-For": "10.1.2.3"}
    assert refusal(complete(http, "tiny", headers))[:2] == (403, "address_not_allowed")


def test_a_keys_budget_is_for_requests_that_give_none(server, http):
    headers = bearer(new_key(http, "t", budget_ms=0.01))
    assert refusal(complete(http, "tiny", headers))[1] == "budget_unmeetable"
    assert server.trace(complete(http, "tiny", headers, budget_ms=60_000))["budget_ms"] == 60_000


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": 50}])
def test_past_its_rate_a_key_is_told_how_long_to_wait(server, http, limit):
    key = ok(new_key(http, "t", **limit))["key"]
    ok(complete(http, "tiny", bearer(key)))
    with server.openai() as stock, pytest.raises(openai.RateLimitError) as refused:
        stock.with_options(api_key=key).completions.create(model="tiny", prompt="x" * 40, max_tokens=6)
    assert refused.value.code == "rate_limit_exceeded"
    assert 0 < int(refused.value.response.headers["retry-after"]) <= 60
    assert server.trace(refused.value.response)["outcome"] == "refused"


@pytest.mark.parametrize("ending", ["hangs up", "misses"])
async def test_work_that_is_not_billed_counts_against_the_rate_and_waiting_does_not(tiny, ending):
    async with serving_here(tiny=tiny, speculates=False) as inside:
        http, long = inside.http, {"prompt": "x" * 500, "max_tokens": 400}
        ran, waited = [bearer(await new_key(http, "t", tokens_per_minute=1000)) for _ in range(2)]
        inside.device.shut_after(10)
        first = asyncio.create_task(complete(http, "tiny", ran, **long, budget_ms=5000 if ending == "misses" else None))
        await eventually(lambda: not inside.device.gate.is_set())
        second = asyncio.create_task(complete(http, "tiny", waited, **long))
        await eventually(lambda: inside.job_count == 2)
        second.cancel()
        if ending == "misses":
            assert (await first).status_code == 504
        first.cancel()
        await eventually(lambda: not inside.job_count)
        inside.device.shut_after(-1)
        inside.device.gate.set()
        assert refusal(await complete(http, "tiny", ran, **long))[:2] == (429, "rate_limit_exceeded")
        ok(await complete(http, "tiny", waited, prompt="x" * 900))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tenant": None}, "as `tenant`"),
        ({"tenant": " a"}, "no space at either end"),
        ({"tenant": "Admin"}, "there is a tenant 'admin'"),
        ({"rpm": 5}, "requests_per_minute"),
        ({"models": []}, "would allow none"),
        ({"models": "tiny"}, "array"),
        ({"networks": ["10.0.0.256"]}, "networks: "),
        ({"expires": "soon"}, "expires: "),
        ({"expires": "2020-01-01"}, "has passed"),
        ({"expires": "20270101"}, "write it like 2027-01-31"),
        ({"expires": 90}, "write it like 2027-01-31"),
        ({"expires": [1]}, "expires must be a number or a string or null, not an array"),
        ({"expires": "999999999d"}, "after the year 2999"),
        ({"models": ["All"]}, "nothing is named 'All'"),
        ({"tenant": "ad min"}, "there is a tenant 'admin'"),
        ({"budget_ms": 0}, "budget_ms must be a number > 0"),
        ({"spend_cap": 1.5}, "spend_cap"),
        ({"role": "root"}, "role cannot be 'root'"),
        ({"digest": "0"}, "unknown field"),
    ],
)
def test_bad_terms_are_refused_by_name_and_make_no_key(http, body, words):
    before = ok(http.get("/v1/admin/keys"))
    status, _, message = refusal(http.post("/v1/admin/keys", json={"tenant": "t"} | body))
    assert (status in (400, 409), words in message, ok(http.get("/v1/admin/keys"))) == (True, True, before), message


def test_an_expiry_is_read_as_people_write_it():
    assert parse_expiry(" Never") is None
    assert parse_expiry("2027-01-31") == parse_expiry("2027-01-31T23:59:59Z")
    for typed, days in {"90 days": 90, "90d": 90, "1y": 365, "2 Weeks": 14, "6 months": 180}.items():
        assert parse_expiry(typed) == pytest.approx(time.time() + days * 86_400, abs=600)


async def test_a_deleted_tenant_stays_so_and_alike_ones_that_were_stored_still_work(tmp_path):
    async with open_accounts(tmp_path, "sk-admin") as accounts:
        register, alike = accounts.register, ["a b", "a  b"]
        await register.record_store.change(lambda: {("tenant", name): Tenant(name=name) for name in alike})
        (_, kept), (_, gone) = [await register.add_key(name, KeyTerms()) for name in alike]
        register.check_spelling("a  b")
        await register.change_tenant("a  b", reserved=0.9, certificates=("robot",))
        await register.delete_tenant("a  b")
        await register.change_tenant("a b", reserved=0.9, certificates=("robot",))
        with pytest.raises(RequestError, match="the admin key belongs"):
            await register.delete_tenant("admin")
    async with open_accounts(tmp_path, "sk-admin") as accounts:
        assert accounts.register.tenants.keys() == {"admin", "a b"}
        assert [bool(accounts.register.find(key).revoked) for key in (kept, gone)] == [False, True]


async def test_a_node_that_hears_of_a_deletion_before_the_revocations_keeps_the_name_from_others(tmp_path):
    async with open_accounts(tmp_path, "sk-admin") as accounts:
        register = accounts.register
        key, _ = await register.add_key("gone", KeyTerms())
        await register.record_store.change(lambda: {("tenant", "gone"): None})
        await register.change_key(key.id, revoked=time.time())
        with pytest.raises(RequestError, match="a deleted tenant"):
            await register.add_key("gone", KeyTerms())


def test_reservations_cannot_add_up_to_the_whole_server(http):
    ok(http.patch("/v1/admin/tenants/first", json={"reserved": 0.6}))
    assert "have reserved 0.6 (first)" in refusal(http.patch("/v1/admin/tenants/second", json={"reserved": 0.4}))[2]
    assert ok(http.patch("/v1/admin/tenants/first", json={"weight": 3}))["reserved"] == 0.6
    ok(http.patch("/v1/admin/tenants/first", json={"reserved": 0}))


def test_a_change_that_would_quietly_do_harm_is_refused(http, tiny):
    for response, words in [
        (http.patch("/v1/admin/tenants/t", json={"reserved": 40}), "a fraction"),
        (http.patch("/v1/admin/tenants/t", json={"certificates": ["robot"]}), "--tls-client-ca"),
        (http.put("/v1/admin/prices/tiny", json={}), "give `input`"),
        (http.put("/v1/admin/models/own", json={"source": str(tiny), "tenant": "ADMIN"}), "there is a tenant 'admin'"),
        (http.get("/v1/usage?tennant=t"), "takes no 'tennant'"),
        (http.get("/v1/admin/models?tenant=t"), "takes no 'tenant'"),
        (http.delete("/v1/admin/models/tiny?dry_run=1"), "takes no 'dry_run'"),
        (http.get("/v1/traces?model=a&model=b"), "more than once"),
        (http.get("/v1/usage?since=20260101"), "write it like"),
    ]:
        assert words in refusal(response)[2]


def test_the_audit_log_names_each_route_that_was_tried_and_what_a_failed_change_was_for(http):
    prober = ok(new_key(http, "prober"))
    for route in ("keys", "prices"):
        http.get(f"/v1/admin/{route}", headers=bearer(prober["key"]))
    http.patch("/v1/admin/tenants/Prober", json={"weight": 2})
    http.delete(f"/v1/admin/keys/{prober['key']}")

    def seen():
        return {(entry["status"], entry["target"]) for entry in ok(http.get("/v1/admin/audit"))["data"]}

    until(lambda: seen() >= {(403, "GET /v1/admin/keys"), (403, "GET /v1/admin/prices"), (409, "Prober"), (404, None)})


def test_the_audit_log_says_who_did_what_and_who_was_turned_away_but_holds_no_secret(tiny):
    with serving() as server, server.http() as http:
        admin = ok(new_key(http, "ops", role="admin"))
        made = ok(http.post("/v1/admin/keys", json={"tenant": "t", "spend_cap": 9}, headers=bearer(admin["key"])))
        http.put("/v1/admin/models/up", json={"source": "http://127.0.0.1:x", "upstream_key": "sk-upstream"})
        for _ in range(30):
            http.get("/v1/models", headers=bearer("sk-guess"))
        http.get("/v1/admin/keys", headers=bearer(made["key"]))

        def whole():
            entries = ok(http.get("/v1/admin/audit"))["data"]
            return sum(entry["count"] for entry in entries) == 34 and entries

        entries = until(whole)
        page = ok(http.get("/v1/admin/audit", params={"limit": 1, "after": entries[0]["id"]}))
    forbidden, *guesses, failed, second, first = entries
    assert (page["data"], page["has_more"], first["key"]) == ([entries[1]], True, "admin")
    assert (second["action"], second["key"], second["target"]) == ("POST /v1/admin/keys", admin["id"], made["id"])
    assert (second["details"], second["address"]) == ({"tenant": "t", "spend_cap": 9}, "127.0.0.1")
    assert (failed["status"], len(guesses) <= 2, guesses[0]["status"]) == (400, True, 401)
    assert (forbidden["action"], forbidden["key"], forbidden["target"]) == (DENIED, made["id"], "GET /v1/admin/keys")
    assert "sk-" not in json.dumps(entries)
