"""Keys, tenants, prices and the audit log."""

import re
import time
from datetime import datetime
from email.utils import formatdate

from playwright.sync_api import expect

from tests.console.user import (
    HOSTILE,
    control,
    key_of,
    press,
    row,
    sign_in,
    told,
    visit,
    wait,
)
from tests.support.admin import bearer, complete, new_key, ok, rows
from tests.support.destinations import declare, remove_routes
from tests.support.servers import until


def test_a_key_is_made_changed_and_revoked(page, http):
    sign_in(page, at="keys")
    press(page, "Make a key")
    dialog = page.get_by_role("dialog")
    control(page, "Name").fill(name := f"key {HOSTILE}")
    dialog.get_by_label("Tenant").fill("robots")
    expect(dialog).to_contain_text("No tenant has this name")
    dialog.get_by_text("Limits").click()
    control(page, "chat").check()
    control(page, "embed").check()
    control(page, "Expires").select_option(label="In 90 days")
    control(page, "Default budget (ms)").fill("0")
    press(dialog, "Make the key")
    expect(told(page)).to_contain_text("Default budget (ms) must be a number > 0.")
    control(page, "Default budget (ms)").fill("")
    control(page, "Networks").fill("the plant")
    press(dialog, "Make the key")
    expect(dialog.get_by_role("alert")).to_contain_text("Networks: ")
    expect(control(page, "Networks")).to_be_focused()
    control(page, "Networks").fill("")
    press(dialog, "Make the key")
    headers = bearer(secret := control(page, "Key").input_value())
    for _ in range(2):  # a browser lets a page ignore only the first
        page.keyboard.press("Escape")
    press(dialog, "Done")
    expect(page.locator("dialog")).to_have_count(0)  # a closed one has lost its role a moment before it is removed
    assert secret not in page.content()
    ok(complete(http, "chat", headers))

    press(page, f"Edit {name}")
    control(page, "Requests a minute").fill("600")
    press(dialog, "Save")
    expect(row(page, name)).to_contain_text("600 requests a minute")
    assert ok(http.get("/v1/key", headers=headers))["models"] == ["chat", "embed"]

    press(page, f"Revoke {name}")
    press(dialog, "Revoke")
    expect(row(page, name)).to_contain_text("Revoked")
    assert complete(http, "chat", headers).status_code == 401


def test_a_keys_last_day_is_the_browsers_and_its_row_follows_the_time(page, http):
    key = ok(new_key(http, "dated", name="visitor", models=["caht"]))
    sign_in(page, at="keys", tenant="dated")
    expect(row(page, "visitor")).to_contain_text("caht (does not exist)")
    press(page, "Edit visitor")
    control(page, "Expires").select_option("day")
    control(page, "Last day").fill("2020-01-01")
    press(page, "Save")
    expect(told(page)).to_contain_text("That day has passed")
    control(page, "Last day").fill("2999-01-31")
    press(page, "Save")
    expect(row(page, "visitor")).to_contain_text("Until Jan 31, 2999, 23:59")
    (saved,) = ok(http.get("/v1/admin/keys?tenant=dated"))["data"]
    last = datetime.fromisoformat("2999-01-31T23:59:59-08:00").timestamp()
    assert (saved["expires"], saved["models"]) == (last, ["caht"])

    # The first release stored such a time. The other passes while the list's data stays as it is.
    keys, clock = [key | {"name": "far", "expires": 8.64e13}, key | {"name": "near", "expires": time.time() + 900}], []

    def answer(route):
        route.fulfill(json={"data": keys} if "keys" in route.request.url else route.fetch().json(), headers=dict(clock))

    page.route("**/v1/**", answer)
    clock.append(("Date", formatdate(usegmt=True)))
    wait(page, row(page, "near").filter(has_text="Active"))
    expect(row(page, "far")).to_contain_text("after the year 2999")
    clock.append(("Date", formatdate(time.time() + 1000, usegmt=True)))
    wait(page, row(page, "near").filter(has_text="Expired"))
    press(page, "Edit far")
    expect(control(page, "Expires")).to_have_value("kept")


def test_a_tenant_gets_a_share_and_is_deleted_and_the_audit_log_tells(page, http):
    headers = bearer(key_of(http, name := "Büro 1"))
    ok(declare(http, "office", "http://127.0.0.1/unused", name, model="embed"))
    sign_in(page, at="tenants")
    press(page, "Add a tenant")
    control(page, "Name").fill("Bu\u0308ro  1")
    press(page, "Add")
    expect(told(page)).to_contain_text(f"There is a tenant '{name}'")
    press(page, "Cancel")
    press(page, f"Edit {name}")
    control(page, "Weight").fill("3")
    control(page, "Reserved (%)").fill("7")
    press(page, "Save")
    expect(row(page, name)).to_contain_text("7%")
    assert [rows(http.get("/v1/admin/tenants"))[name][term] for term in ("weight", "reserved")] == [3, 0.07]

    press(page, f"Delete {name}")
    press(page, "Delete")
    expect(told(page)).to_contain_text("still has the route office")
    remove_routes(http)
    press(page, "Delete")
    expect(row(page, name)).to_have_count(0)
    assert complete(http, "chat", headers).status_code == 401

    until(lambda: ok(http.get("/v1/admin/audit?limit=1"))["data"][0]["action"] == "denied")
    visit(page, "Audit log")
    expect(row(page, "Turned away").first).to_contain_text("invalid api key")
    expect(row(page, f"Delete a tenant{name}")).to_have_text([re.compile("Done"), re.compile("conflict")])
    expect(row(page, f"Set a tenant's terms{name}")).to_contain_text("weight: 3, reserved: 0.07")


def test_a_price_is_set_and_removed(page, http):
    ok(http.put("/v1/admin/prices/emebd", json={"input": 1}))
    sign_in(page, at="prices")
    press(page, "Set the price of embed")
    control(page, "Input").fill("2")
    control(page, "Output").fill("10")
    press(page, "Save")
    expect(row(page, "embed").locator(".number")).to_have_text(["2", "2", "10"])
    expect(row(page, "emebd")).to_contain_text("does not exist")
    press(page, "Remove the price of emebd")
    press(page, "Remove")
    expect(row(page, "emebd")).to_have_count(0)
    assert ok(http.get("/v1/admin/prices"))["data"] == [
        {"model": "embed", "input": 2, "output": 10, "cached_input": None}
    ]
