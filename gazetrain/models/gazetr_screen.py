"""GazeTR-Hybrid for the point of gaze, with the face's and the eyes' boxes as AFF-Net has them.

As in AFF-Net, the point lies in the camera's own plane, in mm from the camera, so that one model
serves every screen. The gaze is the ray to that point.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazedata.camera import LEFT_EYE_MM, VIRTUAL_DISTANCE_MM
from gazedata.shards.index import Shards

from .base import Faces, GazeEstimate, GazeModel, Recipe
from .gazetr import GazeTRHybridConfig
from .layers import OutputLinear, pixel_rows

_BOX_FEATURES, _HIDDEN, _POINT_UNIT_MM = 64, 128, 200.0
_BOX_CENTERS_MM = [(0, 0, 0), (*LEFT_EYE_MM, 0), (-LEFT_EYE_MM[0], LEFT_EYE_MM[1], 0)]
_BOX_HALF_SIDES_MM = [70, 20, 20]


@dataclass(frozen=True)
class GazeTRScreenConfig(GazeTRHybridConfig):
    gaze_labels: str = "2018"
    """The convention of the shards."""

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        return replace(self, gaze_labels=datasets[0].manifest.settings.framing.gaze_labels)

    def recipes(self, family: str) -> dict[str, Recipe]:
        return {name: replace(each, loss="own") for name, each in super().recipes(family).items()}

    def build(self, size_px: int) -> "GazeTRScreen":  # type: ignore[override]
        return GazeTRScreen(self, super().build(size_px))


class GazeTRScreen(GazeModel):
    inputs = ("face_center_mm", "camera_to_normalized", "head_rotation")
    centers_mm: Tensor
    half_sides_mm: Tensor

    def __init__(self, config: GazeTRScreenConfig, hybrid: nn.Module) -> None:
        super().__init__()
        self.pixels, self.embed, self.encoder = hybrid.pixels, hybrid.embed, hybrid.encoder
        self.scales_gaze = config.gaze_labels == "2014"
        self.boxes = nn.Sequential(nn.Linear(12, _BOX_FEATURES), nn.ReLU())
        self.mlp = nn.Sequential(nn.Linear(config.width + _BOX_FEATURES, _HIDDEN), nn.ReLU())
        self.out = OutputLinear(_HIDDEN, 2)
        for name, values in {
            "centers_mm": _BOX_CENTERS_MM,
            "half_sides_mm": _BOX_HALF_SIDES_MM,
        }.items():
            self.register_buffer(name, torch.tensor(values).float(), persistent=False)

    def estimate(self, faces: Faces) -> GazeEstimate:
        point_mm = self._point_mm(faces)
        ray_mm = _rotate(faces.camera_to_normalized, F.pad(point_mm, (0, 1)) - faces.face_center_mm)
        gaze = GazeEstimate.of(ray_mm * self._scales(faces))
        x_mm, y_mm = point_mm.unbind(dim=1)
        return GazeEstimate(gaze.pitch_rad, gaze.yaw_rad, point_x_mm=x_mm, point_y_mm=y_mm)

    def own_loss(self, batch: Faces) -> Tensor:
        """L1 on the point. A gaze that hardly meets the plane counts as meeting it far away."""
        gaze = _rotate(batch.camera_to_normalized.mT, batch.gaze / self._scales(batch))
        center_mm = batch.face_center_mm
        true_mm = center_mm[:, :2] + gaze[:, :2] * center_mm[:, 2:] / (-gaze[:, 2:]).clamp(min=0.2)
        return F.l1_loss(self._point_mm(batch), true_mm) / _POINT_UNIT_MM

    def _point_mm(self, faces: Faces) -> Tensor:
        face = self.encoder(pixel_rows(self.embed(self.pixels(faces.images))))  # type: ignore[operator]
        boxes = self.boxes(self._corners(faces))
        return _POINT_UNIT_MM * self.out(self.mlp(torch.cat([face.to(boxes.dtype), boxes], dim=1)))

    def _corners(self, faces: Faces) -> Tensor:
        """(B, 12): two corners of each box, in an image whose focal length is about its width."""
        in_view_mm = _rotate(faces.head_rotation[:, None], self.centers_mm)
        centers_mm = _rotate(faces.camera_to_normalized.mT[:, None], in_view_mm)
        centers_mm = centers_mm + faces.face_center_mm[:, None]
        middles, half_mm = centers_mm[..., :2], self.half_sides_mm[:, None]
        corners = torch.cat([middles - half_mm, middles + half_mm], dim=2) / centers_mm[..., 2:]
        return 4 * corners.flatten(1)

    def _scales(self, faces: Faces) -> Tensor:
        """(B, 3): what the labels' convention multiplies a direction by."""
        ratios = VIRTUAL_DISTANCE_MM / faces.face_center_mm.norm(dim=1, keepdim=True)
        return F.pad(ratios if self.scales_gaze else torch.ones_like(ratios), (2, 0), value=1)


def _rotate(rotations: Tensor, vectors: Tensor) -> Tensor:
    """Not by a matrix product, which autocast would round."""
    return (rotations * vectors[..., None, :]).sum(-1)
