"""Declaring routes, and the topics that they make."""

import json
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.bridge.topics import fill_topic
from tests.support.admin import complete, ok, refusal, rows
from tests.support.destinations import SECRET, declare, files_with, route_when
from tests.support.servers import KEY, run_command, until

HOOK, BROKER = "http://127.0.0.1:9/x", "mqtt://127.0.0.1:9"  # no result is ever made for these


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"url": "mes.example.com/hunter2"}, "url", "like https://"),
        ({"url": "file:///hunter2"}, "url", "like https://"),
        ({"url": "mqtt://me:hunter2#@host", "topic": "a"}, "url", "escaped"),
        ({"url": "http://a%3Ab:hunter2@host"}, "url", "colon"),
        ({"url": "http://a..b/"}, "url", "like https://"),
        ({"url": f"{BROKER}/line/1"}, "url", "give the topic as"),
        ({"url": BROKER}, "topic", "needs a topic"),
        ({"url": BROKER, "topic": "line/#"}, "topic", "no + or #"),
        ({"url": BROKER, "topic": "$SYS/x"}, "topic", "start with $"),
        ({"url": BROKER, "topic": "line/{station}"}, "topic", "{metadata.NAME}"),
        ({"url": BROKER, "topic": "a", "secret": SECRET}, "secret", "takes no secret"),
        ({"topic": "a"}, "topic", "takes no topic"),
        ({"secret": "hunter2"}, "secret", "base64"),
        ({"outcomes": ["unreachable"]}, "outcomes", "unreachable"),
        ({"outcomes": []}, "outcomes", "length >= 1"),
        ({"tenant": "Nobody"}, "tenant", "there is no tenant"),
        ({"tennant": "admin"}, "tennant", "there are: tenant"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(http, fields, param, words):
    error = http.put("/v1/admin/routes/r", json={"tenant": "admin", "url": HOOK} | fields).json()["error"]
    assert (error["param"], words in error["message"], "hunter2" in error["message"]) == (param, True, False)
    assert not rows(http.get("/v1/admin/routes"))


def test_every_tenant_has_to_be_asked_for_and_a_route_keeps_its_tenant(http):
    assert "or null" in refusal(http.put("/v1/admin/routes/r", json={"url": HOOK}))[2]
    assert ok(declare(http, "r", HOOK, None))["tenant"] is None
    assert declare(http, "r", HOOK).status_code == 409
    assert declare(http, "<b>", HOOK).status_code == 400


def test_secrets_are_shown_once_and_outlive_a_change(http, hook):
    assert ok(declare(http, "made", HOOK.replace("//", "//hunter@"), model="none", secret=None))["secret"].startswith(
        "whsec_"
    )
    url = hook.start().url.replace("//", "//me:hunter%2F€@") + "?token=opaque"
    shown = ok(declare(http, "r", url))["url"]
    assert "secret" not in ok(declare(http, "r", shown, model="chat", secret=None))
    hook.result_of(complete(http, "chat").headers["x-request-id"])
    assert (hook.tries[0][0], hook.tries[0][1]["Authorization"]) == (
        "/results?token=opaque",
        "Basic bWU6aHVudGVyL+KCrA==",
    )
    audit = until(lambda: '"model":"chat"' in (text := http.get("/v1/admin/audit").text) and text)
    pages = audit + http.get("/v1/admin/routes").text
    assert not ("hunter" in pages or "whsec" in pages or "opaque" in audit)


def test_the_commands_add_list_and_remove_and_removing_erases_the_backlog(site, http, hook):
    def run(*words):
        return run_command("routes", *words, SUBSTRATE_BASE_URL=site.url, SUBSTRATE_API_KEY=KEY)

    assert "--tenant or --all-tenants" in run("add", "mes", hook.url).stderr
    done = run("add", "mes", hook.url, "--all-tenants", "--outcomes", "answered,missed", "--outbox-size", "1MiB")
    assert done.stdout.startswith("whsec_")
    ok(complete(http, "chat", metadata={"order": "Doomed"}))
    assert route_when(http, "mes", lambda row: row["error"])["outbox_bytes"] == 2**20
    assert run().stdout.splitlines()[1].split()[:7] == ["mes", "-", "-", "answered,missed", hook.url, "-", "1"]
    assert files_with("Doomed", site.folder)
    assert run("remove", "mes").returncode == 0
    until(lambda: not files_with("Doomed", site.folder))


@given(st.text(max_size=200), st.one_of(st.none(), st.integers(), st.lists(st.text("+/#", max_size=3), max_size=3)))
def test_a_callers_text_is_one_level_of_a_topic_and_can_be_read_back(text, other):
    facts = {"tenant": text, "model": None, "kind": "act", "outcome": "missed", "metadata": {"a": text, "b": other}}
    topic = fill_topic("{tenant}/{metadata.a}/{metadata.b}/{model}/{outcome}", json.dumps({"data": facts}).encode())
    assert topic.isprintable() and not {*topic} & {*"+#$"}
    tenant, a, b, *rest = map(unquote, topic.split("/"))
    assert (tenant, a, rest) == (text or "_", text or "_", ["_", "missed"])
    assert b == "_" if other is None else json.loads(b) == other
