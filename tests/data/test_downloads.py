"""Downloads as they really lie give the clean copy's samples; broken ones get a place and a why."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import loadmat, savemat

from gazedata import GazekitError, UsageError, normalize_dataset, open_shards
from gazedata.sources import download
from gazedata.sources.base import make_key
from gazedata.synthetic import DATASETS, synthesize
from support import commands

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    for name in DATASETS:
        synthesize(name, folder / name, subjects=2, frames=3, workers=1)
        run(name, folder / name, folder / f"{name}-out")
    return folder


@pytest.fixture
def copy(clean, tmp_path):
    return lambda name, place="raw": shutil.copytree(clean / name, tmp_path / place)


@pytest.fixture
def expect_clean(clean, tmp_path):
    def expect(name, raw, subjects=None, **options):
        summary = run(name, raw, tmp_path / "out 输出 [1] {2}", **options)
        wanted = [
            s for s in open_shards(clean / f"{name}-out") if s.subject in (subjects or s.subject)
        ]
        found = open_shards(tmp_path / "out 输出 [1] {2}")
        assert [sample.to_tar() for sample in found] == [sample.to_tar() for sample in wanted]
        assert summary.damaged == []

    return expect


def run(name, raw, out, **options):
    return normalize_dataset(name, raw, out, **{"size_px": 64, "workers": 1} | options)


def only_damage(name, raw):
    summary = run(name, raw, raw.with_name("out"), max_damaged=1)
    (skip,) = summary.damaged
    assert summary.manifest.kept == 5
    return str(skip)


def edit_row(raw, edit):
    path = raw / "p00/p00.txt"
    rows = [line.split() for line in path.read_text().splitlines()]
    edit(rows[1])
    path.write_text("".join(" ".join(row) + "\n" for row in rows))


def edit_matlab(path, edit):
    savemat(path, {key: edit(key, value) for key, value in loadmat(path).items() if key[0] != "_"})


def add_litter(root):
    for path in list(root.rglob("*")):
        for name in (f"._{path.name}", ".DS_Store", "Thumbs.db"):
            path.with_name(name).write_bytes(b"\0\5\26\7")
    shutil.copytree(root, root.parent / "__MACOSX" / root.name)


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("form", ["own folder", "folder above", "zip", "links", "read-only"])
def test_any_form_of_a_littered_download(copy, expect_clean, tmp_path, name, form):
    raw = copy(name, "下载 v1.0 [a] {b,c}/data set")
    add_litter(raw)
    if form == "folder above":
        raw = raw.parent
    elif form == "zip":
        raw = shutil.make_archive(tmp_path / "data", "zip", raw.parent)
    elif form == "links":
        (tmp_path / "links").mkdir()
        for path in raw.iterdir():
            (tmp_path / "links" / path.name).symlink_to(path)
        raw = tmp_path / "links"
    elif form == "read-only":
        for path in [raw, *raw.rglob("*")]:
            path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    expect_clean(name, raw, workers=2 if form == "zip" else 1)
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_a_windows_zip_with_paths_that_lead_out_of_it(clean, expect_clean, tmp_path):
    root = clean / "mpiifacegaze"
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for path in root.rglob("*.*"):
            archive.writestr(str(path.relative_to(clean)).replace("/", "\\"), path.read_bytes())
        for name in ("../escaped", f"{tmp_path}/escaped", "mpiifacegaze/../../escaped"):
            archive.writestr(name, "x")
    expect_clean("mpiifacegaze", tmp_path / "data.zip")
    assert not list(tmp_path.parent.glob("escaped")) + list(tmp_path.rglob("escaped"))


def test_a_damaged_zip_is_named_and_a_whole_one_fixes_the_shards(clean, expect_clean, tmp_path):
    path = Path(shutil.make_archive(tmp_path / "data", "zip", clean / "mpiifacegaze"))
    whole, out = path.read_bytes(), tmp_path / "out 输出 [1] {2}"
    path.write_bytes(whole[:-500])
    with pytest.raises(GazekitError, match="whole zip file"):
        run("mpiifacegaze", path, out)
    start = whole.index(b"p01/day01/0002.jpg") + 900
    path.write_bytes(whole[:start] + bytes(20) + whole[start + 20 :])
    with pytest.raises(GazekitError, match=r"p01/day01/0002\.jpg: unreadable file"):
        run("mpiifacegaze", path, out)
    path.write_bytes(whole)
    expect_clean("mpiifacegaze", path)


@pytest.mark.parametrize(
    ("name", "absent", "left"),
    [
        ("mpiifacegaze", "p00", "p01"),
        ("gaze360", "imgs/rec_000", "rec_001"),
        ("300wlp", "AFW*", "HELEN_1"),
    ],
)
def test_only_some_subjects(copy, expect_clean, name, absent, left):
    raw = copy(name)
    for folder in list(raw.glob(absent)):
        shutil.rmtree(folder)
    expect_clean(name, raw, subjects=[left])


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("\n", "  \n\n \n"),
        lambda text: text.replace("/", "\\").rstrip(),
    ],
)
def test_annotation_files_saved_another_way(copy, expect_clean, rewrite):
    path = copy("mpiifacegaze") / "p00/p00.txt"
    path.write_bytes(rewrite(path.read_text()).encode())
    expect_clean("mpiifacegaze", path.parent.parent)


@pytest.mark.parametrize("name", DATASETS)
def test_matlab_values_in_another_type_and_orientation(copy, expect_clean, name):
    def other(_, value):
        return value.T.astype({"i": np.uint8, "f": np.float64}.get(value.dtype.kind, value.dtype))

    raw = copy(name)
    for path in raw.rglob("*.mat"):
        edit_matlab(path, other)
    expect_clean(name, raw)


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("mpiifacegaze", {"p00": "P00", "p01/p01.txt": "p01/P01.TXT", "p01": "p01 (1)"}),
        ("gaze360", {"imgs/rec_000": "imgs/REC_000", "imgs/rec_001": "imgs/rec_001 - Copy"}),
        ("300wlp", {"AFW/AFW_0_1_0.mat": "AFW/afw_0_1_0.MAT"}),
        ("300wlp", {"AFW": "afw", "AFW_Flip": "AFW-flip", "HELEN": "Helen 2"}),
    ],
)
def test_folders_spelled_another_way_are_read(copy, expect_clean, capsys, name, renames):
    raw = copy(name)
    for old, new in renames.items():
        (raw / old).rename(raw / new)
    expect_clean(name, raw)
    assert "not read" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("mpiifacegaze", "p01 (1)"),
        ("mpiifacegaze", "p2"),
        ("gaze360", "imgs/rec_9"),
        ("300wlp", "LFPW2"),
        ("300wlp", "AFW/AFW"),
    ],
)
def test_a_folder_that_is_not_read_is_named(copy, expect_clean, capsys, name, extra):
    ((raw := copy(name)) / extra).mkdir()
    expect_clean(name, raw)
    assert f"not read: {extra}/. " in capsys.readouterr().err


def test_absent_empty_and_unlinked_folders_of_300w_lp_are_named(copy, tmp_path, capsys):
    raw = copy("300wlp")
    shutil.rmtree(raw / "AFW_Flip")
    (raw / "IBUG").mkdir(exist_ok=True)
    (raw / "LFPW").symlink_to(tmp_path / "unplugged")
    run("300wlp", raw, tmp_path / "out")
    assert "faces: AFW_Flip, IBUG, IBUG_Flip, LFPW, LFPW_Flip." in capsys.readouterr().err


@pytest.mark.parametrize(("name", "folder"), [("mpiifacegaze", "p01"), ("300wlp", "HELEN")])
def test_an_unreadable_folder_is_named(copy, tmp_path, monkeypatch, name, folder):
    """Permissions are simulated, because they do not bind root."""
    raw, scandir, stat = copy(name, "above/raw"), os.scandir, os.stat

    def guarded(function, forbidden):
        def call(path, **options):
            if str(path).startswith(forbidden):
                raise PermissionError(13, "Permission denied")
            return function(path, **options)

        return call

    monkeypatch.setattr(os, "scandir", guarded(scandir, f"{raw}/{folder}"))
    monkeypatch.setattr(os, "stat", guarded(stat, f"{raw}/{folder}/"))
    with pytest.raises(GazekitError, match=f"^{folder}.*unreadable.*Permission denied"):
        run(name, raw.parent, tmp_path / "out")


def test_other_archives_get_advice_that_works(clean, tmp_path):
    path = shutil.make_archive(tmp_path / "data", "gztar", clean / "gaze360")
    with pytest.raises(GazekitError, match="unpack it .*tar -xf"):
        run("gaze360", path, tmp_path / "out")
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(clean / "gaze360/metadata.mat", "metadata.mat")
    with pytest.raises(GazekitError, match="not compressed with Deflate. Unpack it"):
        run("gaze360", tmp_path / "data.zip", tmp_path / "out")


def test_small_files_that_inflate_are_refused(copy, tmp_path, monkeypatch):
    raw = copy("300wlp")
    savemat(raw / "AFW/AFW_0_1_0.mat", {"Pose_Para": np.zeros(10**7, "u1")}, do_compression=True)
    assert "Pose_Para is above the limit of 1,000,000 values" in only_damage("300wlp", raw)

    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("Label/p00.label", "\n" * 300_000)
        archive.writestr("p00.mat", bytes(2 * 10**6))
    with pytest.raises(GazekitError, match="too many lines"):
        run("gazehub", tmp_path / "data.zip", tmp_path / "hub")
    monkeypatch.setattr(download, "MAX_TEXT_BYTES", 10**6)
    with pytest.raises(GazekitError, match="50 times as large as the whole zip"):
        run("mpiifacegaze-normalized", shutil.copy(tmp_path / "data.zip", raw), tmp_path / "h5")


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("gaze360", [], "with --preset benchmark."),
        ("300wlp", ["--preset", "benchmark"], None),
        ("mpiifacegaze", ["--preset", "benchmark"], "--preset benchmark --evaluation-lists"),
    ],
)
def test_the_command_says_how_to_match_published_tables(clean, tmp_path, name, options, advice):
    result = commands.run("normalize", name, clean / name, tmp_path, "--workers", 1, *options)
    assert advice in result.stdout if advice else "Published" not in result.stdout


def test_a_grey_jpeg(clean, copy, tmp_path):
    path = copy("mpiifacegaze") / "p00/day01/0001.jpg"
    cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    run("mpiifacegaze", tmp_path / "raw", tmp_path / "out")
    grey = cv2.cvtColor(open_shards(clean / "mpiifacegaze-out")[0].image, cv2.COLOR_RGB2GRAY)
    assert cv2.absdiff(open_shards(tmp_path / "out")[0].image, np.dstack([grey] * 3)).mean() < 1.5


@pytest.mark.parametrize(
    ("name", "actual"), list(zip(DATASETS, DATASETS[1:] + DATASETS, strict=False))
)
def test_the_wrong_datasets_folder_is_recognized(clean, tmp_path, name, actual):
    with pytest.raises(GazekitError, match=f"normalize it as {actual}"):
        run(name, clean / actual, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_other_wrong_calls(copy, tmp_path):
    raw, _ = copy("gaze360", "two/first"), copy("gaze360", "two/second")
    with pytest.raises(GazekitError, match="several folders: first/, second/"):
        run("gaze360", raw.parent, tmp_path / "out")
    with pytest.raises(GazekitError, match="nowhere does not exist"):
        run("gaze360", tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(UsageError, match="Did you mean 'gaze360'"):
        run("gaze36", raw, tmp_path / "out")
    with pytest.raises(UsageError, match="mpiifacegaze alone"):
        run("gaze360", raw, tmp_path / "out", evaluation_lists=raw)


@pytest.mark.parametrize(
    ("fields", "values", "reason"),
    [
        (slice(0, 1), ["day01/0001.jpg"], "duplicate row"),
        (slice(15, 16), ["nan"], "non-finite number"),
        (slice(25, 26), ["-1e999"], "non-finite number"),
        (slice(23, 24), ["-500"], "face behind the camera"),
        (slice(21, 27), ["1", "2", "500"] * 2, "target at the face centre"),
        (slice(21, 22), ["900"], "face outside the image"),
        (slice(23, 24), ["6e8"], "face too small to see"),
    ],
)
def test_an_impossible_row_is_skipped_with_its_line(copy, fields, values, reason):
    edit_row(raw := copy("mpiifacegaze"), lambda row: row.__setitem__(fields, values))
    assert only_damage("mpiifacegaze", raw) == f"p00/p00.txt, line 2: {reason}"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda row: row.pop(), "27 fields where MPIIFaceGaze has 28"),
        (lambda row: row.__setitem__(5, "12o"), "a field is not a number"),
        (lambda row: row.append("9" * 20_000), "row too long"),
    ],
)
def test_a_malformed_row_ends_the_command_with_its_line(copy, tmp_path, edit, message):
    edit_row(raw := copy("mpiifacegaze"), edit)
    with pytest.raises(GazekitError, match=f"p00/p00.txt, line 2: {message}"):
        run("mpiifacegaze", raw, tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "message"), [("\n", ": no rows"), ("day01/0001.jpg lef", ", line 1: not an image and")]
)
def test_a_bad_evaluation_list_ends_the_command(clean, tmp_path, text, message):
    (tmp_path / "p00.txt").write_text(text)
    with pytest.raises(GazekitError, match=f"evaluation list p00.txt{message}"):
        run("mpiifacegaze", clean / "mpiifacegaze", tmp_path / "out", evaluation_lists=tmp_path)


def test_a_row_cannot_name_a_file_outside_the_download(copy, tmp_path):
    raw = copy("mpiifacegaze")
    shutil.copy(raw / "p00/day01/0002.jpg", tmp_path / "outside.jpg")
    edit_row(raw, lambda row: row.__setitem__(0, "../../outside.jpg"))
    assert "missing file" in only_damage("mpiifacegaze", raw)


def claim_60000_pixels(path):
    content = bytearray(path.read_bytes())
    start = content.index(b"\xff\xc0") + 5
    content[start : start + 4] = (60_000).to_bytes(2) * 2
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (Path.unlink, "missing file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "missing file"),
        (lambda path: os.truncate(path, 0), "undecodable image"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "undecodable image"),
        (lambda path: os.truncate(path, download.MAX_JPEG_BYTES + 1), "file too large"),
        (claim_60000_pixels, "60000x60000 is above the limit"),
    ],
)
def test_a_bad_image_is_skipped_by_name(copy, damage, reason):
    damage((raw := copy("mpiifacegaze")) / "p01/day01/0002.jpg")
    assert re.match(f"p01/day01/0002.jpg: .*{reason}", only_damage("mpiifacegaze", raw))


def with_byte(value, offset, byte):
    """Damage to an uncompressed file, of a kind that crashes SciPy."""

    def damage(path):
        savemat(path, {"Pose_Para": value, "next": 1})
        content = path.read_bytes()
        path.write_bytes(content[:offset] + bytes([byte]) + content[offset + 1 :])

    return damage


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (Path.unlink, "missing file"),
        (lambda path: os.truncate(path, 150), "unreadable MATLAB file"),
        (with_byte(np.ones(7), 192, 0), "corrupt"),  # The values' type.
        (with_byte(np.ones(7), 145, 8), "corrupt"),  # Complex, with no imaginary parts.
        (with_byte("text", 156, 0), "corrupt"),  # No shape.
        (lambda path: savemat(path, {"Pose_Para": np.ones(6)}), "Pose_Para must be 7 numbers"),
        (lambda path: savemat(path, {"Pose_Para": np.full(7, np.nan)}), "non-finite number"),
        (lambda path: savemat(path, {"Pose_Para": [0, 0, 0, 9, 9, 0, 1e-320]}), "too small"),
    ],
)
def test_a_bad_pose_file_is_skipped_by_name(copy, damage, reason):
    damage((raw := copy("300wlp")) / "AFW/AFW_0_1_0.mat")
    assert re.match(f"AFW/AFW_0_1_0.mat: .*{reason}", only_damage("300wlp", raw))


@pytest.mark.parametrize(
    ("name", "file", "key", "factor", "message"),
    [
        ("gaze360", "metadata.mat", "recording", 7, "row 4: recording is out of range"),
        ("mpiifacegaze", "p01/Calibration/Camera.mat", "cameraMatrix", 0, "not an OpenCV camera"),
    ],
)
def test_a_bad_shared_file_ends_the_command(copy, tmp_path, name, file, key, factor, message):
    raw = copy(name)
    edit_matlab(raw / file, lambda found, value: value * factor if found == key else value)
    with pytest.raises(GazekitError, match=f"{file}.*{message}"):
        run(name, raw, tmp_path / "out")


@quick
@given(st.text(min_size=1, max_size=200), st.text(min_size=1, max_size=5))
def test_keys_fit_a_tar_header_and_tell_foreign_names_apart(name, ending):
    assert re.fullmatch(r"[\w-]{1,90}", make_key(name), re.ASCII)
    assert make_key(f"视{name}") != make_key(f"视{name}{ending}")


@quick
@given(
    rows=st.lists(st.lists(st.text("ab/.-019", min_size=1), min_size=1), max_size=5),
    gap=st.text(" \t", min_size=1),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    start=st.sampled_from(["", "\ufeff"]),
)
def test_rows_do_not_depend_on_white_space(clean, rows, gap, ending, start):
    (clean / "rows.txt").write_bytes((start + ending.join(map(gap.join, rows))).encode())
    assert [fields for _, fields in download.Folder(clean).rows("rows.txt")] == rows
