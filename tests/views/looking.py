"""How the tests of the views look at things: through the command, a parser and a browser."""

import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import PATIENCE

ROOT = Path(__file__).parents[2]
PILOTAGE = Path(sys.executable).with_name("pilotage")
SAMPLE = Path(__file__).with_name("record-version-1.jsonl")
#: A name that would be markup, if it were not escaped.
MARKUP = "</title></pre><img src=x onerror=alert(1)>\"'&"


def cli(*arguments, timeout=PATIENCE, **options):
    command = [PILOTAGE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def output_of(*arguments, **options):
    done = cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def error_of(*arguments, **options):
    """The one line with which the command fails."""
    done = cli(*arguments, **options)
    assert done.returncode != 0 and done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements = []
        self._words = []
        self.feed(markup)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style" or not self.cdata_elem:
            self._words.append(data)

    def find(self, tag=None, class_=None):
        return [
            attributes
            for name, attributes in self.elements
            if tag in (None, name) and class_ in (None, attributes.get("class"))
        ]


def in_browser(page, *scripts):
    """Open a file in Chromium, and return each script's value. No error or request may come up."""
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    done = subprocess.run(
        [ROOT / "tests/isolated", sys.executable, __file__],
        input=json.dumps([chromium, page.as_uri(), scripts]),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env={"PYTHONPATH": str(ROOT / "tests"), "PATH": "/usr/bin:/bin", "HOME": str(page.parent)},
    )
    assert done.returncode == 0, done.stderr
    values, surprises = json.loads(done.stdout)
    assert surprises == []
    return values


def _browse(chromium, address, scripts):
    from playwright.sync_api import sync_playwright

    surprises = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1100, "height": 800})
        page.on("pageerror", lambda error: surprises.append(str(error)))
        page.on("console", lambda message: surprises.append(message.text))
        page.on(
            "request", lambda r: r.url.startswith((address, "blob:")) or surprises.append(r.url)
        )
        page.goto(address)
        return [page.evaluate(script) for script in scripts], surprises


if __name__ == "__main__":
    json.dump(_browse(*json.load(sys.stdin)), sys.stdout)
