"""`gazekit inspect`, on shards whose labels are built from known angles."""

import base64
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from gazedata import Framing, Sample, UsageError, inspect_shards, normalize_dataset, open_shards
from gazedata.common.serialization import dump_json
from gazedata.images import encode_jpeg
from gazedata.inspection import summary
from gazedata.inspection.report import direction_maps
from gazedata.normalize import Labels
from gazedata.shards.manifest import (
    FORMAT_VERSION,
    OPTIONAL_LABELS,
    Dataset,
    Manifest,
    ShardSettings,
)
from gazedata.shards.writer import write_shard
from gazedata.synthetic import synthesize
from gazekit_cli.main import gazekit
from support.browser import load_page, parse_html

SCRIPT = "<script>"


def rotation(pitch_deg, yaw_deg, roll_deg=0):
    return Rotation.from_euler("YXZ", [yaw_deg, -pitch_deg, roll_deg], degrees=True).as_matrix()


def sample(number, subject, split=None, gaze_deg=None, head_deg=None):
    """`gaze_deg` is pitch and yaw, and `head_deg` adds the roll."""
    gaze = None if gaze_deg is None else rotation(*gaze_deg) @ [0, 0, -1]
    head = None if head_deg is None else rotation(*head_deg)
    jpeg = encode_jpeg(np.full((32, 32, 3), number % 256, np.uint8))
    labels = Labels(gaze, head, np.eye(3), None, None)
    return Sample(f"key{number}", jpeg, f"{number}.jpg", subject, split, labels)


def write_folder(folder, *parts):
    shards = tuple(write_shard(folder / f"part-{n}.tar", part) for n, part in enumerate(parts))
    labels = [one.labels for part in parts for one in part]
    manifest = Manifest(
        Dataset("made", "Made", "made", "any use", None),
        ShardSettings("normalized", Framing(size_px=32)),
        versions={},
        listed=len(labels) + 8,
        kept=len(labels),
        filtered={"no face": 7},
        damaged={"missing file": 1},
        labelled={n: sum(getattr(one, n) is not None for one in labels) for n in OPTIONAL_LABELS},
        shards=shards,
    )
    (folder / "manifest.json").write_text(dump_json(manifest, FORMAT_VERSION))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Sample n looks n degrees up and 10 - 3n left. Only the last three have a head pose."""
    owners = [(SCRIPT, "train")] * 12 + [("ann", "train")] * 4 + [("bo", "test")] * 5
    heads = {18: (-20, 89, 5), 19: (10, 0, -30), 20: (40, -60, 15)}
    samples = [sample(n, *owner, (n, 10 - 3 * n), heads.get(n)) for n, owner in enumerate(owners)]
    return write_folder(tmp_path_factory.mktemp("shards"), samples[:10], samples[10:])


def inspect(*words):
    return CliRunner().invoke(gazekit, ["inspect", *map(str, words)], catch_exceptions=False)


def rows_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_json_holds_the_counts_and_the_ranges(folder, tmp_path):
    found = json.loads(inspect(folder, "--json", "--report", tmp_path / "page.html").stdout)
    assert (found["samples"], found["measured"], found["subjects"]) == (21, 21, 3)
    assert (found["filtered"], found["damaged"]) == ({"no face": 7}, {"missing file": 1})
    assert (found["unturned"], found["rendered"]) == (18, False)
    assert [tuple(group.values()) for group in found["by_subject"]] == [
        (SCRIPT, "train", 12),
        ("ann", "train", 4),
        ("bo", "test", 5),
    ]
    splits = [(c["split"], c["samples"], c["subjects"], c["fewest"]) for c in found["by_split"]]
    assert splits == [("train", 16, 2, 4), ("test", 5, 1, 5)]
    assert {name: list(values.values()) for name, values in found["ranges"].items()} == {
        "gaze_pitch": pytest.approx([0, 1, 10, 19, 20]),
        "gaze_yaw": pytest.approx([-50, -47, -20, 7, 10]),
        "head_pitch": pytest.approx([-20, -17, 10, 37, 40]),
        "head_yaw": pytest.approx([-60, -54, 0, 80.1, 89]),
        "head_roll": pytest.approx([-30, -26.5, 5, 14, 15]),
    }


def test_the_text_has_the_same_figures(folder):
    text = inspect(folder).stdout
    assert "over every sample" in text and "rendered" not in text
    assert {
        "Licence any use",
        f"{SCRIPT} train 12",
        "kept 21",
        "filtered: no face 7",
        "damaged: missing file 1",
        "gaze yaw -50.00 -47.00 -20.00 7.00 10.00",
        "facing yaw -60.00 -54.00 0.00 80.10 89.00",
    } <= set(rows_of(text))


def test_a_pattern_counts_only_its_shards(folder):
    found = inspect_shards(folder / "part-{0..0}.tar")
    assert (found.samples, found.subjects, found.unturned, found.shards) == (10, 1, 10, 1)
    assert list(found.ranges) == ["gaze_pitch", "gaze_yaw"]


def test_a_large_folder_is_subsampled_evenly_and_says_so(folder, monkeypatch):
    monkeypatch.setattr(summary, "MAX_MEASURED", 7)
    text = inspect(folder).stdout  # Samples 1, 4, ..., 19.
    assert "an even subsample of 7" in text
    assert {"gaze pitch 1.00 1.90 10.00 18.10 19.00", "Samples 21 from 3 subjects"} <= {
        *rows_of(text)
    }


def test_many_subjects_are_summed_up(tmp_path):
    write_folder(tmp_path, [sample(n, f"photo{n // 2}") for n in range(600)])
    rows = rows_of(inspect(tmp_path, "--report", tmp_path / "page.html").stdout)
    assert "none 600 300 2 2 2" in rows and len(rows) < 30
    assert parse_html((tmp_path / "page.html").read_text()).texts("h2") == [
        "Label check",
        "Contact sheet",
        "Counts",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes where the manifest says"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"), "does not match its hash"),
    ],
)
def test_a_damaged_shard_is_named(folder, tmp_path, damage, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    damage(copy / "part-1.tar")
    result = inspect(copy, "--json", "--report", tmp_path / "page.html")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "part-1.tar" in result.stderr and message in result.stderr
    assert not (tmp_path / "page.html").exists()


def test_the_report_cannot_replace_the_manifest(folder):
    assert inspect(folder, "--report", folder / "manifest.json").exit_code == 2
    assert inspect(folder).exit_code == 0


def test_the_page_in_a_browser(folder, tmp_path):
    inspect_shards(folder, report=tmp_path / "page.html")
    dom = load_page(tmp_path / "page.html")
    assert SCRIPT in dom.texts("td")
    _, _, sheet, maps, extremes, _ = dom.find("section")
    assert len(sheet.find("img")) == 21 and len(maps.find("img")) == 1
    last = sheet.find("figcaption")[-1].texts("div")
    assert last == ["key20", "gaze 20° up, 50° right", "facing 40° up, 60° right"]

    faces = extremes.find("figure")[1:]
    shown = [face.texts("div") for face in faces]
    assert [key for _, key in shown[:6]] == [f"key{n}" for n in (0, 1, 2, 18, 19, 20)]
    assert shown[6] == ["gaze yaw -50.0°", "key20"]
    assert shown[-1][0] == "facing roll +15.0°"
    jpeg = base64.b64decode(faces[6].find("img")[0].attributes["src"].partition(",")[2])
    assert jpeg == sample(20, "bo").jpeg


def test_a_map_shows_a_direction_where_it_points(tmp_path):
    write_folder(tmp_path, [sample(n, "ann", gaze_deg=(11, 41)) for n in range(3)])
    figure = Figure()
    direction_maps(summary.measure_angles(open_shards(tmp_path))).draw(figure)
    (axes,) = figure.axes
    counts, corners = axes.collections[0].get_array(), axes.collections[0].get_coordinates()
    ((row, column),) = np.argwhere(counts.filled(0) == 3)
    assert (corners[row, column] < [41, 11]).all() and (
        corners[row + 1, column + 1] > [41, 11]
    ).all()
    assert axes.xaxis_inverted() and not axes.yaxis_inverted()


def test_rendered_shards_say_so_without_torch_or_pyplot(tmp_path):
    synthesize("gaze360", tmp_path / "raw", subjects=1, frames=8, seed=5, workers=1)
    normalize_dataset("gaze360", tmp_path / "raw", tmp_path / "shards", size_px=32, workers=1)
    code = (
        "import sys; from gazekit_cli.main import gazekit;"
        "gazekit(['inspect', 'shards', '--report', 'page.html'], standalone_mode=False);"
        "assert not {'torch', 'matplotlib.pyplot'} & sys.modules.keys()"
    )
    text = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "rendered Gaze360 (seed 5)" in text
    assert "say nothing about real accuracy" in (tmp_path / "page.html").read_text()


def test_the_report_replaces_only_an_earlier_report(people, tmp_path):
    for _ in range(2):
        inspect_shards(people, report=tmp_path / "report.html")
    (tmp_path / "mine.html").write_text("<p>My notes</p>")
    with pytest.raises(UsageError, match="is not replaced"):
        inspect_shards(people, report=tmp_path / "mine.html")
    assert (tmp_path / "mine.html").read_text() == "<p>My notes</p>"
