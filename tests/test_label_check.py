"""Labels against pixels: the diagnosis on numbers, and the commands on rendered faces."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gazetrain
from gazedata import inspect_shards, normalize_dataset
from gazedata.inspection import label_check
from gazedata.mistakes import are_unrelated, diagnose
from support.browser import load_page
from support.commands import run
from support.mislabelled import MISTAKES, READERS, mislabelled, rendered, write_table
from support.rendered import TINY, TINY_FLAGS

seeds = st.integers(0, 2**32)


def person(seed, count, spread_deg=(8, 12), noise_deg=3):
    """True angles, and estimates with a bias and a slope of their own."""
    rng = np.random.default_rng(seed)
    true_deg = rng.uniform(-1.7, 1.7, (count, 2)) * spread_deg + (-10, 0)
    return true_deg, 0.8 * true_deg + rng.normal(0, 6, 2) + rng.normal(0, noise_deg, (count, 2))


@pytest.mark.parametrize("mistake", [name for name in MISTAKES if name != "mirrored"])
@given(seed=seeds)
def test_each_mistake_is_named(mistake, seed):
    (true_deg, estimates_deg), (change, words) = person(seed, 80), MISTAKES[mistake]
    labels_deg = (change(true_deg) + 180) % 360 - 180
    rows = [np.roll(labels_deg, shift, axis=0) for shift in (-2, -1, 1, 2)]
    finding = diagnose(labels_deg, estimates_deg, 3, 4, rows)
    assert words in finding.cause if words else finding.verdict == "consistent"


@given(seeds, st.integers(1, 100), st.sampled_from([(0, 0), (1, 1), (1, 12), (8, 12)]))
def test_a_narrow_range_or_poor_estimates_are_never_a_contradiction(seed, count, spread_deg):
    true_deg, estimates_deg = person(seed, count, spread_deg, noise_deg=10)
    finding = diagnose(true_deg, estimates_deg, 3, 10)
    assert finding.verdict != "inconsistent"
    assert finding.verdict == "unchecked" or (max(spread_deg) > 1 and count >= 5)


def test_labels_of_other_images_are_found():
    finding = diagnose(person(1, 80)[0], person(2, 80)[1], 3, 4)
    assert "other images" in finding.cause


@pytest.fixture(scope="module")
def clean(finder, tmp_path_factory):
    return rendered(tmp_path_factory.mktemp("clean"), "mpiifacegaze", 2, 20)


@pytest.mark.parametrize("reader", [r for r in READERS if r not in ("gaze360", "300wlp")])
def test_a_mistake_is_found_through_the_reader(reader, clean, tmp_path):
    check = inspect_shards(mislabelled(tmp_path, reader, "exchanged", *clean)).label_check
    assert check.verdict == "inconsistent" and "pitch and yaw are exchanged" in check.reason


def test_head_poses_are_checked_too(finder, tmp_path):
    raw, shards = rendered(tmp_path, "300wlp", 12, 6)
    assert inspect_shards(shards.location).label_check.verdict == "consistent"
    check = inspect_shards(
        mislabelled(tmp_path / "wrong", "300wlp", "yaw", raw, shards)
    ).label_check
    assert "head pose" in check.reason and "yaw is reversed" in check.reason


@pytest.fixture(scope="module")
def one_reversed(finder, tmp_path_factory):
    """Three people with 13 images each, of whom the second has left and right reversed."""
    folder, signs = tmp_path_factory.mktemp("reversed"), iter([1, -1, 1])
    raw, shards = rendered(folder, "mpiifacegaze", 3, 13, seed=2)
    table = write_table(folder, raw, shards, lambda a: a * (1, next(signs)), False)
    normalize_dataset("custom", table, folder / "shards", size_px=96, workers=1)
    return folder / "shards"


def test_inspect_names_the_one_wrong_subject(clean, one_reversed, tmp_path):
    assert "The labels are consistent" in run("inspect", clean[1].location).stdout
    result = run("inspect", one_reversed, "--json", "--report", tmp_path / "r.html", status=1)
    check = json.loads(result.stdout)["label_check"]
    assert check["verdict"] == "inconsistent"
    assert check["subjects"] == {"p00": "consistent", "p01": "inconsistent", "p02": "consistent"}
    assert "gaze of p01" in result.stderr and "left and right" in result.stderr
    load_page(tmp_path / "r.html")
    assert "degrees apart" in (tmp_path / "r.html").read_text().replace("° ", " degrees ")


def test_training_refuses_a_contradiction_and_checks_once(one_reversed, tmp_path, monkeypatch):
    flags = ("--shards", one_reversed, *TINY_FLAGS, "--epochs", 1, "--out", tmp_path / "run")
    assert "--trust-labels" in run("train", *flags, status=1).stderr
    monkeypatch.setattr(label_check, "check_labels", None)
    assert "yaw is reversed" in run("crossval", *flags, status=1).stderr
    assert not (tmp_path / "run").exists()
    run("train", *flags, "--trust-labels")


def test_no_finder_and_tiny_crops_are_unchecked(clean, people, tmp_path, monkeypatch):
    assert set(inspect_shards(people).label_check.subjects.values()) == {"unchecked"}
    wrong = mislabelled(tmp_path, "gazehub", "yaw", *clean)
    monkeypatch.setenv("GAZEKIT_FACE_FINDER", str(tmp_path / "nothing"))
    check = inspect_shards(wrong).label_check
    assert check.verdict == "unchecked" and "face finder" in check.reason
    assert gazetrain.train(wrong, tmp_path / "run", **TINY | {"epochs": 1}).result


@pytest.mark.parametrize("change", [(1, 1), (1, -1), (-1, 1), (0.1, 0.1), (1, 5)])
def test_four_calibration_points_are_enough_to_show_a_mistake(change):
    true_deg = np.array([[-3.0, -17], [-3, 17], [-23, -17], [-23, 17]])
    estimates_deg = 0.8 * true_deg + (6, -2) + np.random.default_rng(0).normal(0, 2, (4, 2))
    labels_deg = true_deg * change
    assert are_unrelated(labels_deg, estimates_deg) == (change != (1, 1))
