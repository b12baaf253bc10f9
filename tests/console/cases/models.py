"""Adding, swapping and removing models, alone and in a Grid."""

import re
import subprocess

from playwright.sync_api import expect

from tests.console.user import (
    HOSTILE,
    control,
    opened,
    options,
    press,
    row,
    sign_in,
    visit,
    wait,
)
from tests.support.admin import complete, ok, put, rows
from tests.support.checkpoints import RECITAL
from tests.support.grids import grid_of


def test_a_model_is_added_swapped_and_removed(page, http, tiny, reciter):
    def version():
        return rows(http.get("/v1/admin/models"))[name]["version"]

    sign_in(page, at="models")
    dialog, name = page.get_by_role("dialog"), f"new {HOSTILE}"
    press(page, "Add a model")
    control(page, "Name").fill("chat")
    control(page, "Source").fill(str(tiny))
    press(dialog, "Add")
    expect(dialog.get_by_role("alert")).to_contain_text("has this name already")
    control(page, "Name").fill(name)
    press(dialog, "Add")
    expect(row(page, name)).to_contain_text(re.compile("Resident.*dock-1"))
    old = version()

    press(page, f"Swap {name}")
    control(page, "Source").fill(str(tiny / "nothing"))
    press(dialog, "Swap")
    expect(dialog.get_by_role("alert")).to_contain_text("nothing")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text(f"{name} could not be loaded")
    press(page, f"Dismiss {name}")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, f"Swap {name}")
    expect(options(page, "Private to tenant")).to_contain_text(["Everybody's", "admin"])
    control(page, "Source").fill("https://huggingface.co/datasets/a/b")
    expect(control(page, "Upstream's model")).to_be_hidden()
    press(dialog, "Swap")
    expect(dialog.get_by_role("alert")).to_contain_text("is not a model's page")
    control(page, "Source").fill(str(reciter))
    press(dialog, "Swap")
    expect(dialog).to_have_count(0)
    assert version() != old
    assert ok(http.get("/v1/admin/models"))["failures"] == []
    expect(row(page, name)).to_contain_text(version()[:8])
    assert ok(complete(http, name, prompt=">", max_tokens=2))["choices"][0]["text"] == RECITAL[:2]

    press(page, f"Remove {name}")
    press(dialog, "Remove")
    expect(row(page, name)).to_have_count(0)
    assert name not in rows(http.get("/v1/admin/models"))


def cancel_a_swap(page, upstream, name):
    upstream.may_go_on.clear()
    press(page, f"Swap {name}")
    press(page, "Swap")
    press(page, "Close")
    wait(page, page.get_by_label(f"Cancel {name}"))
    press(page, f"Cancel {name}")
    press(page, "Cancel the load")
    expect(page.locator(".toast.bad")).to_contain_text("it was cancelled")
    expect(page.get_by_label(f"Swap {name}")).to_be_visible()
    upstream.may_go_on.set()


def test_a_swap_is_cancelled_and_an_upstream_that_fails_shows_so(page, http, upstream):
    sign_in(page, at="models")
    cancel_a_swap(page, upstream, "far")
    upstream.status = 500
    assert not complete(http, "far").is_success
    wait(page, row(page, upstream.url).filter(has_text="Failing"))
    upstream.status = 200
    ok(http.post("/v1/chat/completions", json={"model": "far", "messages": [{"role": "user", "content": "Hi"}]}))
    wait(page, row(page, upstream.url).filter(has_text="Its last request was answered"))
    press(page, "Remove chat")
    expect(page.get_by_role("dialog")).to_contain_text("It returns at the next start")


def test_a_grid_is_run_over_tls(browser, upstream, tmp_path, monkeypatch):
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-keyout", "key", "-out", "pem", "-subj", "/CN=node", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))
    tls = "--tls-cert", tmp_path / "pem", "--tls-key", tmp_path / "key"
    with grid_of(north=tls, south=tls) as grid, opened(browser, grid.servers["north"].url) as page:
        ok(put(grid["south"], "far", upstream.url))
        assert not put(grid["south"], "absent", tmp_path / "absent").is_success
        sign_in(page, at="models")
        assert page.url.startswith("https:")
        expect(page.get_by_role("alert")).to_contain_text("absent could not be loaded")
        cancel_a_swap(page, upstream, "far")

        visit(page, "Tenants")
        press(page, "Edit admin")
        control(page, "default").check()
        expect(control(page, "Client certificates")).to_be_visible()
        press(page, "Save")
        expect(row(page, "admin")).to_contain_text("Regions: default")
        assert rows(grid["south"].get("/v1/admin/tenants"))["admin"]["regions"] == ["default"]

        visit(page, "Nodes")
        press(page, "Drain south")
        press(page, "Drain")
        expect(row(page, "south")).to_contain_text("Drained")
        grid.kill("south")
        wait(page, row(page, "south").filter(has_text="Lost"))
        press(page, "Remove south")
        press(page, "Remove")
        expect(row(page, "south")).to_have_count(0)
