"""Chromium at a phone's size. Set TIWIZI_SCREENSHOTS to a directory to save a screenshot after each test."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 360, "height": 740}
TIMEOUT_MILLISECONDS = 60_000
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def phone(browser, request):
    """A tab that must end with no script error, no horizontal scrolling and no request to another host."""
    tab, requested, errors = browser.new_page(viewport=PHONE, has_touch=True), [], []
    tab.set_default_timeout(TIMEOUT_MILLISECONDS)
    tab.on("request", lambda sent: requested.append(sent.url))
    tab.on("pageerror", lambda error: errors.append(error.message))
    yield tab
    if directory := os.environ.get("TIWIZI_SCREENSHOTS"):
        tab.screenshot(path=Path(directory) / f"{request.node.name}.png", full_page=True)
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert [url for url in requested if not url.startswith(("http://127.0.0.1:", "file:"))] == []
    # The tests' markup refers to these paths, and must stay text.
    assert [url for url in requested if url.endswith(("/x", "/x.png"))] == []
    assert errors == []
    tab.close()
