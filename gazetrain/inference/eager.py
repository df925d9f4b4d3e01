"""A run's model in torch, as a `Network`."""

import numpy as np
import torch

from gazedata.geometry import FloatArray

from ..hardware import choose_hardware
from ..models import folded
from ..ranks import Ranks
from ..runs.run import Run
from .network import Card


class EagerNetwork:
    def __init__(self, run: Run, device: str, fold: bool = True) -> None:
        self._hardware = choose_hardware(device, "float32", Ranks(), training=False)
        settings, lineage, model = run.settings, run.record.lineage, run.load_model().eval()
        self.model = self._hardware.place(
            folded(model, settings.framing.size_px) if fold else model
        )
        self.card = Card(
            model=settings.model,
            task=settings.task,
            preset=settings.preset,
            framing=settings.framing,
            licences=lineage.licences,
            rendered=any(seen.dataset.rendering_seed is not None for seen in lineage.exposures),
            unknown_training_data=bool(lineage.unknown),
            weights_checksum=run.result.weights_checksum,
        )

    def __repr__(self) -> str:
        return f"EagerNetwork({self.card}, on {self._hardware})"

    def inputs(self, images: np.ndarray, eye_centers_px: np.ndarray) -> tuple[torch.Tensor, ...]:
        arrays = (images, eye_centers_px) if self.model.needs_eye_centers else (images,)
        return tuple(torch.from_numpy(array).to(self._hardware.device) for array in arrays)

    @torch.inference_mode()
    def __call__(self, images: np.ndarray, eye_centers_px: np.ndarray) -> FloatArray:
        return self.model(*self.inputs(images, eye_centers_px)).cpu().double().numpy()
