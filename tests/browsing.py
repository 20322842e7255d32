"""Pages in a real browser."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS, chromium_sandbox=os.geteuid() != 0)


def opened(browser, file, width):
    """The page, and a list that gathers its errors, dialogs and requests for anything else."""
    page, noise = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: noise.append(what))
    page.on("request", lambda sent: sent.url.startswith((file.as_uri(), "data:", "blob:")) or noise.append(sent))
    page.goto(file.as_uri())
    return page, noise
