"""Real Chromium. Whatever a test does, its page must fetch nothing from outside, run no name and log no error."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.media import CARDS, recorded, samples_of
from tests.support.speakers import with_pause

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Playwright runs an event loop in this thread, which must end before another module's async tests begin."""
    chromium = None
    if (own := Path(sys.prefix, "chromium")).exists():  # where `make test` puts Playwright's, on Ubuntu
        os.environ["PLAYWRIGHT_BROWSERS_PATH"] = str(own)
    else:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        assert chromium, "these tests need chromium on PATH"
    (speech := tmp_path_factory.mktemp("microphone") / "speech.wav").write_bytes(
        recorded(with_pause(samples_of(CARDS[0])))
    )
    microphone = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={speech}"]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic", *microphone]
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser, server):
    with browser.new_context(base_url=server.url, viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page, urls, errors = context.new_page(), [], []
        context.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not page.locator("img[src=x], [onerror]").count()
    # Chromium draws an audio player's own buttons from data: URLs.
    assert [url for url in urls if not url.startswith((f"{server.url}/", f"blob:{server.url}/", "data:"))] == []
    assert [str(error) for error in errors if not _was_asked_for(error)] == []


def _was_asked_for(error):
    """Chromium logs the API's refusals too, and whatever it fails to fetch while a test has put it offline."""
    url = getattr(error, "location", {}).get("url", "")
    return str(error).startswith("Failed to load resource") and (
        "/v1/" in url or "/v2/" in url or "ERR_INTERNET_DISCONNECTED" in str(error)
    )
