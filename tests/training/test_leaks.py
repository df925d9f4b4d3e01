import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import gazetrain
from gazedata import GazekitError, Shards, normalize_dataset, open_shards
from gazetrain.data.splits import Splitter
from gazetrain.models.foreign import Checkpoint
from gazetrain.runs.lineage import Lineage
from support.commands import run
from support.predictors import write_table
from support.rendered import TINY, TINY_FLAGS, relabelled, rendered_shards

HEAD = {"trunk": "resnet18", "init": "none", "epochs": 1}


@pytest.fixture
def read(monkeypatch):
    """The subjects of all the samples that have been read."""
    subjects, get = set(), Shards.__getitem__

    def recording(shards, position):
        sample = get(shards, position)
        subjects.add(sample.subject)
        return sample

    monkeypatch.setattr(Shards, "__getitem__", recording)
    return subjects


def test_the_test_person_is_never_read_even_through_a_second_copy(people, tmp_path, read):
    normalize_dataset("mpiifacegaze", people.parent / "raw", tmp_path / "copy", preset="benchmark")
    both = [people, tmp_path / "copy"]  # The label check, which only ever refuses, reads everyone.
    gazetrain.train(both, tmp_path / "run", test_subject="p02", trust_labels=True, **TINY)
    assert read == {"p00", "p01", "p03"}


def test_an_official_test_split_is_never_read_to_choose_the_epoch(recordings, tmp_path, read):
    assert gazetrain.train(recordings, tmp_path, **TINY).result.validation_error_deg
    assert read == {"rec_000", "rec_001", "rec_003"}


def test_a_split_that_leaves_nobody_to_train_on_is_refused(people):
    with pytest.raises(GazekitError, match="fewer than 2 samples are left"):
        Splitter([open_shards(f"{people}/p01*")], "gaze", Lineage()).split(["p01"])


def test_a_shard_cannot_count_twice(people, tmp_path):
    with pytest.raises(GazekitError, match="both hold p01-000000.tar"):
        gazetrain.train([people, f"{people}/p01*"], tmp_path, **TINY)


def test_a_tenth_of_the_subjects_validate_and_no_photo_is_parted(tmp_path):
    shards = open_shards(rendered_shards(tmp_path, "300wlp", subjects=20, frames=4))
    split = Splitter([shards], "head_rotation", Lineage()).split()
    training, validation = (
        {
            sample.source.split("/")[1].rpartition("_")[0]
            for sample, chosen in zip(shards, mask, strict=True)
            if chosen
        }
        for (mask,) in (split.training, split.validation)
    )
    assert (len(training), len(validation)) == (18, 2)
    assert not training & validation


def test_held_out_people_give_a_validation_score_and_strangers_a_test(people, strangers, tmp_path):
    trained = gazetrain.train(people, tmp_path, **TINY)
    scores = gazetrain.evaluate(trained, people).scores
    assert (scores.role, scores.samples) == ("validation", 12)
    assert scores.mean_error_deg == pytest.approx(trained.result.validation_error_deg, abs=1e-3)
    scores = gazetrain.evaluate(trained, strangers).scores
    assert (scores.role, scores.samples) == ("test", 15)


@pytest.mark.parametrize("through", ["head", "init"])
def test_people_seen_upstream_cannot_be_tested(people, strangers, tmp_path, through):
    some = f"{people}/p0[01]-*.tar"
    if through == "head":
        gazetrain.pretrain_head(some, tmp_path / "up", all_subjects=True, **HEAD)
    else:
        gazetrain.train(some, tmp_path / "up", all_subjects=True, **TINY)
    options = TINY | {through: tmp_path / "up"}
    with pytest.raises(GazekitError, match="p01 cannot be a test subject"):
        gazetrain.train(people, tmp_path / "no", test_subject="p01", **options)

    # Two generations on, and trained on other people altogether.
    gazetrain.train(strangers, tmp_path / "child", **options)
    last = gazetrain.train(strangers, tmp_path / "grandchild", init=tmp_path / "child", epochs=1)
    with pytest.raises(GazekitError, match="Nobody is left.*p00, p01"):
        gazetrain.evaluate(last, some)
    assert [s.name for s in gazetrain.evaluate(last, people).scores.subjects] == ["p02", "p03"]


def test_validation_data_may_be_neither_trained_on_nor_a_test_split(people, recordings, tmp_path):
    with pytest.raises(GazekitError, match="p03 are also trained on"):
        gazetrain.train(people, tmp_path, val_shards=f"{people}/p03*", **TINY)
    with pytest.raises(GazekitError, match="only a test split"):
        gazetrain.train(people, tmp_path, val_shards=f"{recordings}/test-*", **TINY)
    trained = gazetrain.train(people, tmp_path, val_shards=recordings, **TINY)
    seen = [(exposure.role, exposure.subjects) for exposure in trained.record.lineage.exposures]
    assert seen == [("trained", ("p00", "p01", "p02", "p03")), ("validated", ("rec_001",))]


def test_an_unnamed_custom_dataset_may_show_the_people_of_a_named_one(people, strangers):
    def as_family(folder, family):
        shards = open_shards(folder)
        dataset = replace(shards.manifest.dataset, family=family, rendering_seed=None)
        shards.manifest = replace(shards.manifest, dataset=dataset)
        return shards

    lab, unnamed = as_family(people, "custom/lab"), as_family(strangers, "custom")
    split = Splitter([lab, unnamed], "gaze", Lineage()).split()
    training, validation = (
        {*lab.subjects(masks[0]), *unnamed.subjects(masks[1])}
        for masks in (split.training, split.validation)
    )
    assert validation
    assert not training & validation
    with pytest.raises(GazekitError, match="also trained on"):
        Splitter([lab], "gaze", Lineage(), [unnamed]).split()
    field = as_family(strangers, "custom/field")
    assert Splitter([lab], "gaze", Lineage(), [field]).split().validation[1].all()


def test_training_on_everyone_still_spares_the_official_test_split(recordings, tmp_path):
    trained = gazetrain.train(recordings, tmp_path, all_subjects=True, **TINY)
    (exposure,) = trained.record.lineage.exposures
    assert exposure.subjects == ("rec_000", "rec_001", "rec_003")


def test_imported_weights_are_unknown_until_their_data_is_named(people, tmp_path, monkeypatch):
    from gazetrain.models import MODELS

    (tmp_path / "theirs.pt").write_bytes(b"read by the stand-in below")
    torch.manual_seed(0)
    config, framing = MODELS["gazetr-conv"], open_shards(people).manifest.settings.framing
    found = Checkpoint("gazetr-conv", config, framing, config.build(32).state_dict(), "their terms")
    monkeypatch.setattr("gazetrain.runs.imported.read_checkpoint", lambda kind, path: found)
    unknown = gazetrain.import_weights("gazetr", tmp_path / "theirs.pt", tmp_path / "unknown")
    child = gazetrain.train(people, tmp_path / "child", init=unknown.folder, epochs=1)
    assert "their terms" in child.record.lineage.licences
    assert any(
        "theirs.pt is unknown" in note for note in gazetrain.evaluate(child, people).scores.notes
    )

    with pytest.raises(GazekitError, match="mpiifacegaze or gaze360"):
        gazetrain.import_weights("gazetr", "theirs.pt", tmp_path / "no", trained_on=["gazehub"])
    named = gazetrain.import_weights(
        "gazetr",
        tmp_path / "theirs.pt",
        tmp_path / "named",
        trained_on=["mpiifacegaze"],
        held_out=["p01"],
    )
    monkeypatch.setattr("gazedata.build.pipeline.rendering_seed", lambda root: None)
    normalize_dataset("mpiifacegaze", people.parent / "raw", tmp_path / "as-if-real", size_px=32)
    assert named.record.lineage.seen(open_shards(tmp_path / "as-if-real")) == {"p00", "p02", "p03"}
    assert not named.record.lineage.seen(open_shards(people))
    assert "CC BY-NC-SA" in open_shards(tmp_path / "as-if-real").manifest.dataset.licence


@pytest.mark.parametrize("subject", ["Anna", ["anna", "BO"]])
def test_every_test_subject_is_left_out_whatever_the_letter_case(people, tmp_path, subject):
    shards = relabelled(people, tmp_path / "shards", ["Anna", "Bo", "Cy", "Di"])
    flags = [f"--test-subject={name}" for name in np.atleast_1d(subject)]
    run("train", "--shards", shards, "--out", tmp_path / "run", *flags, *TINY_FLAGS)
    scored = [score.name for score in gazetrain.evaluate(tmp_path / "run", shards).scores.subjects]
    assert scored == ["anna", "bo"][: len(flags)]


def test_training_images_are_recognized_under_other_names_and_sources(people, tmp_path):
    trained = gazetrain.train(people, tmp_path / "run", test_subject="p01", **TINY)
    renamed = relabelled(people, tmp_path / "renamed", ["w", "x", "y", "z"])
    scores = gazetrain.evaluate(trained, renamed).scores
    assert ([s.name for s in scores.subjects], scores.left_out_subjects) == (["x"], ("w", "y", "z"))
    with pytest.raises(GazekitError, match="y cannot be a test subject"):
        gazetrain.train(renamed, tmp_path / "no", init=trained, test_subject="y")
    with pytest.raises(GazekitError, match="also trained on"):
        gazetrain.train(people, tmp_path / "no", val_shards=renamed, **TINY)
    both = gazetrain.train([people, renamed], tmp_path / "both", test_subject="x", **TINY)
    seen = [exposure.subjects for exposure in both.record.lineage.exposures]
    assert seen == [("p00", "p02", "p03"), ("w", "y", "z")]


def test_raw_files_are_recognized_when_another_source_crops_them_differently(
    people, tmp_path, finder
):
    images = [people.parent / f"raw/p0{n}/day01/0001.jpg" for n in range(3)]
    rows = [
        {"image": path, "subject": n, "pitch_deg": 0, "yaw_deg": n} for n, path in enumerate(images)
    ]
    normalize_dataset("custom", write_table(tmp_path / "t.csv", rows), tmp_path / "s", size_px=64)
    trained = gazetrain.train(people, tmp_path / "run", test_subject="p01", **TINY)
    assert trained.record.lineage.seen(open_shards(tmp_path / "s")) == {"0", "2"}


def test_subjects_who_share_one_image_or_differ_by_zeros_are_one_person(people, tmp_path):
    relabelled(people, tmp_path / "shards", ["007", "7", "c", "d"])
    with (tmp_path / "shards-raw/labels.csv").open("a") as table:
        shutil.copy(tmp_path / "shards-raw/47.jpg", tmp_path / "shards-raw/copy.jpg")
        table.write("copy.jpg,c,0,0,yes\n")
    normalize_dataset("custom", table.name, tmp_path / "shards", size_px=32, workers=1)
    shards = open_shards(tmp_path / "shards")
    splitter = Splitter([shards], "gaze", Lineage())
    for tester, others in (("7", ["c", "d"]), ("c", ["007", "7"])):
        assert shards.subjects(splitter.split([tester], validate=False).training[0]) == others
    split = splitter.split()
    assert shards.subjects(split.validation[0]) in (["c", "d"], ["007", "7"])
