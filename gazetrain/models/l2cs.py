"""L2CS-Net (Abdelrahman et al., 2022): a ResNet that classifies yaw and pitch into bins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from gazedata.camera import STRIDE_PX
from gazedata.common.errors import UsageError
from gazedata.shards.index import Shards

from .base import (
    Faces,
    GazeEstimate,
    GazeModel,
    ModelConfig,
    Pretrained,
    Recipe,
    check_options,
    check_size,
)
from .layers import BinnedAngles
from .resnet import Trunk, TrunkName, imagenet


@dataclass(frozen=True)
class L2CSConfig(ModelConfig):
    """The default bins are the authors' for Gaze360. For MPIIFaceGaze they have 28 of 3 degrees."""

    trunk: TrunkName = "resnet50"
    bins: int = 90
    bin_width_deg: float = 4.0
    input_px: int = 448
    """The side that faces are resized to."""

    def __post_init__(self) -> None:
        check_options(self, bins=2, input_px=STRIDE_PX)
        if not 0 < self.bins * self.bin_width_deg <= 360:
            raise UsageError(
                f"The model's {self.bins} bins of {self.bin_width_deg} degrees must span more than "
                "0 and at most 360. Change bins or bin_width_deg."
            )

    @property
    def pretrained(self) -> Pretrained:
        return imagenet("trunk")

    def recipes(self, family: str) -> dict[str, Recipe]:
        paper = Recipe(50, 16, 1e-5, betas=(0.9, 0.999), loss="own")
        return {"paper": paper, "strong": paper.strengthened()}

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        is_mpii = datasets[0].manifest.dataset.family == "mpiigaze"
        return replace(self, bins=28, bin_width_deg=3.0) if is_mpii else self

    def build(self, size_px: int) -> "L2CS":
        check_size(size_px)
        return L2CS(self)


class L2CS(GazeModel):
    """As in its recipe, the stem and the batch statistics stay fixed: start from ImageNet."""

    def __init__(self, config: L2CSConfig) -> None:
        super().__init__()
        self.trunk = Trunk(config.trunk, config.input_px).freeze(stem_only=True)
        self.out = BinnedAngles(self.trunk.features, 2, config.bins, config.bin_width_deg)

    def estimate(self, faces: Faces) -> GazeEstimate:
        yaw_rad, pitch_rad = self.out(self.trunk(faces.images)).unbind(dim=1)
        return GazeEstimate(pitch_rad, yaw_rad)

    def own_loss(self, batch: Faces) -> Tensor:
        return self.out.loss(
            self.trunk(batch.images), GazeEstimate.of(batch.gaze).angles_rad.flip(1)
        )
