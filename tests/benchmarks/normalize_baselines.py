"""The field's plain preprocessing: one process, one file at a time. Each yields once a frame."""

from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import simplejpeg
from normalize_inputs import gaze360_image
from scipy.io import loadmat

from gazedata.common.workers import available_cores

VIRTUAL_CAMERA = np.array([[960, 0, 112], [0, 960, 112], [0, 0, 1.0]])
SIZE = (224, 224)


def mpii_rows(raw):
    for folder in sorted(raw.glob("p??")):
        camera = loadmat(folder / "Calibration/Camera.mat")
        for line in (folder / f"{folder.name}.txt").read_text().splitlines():
            name, *numbers, _ = line.split()
            yield str(folder / name), camera, np.array(numbers, float)


def mpii_geometry(camera, numbers):
    head, center_mm = cv2.Rodrigues(numbers[14:17])[0], numbers[20:23]
    distance_mm = np.linalg.norm(center_mm)
    z = center_mm / distance_mm
    y = np.cross(z, head[:, 0])
    y /= np.linalg.norm(y)
    rotation = np.array([np.cross(y, z), y, z])
    scale = np.diag([1, 1, 600 / distance_mm])
    warp = VIRTUAL_CAMERA @ scale @ rotation @ np.linalg.inv(camera["cameraMatrix"])
    gaze = rotation @ (numbers[23:26] - center_mm)
    return warp, [*gaze / np.linalg.norm(gaze), *cv2.Rodrigues(rotation @ head)[0].ravel()]


def undistort_and_warp(raw, out, labels):
    for number, (path, camera, numbers) in enumerate(mpii_rows(raw)):
        image = cv2.undistort(cv2.imread(path), camera["cameraMatrix"], camera["distCoeffs"])
        warp, label = mpii_geometry(camera, numbers)
        cv2.imwrite(f"{out}/{number}.jpg", cv2.warpPerspective(image, warp, SIZE))
        yield print(number, *label, file=labels)


def gazehub_method(raw, out, labels):
    """No lens correction, and two grey, equalized eye crops beside the face."""
    for number, (path, camera, numbers) in enumerate(mpii_rows(raw)):
        warp, label = mpii_geometry(camera, numbers)
        face = cv2.warpPerspective(cv2.imread(path), warp, SIZE)
        cv2.imwrite(f"{out}/{number}.jpg", face)
        corners_px = cv2.perspectiveTransform(numbers[2:10].reshape(1, 4, 2), warp).reshape(2, 2, 2)
        for side, (first, second) in enumerate(corners_px):
            width = max(round(1.7 * abs(second[0] - first[0])), 2)
            eye = cv2.getRectSubPix(face, (width, round(0.6 * width)), (first + second) / 2)
            eye = cv2.equalizeHist(cv2.cvtColor(cv2.resize(eye, (60, 36)), cv2.COLOR_BGR2GRAY))
            cv2.imwrite(f"{out}/{number}-{side}.jpg", eye)
        yield print(number, *label, file=labels)


def turned_square(image, center_px, side_px, roll_deg):
    warp = cv2.getRotationMatrix2D(tuple(map(float, center_px)), roll_deg, SIZE[0] / side_px)
    warp[:, 2] += SIZE[0] / 2 - center_px
    return cv2.warpAffine(image, warp, SIZE)


def gaze360_loop(raw, out, labels):
    metadata = loadmat(raw / "metadata.mat")
    for row, gaze in enumerate(metadata["gaze_dir"]):
        parts = ("head", "face", "eye_left", "eye_right")
        head, face, left, right = (metadata[f"person_{part}_bbox"][row] for part in parts)
        if face[2] > 0 and metadata["split"][0, row] != 3:
            image = cv2.imread(str(raw / gaze360_image(metadata, row)))
            to_px = image.shape[1::-1] / head[2:]
            across_px, down_px = (left - right)[:2] * to_px
            roll_deg = np.degrees(np.arctan2(down_px, across_px)) * (min(left[2], right[2]) > 0)
            center_px = (face[:2] + face[2:] / 2 - head[:2]) * to_px
            crop = turned_square(image, center_px, max(face[2:] * to_px), roll_deg)
            cv2.imwrite(f"{out}/{row}.jpg", crop)
            print(row, *gaze, roll_deg, file=labels)
        yield


def large_pose_loop(raw, out, labels):
    for number, path in enumerate(raw.glob("*/*.mat")):
        pose = loadmat(path)["Pose_Para"][0].astype(float)
        if np.degrees(np.abs(pose[:3]).max()) <= 99:
            image = cv2.imread(str(path.with_suffix(".jpg")))
            center_px = np.array([pose[3], len(image) - pose[4]])
            crop = turned_square(image, center_px, 140_000 * pose[6], np.degrees(pose[2]))
            cv2.imwrite(f"{out}/{number}.jpg", crop)
            print(number, *pose[:3], file=labels)
        yield


def _decode(paths):
    buffer = np.empty(1280 * 720 * 3, np.uint8)
    for path in paths:
        simplejpeg.decode_jpeg(path.read_bytes(), buffer=buffer)


def decode_alone(paths):
    """The floor: every core does nothing but decode."""
    cores = available_cores()
    with ProcessPoolExecutor(cores) as pool:
        list(pool.map(_decode, [paths[core::cores] for core in range(cores)]))


BASELINES = {
    "mpiifacegaze": {
        "imread, undistort, warp, imwrite": undistort_and_warp,
        "GazeHub's method": gazehub_method,
    },
    "gaze360": {"the plain loop": gaze360_loop},
    "300wlp": {"the plain loop": large_pose_loop},
}
