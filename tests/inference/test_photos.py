"""Faces that are small or turned, and photos that are deep or huge."""

import cv2
import numpy as np
import pytest

from gazedata import GazekitError
from gazedata.faces import find_faces
from gazedata.geometry import euler_to_rotation, rotation_to_euler
from gazedata.images import decode_photo, read_photo
from gazetrain.inference.predictor import Predictor
from support.predictors import Stub


@pytest.mark.parametrize(
    ("shape", "turns"), [((2160, 3840), 0), ((4000, 6000), 0), ((2160, 3840), 2)]
)
def test_a_small_face_in_a_large_image(finder, astronaut, shape, turns):
    image, head = (
        np.full((*shape, 3), 120, np.uint8),
        cv2.resize(astronaut[:240, 110:340], None, fx=0.7, fy=0.7),
    )
    image[1500 : 1500 + head.shape[0], 900 : 900 + head.shape[1]] = np.rot90(head, turns)
    (face,) = find_faces(finder, image)
    assert 60 < face.box_px[3] - face.box_px[1] < 90 and face.covers(np.array([980, 1584]))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_face_has_that_roll(finder, astronaut, turns):
    predictor, upright = Predictor(Stub(), finder), astronaut[:280, 90:370]
    (expected,), (face,) = predictor(upright), predictor(np.rot90(upright, turns))
    rolls_deg = [np.degrees(rotation_to_euler(f.head_rotation).roll_rad) for f in (face, expected)]
    assert (rolls_deg[0] - rolls_deg[1] + 90 * turns + 180) % 360 == pytest.approx(180, abs=5)


def test_upside_down_is_a_roll_and_not_a_pitch_and_a_yaw():
    angles = {"pitch_rad": 0.3, "yaw_rad": -0.4, "roll_rad": 3.1}
    assert rotation_to_euler(euler_to_rotation(**angles))._asdict() == pytest.approx(angles)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_any_depth_in_16_bits_gives_the_same_pixels(astronaut, suffix, bits):
    grey = astronaut[..., 1]
    deep = np.round(grey * ((2**bits - 1) / 255)).astype(np.uint16)
    assert np.array_equal(decode_photo(cv2.imencode(suffix, deep)[1].tobytes())[..., 0], grey)


def test_a_phones_photo_may_have_200_megapixels_and_no_more(finder, astronaut, tmp_path):
    grey = np.zeros((12240, 16320), np.uint8)
    grey[2000:6096, 9000:13096] = cv2.resize(astronaut[..., 1], None, fx=8, fy=8)
    content = cv2.imencode(".jpg", grey)[1].tobytes()
    assert len(find_faces(finder, decode_photo(content))) == 1
    size = content.index(b"\xff\xc0") + 5
    (tmp_path / "a.jpg").write_bytes(content[:size] + (16000).to_bytes(2) + content[size + 2 :])
    with pytest.raises(GazekitError, match="210,000,000 pixels"):
        read_photo(tmp_path / "a.jpg")
