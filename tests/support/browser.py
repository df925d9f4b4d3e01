"""Loading a page in a real browser."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import pytest

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--enable-logging=stderr",
)
VOID_TAGS = {"br", "hr", "img", "input", "link", "meta"}


@dataclass
class Element:
    tag: str
    attributes: dict[str, str | None] = field(default_factory=dict)
    children: list["Element | str"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def walk(self) -> Iterator["Element"]:
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def find(self, tag: str) -> list["Element"]:
        return [element for element in self.walk() if element.tag == tag]

    def texts(self, tag: str) -> list[str]:
        return [element.text.strip() for element in self.find(tag)]


def browser_program() -> str:
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        pytest.skip(f"no browser on PATH: install one of {', '.join(PROGRAMS)}")
    return program


def load_page(path: Path) -> Element:
    """The DOM that Chromium builds. Fails unless the page is self-contained and loads silently."""
    program = browser_program()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    sandbox = ["--no-sandbox"] if is_root else []  # Chromium's sandbox does not start as root.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *FLAGS, *sandbox, f"--user-data-dir={profile}", "--dump-dom"]
        done = subprocess.run(
            [*command, path.resolve().as_uri()], capture_output=True, encoding="utf-8", timeout=120
        )
    assert done.returncode == 0 and "</html>" in done.stdout, done.stderr
    # A blocked request or a malformed drawing is logged there.
    assert not [line for line in done.stderr.splitlines() if ":CONSOLE" in line]

    dom = parse_html(done.stdout)
    assert not dom.find("script")
    for element in dom.walk():
        address = element.attributes.get("src") or element.attributes.get("href") or "#"
        assert address.startswith(("data:", "#")), address
    return dom


def parse_html(html: str) -> Element:
    """The same tree without a browser, for markup that closes its tags."""
    parser = _TreeBuilder()
    parser.feed(html)
    return parser.open[0]


class _TreeBuilder(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = Element(tag, dict(attrs))
        self.open[-1].children.append(element)
        if tag not in VOID_TAGS:
            self.open.append(element)

    def handle_endtag(self, tag: str) -> None:
        if tag not in VOID_TAGS:
            assert self.open.pop().tag == tag

    def handle_data(self, data: str) -> None:
        self.open[-1].children.append(data)
