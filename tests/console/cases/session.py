"""Signing in, what each key sees, a server that goes, and the size of the screen."""

import re
import signal
from urllib.parse import quote

from playwright.sync_api import expect

from tests.console.user import (
    HOSTILE,
    PAGES,
    control,
    fact,
    figure,
    key_of,
    press,
    row,
    sign_in,
    visit,
    wait,
)
from tests.support.admin import bearer, complete, new_key, ok, put
from tests.support.servers import KEY, until


def test_signing_in_by_keyboard_keeps_the_key_in_this_tab_alone(page):
    page.goto("/console")
    expect(page.get_by_label("API key")).to_be_focused()
    for typed, reason in (("sk-wrong", "The key is wrong"), ("sk-漢", "only ASCII")):
        page.keyboard.insert_text(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(reason)
    page.keyboard.insert_text(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(PAGES)

    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Traces")
    expect(page.get_by_role("main")).to_be_focused()
    stored = "[Object.values(sessionStorage), localStorage.length, document.cookie]"
    assert page.evaluate(stored) == [[KEY], 0, ""]
    press(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate(stored) == [[], 0, ""]


def test_a_key_that_is_revoked_meanwhile_returns_to_sign_in(page, http):
    key = ok(new_key(http, "leaver"))
    sign_in(page, key["key"], at="playground")
    expect(control(page, "Message")).to_be_visible()
    ok(http.delete(f"/v1/admin/keys/{key['id']}"))
    wait(page, page.get_by_role("alert").filter(has_text="The key has been revoked"))
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_hostile_names_stay_text_on_every_page_and_in_every_link(page, server, http, tiny):
    tenant, model, id = (f"{what} {HOSTILE}" for what in ("tenant", "model", "id"))
    headers = bearer(key_of(http, tenant, name=HOSTILE)) | {"x-request-id": id}
    ok(put(http, quote(model, safe=""), tiny, tenant=tenant))
    ok(complete(http, model, headers))
    ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": id, "reason": HOSTILE}]}, headers=headers))
    sign_in(page)
    for title in (
        "Overview",
        "Traces",
        "Playground",
        "Models",
        "Nodes",
        "Tenants",
        "Prices",
        "Audit log",
        "Keys",
        "Usage",
    ):
        visit(page, title)
        expect(page.get_by_role("main")).to_contain_text(tenant if title in ("Keys", "Tenants") else model)
        assert not page.locator("main img").count()
    control(page, "Tenant").select_option(tenant)
    expect(page.locator("tbody tr")).to_have_count(1)

    visit(page, "Overview")
    page.get_by_role("link", name=model).click()
    page.get_by_role("link", name=id).click()
    page.reload()
    for name, value in (("Tenant", tenant), ("Model", model), ("Reason for the fallback", HOSTILE)):
        expect(fact(page, name)).to_have_text(value)


def test_a_tenants_key_sees_only_its_own(page, server, http, tiny):
    ours, theirs = key_of(http, "ours"), key_of(http, "rival", name="rival's key")
    ok(put(http, "rival-model", tiny, tenant="rival"))
    ok(complete(http, "chat", bearer(ours) | {"x-request-id": "our-request"}))
    ok(complete(http, "rival-model", bearer(theirs) | {"x-request-id": "rival-request"}))
    until(lambda: ok(http.get("/v1/usage", headers=bearer(theirs)))["data"])
    server.traces(1, tenant="rival")
    sign_in(page, ours)
    expect(figure(page, "Requests")).to_have_text("1")
    links = page.get_by_role("navigation").get_by_role("link")
    expect(links).to_have_text(
        [title for title in PAGES if title in ("Overview", "Traces", "Playground", "Models", "Keys", "Usage", "Status")]
    )
    own = {"Traces": "our-request", "Playground": "embed", "Models": "embed", "Keys": "ours", "Usage": "chat"}
    for title, text in (own | {"Overview": "chat"}).items():
        visit(page, title)
        expect(page.get_by_role("main")).to_contain_text(text)
        assert "rival" not in page.content()
        expect(page.get_by_role("button", name=re.compile("Add|Swap|Make|Revoke"))).to_have_count(0)
    visit(page, "Usage")
    with page.expect_download() as csv:
        press(page, "Download CSV")
    lines = [line.split(",")[:2] for line in csv.value.path().read_text().splitlines()]
    assert lines == [["\ufeffmodel", "requests"], ["chat", "1"]]
    page.goto("/console#/overview?tenant=rival&model=chat")
    expect(page.get_by_role("alert")).to_contain_text("This key sees only its own tenant.")
    page.get_by_role("link", name="Remove this filter").click()
    expect(figure(page, "Requests")).to_have_text("1")
    for place, words in {
        "trace?id=rival-request": "No trace has this id",
        "playground?model=rival-model": "This key has no model named",
        "nodes": "This key cannot open this page",
    }.items():
        page.goto(f"/console#/{place}")
        expect(page.get_by_role("main")).to_contain_text(words)

    press(page, "Sign out")
    sign_in(page, key_of(http, "ops", role="monitor"), at="traces")
    expect(links).to_have_text(["Overview", "Traces", "Keys", "Usage", "Status"])
    expect(row(page, "rival-request")).to_be_visible()


def test_a_server_that_is_gone_shows_as_such_until_it_is_back(page):
    sign_in(page, at="nodes")
    expect(row(page, "dock-1")).to_contain_text("Ready")
    page.context.set_offline(True)
    wait(page, page.locator(".banner").get_by_text("The server cannot be reached"))
    expect(row(page, "dock-1")).to_be_visible()
    visit(page, "Models")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    wait(page, row(page, "acme/affine"))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_frozen_server_gets_a_banner_and_old_totals_do_not_stand_under_a_new_filter(page, server, http):
    server.trace(complete(http, "chat"))
    sign_in(page)
    expect(figure(page, "Requests")).to_be_visible()
    server.process.send_signal(signal.SIGSTOP)
    try:
        control(page, "Time").select_option("15m")
        expect(figure(page, "Requests")).to_have_count(0)
        wait(page, page.locator(".banner").get_by_text("The server cannot be reached"))
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(figure(page, "Requests")).to_be_visible()
    expect(page.locator(".banner")).to_be_empty()


def test_one_failed_request_on_a_reload_does_not_sign_out(page):
    sign_in(page, at="nodes")
    page.route("**/v1/key", lambda route: route.abort(), times=1)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("You are still signed in")
    wait(page, row(page, "dock-1"))


def test_no_page_is_wider_than_its_screen_and_dark_can_be_chosen(page, server, http):
    server.trace(complete(http, "chat", bearer(key_of(http, "w" * 100)), budget_ms=600_000))
    excess = "Math.max(...[...document.querySelectorAll('html, .scrolls')].map(x => x.scrollWidth - x.clientWidth))"
    sign_in(page)
    for title in PAGES[:-1]:
        visit(page, title)
        expect(page.locator(".waiting")).to_have_count(0)
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(excess) == 0, (title, width)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)
