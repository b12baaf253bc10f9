"""Real Chromium. Whatever a test does, its page must fetch nothing from outside, run no name and log no error."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.user import PATIENCE_MS, SCREEN, opened
from tests.support.media import CARDS, recorded, samples_of
from tests.support.speakers import with_pause

pytest.register_assert_rewrite("tests.console.cases")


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


@pytest.fixture(scope="module")
def tab(browser, server):
    """Tests take turns in one, and sign out of it, since loading the console costs more than most of them do."""
    with opened(browser, server.url) as page:
        yield page


@pytest.fixture
def page(tab):
    yield tab
    try:
        assert not tab.locator("img[src=x], [onerror]").count()
    finally:
        tab.unroute_all(behavior="ignoreErrors")
        tab.context.set_offline(False)
        tab.set_viewport_size(SCREEN)
        tab.evaluate("""() => {
            document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
            [...document.querySelectorAll("button")].find((button) => button.textContent == "Sign out")?.click();
            localStorage.clear();
            delete document.documentElement.dataset.theme;
        }""")
    faults, tab.faults[:] = list(tab.faults), []
    assert faults == []
