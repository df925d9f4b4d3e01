import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

import gazetrain
from gazedata import GazekitError, normalize_dataset, open_shards
from gazedata.synthetic import synthesize
from gazekit_cli.main import gazekit
from gazetrain.data.loader import BatchLoader
from gazetrain.training.job import TrainingJob

SUBJECTS, FRAMES = ["p00", "p01", "p02"], 3
TINY = {"model": "three-branch-small", "head": "none", "epochs": 1, "batch_size": 6}


def normalized(raw, out):
    """Each frame twice, as the evaluation lists have it: once as it is, and once mirrored."""
    lists = out.with_name(f"{out.name}-lists")
    lists.mkdir()
    for subject in SUBJECTS:
        rows = (raw / subject / f"{subject}.txt").read_text().splitlines()
        lines = [f"{row.split()[0]} {side}\n" for row in rows for side in ("left", "right")]
        (lists / f"{subject}.txt").write_text("".join(lines))
    options = {"preset": "benchmark", "size_px": 32, "evaluation_lists": lists, "workers": 1}
    normalize_dataset("mpiifacegaze", raw, out, **options)
    return out


def arguments(shards, out, *more):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    return ["crossval", f"--shards={shards}", f"--out={out}", "--device=cpu", *options, *more]


def start_until(subject, shards, out, *more):
    """Another process, once it has begun that subject's fold."""
    command = [sys.executable, "-m", "gazekit_cli", *arguments(shards, out, *more)]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    while not (out / "seed-0" / subject / "run.json").exists():
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.002)
    return job


def fold_files(folder, name):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.glob(f"seed-*/**/{name}")
    }


def errors(folder):
    (benchmark,) = json.loads((folder / "comparison.json").read_text())["benchmarks"]
    return {s["name"]: s["mean_error_deg"] for s in benchmark["results"][0]["subjects"]}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossval") / "raw"
    return synthesize("mpiifacegaze", folder, subjects=len(SUBJECTS), frames=FRAMES, workers=1)


@pytest.fixture(scope="module")
def shards(raw):
    return normalized(raw, raw.with_name("shards"))


@pytest.fixture(scope="module")
def whole(shards):
    """An undisturbed cross-validation, and the positions that each fold read while it trained."""
    read, training, fit, read_batches = {}, [], TrainingJob.fit, BatchLoader.read

    def watched_fit(self, folder, *args):
        training.append(read.setdefault(folder.name, []))
        run = fit(self, folder, *args)
        training.clear()
        return run

    def watched_read(self, batches):
        batches = list(batches)
        for log in training:
            log += [position for batch in batches for position in batch.tolist()]
        return read_batches(self, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingJob, "fit", watched_fit)
        patch.setattr(BatchLoader, "read", watched_read)
        return gazetrain.crossval(shards, shards.with_name("whole"), device="cpu", **TINY), read


def test_a_fold_trains_on_everyone_but_its_test_person_and_their_mirrors(shards, whole):
    comparison, read = whole
    samples = list(open_shards(shards))
    assert sum(sample.labels.mirrored for sample in samples) == len(SUBJECTS) * FRAMES
    for subject in SUBJECTS:
        own = {n for n, sample in enumerate(samples) if sample.source.startswith(f"{subject}/")}
        assert set(read[subject]) == set(range(len(samples))) - own
        (path,) = (comparison.folder / "seed-0" / subject).glob("evaluations/*/predictions.csv")
        assert {int(line.split(",")[3]) for line in path.read_text().splitlines()[1:]} == own


def test_the_test_persons_labels_do_not_reach_the_weights(raw, shards, tmp_path):
    altered = shutil.copytree(raw, tmp_path / "raw")
    rows = [line.split() for line in (altered / "p01/p01.txt").read_text().splitlines()]
    for row in rows:
        row[24] = str(float(row[24]) + 300)  # The target's x, in millimetres.
    (altered / "p01/p01.txt").write_text("".join(" ".join(row) + "\n" for row in rows))

    first, second = tmp_path / "first", tmp_path / "second"
    for data, out in ((shards, first), (normalized(altered, tmp_path / "shards"), second)):
        # Several epochs, so that there would be one to choose.
        gazetrain.crossval(data, out, folds=["p01"], device="cpu", **TINY | {"epochs": 3})
        assert gazetrain.open_run(out / "seed-0/p01").result.epoch == 3
    assert errors(first)["p01"] != pytest.approx(errors(second)["p01"], abs=0.01)
    assert fold_files(first, "model.safetensors") == fold_files(second, "model.safetensors") != {}


def test_killed_and_run_again_it_repeats_no_fold_and_gives_the_same_numbers(
    shards, whole, tmp_path
):
    job = start_until("p01", shards, tmp_path)
    job.kill()
    job.communicate()
    assert job.returncode == (-signal.SIGKILL if os.name == "posix" else 1)
    assert not (tmp_path / "report.html").exists()
    finished = [p for p in (tmp_path / "seed-0/p00").rglob("[a-z]*.*") if p.is_file()]
    stamps = [path.stat().st_mtime_ns for path in finished]
    assert {"model.safetensors", "scores.json"} <= {path.name for path in finished}

    done = CliRunner().invoke(gazekit, arguments(shards, tmp_path))
    assert done.exit_code == 0, done.output
    assert [path.stat().st_mtime_ns for path in finished] == stamps
    for name in ("model.safetensors", "predictions.csv"):
        assert fold_files(tmp_path, name) == fold_files(whole[0].folder, name) != {}
    assert errors(tmp_path) == errors(whole[0].folder)
    assert f"{sum(errors(tmp_path).values()) / 3:.2f}" in done.stdout
    assert f"Wrote {tmp_path / 'report.html'}" in done.stdout


def test_two_jobs_share_one_folder(shards, whole, tmp_path):
    job = start_until("p00", shards, tmp_path, "--folds=p00,p02")
    done = CliRunner().invoke(gazekit, arguments(shards, tmp_path, "--folds=1"))
    outputs = [job.communicate()[0], done.output]
    assert [job.returncode, done.exit_code] == [0, 0], outputs
    assert [output.count("Training three-branch-small") for output in outputs] == [2, 1]
    assert errors(tmp_path) == errors(whole[0].folder)
    assert "incomplete" not in (tmp_path / "report.md").read_text()


def test_a_seed_is_added_later_and_marked_until_all_its_folds_are_done(shards, whole, tmp_path):
    out = shutil.copytree(whole[0].folder, tmp_path / "out")
    done = CliRunner().invoke(gazekit, arguments(shards, out, "--seeds=0,7", "--folds=2"))
    assert done.exit_code == 0, done.output
    assert "incomplete: 4 of 6 folds" in done.stdout
    weights = [(out / f"seed-{seed}/p02/model.safetensors").read_bytes() for seed in (0, 7)]
    assert weights[0] != weights[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "lr was 0.0002, and is now 0.5"),
        ({"model": "gazetr-conv"}, 'model was "three-branch-small", and is now "gazetr-conv"'),
    ],
)
def test_other_settings_are_refused(shards, whole, change, message):
    folder = whole[0].folder
    plan = (folder / "crossval.json").read_bytes()
    with pytest.raises(GazekitError, match=message):
        gazetrain.crossval(shards, folder, seeds=[5], **TINY | change)
    assert (folder / "crossval.json").read_bytes() == plan
    assert not (folder / "seed-5").exists()


def test_other_shards_are_refused(shards, whole):
    with pytest.raises(GazekitError, match="other settings: shards_checksum"):
        gazetrain.crossval(shards / "p0[01]*.tar", whole[0].folder, **TINY)


def test_a_fold_with_other_settings_is_never_pooled(shards, whole, tmp_path):
    out = shutil.copytree(whole[0].folder, tmp_path / "out")
    gazetrain.train(shards, out / "seed-1/p00", test_subject="p00", seed=1, lr=0.01, **TINY)
    with pytest.raises(GazekitError, match=r"p00 was made with other settings: lr was 0\.01"):
        gazetrain.compare([out], tmp_path / "report")


def test_starting_weights_that_saw_a_test_person_are_refused_before_any_work(
    shards, whole, tmp_path
):
    with pytest.raises(GazekitError, match="p01 cannot be a test subject"):
        gazetrain.crossval(shards, tmp_path / "out", init=whole[0].folder / "seed-0/p00")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--folds=3"], "Unknown fold '3'"),
        (["--folds=p0"], "Did you mean"),
        (["--folds="], "empty item"),
        (["--seeds=0,x"], "'x' is not a valid integer"),
        (["--seeds=-1"], "A seed is a whole number"),
        (["--seeds=0,1", "--seed=2"], "either --seed or --seeds"),
    ],
)
def test_a_wrong_call_gets_one_message(shards, tmp_path, options, message):
    done = CliRunner().invoke(gazekit, arguments(shards, tmp_path / "out", *options))
    assert done.exit_code == 2
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_one_subject_is_too_few(shards, tmp_path):
    with pytest.raises(GazekitError, match="at least two"):
        gazetrain.crossval(shards / "p00*.tar", tmp_path, **TINY)
