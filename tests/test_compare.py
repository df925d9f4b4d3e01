import csv
import json
import re
import shutil
from collections import defaultdict
from dataclasses import asdict, replace

import numpy as np
import pytest
import scipy.stats
from click.testing import CliRunner

import gazetrain
from gazedata import GazekitError, normalize_dataset
from gazedata.camera import Framing
from gazedata.pages import Page, Section, Table
from gazedata.shards.manifest import Dataset, ShardSettings
from gazedata.synthetic import synthesize
from gazekit_cli.main import gazekit
from gazetrain.config import Recipe
from gazetrain.evaluation import metrics
from gazetrain.evaluation.compare import FILE_NAMES
from gazetrain.models import find_model
from gazetrain.reports.charts import binned
from gazetrain.reports.experiments import read_experiments
from gazetrain.reports.exports import to_latex, to_markdown
from gazetrain.reports.names import distinct_names
from gazetrain.reports.published import published_figures
from gazetrain.reports.results import bootstrap_interval
from gazetrain.runs.folds import CrossValidation, Plan
from gazetrain.runs.lineage import Exposure, Lineage
from gazetrain.runs.run import Settings, new_run
from gazetrain.runs.scores import Evaluation, Scores
from support.browser import load_page, parse_html

MPII = Dataset("mpiifacegaze", "MPIIFaceGaze", "mpiigaze", "CC BY-NC-SA 4.0", None)
GAZE360 = Dataset("gaze360", "Gaze360", "gaze360", "research only", None)
LP300W = Dataset("300wlp", "300W-LP", "300w", "research only", None)
AFLW = Dataset("aflw2000", "AFLW2000", "aflw", "research only", None)
FEW = {"p00": 3, "p01": 12, "p02": 5}
"""Unequal counts, so that the mean of the folds is not the mean of the samples."""
FIFTEEN = {f"p{number:02}": 3000 for number in range(15)}


def settings_of(model="gazetr-conv", options=None, **changes):
    model_options = asdict(find_model(model)) | (options or {})
    settings = Settings(model, model_options, "benchmark", Framing(32), "paper", Recipe(2, 4, 1e-3))
    return replace(settings, **changes)


def scored_run(folder, counts=FEW, settings=None, dataset=MPII, trained_on=None, **changes):
    """An evaluated run whose errors are invented, so that any protocol costs no training."""
    settings, shift_deg = settings or settings_of(), changes.pop("shift_deg", 0)
    folder.mkdir(parents=True)
    lineage = Lineage.of(Exposure(trained_on or dataset, "trained", ("somebody",)))
    run = new_run(folder, settings, {}, lineage).finish({}, 2, None)
    subjects = np.repeat(list(counts), list(counts.values()))
    random = np.random.default_rng(list(str(folder.parts[-3:]).encode()))
    errors_deg = random.uniform(0, 3, len(subjects)) + np.repeat(
        random.uniform(2, 9, len(counts)), list(counts.values())
    )
    keys = np.array([f"{name}_{n}" for name, count in counts.items() for n in range(count)])
    numbers = np.arange(len(keys))
    predictions = {"key": keys, "subject": subjects, "position": numbers, "error_deg": errors_deg}
    for which in ("true", "predicted", "head"):
        predictions |= {f"{which}_{a}_deg": numbers % 9.0 + shift_deg for a in ("pitch", "yaw")}
    if settings.task == "head-pose":
        predictions["true_roll_deg"] = numbers % 9.0
    shard_settings = ShardSettings(
        changes.pop("preset", "benchmark"), Framing(32), changes.pop("evaluation_lists", True)
    )
    scores = Scores(
        samples=len(keys),
        mean_error_deg=errors_deg.mean(),
        constant_error_deg=20.0,
        mae_deg=4.5 if settings.task == "head-pose" else None,
        constant_mae_deg=None,
        role="test",
        split=None,
        subsets=(),
        subjects=metrics.by_subject(subjects, errors_deg, np.full(len(keys), 20.0)),
        left_out_subjects=(),
        notes=(),
        framing_matches=True,
        dataset=dataset,
        shard_settings=shard_settings,
        shards=str(folder / "gone"),
        shards_checksum="shards",
        weights_checksum=run.result.weights_checksum,
    )
    Evaluation(run, folder / "evaluations/only", replace(scores, **changes)).save(predictions)
    return folder


def scored_folds(
    folder, counts=FEW, settings=None, seeds=(0,), missing=(), dataset=MPII, **changes
):
    settings = settings or settings_of()
    study = CrossValidation(folder, Plan(dataset, "shards", tuple(counts), settings))
    folder.mkdir(parents=True)
    study.save()
    for seed in seeds:
        for name in counts:
            if (seed, name) not in missing:
                fold = replace(settings, seed=seed, test_subject=name)
                own = {name: counts[name]}
                scored_run(study.fold_folder(seed, name), own, fold, dataset, **changes)
    return folder


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def errors_by_subject(folder):
    errors = defaultdict(list)
    for path in sorted(folder.rglob("predictions.csv")):
        for row in rows_of(path):
            errors[row["subject"]].append(float(row["error_deg"]))
    return errors


def fold_means(folder):
    return np.array([np.mean(errors) for errors in errors_by_subject(folder).values()])


def run_compare(*runs, out):
    return CliRunner().invoke(gazekit, ["compare", *map(str, runs), "--out", str(out)])


def test_every_format_has_the_numbers_that_the_predictions_give(tmp_path):
    model, out = "three-branch-small", tmp_path / "out"
    headless = scored_folds(tmp_path / "a", settings=settings_of(model, {"head_trunk": "none"}))
    whole = scored_folds(tmp_path / "b", settings=settings_of(model, head="imagenet"), seeds=(0, 1))
    done = run_compare(headless, whole, out=out)
    assert done.exit_code == 0, done.output
    assert all(name in done.stdout and (out / name).exists() for name in FILE_NAMES)

    means = [fold_means(headless).mean(), fold_means(whole).mean()]
    assert abs(means[0] - np.concatenate(list(errors_by_subject(headless).values())).mean()) > 0.02
    first, second = rows_of(out / "results.csv")
    assert [first["name"], second["name"]] == [f"{model}, no head", model]
    assert [float(row["mean_error_deg"]) for row in (first, second)] == pytest.approx(means, 1e-4)
    by_seed = [fold_means(whole / f"seed-{seed}").mean() for seed in (0, 1)]
    assert float(second["seed_sd_deg"]) == pytest.approx(np.std(by_seed, ddof=1), abs=1e-4)
    assert (second["parameters"], second["parameters_without_head_trunk"]) == (
        "27213486",
        "3705454",
    )
    listed = [float(row["mean_error_deg"]) for row in rows_of(out / "subjects.csv")]
    assert listed == pytest.approx([*fold_means(headless), *fold_means(whole)], abs=1e-4)

    gaps = fold_means(whole) - fold_means(headless)
    (benchmark,) = json.loads((out / "comparison.json").read_text())["benchmarks"]
    (difference,) = benchmark["differences"]
    assert (difference["first"], difference["is_head_ablation"]) == (model, True)
    assert difference["difference_deg"] == pytest.approx(gaps.mean(), abs=1e-4)
    assert difference["subjects_where_first_is_lower"] == (gaps < 0).sum()
    # Of three subjects, one is drawn three times in 1 of 27 cases: more than 2.5%.
    assert difference["interval_deg"] == pytest.approx([gaps.min(), gaps.max()], abs=1e-4)

    ablation = [model, f"{means[1]:.2f}", f"{means[0]:.2f}"]
    assert " | ".join(ablation) in " ".join((out / "report.md").read_text().split())
    assert " & ".join(ablation) in " ".join((out / "tables.tex").read_text().split())
    page = parse_html((out / "report.html").read_text())
    assert ablation in [row.texts("td")[:3] for row in page.find("tr")]
    assert all(f"{mean:.2f}" in done.stdout for mean in means)


def test_single_runs_weigh_samples_equally_and_their_seeds_become_one_row(tmp_path):
    runs = [scored_run(tmp_path / f"s{seed}", settings=settings_of(seed=seed)) for seed in (3, 4)]
    (benchmark,) = gazetrain.compare([*runs, runs[0]], tmp_path / "out").benchmarks
    (result,) = benchmark.results
    means = [np.concatenate(list(errors_by_subject(run).values())).mean() for run in runs]
    assert result.seed_errors_deg == pytest.approx({3: means[0], 4: means[1]}, abs=1e-4)
    assert result.mean_error_deg == pytest.approx(np.mean(means), abs=1e-4)


def test_intervals_agree_with_scipy_and_are_seeded():
    random = np.random.default_rng(5)
    values, weights = random.gamma(4, 1, 40), random.integers(1, 50, 40) ** 2.0

    def mean(values, weights, axis):
        return (values * weights).sum(axis) / weights.sum(axis)

    expected = scipy.stats.bootstrap(
        (values, weights), mean, paired=True, method="percentile", random_state=random
    ).confidence_interval
    assert bootstrap_interval(values, weights) == pytest.approx(tuple(expected), abs=0.04)
    assert bootstrap_interval(values, weights) == bootstrap_interval(values, weights)
    assert bootstrap_interval(values[:1], weights[:1]) is None


def test_angles_are_binned_in_order_without_the_unknown():
    points = binned(np.array([30, np.nan, -10, 20, 0]), np.array([7, 99, 1, 5, 3]), bins=2)
    assert points.tolist() == [[-5, 2], [25, 6]]


@pytest.mark.parametrize(
    "other",
    [
        {"counts": FEW | {"p02": 4}},
        {"dataset": GAZE360},
        {"dataset": replace(MPII, rendering_seed=0)},
        {"preset": "normalized"},
        {"role": "validation"},
        {"shift_deg": 0.5},
        {"settings": settings_of(seed=1, framing=Framing(32, gaze_labels="2014"))},
    ],
    ids=["samples", "dataset", "rendered", "preset", "role", "labels", "convention"],
)
def test_results_on_other_terms_are_kept_apart(tmp_path, other):
    runs = [
        scored_run(tmp_path / "a"),
        scored_run(tmp_path / "b", **{"settings": settings_of(seed=1)} | other),
        scored_run(tmp_path / "c", settings=settings_of(framing=Framing(64))),
    ]
    groups = [[experiment.folders for experiment in group] for group in read_experiments(runs)]
    assert groups == [[(runs[0],), (runs[2],)], [(runs[1],)]]


def test_an_incomplete_cross_validation_is_marked_and_not_paired(tmp_path):
    partial = scored_folds(tmp_path / "partial", missing=[(0, "p01")])
    done = run_compare(scored_folds(tmp_path / "whole"), partial, out=tmp_path / "out")
    texts = [(tmp_path / "out" / name).read_text() for name in FILE_NAMES if "differ" not in name]
    assert all(re.search("incomplete: 2 of 3 folds", text) for text in [done.stdout, *texts])
    assert all("must not be compared" in text for text in (done.stdout, texts[0]))
    assert rows_of(tmp_path / "out/differences.csv") == []


def test_names_say_only_what_tells_entries_apart(tmp_path):
    variants = {
        "a": settings_of("dilated-net"),
        "b": settings_of(options={"width": 16}),
        "c": settings_of(recipe_name="strong"),
        "d": settings_of(),
        "e": settings_of(),
    }
    (group,) = read_experiments(scored_run(tmp_path / k, settings=v) for k, v in variants.items())
    assert distinct_names(group) == [
        "dilated-net",
        "gazetr-conv, width 16, paper recipe",
        "gazetr-conv, strong recipe",
        "gazetr-conv, paper recipe, d",
        "gazetr-conv, paper recipe, e",
    ]


def test_published_figures_stand_beside_the_full_mpiifacegaze_protocol_alone(tmp_path):
    folder = scored_folds(tmp_path / "folds", FIFTEEN)
    gazetrain.compare([folder], tmp_path / "out")
    for name in ("report.html", "report.md", "tables.tex"):
        text = (tmp_path / "out" / name).read_text()
        assert "none measured with gazekit" in text
        assert re.search(r"Three-branch\W.*3\.70.*Lyu and Wang 2024", text)

    ((experiment,),) = read_experiments([folder])
    for change in (
        {"dataset": replace(MPII, rendering_seed=0)},
        {"preset": "normalized"},
        {"evaluation_lists": False},
        {"samples": 44_999},
        {"folds": None},
        {"role": "validation"},
    ):
        assert not published_figures(
            [replace(experiment, protocol=replace(experiment.protocol, **change))]
        )
    assert not published_figures(
        [experiment, replace(experiment, evaluations=experiment.evaluations[1:])]
    )


ON_GAZE360 = {"dataset": GAZE360, "counts": {"rec_000": 16_031}, "split": "test"}
ON_AFLW = {
    "dataset": AFLW,
    "counts": {"image": 1_969},
    "trained_on": LP300W,
    "settings": settings_of("head-pose"),
}


@pytest.mark.parametrize(
    ("run", "figure"),
    [
        (ON_GAZE360, 10.82),
        (ON_GAZE360 | {"split": "val"}, None),
        (ON_GAZE360 | {"trained_on": MPII}, None),
        (ON_GAZE360 | {"framing_matches": False}, None),
        (ON_AFLW, 6.16),
        (ON_AFLW | {"counts": {"image": 1_968}}, None),
        (ON_AFLW | {"trained_on": replace(LP300W, rendering_seed=0)}, None),
    ],
)
def test_published_figures_for_fixed_splits(tmp_path, run, figure):
    (group,) = read_experiments([scored_run(tmp_path / "run", **run)])
    shown = [published.error_deg for published in published_figures(group)]
    assert figure in shown if figure else not shown


def test_the_page_of_a_real_run_loads_and_shows_faces_only_from_unchanged_shards(tmp_path):
    raw = synthesize("gaze360", tmp_path / "raw", subjects=4, frames=8, workers=1)
    shards, run, out = tmp_path / "shards", tmp_path / "my run", tmp_path / "out"
    normalize_dataset("gaze360", raw, shards, size_px=32, workers=1)
    gazetrain.train(shards, run, model="three-branch-small", head="none", epochs=1, batch_size=4)
    with pytest.raises(GazekitError, match=re.escape(f"gazekit evaluate '{run}' --shards")):
        gazetrain.compare([run], out)
    assert not out.exists()

    evaluation = gazetrain.evaluate(run, shards)
    gazetrain.compare([run], out)
    page, rows = load_page(out / "report.html"), rows_of(evaluation.folder / "predictions.csv")
    assert "rendered" in page.text and "ublished" not in page.text
    assert f"all ({len(rows)})" in page.texts("th")
    worst = [row["key"] for row in sorted(rows, key=lambda row: -float(row["error_deg"]))]
    assert [text for text in page.texts("div") if text in worst] == worst[:6]

    shutil.rmtree(shards)
    normalize_dataset("gaze360", raw, shards, size_px=64, workers=1)
    gazetrain.compare([run], out)
    html = (out / "report.html").read_text()
    assert "image/jpeg" not in html and "has moved or changed" in html


def test_a_users_text_stays_text(tmp_path):
    name = r"=<script>$x_1$|*a*&\input{b}%"
    gazetrain.compare([scored_folds(tmp_path / "<b>", {name: 4, "p01": 4})], tmp_path / "out")
    page = load_page(tmp_path / "out/report.html")
    assert name in page.texts("td") and not page.find("b")
    assert rows_of(tmp_path / "out/subjects.csv")[0]["subject"] == f"'{name}"
    markdown, latex = (
        " ".join((tmp_path / "out" / n).read_text().split()) for n in ("report.md", "tables.tex")
    )
    assert r"| =&lt;script&gt;\$x\_1\$\|\*a\*&amp;\\input{b}% | 4 |" in markdown
    assert "<b>" not in markdown
    assert (
        r"=\textless{}script\textgreater{}\$x\_1\$\textbar{}"
        r"{*}a{*}\&\textbackslash{}input\{b\}\% & 4"
    ) in latex


def test_a_cell_cannot_break_its_row():
    table = Table(["Name", "Error"], [["[a]\nb", -1.5]])
    markdown, latex = to_markdown(Page("", "", [Section("", [table])])), to_latex(table, "")
    assert r"| \[a\] b | -1.50 |" in re.sub(" +", " ", markdown)
    assert r"\midrule {[}a{]} b & $-$1.50 \\ \bottomrule" in " ".join(latex.split())


def test_wrong_folders_get_one_message(tmp_path):
    folds = scored_folds(tmp_path / "folds")
    begun = scored_folds(tmp_path / "begun", seeds=())
    damaged = scored_run(tmp_path / "damaged")
    (damaged / "evaluations/only/predictions.csv").write_text("key\n")
    for run, out, message in (
        (tmp_path / "absent", tmp_path / "out", "neither a run nor a cross-validation"),
        (begun, tmp_path / "out", "no finished fold"),
        (damaged, tmp_path / "out", "predictions.csv is missing or damaged"),
        (folds, folds, "Name another --out"),
        (folds, damaged, "files that this command did not write"),
    ):
        done = run_compare(run, out=out)
        assert (done.exit_code, done.stderr.count("\n")) == (1, 1)
        assert message in done.stderr


def test_predictions_come_back_with_their_names_as_they_were(tmp_path):
    names = ["'quoted", "-1", "=sum"]
    folder = scored_folds(tmp_path / "folds", dict.fromkeys(names, 4))
    ((experiment,),) = read_experiments([folder])
    assert sorted(set(experiment.predictions["subject"])) == names
