"""The toolkit behind every HTML page."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from gazedata.common.errors import GazekitError
from gazedata.images import encode_jpeg
from gazedata.pages import (
    Chart,
    Facts,
    Gallery,
    Note,
    Page,
    Paragraph,
    Portrait,
    Section,
    Table,
    render_page,
    write_page,
)
from support.browser import load_page, parse_html

JPEG = encode_jpeg(np.full((50, 50, 3), 128, np.uint8))
MARKUP = "\"'></title></svg><script>document.title = 1</script> & $\\nonsense$ 顔"


def page_of(*blocks):
    return Page("Title", "Introduction", [Section("Section", blocks)])


def shafts(portrait):
    """The start and the end of each stroke's first line, by label."""
    return {
        stroke.label: np.array(re.findall(r"-?[\d.]+", stroke.path)[:4], float).reshape(2, 2)
        for stroke in portrait.strokes()
    }


def drawn_texts(chart):
    """matplotlib writes each text as a comment beside its outline."""
    return re.findall(r"<!-- (.*?) -->", chart.to_svg().decode())


def test_markup_stays_text_in_every_block(tmp_path):
    blocks = [
        Paragraph(MARKUP),
        Note(MARKUP),
        Facts({MARKUP: MARKUP}),
        Table([MARKUP], [[MARKUP]], MARKUP),
        Chart(lambda figure: figure.subplots().bar([MARKUP], [1]), MARKUP),
        Gallery([Portrait(JPEG, MARKUP, {MARKUP: np.array([0.0, 0, -1])}, np.eye(3))], MARKUP),
    ]
    write_page(tmp_path / "page.html", Page(MARKUP, MARKUP, [Section(MARKUP, blocks)]))
    dom = load_page(tmp_path / "page.html")
    for tag in ("h1", "h2", "p", "dt", "dd", "th", "td", "figcaption"):
        assert set(dom.texts(tag)) == {MARKUP}, tag
    assert dom.texts("title")[0] == dom.texts("li")[0] == MARKUP
    assert [image.attributes["alt"] for image in dom.find("img")] == [MARKUP, ""]


def test_numbers_are_formatted_and_set_to_the_right():
    rows = [["a", 1234567, None], ["b", np.int64(3), np.float32(2.5)], ["c", None, -0.001]]
    dom = parse_html(render_page(page_of(Table(["Name", "Count", "Error"], rows))))
    assert dom.texts("td") == ["a", "1,234,567", "", "b", "3", "2.50", "c", "", "0.00"]
    assert [cell.attributes.get("class") for cell in dom.find("th")] == [None, "number", "number"]


def test_an_empty_section_is_left_out():
    page = Page("Title", "", [Section("Empty", []), Section("Full", [Paragraph("text")])])
    assert parse_html(render_page(page)).texts("h2") == ["Full"]


def test_arrows_start_between_the_eyes_and_point_where_the_gaze_does():
    gazes = {"left": np.array([-5.0, 0, -5]), "up": np.array([0, -1.0, 0])}
    eyes_px = np.array([[9.5, 14.5], [29.5, 14.5]])
    lines = shafts(Portrait(JPEG, "", gazes, eye_centers_px=eyes_px))
    assert lines["left"][0].tolist() == lines["up"][0].tolist() == [40, 30]
    left, up = (lines[name][1] - lines[name][0] for name in gazes)
    assert up[0] == 0 > up[1]
    assert left == pytest.approx([up[1] / 2**0.5, 0], abs=0.1)


def test_axes_follow_the_head():
    facing_left = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    lines = shafts(Portrait(JPEG, "", head_rotation=facing_left))
    assert {label: np.sign(end - start).tolist() for label, (start, end) in lines.items()} == {
        "head x": [0, 0],
        "head y (down)": [0, 1],
        "head forward": [-1, 0],
    }
    assert list(lines)[-1] == "head x"  # It points at the camera, so it lies on top.


def test_the_legend_names_what_is_drawn():
    towards, away = np.array([0.5, 0, -1]), np.array([0.5, 0, 1])
    faces = [Portrait(JPEG, "", {"true": towards}), Portrait(JPEG, "", {"predicted": away})]
    dom = parse_html(render_page(page_of(Gallery(faces))))
    assert dom.texts("li") == ["true", "predicted", "looking away from the camera"]
    strokes = dom.find("g")
    colors = [stroke.find("path")[1].attributes["stroke"] for stroke in strokes]
    assert colors[:2] == colors[-2:] and colors[0] != colors[1]
    assert [stroke.attributes.get("class") for stroke in strokes[-2:]] == [None, "dashed"]


def test_a_log_axis_has_plain_numbers():
    chart = Chart(lambda figure: figure.subplots().semilogy([0.01, 1000]), "")
    assert {"0.01", "1", "1,000"} <= set(drawn_texts(chart))


def test_a_chart_neither_reads_nor_changes_global_settings():
    chart = Chart(lambda figure: figure.subplots().plot([1, 2]), "")
    svg = chart.to_svg()
    ElementTree.fromstring(svg)
    with matplotlib.rc_context({"lines.linewidth": 9, "text.usetex": True}):
        before = matplotlib.rcParams.copy()
        assert chart.to_svg() == svg
        assert matplotlib.rcParams.copy() == before


def test_a_failed_page_leaves_the_earlier_one(tmp_path):
    path = tmp_path / "new" / "page.html"
    write_page(path, page_of(Paragraph("first")))
    with pytest.raises(ZeroDivisionError):
        write_page(path, page_of(Chart(lambda figure: 1 / 0, "")))
    assert "first" in path.read_text() and list(path.parent.iterdir()) == [path]
    with pytest.raises(GazekitError, match=r"Cannot write .*below\.html"):
        write_page(path / "below.html", page_of())


def test_importing_the_toolkit_loads_neither_library():
    code = "import sys, gazedata.pages; assert not {'matplotlib', 'jinja2'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
