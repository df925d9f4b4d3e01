"""The mistakes that people make in labels, planted in the files of every reader."""

import shutil

import cv2
import h5py
import numpy as np
from scipy.io import loadmat, savemat

from gazedata import normalize_dataset, open_shards
from gazedata.common.ownership import SYNTH_MARKER_NAME
from gazedata.geometry import angles_deg, angles_to_gaze
from gazedata.normalize import gaze_in_camera
from gazedata.synthetic import synthesize

# Each changes one person's pitches and yaws (N, 2), and has words that its verdict must hold.
MISTAKES = {
    "none": (lambda a: a, None),
    "yaw": (lambda a: a * (1, -1), "yaw is reversed"),
    "pitch": (lambda a: a * (-1, 1), "pitch is reversed"),
    "exchanged": (lambda a: a[:, ::-1], "exchanged"),
    "radians": (np.radians, "radians, and were read as degrees"),
    "degrees": (np.degrees, "degrees, and were read as radians"),
    "shifted": (lambda a: np.roll(a, 1, axis=0), "shifted against the rows"),
    "mirrored": (lambda a: a, "images are mirrored"),
}
SIZE_PX = 128


def changed_gazes(gazes, change):
    pitch_rad, yaw_rad = np.radians(change(angles_deg(gazes))).T
    return angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad)


def _mpiifacegaze(raw, change):
    for path in raw.glob("p*/p*.txt"):
        rows = [line.split() for line in path.read_text().splitlines()]
        centers_mm, targets_mm = (
            np.array([row[21:27] for row in rows], float).reshape(-1, 2, 3).swapaxes(0, 1)
        )
        targets_mm = centers_mm + 500 * changed_gazes(targets_mm - centers_mm, change)
        lines = ([*r[:24], *map(str, t), *r[27:]] for r, t in zip(rows, targets_mm, strict=True))
        path.write_text("".join(" ".join(line) + "\n" for line in lines))


def _gaze360(raw, change):
    fields = {k: v for k, v in loadmat(raw / "metadata.mat").items() if k[0] != "_"}
    fields["gaze_dir"] = changed_gazes(fields["gaze_dir"] * (-1, -1, 1), change) * (-1, -1, 1)
    savemat(raw / "metadata.mat", fields)


def _300wlp(raw, change):
    for folder in {path.parent for path in raw.glob("*/*.mat")}:
        files = {path: loadmat(path) for path in sorted(folder.glob("*.mat"))}
        poses_rad = np.array([fields["Pose_Para"][0, :2] for fields in files.values()])
        pairs = zip(files.items(), np.radians(change(np.degrees(poses_rad))), strict=True)
        for (path, fields), pose_rad in pairs:
            fields["Pose_Para"][0, :2] = pose_rad
            savemat(path, {k: v for k, v in fields.items() if k[0] != "_"})


def _by_subject(shards, change, is_mirrored):
    for subject in shards.subjects():
        own = [sample for sample in shards if sample.subject == subject]
        images = np.array([sample.image[:, :: -1 if is_mirrored else 1, ::-1] for sample in own])
        gazes = np.array([sample.labels.gaze for sample in own])
        yield subject, images, np.radians(change(angles_deg(gazes)))


def _eth_xgaze(raw, people):
    (raw / "train").mkdir()
    for number, (_, images, angles_rad) in enumerate(people):
        with h5py.File(raw / f"train/subject{number:04}.h5", "w") as file:
            file["face_patch"], file["face_gaze"] = images, angles_rad
            file["face_head_pose"] = np.zeros_like(angles_rad)
            file["face_mat_norm"] = np.tile(np.eye(3), (len(images), 1, 1))


def _mpii_normalized(raw, people):
    for subject, images, angles_rad in people:
        with h5py.File(raw / f"{subject}.mat", "w", userblock_size=512) as file:
            file["Data/data"] = np.float32(images.transpose(0, 3, 1, 2))
            file["Data/label"] = np.float32(np.pad(angles_rad, ((0, 0), (0, 14))))


def _gazehub(raw, people):
    (raw / "Label").mkdir()
    (raw / "Image/train").mkdir(parents=True)
    lines = ["Face Left Right Origin 3DGaze 2DGaze"]
    for number, (_, images, angles_rad) in enumerate(people):
        for image, (pitch, yaw) in zip(images, angles_rad, strict=True):
            face, origin = (
                f"train/{len(lines)}.jpg",
                f"rec_{number:03}/head/000000/{len(lines):06}.jpg",
            )
            cv2.imwrite(str(raw / "Image" / face), image)
            x, y, z = angles_to_gaze(pitch_rad=pitch, yaw_rad=yaw)
            lines.append(f"{face} l.jpg r.jpg {origin} {-x},{-y},{z} {yaw},{pitch}")
    (raw / "Label/train.label").write_text("\n".join(lines) + "\n")


def _label_files(raw, people, label_name, folder_name):
    for number, (_, images, angles_rad) in enumerate(people, start=1):
        lines, folder = ["Face Origin 2DGaze"], folder_name.format(number)
        (raw / "Image" / folder).mkdir(parents=True)
        for image, (pitch, yaw) in zip(images, angles_rad, strict=True):
            face = f"{folder}/{len(lines)}.jpg"
            cv2.imwrite(str(raw / "Image" / face), image)
            lines.append(f"{face} s{number:03} {yaw},{pitch}")
        (path := raw / label_name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n")


NORMALIZED = {
    "eth-xgaze": _eth_xgaze,
    "mpiifacegaze-normalized": _mpii_normalized,
    "gazehub": _gazehub,
    "eyediap": lambda raw, people: _label_files(raw, people, "Label/p{}.label", "p{}/face"),
    "rt-gene": lambda raw, people: _label_files(
        raw, people, "Label/test/train{}.label", "s{:03}_glasses/original/face"
    ),
}
RAW = {"mpiifacegaze": _mpiifacegaze, "gaze360": _gaze360, "300wlp": _300wlp}
READERS = [*RAW, *NORMALIZED, "custom"]


def rendered(folder, dataset, subjects, frames, seed=0):
    """The raw folder and its shards."""
    raw = synthesize(
        dataset, folder / dataset, subjects=subjects, frames=frames, seed=seed, workers=1
    )
    normalize_dataset(dataset, raw, folder / f"{dataset}-shards", size_px=SIZE_PX, workers=1)
    return raw, open_shards(folder / f"{dataset}-shards")


def write_table(folder, raw, shards, change, is_mirrored):
    """The frames of `raw` with the gazes that `shards` hold, as angles in the camera's frame."""
    lines, framing = ["image,subject,pitch_rad,yaw_rad"], shards.manifest.settings.framing
    for subject in shards.subjects():
        own = [sample for sample in shards if sample.subject == subject]
        gazes = np.array([gaze_in_camera(sample.labels, framing) for sample in own])
        angles_rad = np.radians(angles_deg(changed_gazes(gazes, change)))
        for sample, (pitch, yaw) in zip(own, angles_rad, strict=True):
            path = raw / sample.source
            if is_mirrored:
                image, path = cv2.imread(str(path)), folder / f"{sample.key}.jpg"
                cv2.imwrite(str(path), image[:, ::-1])
            lines.append(f"{path},{subject},{pitch:.6f},{yaw:.6f}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder / "labels.csv"


def mislabelled(folder, reader, mistake, raw, shards):
    """Shards from `reader`. `raw` and `shards` are its own, or else MPIIFaceGaze's."""
    change, is_mirrored, planted = MISTAKES[mistake][0], mistake == "mirrored", folder / "raw"
    if reader in RAW:
        shutil.copytree(raw, planted)
        # Mirrored frames would not fit their landmarks, so the labels are mirrored instead.
        RAW[reader](planted, MISTAKES["yaw"][0] if is_mirrored else change)
    elif reader in NORMALIZED:
        planted.mkdir(parents=True)
        shutil.copy(raw / SYNTH_MARKER_NAME, planted)
        NORMALIZED[reader](planted, _by_subject(shards, change, is_mirrored))
    else:
        planted.mkdir(parents=True)
        planted = write_table(planted, raw, shards, change, is_mirrored)
    # A wrong pose can put 300W-LP's face centre outside the image.
    normalize_dataset(reader, planted, folder / "shards", size_px=SIZE_PX, workers=1, max_damaged=1)
    return folder / "shards"
