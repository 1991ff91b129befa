"""The system's Chromium, driven by Playwright, with no network."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CSPCA_REQUIRE_ALL_TESTS") else pytest.skip)(f"{name} is not on PATH")
    return path


@contextmanager
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@contextmanager
def offline_page(browser):
    """A page that fails the test if a script throws, or if it asks for anything but a file."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request)
        )
        yield page
    assert not faults


def printed_pages(page, paper="A4"):
    """The text of each page of the PDF."""
    command = [program("pdftotext"), "-layout", "-", "-"]
    text = subprocess.run(command, input=page.pdf(format=paper), capture_output=True, check=True).stdout
    return text.decode().split("\f")[:-1]
