"""The system's Chromium, driven by Playwright, with no network."""

import shutil
import subprocess
import unicodedata
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.needs import require

_FACTS = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)], root = document.documentElement;
  return {
    text: document.body.innerText,
    cases: all(".case").map((name) => name.textContent),
    plots: all("img").map((picture) => picture.naturalWidth),
    outlines: all("path.suspect").map((path) => path.getBoundingClientRect().width),
    addresses: all("[src], [href]").map((link) => link.getAttribute("src") ?? link.getAttribute("href")),
    scripts: all("script, [onerror]").length,
    overflow: root.scrollWidth - root.clientWidth,
  };
}"""


def program(name):
    """Its path. A test that lacks it skips, or fails where every test must run."""
    require(path := shutil.which(name), f"{name} on PATH")
    return path


@contextmanager
def chromium():
    options = {"executable_path": program("chromium"), "args": ["--host-resolver-rules=MAP * ~NOTFOUND"]}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        yield browser


@contextmanager
def offline_page(browser, width=1400, **options):
    """A page that fails the test if a script throws, or if it asks for anything but a file."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": width, "height": 900}, **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request)
        )
        yield page
    assert not faults


@contextmanager
def opened(path, width=1200, **options):
    """The file in a browser of its own, whose console must show no error."""
    errors = []
    with chromium() as browser, offline_page(browser, width, **options) as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(path.as_uri())
        yield page
    assert not errors


def page_facts(page):
    return page.evaluate(_FACTS)


def printed_pages(page, paper="A4", order="-layout"):
    """The text of each page of the PDF."""
    command = [program("pdftotext"), order, "-", "-"]
    text = subprocess.run(command, input=page.pdf(format=paper), capture_output=True, check=True).stdout
    return text.decode().split("\f")[:-1]


def unprinted_rows(path):
    """The tables' rows, folded ones too, whose cells are not all in the page's A4 print."""
    with opened(path) as page:
        rows = page.locator("tr").all_text_contents()
        letters = _letters("".join(printed_pages(page, order="-raw")))
    assert len(rows) > 50
    return [row for row in rows if _letters(row) not in letters]


def _letters(text):
    return "".join(unicodedata.normalize("NFKC", text).split())
