"""Routes to webhooks and brokers."""

import re

from playwright.sync_api import expect

from tests.console.user import (
    control,
    fact,
    key_of,
    press,
    row,
    sign_in,
    told,
    visit,
    wait,
)
from tests.support.admin import bearer, complete, ok, rows
from tests.support.destinations import SECRET, Hook, Mosquitto, declare, remove_routes
from tests.support.grids import free_ports


def test_a_failing_route_shows_its_backlog_until_it_is_delivered(page, http, request):
    request.addfinalizer((hook := Hook().start()).close)
    request.addfinalizer(lambda: remove_routes(http))
    hook.answer, headers = lambda _: 503, bearer(key_of(http, "line"))
    sign_in(page, at="bridge")
    expect(page.get_by_role("heading", name="No routes yet")).to_be_visible()
    press(page, "Add a route")
    dialog = page.get_by_role("dialog")
    control(page, "Name").fill("mes")
    control(page, "URL").fill(hook.url)
    control(page, "Tenant").select_option("line")
    press(dialog, "Add")
    expect(control(page, "Signing secret")).to_have_value(re.compile("^whsec_"))
    press(dialog, "Done")

    ok(declare(http, "mes", hook.url, "line", outbox_bytes=2**20))  # with the secret that the hook knows
    ok(complete(http, "chat", headers))
    wait(page, page.get_by_role("alert").filter(has_text="503"))
    expect(fact(page, "Backlog")).to_have_text(re.compile("^1, "))
    visit(page, "Overview")
    expect(page.get_by_role("alert")).to_contain_text("mes is failing")
    hook.answer = lambda _: 204
    page.get_by_role("link", name="Open the Bridge").click()
    wait(page, fact(page, "Delivered").filter(has_text="1"))

    press(page, "Edit mes")
    control(page, "Missed").check()
    press(dialog, "Save")
    expect(fact(page, "Outcomes")).to_have_text("answered, missed")
    assert rows(http.get("/v1/admin/routes"))["mes"]["outbox_bytes"] == 2**20
    press(page, "Remove mes")
    press(dialog, "Remove")
    expect(page.get_by_role("heading", name="No routes yet")).to_be_visible()


def test_a_refused_result_is_seen_and_discarded_and_a_secret_renewed(page, http, request):
    request.addfinalizer((hook := Hook().start()).close)
    request.addfinalizer(lambda: remove_routes(http))
    hook.answer, headers = lambda _: 400, bearer(key_of(http, "picky"))
    ok(declare(http, "erp", hook.url, "picky"))
    ok(complete(http, "chat", headers | {"x-request-id": "one"}))
    sign_in(page, at="bridge")
    press(page, "Remove erp")
    ok(complete(http, "chat", headers | {"x-request-id": "two"}))
    wait(page, page.get_by_role("dialog").filter(has_text="backlog of 2 results"))
    press(page, "Cancel")
    wait(page, row(page, "two"))
    press(page, "Discard one")
    press(page, "Discard")
    expect(page.locator("tbody a")).to_have_text(["two"])
    press(page, "Discard all")
    press(page, "Discard")
    expect(page.locator(".badge")).to_have_text("Up to date")
    expect(fact(page, "Dropped")).to_have_text("2")

    press(page, "Renew the secret of erp")
    press(page, "Renew")
    secret = control(page, "Signing secret").input_value()
    press(page, "Done")
    assert secret != SECRET
    assert "secret" not in ok(declare(http, "erp", hook.url, "picky", secret=secret))  # which it has already

    press(page, "Edit erp")
    remove_routes(http)
    press(page, "Save")
    expect(told(page)).to_contain_text("has been removed meanwhile")
    assert not rows(http.get("/v1/admin/routes"))


def test_a_route_to_a_broker_says_in_plain_words_why_it_fails_and_then_delivers(page, http, request, tmp_path):
    request.addfinalizer((broker := Mosquitto(tmp_path)).close)
    request.addfinalizer(lambda: remove_routes(http))
    headers = bearer(key_of(http, "andon"))
    ok(declare(http, "hook", f"http://127.0.0.1:{free_ports(1)[0]}", "andon"))
    sign_in(page, at="bridge")
    press(page, "Add a route")
    for name, value in {"Name": "lamp", "URL": broker.url, "Topic": "andon/{outcome}"}.items():
        control(page, name).fill(value)
    control(page, "Tenant").select_option("andon")
    control(page, "Model").select_option("chat")
    press(page, "Add")
    expect(lamp := page.get_by_role("region", name="lamp")).to_contain_text("Up to date")
    ok(complete(http, "chat", headers))
    wait(page, page.get_by_text(re.compile(r"^Cannot connect to 127.0.0.1:\d+: nothing listens there.$")).nth(1))
    broker.start()
    wait(page, lamp.filter(has_text="Up to date"))
    expect(fact(page, "Delivered")).to_have_text(["0", "1"])
