"""What a person does and reads in the console."""

import contextlib
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.admin import new_key, ok
from tests.support.servers import KEY

PATIENCE_MS = 60_000
SCREEN = {"width": 1280, "height": 900}
HOSTILE = "<img src=x onerror=alert(1)>/a#b?c=\"d\"&'e' %2F"
PAGES = ["Overview", "Traces", "Capacity", "Playground", "Models", "Nodes", "Tenants", "Keys", "Usage", "Prices"]
PAGES += ["Bridge", "Audit log", "Status"]


@contextlib.contextmanager
def opened(browser, url):
    """A page far west of UTC. Its `faults` are the errors that it logs, and what it fetches from outside."""
    traits = {"timezone_id": "America/Los_Angeles", "has_touch": True, "reduced_motion": "reduce"}
    with browser.new_context(base_url=url, viewport=SCREEN, ignore_https_errors=True, **traits) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.clock.install()
        page = context.new_page()
        page.faults = faults = []
        inside = f"{url}/", f"blob:{url}/", "data:"  # Chromium draws an audio player's own buttons from data: URLs
        context.on("request", lambda request: request.url.startswith(inside) or faults.append(request.url))
        page.on("console", lambda x: x.type == "error" and not _was_asked_for(x) and faults.append(x.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        yield page
    assert faults == []


def _was_asked_for(error):
    """Chromium logs the API's refusals too, and whatever it fails to fetch while a test has put it offline."""
    url = error.location.get("url", "")
    return error.text.startswith("Failed to load resource") and (
        "/v1/" in url or "/v2/" in url or "ERR_INTERNET_DISCONNECTED" in error.text
    )


def sign_in(page, key=KEY, at="overview", **query):
    page.goto(f"/console#/{at}?{urlencode(query)}")
    page.locator("[type=password]").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("nav")).to_be_visible()


def wait(page, awaited):
    """Moves the page's clock on, from one refresh to the next, until `awaited` is there."""
    for _ in range(PATIENCE_MS // 200):
        if awaited.count():
            return
        page.clock.fast_forward(4000)
        page.wait_for_timeout(200)
    expect(awaited).to_be_attached()


def told(page):
    return page.locator("dialog [role=alert]")


def options(page, name):
    return control(page, name).locator("option")


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def control(within, name):
    return within.get_by_label(name, exact=True).and_(within.locator("input, select, textarea"))


def row(page, text):
    return page.locator("tbody tr").filter(has_text=text)


def fact(page, name):
    return page.locator(".facts div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def figure(page, name):
    return page.get_by_role("group", name=name, exact=True).locator("strong")


def key_of(http, tenant, **terms):
    return ok(new_key(http, tenant, **terms))["key"]


def upload(page, name, file, mime="image/png"):
    control(page, name).set_input_files({"name": "upload", "mimeType": mime, "buffer": file})


def answer_of(page, verb, route):
    """The JSON that the page sent, and what it got."""
    with page.expect_response(f"**{route}") as awaited:
        press(page, verb)
    expect(page.locator(".receipt .badge")).to_have_text("Answered")
    return awaited.value.request.post_data_json, awaited.value.json()
