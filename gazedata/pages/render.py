"""From a page's blocks to one HTML file."""

import base64
from pathlib import Path

from ..common.files import write_atomically, writing
from .blocks import Page, format_value


def render_page(page: Page) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        kind=lambda block: type(block).__name__,
        value=format_value,
    )
    return environment.get_template("page.html").render(page=page)


def write_page(path: str | Path, page: Page) -> None:
    """Write the page whole or not at all, making its folder if need be."""
    file, html = Path(path), render_page(page)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, html)
