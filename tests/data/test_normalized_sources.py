"""Datasets of already normalized faces, written here from the samples of the raw readers."""

import shutil
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from gazedata import GazekitError, UsageError, normalize_dataset, open_shards
from gazedata.common.ownership import SYNTH_MARKER_NAME
from gazedata.inspection import inspect_shards
from gazedata.sources import gazehub, hdf5
from gazedata.synthetic import synthesize
from gazekit_cli.main import gazekit

MPII_HEADER = "Face Left Right Origin WhichEye 3DGaze 3DHead 2DGaze 2DHead Rmat Smat GazeOrigin"


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rendered")
    mpii = synthesize("mpiifacegaze", folder / "mpii", subjects=2, frames=3, workers=1)
    gaze360 = synthesize("gaze360", folder / "gaze360", subjects=3, frames=3, workers=1)
    for subject in ("p00", "p01"):
        lines = ["day01/0001.jpg left", "day01/0002.jpg right", "day01/0003.jpg left"]
        (folder / f"{subject}.txt").write_text("\n".join(lines))
    return {
        "marker": mpii / SYNTH_MARKER_NAME,
        "2018": run("mpiifacegaze", mpii),
        "448": run("mpiifacegaze", mpii, "448", size_px=448),
        "2014": run("mpiifacegaze", mpii, "2014", preset="benchmark", evaluation_lists=folder),
        "gaze360": run("gaze360", gaze360, "360", preset="benchmark"),
    }


@pytest.fixture
def raw(rendered, tmp_path):
    (tmp_path / "raw").mkdir()
    shutil.copy(rendered["marker"], tmp_path / "raw")
    return tmp_path / "raw"


def run(dataset, raw, out="out", **options):
    normalize_dataset(dataset, raw, raw.with_name(out), **{"workers": 1} | options)
    return open_shards(raw.with_name(out))


def gaze_angles(sample):
    x, y, z = sample.labels.gaze
    return np.arcsin(-y), np.arctan2(-x, -z)


def head_angles(sample):
    x, y, z = sample.labels.head_rotation[:, 2]
    return np.arcsin(y), np.arctan2(x, z)


def write_hdf5(path, variables):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w", userblock_size=512) as file:  # As MATLAB does.
        for key, values in variables.items():
            file[key] = values


def write_mpii_normalized(raw, shards, orient=np.asarray):
    for subject in shards.subjects():
        own = [sample for sample in shards if sample.subject == subject]
        crops = np.float32([sample.image.transpose(2, 0, 1)[::-1] for sample in own])
        labels = np.float32([[*gaze_angles(s), *head_angles(s), *[0] * 12] for s in own])
        write_hdf5(raw / f"{subject}.mat", {"Data/data": crops, "Data/label": orient(labels)})


def eth_variables(samples):
    return {
        "face_patch": np.array([sample.image[..., ::-1] for sample in samples]),
        "face_gaze": np.array([gaze_angles(sample) for sample in samples]),
        "face_head_pose": np.array([head_angles(sample) for sample in samples]),
        "face_mat_norm": np.array([sample.labels.camera_to_normalized for sample in samples]),
    }


def write_gazehub(raw, shards):
    def text(values):
        return ",".join(map(str, np.ravel(values)))

    (raw / "Label").mkdir()
    for number, sample in enumerate(shards, start=1):
        labels, group = sample.labels, sample.split or sample.subject
        face, yaw_pitch = f"{group}/face/{number}.jpg", text(gaze_angles(sample)[::-1])
        if sample.split:
            header = "Face Left Right Origin 3DGaze 2DGaze"
            row = [sample.source.removeprefix("imgs/"), text(labels.gaze * (-1, -1, 1)), yaw_pitch]
        else:
            header, head = MPII_HEADER, cv2.Rodrigues(labels.head_rotation)[0]
            row = [sample.source[4:], "right" if labels.mirrored else "left", text(labels.gaze)]
            row += [
                text(head),
                yaw_pitch,
                "0,0",
                text(cv2.Rodrigues(labels.camera_to_normalized)[0]),
            ]
            row += [text([1, 1, 600 / np.linalg.norm(labels.face_center_mm)]), "0,0,600"]
        (raw / "Image" / face).parent.mkdir(parents=True, exist_ok=True)
        (raw / "Image" / face).write_bytes(sample.jpeg)
        with (raw / "Label" / f"{group}.label").open("a", newline="\r\n") as file:
            file.write(f"{header}\n" * (file.tell() == 0))
            file.write(" ".join([face, "l.jpg", "r.jpg", *row]).replace("/", "\\") + "\n")


def assert_same(found, wanted, *labels, grey_levels=1.5):
    for sample, truth in zip(found, wanted, strict=True):
        assert cv2.absdiff(sample.image, truth.image).mean() <= grey_levels
        for label in labels:
            assert getattr(sample.labels, label) == pytest.approx(
                getattr(truth.labels, label), abs=1e-6
            )


def assert_same_people(found, wanted):
    assert found.manifest.dataset.has_people_of(wanted.manifest.dataset)
    assert found.manifest.counts() == wanted.manifest.counts()
    assert "rendered" in found.manifest.dataset.licence


@pytest.mark.parametrize("orient", [np.asarray, np.transpose])
def test_mpiifacegaze_normalized_agrees_with_the_raw_reader(rendered, raw, monkeypatch, orient):
    monkeypatch.setattr(hdf5, "SLICE_ROWS", 2)
    write_mpii_normalized(raw, rendered["448"], orient)
    shards = run("MPIIFaceGaze_normalized", raw)
    assert_same(shards, rendered["2018"], "gaze", "head_rotation", grey_levels=2.5)
    assert_same_people(shards, rendered["2018"])
    assert shards[0].labels.camera_to_normalized is None
    assert shards.manifest.settings.framing.gaze_labels == "2018"


def test_eth_xgaze_agrees_and_counts_its_unlabelled_subjects(rendered, raw):
    variables = eth_variables(rendered["2018"])
    write_hdf5(raw / "train/subject0000.h5", variables)
    del variables["face_gaze"]
    write_hdf5(raw / "test/subject0001.h5", variables)
    command = ["normalize", "eth-xgaze", str(raw), str(raw.with_name("out")), "--workers", "1"]
    assert "6 kept without a gaze label" in CliRunner().invoke(gazekit, command).stdout
    shards = open_shards(raw.with_name("out"))
    assert shards.manifest.counts() == {("subject0000", "train"): 6, ("subject0001", "test"): 6}
    assert shards.with_label("gaze").tolist() == shards.of_split("train").tolist()
    train = [sample for sample in shards if sample.split == "train"]
    assert_same(train, rendered["2018"], "gaze", "head_rotation", "camera_to_normalized")


def test_hdf5_files_in_a_zip_give_the_same_shards(rendered, raw):
    write_mpii_normalized(raw, rendered["2018"])
    archive = raw.with_name(shutil.make_archive(raw, "zip", raw).rpartition("/")[2])
    zipped = run("mpiifacegaze-normalized", archive, "zipped", workers=2)
    assert zipped.fingerprint == run("mpiifacegaze-normalized", raw).fingerprint


def test_gazehub_mpiifacegaze_keeps_its_jpegs_and_drops_mirrored_head_poses(rendered, raw):
    write_gazehub(raw, wanted := rendered["2014"])
    shards = run("gazehub", raw)
    assert_same(shards, wanted, "gaze", "camera_to_normalized", "face_center_mm", "mirrored")
    assert_same_people(shards, wanted)
    assert [sample.jpeg for sample in shards] == [sample.jpeg for sample in wanted]
    assert shards.manifest.settings == replace(wanted.manifest.settings, evaluation_lists=False)
    assert shards.with_label("head_rotation").tolist() == [True, False, True] * 2
    assert shards[0].labels.head_rotation == pytest.approx(wanted[0].labels.head_rotation)
    assert shards.manifest.unrotated == inspect_shards(raw.with_name("out")).unturned == 0


def test_gazehub_gaze360_has_its_recordings_and_splits(rendered, raw):
    write_gazehub(raw, wanted := rendered["gaze360"])
    shutil.copy(raw / "Label/val.label", raw / "Label/unused.label")
    shards = run("gazehub", raw)
    assert_same(shards, wanted, "gaze", grey_levels=0)
    assert_same_people(shards, wanted)
    assert shards.manifest.settings == wanted.manifest.settings
    assert shards.manifest.filtered == {"the unused split": 3}


def test_gazehub_resized_reordered_and_with_a_subject_absent(rendered, raw):
    write_gazehub(raw, wanted := rendered["2014"])
    path = raw / "Label/p00.label"
    path.write_text("\n".join("\t".join(row.split()[::-1]) for row in path.read_text().split("\n")))
    shutil.rmtree(raw / "Image/p01")
    shards = run("gazehub", raw, size_px=112)
    assert shards.subjects() == ["p00"]
    assert shards[1].labels.gaze == pytest.approx(wanted[1].labels.gaze)
    assert cv2.absdiff(shards[1].image, cv2.resize(wanted[1].image, (112, 112))).mean() < 2


def test_gazehub_wrong_calls_and_bad_rows(rendered, raw):
    write_gazehub(raw, rendered["2014"])
    with pytest.raises(GazekitError, match="normalize it as gazehub"):
        run("mpiifacegaze", raw)
    with pytest.raises(UsageError, match="Choose benchmark"):
        run("gazehub", raw, preset="normalized")
    path = raw / "Label/p00.label"
    text = path.read_text()
    for old, new, message in [
        ("2DGaze", "gaze", "line 1: the header has no column 2DGaze"),
        (" right ", " ", "line 3: 11 fields where the header has 12"),
        (" right ", " rihgt ", "line 3: WhichEye is neither"),
        (" 1.0,1.0,", " 1.0,", "line 2: Smat is not 3 numbers"),
        ("face\\2", "face\\1", "line 3: duplicate row"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(GazekitError, match=f"Label/p00.label, {message}"):
            run("gazehub", raw)


def test_gazehub_follows_the_evaluation_lists_only_at_their_size(rendered, raw, monkeypatch):
    write_gazehub(raw, rendered["2014"])
    for listed, follows in ((3, True), (3000, False)):
        monkeypatch.setattr(gazehub, "LISTED_SAMPLES", listed)
        summary = normalize_dataset("gazehub", raw, raw.with_name("out"), workers=1)
        assert summary.manifest.settings.evaluation_lists is follows
        assert (summary.comparability is None) is follows


def test_gazehub_reads_other_spellings_and_names_the_rest(rendered, raw, capsys):
    write_gazehub(raw, rendered["2014"])
    (raw / "Label/p00.label").rename(raw / "Label/P00 (1).label")
    (raw / "Image/p01").rename(raw / "Image/P01")
    (raw / "Image/p02").mkdir()
    (raw / "Label/p3.label").touch()
    assert run("gazehub", raw).manifest.counts() == {("p00", None): 3, ("p01", None): 3}
    assert "not read: Label/p3.label, Image/p02/." in capsys.readouterr().err
    for text in ("", f"{MPII_HEADER}\n"):
        (raw / "Label/p02.label").write_text(text)
        with pytest.raises(GazekitError, match=r"Label/p02\.label: no rows"):
            run("gazehub", raw)


def test_hdf5_sources_read_other_spellings_and_name_the_rest(rendered, raw, capsys):
    variables = eth_variables(rendered["2018"])
    for name in ("Train/Subject0000 (1).h5", "Train/subject0001.hdf5", "val/subject0002.h5"):
        write_hdf5(raw / name, variables)
    assert run("eth-xgaze", raw).manifest.counts() == {("subject0000", "train"): 6}
    assert "not read: val/, Train/subject0001.hdf5." in capsys.readouterr().err


def virtual(file, key, other):
    layout = h5py.VirtualLayout((6, 2), float)
    layout[:] = h5py.VirtualSource(other, key, (6, 2))
    file.create_virtual_dataset(key, layout)


@pytest.mark.parametrize(
    ("key", "make", "message"),
    [
        ("face_gaze", lambda f, k, o: f.__setitem__(k, h5py.ExternalLink(o, k)), "is a link"),
        ("face_gaze", lambda f, k, o: f.create_dataset(k, (6, 2), "f", external=o), "is a link"),
        ("face_gaze", virtual, "is a link"),
        ("face_gaze", lambda f, k, o: None, "must be 6 x 2 numbers"),
        ("face_gaze", lambda f, k, o: f.create_dataset(k, (5, 2), "f"), "must be 6 x 2 numbers"),
        ("face_gaze", lambda f, k, o: f.create_group(k), "must be numbers"),
        ("face_patch", lambda f, k, o: None, "must be 1 to 20,000 square"),
        ("face_patch", lambda f, k, o: f.create_dataset(k, (10**9, 9, 9, 3), "B"), "must be 1 to"),
        (
            "face_patch",
            lambda f, k, o: f.create_dataset(k, (6, 1024, 1024, 3), "B"),
            "must be 1 to",
        ),
    ],
)
def test_a_wrong_or_hostile_variable_is_refused_unread(rendered, raw, key, make, message):
    variables, other = eth_variables(rendered["2018"]), raw.with_name("outside.h5")
    write_hdf5(other, variables)
    del variables[key]
    write_hdf5(raw / "train/subject0000.h5", variables)
    with h5py.File(raw / "train/subject0000.h5", "a") as file:
        make(file, key, str(other))
    with pytest.raises(GazekitError, match=f"train/subject0000.h5: .*{key} {message}"):
        run("eth-xgaze", raw)


def test_bad_hdf5_rows_are_skipped_and_a_cut_file_is_named(rendered, raw):
    variables, path = eth_variables(rendered["2018"]), raw / "train/subject0000.h5"
    variables["face_gaze"][1, 0] = np.nan
    variables["face_patch"] = variables["face_patch"].astype(np.float32)
    variables["face_patch"][4] /= 255
    write_hdf5(path, variables)
    summary = normalize_dataset("eth-xgaze", raw, raw.with_name("out"), max_damaged=1)
    assert list(map(str, summary.damaged)) == [
        "train/subject0000.h5#1: non-finite number",
        "train/subject0000.h5#4: pixels do not run from 0 to 255",
    ]
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(GazekitError, match=r"train/subject0000\.h5: unreadable file"):
        run("eth-xgaze", raw)
