import io
import json
import tarfile

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from gazedata import normalize_dataset
from gazetrain.batch import Faces
from gazetrain.config import Augmentation
from gazetrain.data.augment import augment, draw_changes
from gazetrain.data.dataset import GazeDataset
from gazetrain.data.loader import BatchLoader
from gazetrain.data.shuffle import epoch_batches
from gazetrain.distributed import Ranks
from support.rendered import corpus_of

CPU = torch.device("cpu")


def by_tarfile(folder):
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            contents = [tar.extractfile(member).read() for member in tar]
        for jpeg, fields in zip(contents[::2], contents[1::2], strict=True):
            yield np.array(Image.open(io.BytesIO(jpeg))), json.loads(fields)


@given(st.integers(2, 300), st.integers(2, 70), st.integers(0, 9))
def test_an_epoch_has_each_sample_once_and_no_tiny_batch(count, batch_size, seed):
    positions = 3 * np.arange(count)
    batches = epoch_batches(positions, batch_size, seed, epoch=1)
    assert sorted(np.concatenate(batches)) == list(positions)
    assert min(map(len, batches)) >= max(2, min(count, batch_size // 2))
    assert max(map(len, batches)) <= max(batch_size, 3)


def test_the_shuffle_is_global_and_follows_seed_and_epoch():
    def first_batch(seed, epoch):
        return epoch_batches(np.arange(42_000), 64, seed, epoch)[0].tolist()

    assert first_batch(0, 0) == first_batch(0, 0)
    assert first_batch(0, 1) != first_batch(0, 0) != first_batch(1, 0)
    assert len({position // 3000 for position in first_batch(0, 0)}) >= 12


@given(st.integers(0, 50), st.integers(1, 9))
def test_ranks_share_out_each_item_once(count, size):
    shares = [range(count)[Ranks(rank, size).part(count)] for rank in range(size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(("threads", "memory_bytes"), [(1, 0), (3, 0), (2, 2**30)])
def test_batches_hold_the_rgb_pixels_and_labels_of_the_tars(
    people, strangers, threads, memory_bytes
):
    truth = [*by_tarfile(people), *by_tarfile(strangers)]
    corpus = corpus_of(people, strangers)
    reader = BatchLoader(corpus, CPU, ["gaze"], threads=threads, memory_bytes=memory_bytes)
    for epoch in range(2):
        order = epoch_batches(np.arange(len(truth)), 7, 0, epoch)
        for positions, batch in zip(order, reader.read(order), strict=True):
            images, fields = zip(*(truth[position] for position in positions), strict=True)
            np.testing.assert_allclose(batch.images.numpy(), np.stack(images), atol=1)
            np.testing.assert_allclose(batch.gaze, [f["gaze"] for f in fields], atol=1e-6)


def test_samples_that_fit_in_memory_are_decoded_once(people, monkeypatch):
    corpus = corpus_of(people)
    reader, order = BatchLoader(corpus, CPU, ["gaze"], memory_bytes=2**20), [np.arange(48)]
    (first,) = reader.read(order)
    monkeypatch.delattr(GazeDataset, "example")
    assert torch.equal(next(reader.read(order)).images, first.images)


def test_other_framings_and_conventions_are_converted(people, tmp_path):
    """Against normalizing the same frames that way in the first place."""
    raw = people.parent / "raw"
    normalize_dataset("mpiifacegaze", raw, tmp_path / "large", size_px=96)
    normalize_dataset("mpiifacegaze", raw, tmp_path / "direct", size_px=64, preset="benchmark")
    converted = corpus_of(tmp_path / "large", size_px=64, gaze_labels="2014")
    direct = corpus_of(tmp_path / "direct")
    assert "2018 labels; the model was trained on 64 px, 2014 labels" in converted.mismatches()[0]
    assert not direct.mismatches()
    for position in range(0, 48, 5):
        (image, ours), (expected, theirs) = converted.example(position), direct.example(position)
        np.testing.assert_allclose(ours.gaze, theirs.gaze, atol=1e-9)
        np.testing.assert_allclose(ours.eye_centers_px, theirs.eye_centers_px, atol=0.5)
        assert np.abs(image.astype(int) - expected).mean() < 5


def test_a_lower_wider_framing_moves_the_eyes_up_and_in(people):
    stored = corpus_of(people).example(0)[1].eye_centers_px
    moved = corpus_of(people, width_mm=280.0, below_center_mm=35.0).example(0)[1].eye_centers_px
    np.testing.assert_allclose(moved, (stored - 16) / 2 + [16, 12])


def spot_px(channel):
    moments = cv2.moments(channel.float().numpy())
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def test_augmentation_moves_labels_with_the_pixels():
    """Red and green mark the eyes, and blue the tip of a direction drawn from between them."""
    count, head = 16, Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix()
    eyes_px, direction = np.array([[36, 44], [60, 48]]), -head[:, 2]
    image = np.zeros((96, 96, 3))
    spots_px = [*eyes_px, eyes_px.mean(0) + 30 * direction[:2]]
    for channel, (x, y) in enumerate(spots_px):
        rows, columns = np.mgrid[:96, :96]
        image[..., channel] = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8)

    def many(value, dtype=torch.float32):
        return torch.tensor(np.stack([value] * count), dtype=dtype)

    amounts = Augmentation(mirror=True, shift=0.05, zoom=0.2, roll_deg=30, blur=0.5)
    draws = draw_changes(np.random.default_rng(0), count)
    labels = {"gaze": many(direction), "head_rotation": many(head)}
    batch = Faces(many(image, torch.uint8), many(eyes_px), **labels)
    moved = augment(batch.replace(trunk_features=many([[0.0], [1.0]])), amounts, draws)

    mirrored = moved.trunk_features[:, 0, 0] == 1
    assert 0 < mirrored.sum() < count
    for i in range(count):
        red, green, blue = map(spot_px, moved.images[i].unbind(-1))
        np.testing.assert_allclose(
            moved.eye_centers_px[i], [green, red] if mirrored[i] else [red, green], atol=0.2
        )
        zoom = np.linalg.norm(red - green) / np.linalg.norm(eyes_px[0] - eyes_px[1])
        np.testing.assert_allclose(
            moved.gaze[i, :2], (blue - (red + green) / 2) / 30 / zoom, atol=0.02
        )
    torch.testing.assert_close(-moved.head_rotation[:, :, 2], moved.gaze)
    torch.testing.assert_close(torch.linalg.det(moved.head_rotation), torch.ones(count))
    assert (moved.head_rotation[:, 0, 0] > 0).all()


def test_head_dropout_zeroes_all_the_features_of_some_faces():
    batch = Faces(
        torch.zeros(400, 8, 8, 3, dtype=torch.uint8), trunk_features=torch.ones(400, 1, 5)
    )
    draws = draw_changes(np.random.default_rng(0), len(batch))
    sums = augment(batch, Augmentation(head_dropout=0.8), draws).trunk_features.sum((1, 2))
    assert set(sums.tolist()) == {0, 5}
    assert (sums == 0).float().mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("preloads", [False, True])
def test_as_many_samples_as_fit_are_served_from_memory(people, preloads, monkeypatch):
    truth, everyone, decoded = [image for image, _ in by_tarfile(people)], np.arange(48), []
    reader = BatchLoader(corpus_of(people), CPU, memory_bytes=20 * 32 * 32 * 3)
    reader.preload(everyone) if preloads else list(reader.scan(everyone))
    example = GazeDataset.example
    monkeypatch.setattr(GazeDataset, "example", lambda *a: decoded.append(a[1]) or example(*a))
    order = epoch_batches(everyone, 8, 0, 1)
    for positions, batch in zip(order, reader.read(order), strict=True):
        np.testing.assert_allclose(batch.images.numpy(), np.array(truth)[positions], atol=1)
    assert len(decoded) == 48 - 20
