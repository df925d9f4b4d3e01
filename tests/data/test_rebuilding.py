"""Running `normalize` again loses nothing, and never misleads a reader."""

import itertools
import os
import pickle
import random
import shutil
import tarfile
from contextlib import nullcontext

import pytest

from campaigns.rerun_normalize import Raw, normalize, normalize_until_killed, samples, visible
from gazedata import GazekitError, normalize_dataset, open_shards
from support import commands


@pytest.fixture
def raw(tmp_path):
    """Rows 1 to 10, of which p02 has 5 and 10."""
    return Raw(tmp_path / "raw", random.Random(0))


@pytest.fixture
def out(raw, tmp_path):
    run(raw, tmp_path / "out")
    return tmp_path / "out"


def run(raw, out, **options):
    raw.write_labels()
    return normalize_dataset("gazehub", raw.folder, out, size_px=32, workers=1, **options)


def swap_rows(raw):
    del raw.rows[5]
    raw.add_row("p02")
    raw.add_row("p02")


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda raw: (raw.folder / "Image/p02/5.jpg").unlink(), {5}),
        (lambda raw: os.truncate(raw.folder / "Image/p02/5.jpg", 100), {5}),
        (lambda raw: shutil.rmtree(raw.folder / "Image/p02"), {5, 10}),
        (lambda raw: raw.rows.pop(10), {10}),
        (swap_rows, {5}),
    ],
)
@pytest.mark.parametrize("deleted", ["nothing", "manifest.json", ".journal.jsonl"])
def test_samples_go_only_with_prune(raw, out, change, lost, deleted):
    (out / deleted).unlink(missing_ok=True)
    tars = {path: path.read_bytes() for path in out.glob("*.tar")}
    change(raw)
    with pytest.raises(GazekitError, match=f"no longer give {len(lost)} of.*p02.*--prune"):
        run(raw, out, max_damaged=1)
    assert tars == {path: path.read_bytes() for path in out.glob("*.tar")}
    assert run(raw, out, max_damaged=1, prune=True).samples_removed == len(lost)
    assert set(range(1, 11)) - samples(out).keys() == lost


@pytest.mark.parametrize("prune", [False, True])
def test_with_the_images_away_the_folder_stays_as_it_is(raw, out, prune):
    before = visible(out)
    raw.move_images_away_or_back()
    raw.upgrade_a_library()
    assert not normalize(raw, out, max_damaged=1, prune=prune)
    assert visible(out) == before


def test_another_download_with_the_same_names_cannot_take_the_folder(out, tmp_path):
    other, before = Raw(tmp_path / "other", random.Random(1)), visible(out)
    other.add_row()
    with pytest.raises(GazekitError, match="no longer give 10 of"):
        run(other, out)
    assert visible(out) == before


def test_renamed_and_edited_images_are_no_loss(raw, out):
    (raw.folder / "Image/p02/5.jpg").rename(raw.folder / "Image/p02/five.jpg")
    raw.rows[5] = "p02/five.jpg"
    shutil.copy(raw.folder / "Image/p00/1.jpg", raw.folder / "Image/p00/2.jpg")
    assert run(raw, out).shards_written == 2
    assert samples(out) == raw.usable()


def test_a_damaged_shard_is_not_dropped_with_its_raw_files(raw, out):
    os.truncate(out / "p02-000000.tar", 3000)
    shutil.rmtree(raw.folder / "Image/p02")
    with pytest.raises(GazekitError, match="no longer give 2 of"):
        run(raw, out)
    assert (out / "p02-000000.tar").stat().st_size == 3000


def test_a_failed_command_keeps_its_new_shards_out_of_view(raw, out):
    raw.add_row("p03")
    del raw.rows[5]
    raw.write_labels()
    before, command = visible(out), ["normalize", "gazehub", raw.folder, out, "--size", 32]
    assert "keeps its earlier shards" in commands.run(*command, status=1).stderr
    assert visible(out) == before
    (staged,) = (path.stat() for path in out.glob(".staged-p03*"))
    assert "Removed 1 sample that" in commands.run(*command, "--prune").stdout
    assert (out / "p03-000000.tar").stat().st_mtime_ns == staged.st_mtime_ns


def test_a_kill_at_any_step_leaves_a_whole_set(raw, out, tmp_path):
    assert normalize(raw, out)
    old, old_files = samples(out), visible(out)
    del raw.rows[1], raw.rows[5], raw.rows[10]
    raw.add_row("p03")
    raw.write_labels()
    for step in itertools.count():
        copy = shutil.copytree(out, tmp_path / str(step))
        if not normalize_until_killed(raw, copy, step, prune=True):
            break
        assert samples(copy) in (old, raw.usable())
        assert len(list(open_shards(copy, verify=False))) in (10, 8)
        if samples(copy) == old:  # A command that then fails puts the old files back.
            assert not normalize(raw, copy)
            assert visible(copy).items() - old_files.items() <= {
                ("skipped.csv", (copy / "skipped.csv").read_bytes())
            }
        assert normalize(raw, copy, prune=True)
        assert samples(copy) == raw.usable()
    assert step > 10


@pytest.mark.parametrize("name", ["p03-000000.tar", "p01-000000.tar"])
def test_a_users_tar_with_a_shards_name_is_not_replaced(raw, out, name):
    with tarfile.open(out / name, "w") as tar:
        tar.add(raw.folder / "Image/p00/1.jpg", "holiday.jpg")
    before = visible(out)
    raw.add_row("p03")
    with pytest.raises(GazekitError, match=f"{name} has the name of a shard"):
        run(raw, out, prune=True)
    assert visible(out) == before


@pytest.mark.parametrize("verify", [True, False])
def test_a_reader_notices_a_rebuilt_shard(raw, out, verify):
    shards = open_shards(out, verify=verify)
    readers, first = (shards, pickle.loads(pickle.dumps(shards))), shards[0].to_tar()
    size_bytes = (out / "p02-000000.tar").stat().st_size
    raw.rows = dict(sorted(raw.rows.items(), key=lambda row: row[0] == 5))
    assert run(raw, out).shards_written == 1
    assert (out / "p02-000000.tar").stat().st_size == size_bytes
    shutil.copy(out / "p00-000000.tar", out / "copy")
    (out / "copy").replace(out / "p00-000000.tar")
    for reader in readers:
        assert reader[0].to_tar() == first  # Another file, with the same bytes.
        with pytest.raises(GazekitError, match=r"p02-000000\.tar is no longer the shard"):
            reader[-1]


def test_another_download_that_shares_one_image_cannot_take_the_folder(raw, out, tmp_path):
    other, before = Raw(tmp_path / "other", random.Random(1)), visible(out)
    shutil.copy(raw.folder / "Image/p00/1.jpg", other.folder / "Image/p00/1.jpg")
    with pytest.raises(GazekitError, match=r"no longer give \d+ of.*--prune"):
        run(other, out)
    assert visible(out) == before


@pytest.mark.parametrize(
    ("table", "is_loss"),
    [
        ("image,subject,pitch_deg,yaw_deg,normalized\n{image},al,3,4,yes", False),
        ("image,subject,head_pitch_deg,head_yaw_deg,normalized\n{image},al,3,4,yes", True),
    ],
)
def test_a_sample_may_change_its_labels_but_not_lose_them(raw, tmp_path, table, is_loss):
    def normalize_table(text):
        (tmp_path / "labels.csv").write_text(text.format(image="raw/Image/p00/1.jpg"))
        options = {"size_px": 32, "workers": 1}
        return normalize_dataset("custom", tmp_path / "labels.csv", tmp_path / "out", **options)

    normalize_table("image,subject,pitch_deg,yaw_deg,normalized\n{image},al,1,2,yes")
    with pytest.raises(GazekitError, match="--prune") if is_loss else nullcontext():
        assert normalize_table(table).samples_removed == 0
