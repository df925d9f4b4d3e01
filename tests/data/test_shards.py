"""Writing, resuming, refusing, rebuilding and reading shard folders."""

import csv
import hashlib
import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import webdataset

from campaigns.kill_normalize import contents
from gazedata import GazekitError, UsageError, normalize_dataset, open_shards
from gazedata.build import plan
from gazedata.common.files import lock_output_dir, sha256_of
from gazedata.common.serialization import digest
from gazedata.shards.writer import write_shard
from gazedata.sources.base import Entry
from gazedata.synthetic import synthesize


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    synthesize("mpiifacegaze", folder / "raw", subjects=3, frames=4, workers=1)
    run(folder / "raw", folder / "out")
    return folder


@pytest.fixture
def raw(clean, tmp_path):
    return shutil.copytree(clean / "raw", tmp_path / "raw")


@pytest.fixture
def out(raw, tmp_path):
    run(raw, tmp_path / "out")
    return tmp_path / "out"


def run(raw, out, dataset="mpiifacegaze", **options):
    return normalize_dataset(dataset, raw, out, **{"size_px": 64, "workers": 1} | options)


def edit_manifest(out, edit):
    """Change the manifest as someone would who knows how to fix its checksum."""
    record = json.loads((out / "manifest.json").read_text())
    del record["format_version"], record["checksum"]
    edit(record)
    head = {"format_version": 1, "checksum": digest(record)}
    (out / "manifest.json").write_text(json.dumps(head | record))


def test_stock_webdataset_reads_what_the_index_reads(clean):
    tars = sorted(map(str, (clean / "out").glob("*.tar")))
    records = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert len(records) == 12
    for record, sample in zip(records, open_shards(clean / "out"), strict=True):
        fields = json.loads(record["json"])
        assert (record["__key__"], record["jpg"]) == (sample.key, sample.jpeg)
        assert (fields["subject"], fields["split"]) == (sample.subject, None)
        assert fields["gaze"] == sample.labels.gaze.tolist()


def short_hash(content):
    return int(hashlib.sha256(content).hexdigest()[:16], 16)


def test_each_sample_has_the_hashes_of_its_raw_image_and_its_crop(raw, out):
    shards = open_shards(out)
    expected = [[short_hash((raw / s.source).read_bytes()), short_hash(s.jpeg)] for s in shards]
    assert shards.image_hashes.dtype == "uint64"
    assert shards.image_hashes.tolist() == expected
    assert open_shards(out / "p01-*.tar").image_hashes.tolist() == expected[4:8]

    edit_manifest(out, lambda record: record["shards"][1].pop("image_hashes"))
    expected[4:8] = [[crop, crop] for _, crop in expected[4:8]]
    assert open_shards(out).image_hashes.tolist() == expected


def test_subjects_and_splits_are_found_by_name_or_refused(clean):
    shards = open_shards(clean / "out")
    assert shards.subject_of.tolist() == ["p00"] * 4 + ["p01"] * 4 + ["p02"] * 4
    for typed in ("p00", "P00", ["\N{FULLWIDTH LATIN SMALL LETTER P}00"], iter(["p00"])):
        assert shards.of_subjects(typed).tolist() == [True] * 4 + [False] * 8
    assert (shards.subject_named("P01"), shards.subject_named("p1")) == ("p01", None)
    assert shards.among_subjects(["p0", "p02"]).tolist() == [False] * 8 + [True] * 4
    assert not open_shards(clean / "out/p01-*.tar").of_subjects("p00").any()
    with pytest.raises(UsageError, match="Unknown subject 'p0'"):
        shards.of_subjects(["p01", "p0"])
    with pytest.raises(UsageError, match="Unknown split 'validation'"):
        shards.of_split("validation")


def test_two_workers_write_the_same_bytes_as_one(clean, raw, tmp_path):
    run(raw, tmp_path / "two", workers=2)
    assert contents(tmp_path / "two") == contents(clean / "out")


def test_a_long_subject_is_cut_into_shards_that_read_as_one(clean, raw, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_ENTRIES", 3)
    assert run(raw, tmp_path / "out").shards_written == 6
    shards = open_shards(tmp_path / "out")
    assert [s.to_tar() for s in shards] == [s.to_tar() for s in open_shards(clean / "out")]
    assert shards.of_subjects(["p01"]).tolist() == [False] * 4 + [True] * 4 + [False] * 4
    assert shards[-1].key == "p02_day01_0004"


def test_a_finished_folder_is_left_alone(raw, out):
    written = {
        path: path.stat().st_mtime_ns for path in [*out.glob("*.tar"), out / "manifest.json"]
    }
    assert run(raw, out, workers=2, max_damaged=0.5).shards_written == 0
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size_px": 96}, "size_px was 64, and is now 96"), ({"preset": "benchmark"}, "preset was")],
)
@pytest.mark.parametrize("lost", ["manifest.json", ".journal.jsonl"])
def test_other_settings_are_refused_by_name(raw, out, options, message, lost):
    (out / lost).unlink()
    before = contents(out)
    with pytest.raises(GazekitError, match=message):
        run(raw, out, **options)
    assert contents(out) == before


def test_a_second_writer_is_refused(raw, out):
    with (
        lock_output_dir(out, "manifest.json"),
        pytest.raises(GazekitError, match="Another gazekit"),
    ):
        run(raw, out)


def test_a_strangers_folder_is_refused_and_a_strangers_file_is_kept(raw, out):
    with pytest.raises(GazekitError, match="did not write"):
        run(raw, raw)
    (out / "mine.tar").write_text("notes")
    shutil.rmtree(raw / "p02")
    assert run(raw, out, prune=True).shards_removed == 1
    assert {path.stem for path in out.glob("*.tar")} == {"mine", "p00-000000", "p01-000000"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:2048]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"0002.jpg", b"0003.jpg")),
        lambda path: shutil.copy(path.with_name("p00-000000.tar"), path),
    ],
    ids=["missing", "cut", "altered", "swapped"],
)
def test_a_bad_shard_is_named_and_rebuilt_alone(clean, raw, out, damage):
    damage(out / "p01-000000.tar")
    with pytest.raises(GazekitError, match=r"p01-000000\.tar .*gazekit normalize"):
        open_shards(out)
    assert run(raw, out).shards_written == 1
    assert contents(out) == contents(clean / "out")


def test_too_much_damage_fails_and_a_repair_finishes_the_job(clean, raw, tmp_path):
    out, image = tmp_path / "out", raw / "p01/day01/0002.jpg"
    whole, status = image.read_bytes(), image.stat()

    def unpack(content):  # As unzip does it: the same size and the same modification time.
        image.write_bytes(content)
        os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))

    unpack(bytes(len(whole)))
    with pytest.raises(GazekitError, match=r"1 of 12 frames are damaged.*p01/day01/0002\.jpg"):
        run(raw, out)
    with pytest.raises(GazekitError, match="unfinished"):
        open_shards(out)
    (skip,) = csv.DictReader((out / "skipped.csv").read_text().splitlines())
    assert (skip["source"], skip["reason"]) == ("p01/day01/0002.jpg", "undecodable image")

    unpack(whole)
    assert run(raw, out).shards_written == 1
    assert contents(out) == contents(clean / "out")


def test_a_changed_annotation_or_camera_rebuilds_its_shard(raw, out, tmp_path):
    rows = raw / "p00/p00.txt"
    rows.write_text(rows.read_text().replace("0001", "X").replace("0002.jpg", "0001.jpg"))
    shutil.copy(raw / "p00/Calibration/Camera.mat", raw / "p01/Calibration")
    assert run(raw, out, max_damaged=1, prune=True).shards_written == 2
    run(raw, tmp_path / "fresh", max_damaged=1)
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_corrected_label_rebuilds_its_shard_though_no_image_changed(raw, out):
    rows, before = raw / "p00/p00.txt", open_shards(out)[0].labels.gaze
    first, *rest = rows.read_text().splitlines()
    fields = first.split()
    fields[24] = str(float(fields[24]) + 100)  # The target's x.
    rows.write_text("\n".join([" ".join(fields), *rest]))
    assert run(raw, out).shards_written == 1
    assert open_shards(out)[0].labels.gaze[0] > before[0] + 0.1


def test_a_torn_journal_costs_one_shard(clean, raw, out):
    (out / "manifest.json").unlink()
    (out / ".journal.jsonl").write_bytes((out / ".journal.jsonl").read_bytes()[:-40])
    assert run(raw, out).shards_written == 1
    assert contents(out) == contents(clean / "out")


@pytest.mark.parametrize(
    ("pattern", "subjects"),
    [
        ("", ["p00", "p01", "p02"]),
        ("p0[02]-*.tar", ["p00", "p02"]),
        ("p{01..02}-000000.tar", ["p01", "p02"]),
        ("p01-000000.tar", ["p01"]),
    ],
)
def test_patterns_choose_shards_in_a_folder_of_any_name(clean, tmp_path, pattern, subjects):
    out = shutil.copytree(clean / "out", tmp_path / "视线 [v1.2] {a,b}")
    assert open_shards(out / pattern).subjects() == subjects


@pytest.mark.parametrize("pattern", ["p{0..999999999}.tar", "{" + "{a,b}" * 40 + ",c}.tar"])
def test_a_huge_pattern_is_refused_unexpanded(clean, pattern):
    with pytest.raises(UsageError, match="more than 100,000 names"):
        open_shards(clean / "out" / pattern)


def test_a_huge_manifest_is_refused_unread(out):
    os.truncate(out / "manifest.json", 200 * 1024**2)
    with pytest.raises(GazekitError, match="above the limit of 128 MiB"):
        open_shards(out)


def test_numpy_values_in_an_entry_keep_their_value_or_are_refused():
    entry = Entry(
        "a", "a.jpg", np.str_("p0"), "p0", "line 1", {"pose": (np.float32(0.5), [np.int8(3)])}
    )
    (back,) = plan.ShardPlan.of([entry]).entries()
    assert (back.subject, back.annotation) == ("p0", {"pose": (0.5, [3])})
    with pytest.raises(GazekitError, match=r"line 1: .*ndarray.*tolist"):
        plan.ShardPlan.of([entry._replace(annotation=(1, np.ones(3)))])


def test_a_pattern_that_misses_is_an_error(clean):
    with pytest.raises(GazekitError, match="matches p03-000000"):
        open_shards(clean / "out/p{02..03}-000000.tar")
    with pytest.raises(UsageError, match="braces"):
        open_shards(clean / "out/p{02.tar")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade gazekit"),
        ('"subject": "p01"', '"subject": "p00"', "damaged.*checksum"),
        ("{", "[" * 100_000, "damaged"),
    ],
    ids=["newer", "altered", "nested"],
)
def test_a_bad_manifest_stops_readers_and_the_writer(raw, out, old, new, message):
    (out / "manifest.json").write_text((out / "manifest.json").read_text().replace(old, new, 1))
    for action in (lambda: open_shards(out), lambda: run(raw, out)):
        with pytest.raises(GazekitError, match=message):
            action()


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["shards"][0].update(name="../outside.tar"),
        lambda record: record["shards"][0].update(name="pipe:touch ran.tar"),
        lambda record: record["shards"][0].update(size_bytes=10),
        lambda record: record["shards"].__setitem__(1, record["shards"][0]),
        lambda record: record["shards"].pop(),
        lambda record: record["labelled"].clear(),
        lambda record: record["settings"]["framing"].update(width_mm=0),
        lambda record: record["settings"]["framing"].update(size_px=10**6),
    ],
)
def test_a_forged_manifest_is_refused(out, edit):
    edit_manifest(out, edit)
    with pytest.raises(GazekitError, match=r"manifest\.json is damaged: (?!it does not match)"):
        open_shards(out)


def test_a_forged_journal_deletes_nothing_outside(raw, out, tmp_path):
    (outside := tmp_path / "outside.tar").write_text("mine")
    (out / "manifest.json").unlink()
    header = json.loads((out / ".journal.jsonl").read_text().splitlines()[0].partition(" ")[2])
    header["files"] += ["../outside.tar", str(outside)]
    (out / ".journal.jsonl").write_text(f"{digest(header)} {json.dumps(header)}\n")
    run(raw, out)
    assert outside.read_text() == "mine"


def test_a_pickle_in_a_shard_or_a_pipe_as_its_name_runs_nothing(out, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = out / "p00-000000.tar"
    forged = [replace(sample, jpeg=pickle.dumps(Payload())) for sample in open_shards(path)]
    shard = write_shard(path, forged)
    fields = {"size_bytes": shard.size_bytes, "sha256": sha256_of(path), "index": shard.index}
    edit_manifest(out, lambda record: record["shards"][0].update(fields))
    with pytest.raises(GazekitError, match="p00_day01_0001 cannot be decoded"):
        _ = open_shards(out)[0].image
    with pytest.raises(GazekitError, match="does not exist"):
        open_shards(f"pipe:mkdir {tmp_path}/ran #.tar")
    assert not (tmp_path / "ran").exists()
