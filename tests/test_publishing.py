"""What goes into a paper or a release: the matrix, the figures, and a run to share."""

import csv
import json
import shutil
import subprocess

import cv2
import numpy as np
import pytest

import gazetrain
from support.commands import run
from support.rendered import TINY_FLAGS, rendered_shards


def mean_error_deg(evaluation):
    with (evaluation / "predictions.csv").open() as file:
        return np.mean([float(row["error_deg"]) for row in csv.DictReader(file)])


@pytest.fixture(scope="module")
def compared(people, strangers, recordings, finder, tmp_path_factory):
    """Two training sets and two test sets, of which only `large` has crops fit for builtin."""
    folder = tmp_path_factory.mktemp("matrix")
    rendered_shards(folder, subjects=2, frames=4, seed=5, size_px=64).rename(folder / "large")
    shutil.copytree(strangers, folder / "small")
    tests = ("--shards", folder / "small", "--shards", folder / "large")
    for name, shards, seed in (("a0", people, 0), ("a1", people, 1), ("b", recordings, 0)):
        run("train", "--shards", shards, *TINY_FLAGS, "--seed", seed, "--out", folder / name)
        run("evaluate", folder / name, *tests)
    runs = folder / "a0", folder / "a1", f"Ours & co={folder / 'b'}"
    return folder, run("compare", *runs, "--out", folder / "out").stdout


def test_the_matrix_holds_each_runs_error_on_each_test_set(compared):
    folder, printed = compared

    def error_deg(name, test_set):
        (path,) = (
            path
            for path in (folder / name).glob("evaluations/*/scores.json")
            if json.loads(path.read_text())["shards"].endswith(test_set)
        )
        return mean_error_deg(path.parent)

    with (folder / "out/matrix.csv").open() as file:
        cells = {(row["name"], row["test_set"]): row for row in csv.DictReader(file)}
    model = "three-branch-small, no head"
    assert [name for name, _ in cells][::2] == [model, "Ours & co", "builtin", "mean baseline"]
    latex = (folder / "out/matrix.tex").read_text()
    for test_set in ("small", "large"):
        seeds_deg, cell = [error_deg(f"a{n}", test_set) for n in (0, 1)], cells[model, test_set]
        assert float(cell["mean_error_deg"]) == pytest.approx(np.mean(seeds_deg), abs=1e-3)
        assert float(cell["seed_sd_deg"]) == pytest.approx(np.std(seeds_deg, ddof=1), abs=1e-3)
        assert f"{error_deg('b', test_set):.2f}" in printed
    assert "MPIIFaceGaze" in cells[model, "small"]["trained_on"]
    assert "Gaze360" in cells["Ours & co", "small"]["trained_on"]
    assert not cells["builtin", "small"]["mean_error_deg"]
    assert rf"\textbf{{{float(cells['builtin', 'large']['mean_error_deg']):.2f}}}" in latex
    assert (
        latex.count(r"\textbf") == 1 and latex.count("dagger") == 4 + 1
    )  # Untrained, and the caption.
    assert r"Ours \& co" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(compared):
    (compared[0] / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{out/tables}"
        r"\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=compared[0], check=True, input=b"")


def test_figures_fit_a_column_and_leave_with_their_test_set(compared, tmp_path):
    folder = compared[0]
    figures = shutil.copytree(folder / "out", tmp_path / "out") / "figures"
    for name in ("training-curves", "error-by-subject", "cumulative-error", "error-map"):
        assert cv2.imread(str(figures / f"set-2-{name}.png")).shape[1] == 3.3 * 300
        content = (figures / f"set-2-{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content
    (figures / "mine.pdf").write_text("mine")
    single = shutil.copytree(folder / "b", tmp_path / "single")
    shutil.rmtree(next((single / "evaluations").iterdir()))
    gazetrain.compare([single], tmp_path / "out")
    assert not list(figures.glob("set-*")) and (figures / "mine.pdf").exists()


def test_an_ablations_rows_name_the_settings_that_were_set(people, tmp_path):
    settings = {"a": [], "b": ["--set", "model.aft=false"], "c": ["--set", "weight_decay=0.5"]}
    for name, words in settings.items():
        flags = ("--shards", people, "--folds", "p00", "--out", tmp_path / name, *TINY_FLAGS)
        run("crossval", *flags, "--epochs", 1, *words)
    (benchmark,) = gazetrain.compare([tmp_path / n for n in settings], tmp_path / "out").benchmarks
    assert [
        result.name.removeprefix("three-branch-small, no head, ") for result in benchmark.results
    ] == [
        "aft on, weight_decay 0.01",
        "aft off, weight_decay 0.01",
        "aft on, weight_decay 0.5",
    ]


def test_a_shared_run_has_a_card_and_no_face_or_path(compared, people, tmp_path):
    source, shared = compared[0] / "a0", tmp_path / "shared"
    run("export", source, shared)
    for path in shared.rglob("*"):
        content = path.read_bytes()
        assert b"image/jpeg" not in content and str(people.parent.parent).encode() not in content
    card, original = (shared / "README.md").read_text(), gazetrain.open_run(source)
    assert "MPIIFaceGaze" in card and "32 px" in card
    assert all(f"{mean_error_deg(path):.2f}" in card for path in source.glob("evaluations/*"))
    assert gazetrain.open_run(shared).result == original.result
    assert (
        "validation" in run("evaluate", shared, "--shards", people).stdout
    )  # Its lineage is kept.
    assert "another run" in run("export", compared[0] / "b", shared, status=1).stderr
