"""The reports in Chromium, with no network."""

import os
import shutil
import subprocess
import unicodedata
from contextlib import contextmanager

import pytest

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
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CSPCA_REQUIRE_ALL_TESTS") else pytest.skip)(f"{name} is not on PATH")
    return path


@contextmanager
def opened(path, width=1200, **options):
    """The page, which must raise no error and ask for nothing but files."""
    executable, faults = program("chromium"), []
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url),
        )
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert faults == []


def page_facts(page):
    return page.evaluate(_FACTS)


def unprinted_rows(path, folder):
    """The tables' rows, folded ones too, whose cells are not all in the page's A4 print."""
    with opened(path) as page:
        rows = page.locator("tr").all_text_contents()
        page.pdf(path=folder / "page.pdf", format="A4")
    assert len(rows) > 50
    printed = subprocess.check_output(
        [program("pdftotext"), "-raw", folder / "page.pdf", "-"], encoding="utf-8"
    )
    letters = _letters(printed)
    return [row for row in rows if _letters(row) not in letters]


def _letters(text):
    return "".join(unicodedata.normalize("NFKC", text).split())
