"""Makes the builtin model's two files again: `python -m gazetrain.training.builtin`.

No real face and no other model goes into them.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from gazedata.common.workers import worker_pool
from gazedata.faces import builtin
from gazedata.geometry import axis_rotation
from gazedata.progress import progress
from gazedata.synthetic import eye_bands
from gazedata.synthetic.eye_bands import HIDDEN, OPEN, EyeBand

from ..config import Recipe
from ..distributed import Ranks
from ..hardware import choose_hardware
from ..inference.export import to_onnx
from ..models.base import GazeEstimate
from ..models.eye_net import WEIGHTS_FILE, EyeNet, EyeNetConfig, EyeNetwork

HEADS, BANDS_PER_HEAD, SEED = 2000, 35, 2027
RECIPE = Recipe(12, 32, 3e-3, weight_decay=0.05, warmup=0.1, decay="cosine")
COVERED_FRACTION = 0.05
EACH_EYE_WEIGHT, ERROR_WEIGHT, STATE_WEIGHT = 0.3, 0.03, 0.15
_BAND_CORNER_PX = (builtin.FRAMING.size_px - eye_bands.BAND_PX[0]) / 2, eye_bands.BAND_TOP_PX


def render_bands(heads: int, workers: int | None = None) -> list[EyeBand]:
    bands, render = [], partial(eye_bands.render_eye_bands, count=BANDS_PER_HEAD)
    with worker_pool(workers, heads) as pool, progress("Rendering", heads, "heads") as meter:
        for own in pool.map(render, ([SEED, number] for number in range(heads))):
            bands += own
            meter.advance(1)
    return bands


def train_network(bands: Sequence[EyeBand], recipe: Recipe = RECIPE) -> EyeNetwork:
    torch.manual_seed(SEED)
    rng, hardware = np.random.default_rng(SEED), choose_hardware("cpu", "auto", Ranks())
    network = hardware.place(EyeNetwork())
    optimizer = torch.optim.AdamW(
        network.parameters(), weight_decay=recipe.weight_decay, fused=True
    )
    steps = recipe.epochs * len(bands) // recipe.batch_size
    with progress("Training", steps, "steps") as meter:
        for step in range(steps):
            chosen = rng.integers(len(bands), size=recipe.batch_size)
            examples = zip(*(_example(bands[index], rng) for index in chosen), strict=True)
            patches, gazes, states = (torch.from_numpy(np.array(each)) for each in examples)
            with hardware.autocast():
                loss = _loss(network, patches.flatten(0, 1).float(), gazes.float(), states)
            optimizer.zero_grad()
            loss.backward()
            optimizer.param_groups[0]["lr"] = recipe.lr_at(step, steps)
            optimizer.step()
            meter.advance(1, f"loss {loss.item():.3f}")
    return network.eval()


def _example(band: EyeBand, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Both patches, cropped as inexactly as a face finder would; the gaze; and each eye's state."""
    image, states = band.image.copy(), [band.state] * 2
    if rng.random() < COVERED_FRACTION:
        for eye in ((0, 1), (0, 1), (0,), (1,))[rng.integers(4)]:
            eye_bands.cover_eye(image, band.eye_centers_px[eye], rng)
            states[eye] = HIDDEN
    centers_px = builtin.FRAMING.average_eyes_px - _BAND_CORNER_PX
    centers_px = band.eye_centers_px.astype(float) if rng.random() < 0.25 else centers_px
    centers_px = centers_px + rng.normal(0, 2, 2) + rng.normal(0, (1.8, 1.2), (2, 2))
    roll = axis_rotation("z", rng.normal(0, 0.04))
    step_px = builtin.PATCH_WIDTH_MM / builtin.PATCH_PX[0] * eye_bands.PX_PER_MM
    step = roll[:2, :2] * step_px * np.exp(rng.normal(0, 0.05) + rng.normal(0, (0, 0.04)))
    patches = builtin.eye_patches(eye_bands.degrade(image, rng), centers_px, step)
    return patches, band.gaze @ roll, states


def _loss(network: EyeNetwork, patches: Tensor, gazes: Tensor, states: Tensor) -> Tensor:
    output, labels_rad = network(patches), GazeEstimate.of(gazes).angles_rad
    errors_rad, is_open = (output.angles_rad - labels_rad).norm(dim=1), states == OPEN
    each_eye_rad = (output.each_eye_rad - labels_rad[:, None]).norm(dim=2)
    return (
        (errors_rad * is_open.any(1)).mean()
        + EACH_EYE_WEIGHT * (each_eye_rad * is_open).mean()
        + ERROR_WEIGHT * F.l1_loss(output.log_error_rad, (errors_rad.detach() + 1e-4).log())
        + STATE_WEIGHT * F.cross_entropy(output.state_logits.flatten(0, 1), states.flatten())
    )


class _OneFace(nn.Module):
    """OpenCV runs the model on one face at a time, and crops the patches itself."""

    def __init__(self, model: EyeNet) -> None:
        super().__init__()
        self.model = model

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return self.model.read(tensors[0], tensors[1][None])


def export_builtin(path: Path) -> None:
    """The shipped weights, with the constants in `eye_net`, as the file that OpenCV runs."""
    config = EyeNetConfig()
    model = config.build(builtin.FRAMING.size_px).eval()
    config.pretrained.load(model)
    shapes = (2, 3, *builtin.PATCH_PX[::-1]), builtin.EYE_LANDMARKS_SHAPE
    arrays = {k: np.zeros(s, np.float32) for k, s in zip(builtin.INPUTS, shapes, strict=True)}
    path.write_bytes(to_onnx(_OneFace(model), arrays, builtin.OUTPUTS).SerializeToString())


if __name__ == "__main__":
    weights = train_network(render_bands(HEADS)).state_dict()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, WEIGHTS_FILE)
    export_builtin(Path(builtin.__file__).with_name(builtin.FILE_NAME))
