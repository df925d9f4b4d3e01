"""Self-contained HTML pages: one file, no script, no outside request, and all text escaped.

    section = Section("Errors", [Paragraph("..."), Table(["Subject", "Error"], rows)])
    write_page("report.html", Page("Evaluation", "What was scored, and how.", [section]))

matplotlib and jinja2 are imported only when a page is rendered.
"""

from .blocks import Block, Facts, Note, Page, Paragraph, Section, Table, render_page, write_page
from .charts import COLORS, Chart
from .gallery import Gallery, Portrait

__all__ = [
    "COLORS",
    "Block",
    "Chart",
    "Facts",
    "Gallery",
    "Note",
    "Page",
    "Paragraph",
    "Portrait",
    "Section",
    "Table",
    "render_page",
    "write_page",
]
