"""A run's model in torch, as a `Backend`."""

import threading

import numpy as np
import torch
from numpy.typing import ArrayLike

from gazedata.geometry import FloatArray

from ..batch import Faces
from ..distributed import Ranks
from ..hardware import choose_hardware
from ..models import folded
from ..runs.run import Run
from .backends import Backend, ModelMetadata

_ONE_AT_A_TIME = threading.Lock()
"""A model uses all cores itself, and its hooks are not thread-safe."""


class TorchBackend(Backend):
    def __init__(self, run: Run, device: str, fold: bool = True) -> None:
        self._hardware = choose_hardware(device, "float32", Ranks(), training=False)
        settings, lineage, model = run.settings, run.record.lineage, run.load_model().eval()
        self.model = self._hardware.place(
            folded(model, settings.framing.size_px) if fold else model
        )
        self.inputs = model.inputs
        self.metadata = ModelMetadata(
            model=settings.model,
            task=settings.task,
            preset=settings.preset,
            framing=settings.framing,
            licences=lineage.licences,
            rendered=any(seen.dataset.rendering_seed is not None for seen in lineage.exposures),
            unknown_training_data=bool(lineage.unknown),
            weights_checksum=run.result.weights_checksum,
            failure=run.result.failure,
        )

    def __repr__(self) -> str:
        return f"TorchBackend({self.metadata}, on {self._hardware})"

    @torch.inference_mode()
    def features(self, images: ArrayLike, **fields: ArrayLike) -> FloatArray:
        batches = map(self._faces, self._batches(images, fields))
        features = [self.model.with_features(self.model.outputs, faces)[1] for faces in batches]
        return torch.cat(features).cpu().double().numpy()

    @torch.inference_mode()
    def _run(self, arrays: dict[str, np.ndarray]) -> dict[str, FloatArray]:
        with _ONE_AT_A_TIME:
            outputs = self.model.outputs(self._faces(arrays))
        return {name: tensor.cpu().double().numpy() for name, tensor in outputs.items()}

    def _faces(self, arrays: dict[str, np.ndarray]) -> Faces:
        device = self._hardware.device
        return Faces(**{name: torch.from_numpy(a).to(device) for name, a in arrays.items()})
