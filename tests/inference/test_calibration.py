"""Calibrating to a person, and the errors on the screen and after calibrating."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import gazetrain
from gazedata import Framing, GazekitError, normalize_dataset, open_shards
from gazedata.geometry import angle_between_deg, angles_deg, angles_to_gaze, mirror_gaze, unit
from gazedata.sources.rig import read_intrinsics
from gazedata.synthetic import plan
from gazetrain.evaluation.screen_metrics import calibrated_score, calibration_trials, screen_score
from gazetrain.inference.calibration import Correction, read_correction
from gazetrain.inference.predictor import Predictor
from support.commands import run
from support.predictors import Stub, labels_of, write_table

SHOTS = plan("mpiifacegaze", subjects=4, frames=12)
TRUST_IN_ONE = 4**2 / (4**2 + 3**2)  # A bias of 4 degrees, seen through a scatter of 3.


def gazes(pairs_deg):
    pitch_rad, yaw_rad = np.radians(pairs_deg).T
    return angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad)


def test_nine_points_remove_a_rendered_persons_bias():
    """A perfect reader of pictures sees the eye's optical axis, which misses the target."""
    shots = plan("mpiifacegaze", subjects=6, frames=60)
    for start in range(0, len(shots), 60):
        scenes = [shot.scene for shot in shots[start : start + 60]]
        kappa = Rotation.from_rotvec([*scenes[0].person.kappa_deg, 0], degrees=True).as_matrix()
        predicted = np.array([s.head_rotation @ kappa @ s.head_rotation.T @ s.gaze for s in scenes])
        trials = calibration_trials(predicted, np.array([s.gaze for s in scenes]), np.arange(60), 9)
        scored, _, _, bias_before_deg, bias_after_deg = np.mean(trials, axis=0)
        assert scored == 51 and bias_before_deg > 0.9
        assert bias_after_deg < 0.2 * bias_before_deg


def test_one_point_gives_part_of_an_offset_and_nine_give_slopes_too():
    grid_deg = np.array([(p, y) for p in (-25, -10, 5) for y in (-25, 0, 25)], float)
    predicted, labels = gazes(0.8 * grid_deg + (3, -2)), gazes(grid_deg)
    one = Correction.fit(predicted[4:5], labels[4:5])
    assert np.degrees(one.offset_rad) == pytest.approx(TRUST_IN_ONE * np.array([-5, 2]))
    assert not np.any(one.slopes)
    assert angle_between_deg(one(predicted), labels).mean() > 4
    assert angle_between_deg(Correction.fit(predicted, labels)(predicted), labels).mean() < 0.6


def test_scatter_is_seldom_taken_for_a_slope():
    """Without a true slope, the fit costs little more than the points' mean miss would."""
    rng, errors_deg = np.random.default_rng(0), []
    for _ in range(200):
        answers_deg = rng.normal(0, (8, 15), (59, 2))
        labels_deg = answers_deg + rng.normal((4, -3), 3, (59, 2))
        fitted = Correction.fit(gazes(answers_deg[:9]), gazes(labels_deg[:9]))(gazes(answers_deg))
        shifted = gazes(answers_deg + (labels_deg - answers_deg)[:9].mean(0))
        errors_deg.append([angle_between_deg(g, gazes(labels_deg))[9:] for g in (fitted, shifted)])
    ours_deg, plain_deg = np.mean(errors_deg, axis=(0, 2))
    assert ours_deg < 1.025 * plain_deg


def test_points_and_their_twins_are_never_scored():
    """With two pictures, a fit to one gets better there and worse at the other."""
    predicted, labels = gazes([(0, 0)] * 4), gazes([(0, 5), (0, -5)] * 2)
    trials = calibration_trials(predicted, labels, np.array(["a", "b", "a", "b"]), 1)
    assert np.array(trials)[:, :3] == pytest.approx(np.array([[2, 5, 5 + 5 * TRUST_IN_ONE]] * 20))
    assert calibration_trials(predicted, labels, np.array(["a", "b", "a", "b"]), 2) == []


@pytest.fixture(scope="module")
def mirrored(people, tmp_path_factory):
    """The benchmark preset, with every frame also as its mirror image."""
    folder = tmp_path_factory.mktemp("mirrored")
    for shot in SHOTS:
        with (folder / f"{shot.subject}.txt").open("a") as file:
            file.write(f"{shot.source[4:]} left\n{shot.source[4:]} right\n")
    options = {"preset": "benchmark", "evaluation_lists": folder, "size_px": 32, "workers": 1}
    normalize_dataset("mpiifacegaze", people.parent / "raw", folder / "out", **options)
    return open_shards(folder / "out")


def aimed_beside_the_target(shards, framing):
    """Answers whose rays meet each screen 300 px right of the target and 400 px below it."""
    predicted, shots = [], {shot.source: shot for shot in SHOTS}
    for sample in shards:
        shot = shots[sample.source]
        center_mm = shot.scene.face_center_mm
        gaze = shot.screen.point_mm(np.add(shot.target_px, (300, 400))) - center_mm
        scale = 600 / np.linalg.norm(center_mm) if framing.gaze_labels == "2014" else 1
        side = -1 if sample.labels.mirrored else 1
        predicted.append(unit(sample.labels.camera_to_normalized @ gaze * [side, 1, scale]))
    return np.array(predicted)


def on_screen(shards, predicted):
    return screen_score(shards.manifest, shards.subject_of, [s.labels for s in shards], predicted)


def test_the_error_on_the_screen_is_in_millimetres(people, mirrored):
    for shards in (open_shards(people), mirrored):
        predicted = aimed_beside_the_target(shards, shards.manifest.settings.framing)
        predicted[0] *= -1
        score = on_screen(shards, predicted)
        assert (score.samples, score.misses) == (len(shards) - 1, 1)
        assert score.mean_error_mm == pytest.approx(500 * 597.7 / 1920, abs=0.01)


def test_a_mirror_image_has_the_mirrored_bias(mirrored):
    labels = np.array([sample.labels.gaze for sample in mirrored])
    predicted = Rotation.from_euler("y", 4, degrees=True).apply(labels)
    predicted[1::2] = mirror_gaze(predicted[::2])
    score = calibrated_score(mirrored, np.arange(len(labels)), predicted, labels, 9)
    assert score.subjects == 4 and score.bias_before_deg == pytest.approx(4, abs=0.01)
    assert score.error_after_deg < 0.1


def test_evaluate_reports_both(gaze_run, people):
    command = ("evaluate", gaze_run.folder, "--shards", people, "--calibration-points")
    scores = json.loads(run(*command, 9, "--json").stdout)
    assert scores["screen"]["samples"] + scores["screen"]["misses"] == scores["samples"] == 48
    assert (scores["calibrated"]["points"], scores["calibrated"]["subjects"]) == (9, 4)
    report = next(gaze_run.folder.rglob("report.html")).read_text(encoding="utf-8")
    assert "On the screen" in report and "never scored" in report
    assert "none would be left" in run(*command, 12, status=1).stderr


def test_a_download_may_lack_its_screens(people, tmp_path):
    shutil.copytree(people.parent / "raw", tmp_path / "raw")
    (tmp_path / "raw/p00/Calibration/monitorPose.mat").unlink()
    (tmp_path / "raw/p01/Calibration/screenSize.mat").write_text("damaged")
    result = run("normalize", "mpiifacegaze", tmp_path / "raw", tmp_path / "out", "--size", 32)
    assert "p01/Calibration/screenSize.mat" in result.stderr and "p00" not in result.stderr
    shards = open_shards(tmp_path / "out")
    predicted = aimed_beside_the_target(shards, Framing())
    assert on_screen(shards, predicted).samples == 24


def test_calibrate_mends_a_biased_network_on_other_pictures(finder, people, tmp_path):
    stored, raw = open_shards(people), people.parent / "raw"
    bias = Rotation.from_rotvec([5, -6, 0], degrees=True)
    predicted = iter([bias.apply(stored[n].labels.gaze)[None] for n in range(12)])

    class Biased(Stub):
        def __call__(self, images, eye_centers_px):
            return {"gaze": next(predicted)}

    rows = [labels_of(shot, raw, "screen_px") for shot in SHOTS[:9]]
    predictor = Predictor(Biased(), finder)
    found = gazetrain.calibrate(predictor, write_table(tmp_path / "t.csv", rows), tmp_path / "c")
    assert found.points == 9 and found.error_after_deg < 1.5 < 6 < found.error_before_deg

    plain = read_intrinsics(rows[0]["camera"])
    correction = read_correction(tmp_path / "c", predictor.backend.metadata)
    for shot in SHOTS[9:12]:
        (face,) = replace(predictor, intrinsics=plain, correction=correction)(raw / shot.source)
        assert angle_between_deg(face.gaze, shot.scene.gaze) < 2


def test_the_command_writes_a_file_for_that_model_alone(finder, gaze_run, people, tmp_path):
    row = labels_of(SHOTS[0], people.parent / "raw", "deg")
    table, out = write_table(tmp_path / "t.csv", [row]), tmp_path / "anna.json"
    run("calibrate", gaze_run.folder, table, "--out", out)
    predict = ("predict", gaze_run.folder, row["image"], "--camera", row["camera"], "--calibration")
    (face,) = json.loads(run(*predict, out).stdout)["faces"]
    (plain,) = json.loads(run(*predict[:-1]).stdout)["faces"]
    after, before = angle_between_deg(np.array([face["gaze"], plain["gaze"]]), SHOTS[0].scene.gaze)
    bias_squared = max(4**2, before**2 / 2 - 3**2)  # A large miss is taken for a large bias.
    assert after / before == pytest.approx(3**2 / (bias_squared + 3**2), abs=0.03)
    with pytest.raises(GazekitError, match="another model"):
        read_correction(out, Stub().metadata)
    assert "damaged" in run(*predict, table, status=1).stderr

    for target in (table, row["image"], gaze_run.folder / "run.json"):
        result = run("calibrate", gaze_run.folder, table, "--out", target, status=2)
        assert "would replace an input" in result.stderr
    write_table(table, [row, row | {"subject": "bo"}])
    assert (
        "several subjects"
        in run("calibrate", gaze_run.folder, table, "--out", out, status=1).stderr
    )


def test_cues_remove_an_error_that_follows_the_head():
    rng = np.random.default_rng(0)
    labels_deg, cues = rng.normal(0, (8, 12), (80, 2)), np.zeros((80, 13))
    cues[:, 8] = rng.normal(0, 0.25, 80)
    predicted = gazes(labels_deg + np.degrees(0.3 * cues[:, 8:9]) * (0, 1))
    cues[:, :4] = np.tile(np.radians(angles_deg(predicted)), 2)
    labels, errors_deg = gazes(labels_deg), []
    for known in (cues, None):
        fitted = Correction.fit(predicted[:16], labels[:16], None if known is None else known[:16])
        errors_deg.append(angle_between_deg(fitted(predicted, known), labels)[16:].mean())
    assert errors_deg[0] < 0.3 * errors_deg[1]


def test_a_misplaced_screen_and_a_glance_elsewhere_do_not_spoil_the_fit():
    rng, points = np.random.default_rng(0), np.arange(9).repeat(4)
    grid_deg = np.array([(p, y) for p in (-25, -10, 5) for y in (-20, 0, 20)], float)
    predicted_deg = grid_deg[points] + (22, 0) + rng.normal(0, 1.5, (36, 2))
    predicted_deg[[0, 17]] += (30, -35)
    fitted = Correction.fit(gazes(predicted_deg), gazes(grid_deg[points]), points=points)
    assert (
        angle_between_deg(fitted(gazes(grid_deg + np.array([22, 0]))), gazes(grid_deg)).mean() < 1
    )


@pytest.mark.parametrize("mistake", ["none", "mirrored", "exchanged"])
def test_builtin_is_calibrated_unless_the_points_contradict_it(mistake, finder, people, tmp_path):
    raw, rows = people.parent / "raw", []
    for shot in SHOTS[:12]:
        row = labels_of(shot, raw, "deg")
        if mistake == "exchanged":
            row |= {"pitch_deg": row["yaw_deg"], "yaw_deg": row["pitch_deg"]}
        elif mistake == "mirrored":
            image, row["image"] = cv2.imread(str(row["image"])), tmp_path / f"{len(rows)}.png"
            cv2.imwrite(str(row["image"]), image[:, ::-1])
        rows.append(row)
    table, out = write_table(tmp_path / "t.csv", rows), tmp_path / "anna.json"
    result = run("calibrate", "builtin", table, "--out", out, status=int(mistake != "none"))
    assert out.exists() if mistake == "none" else mistake in result.stderr
