"""A run's model in torch, as a `Backend`."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from gazedata.common.errors import UsageError
from gazedata.geometry import FloatArray

from ..batch import Faces
from ..distributed import Ranks
from ..hardware import choose_hardware
from ..models import folded
from ..models.layers import OutputLinear
from ..runs.run import Run
from .backends import Backend, ModelMetadata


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

    def features(self, images: ArrayLike, **fields: ArrayLike) -> FloatArray:
        seen: list[torch.Tensor] = []
        layers = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.Linear)]
        outputs = [layer for layer in layers if isinstance(layer, OutputLinear)] or layers[-1:]
        if not outputs:
            raise UsageError("This model has no linear layer, whose input would be its features.")
        batches = []
        with outputs[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
            for arrays in self._batches(images, fields):
                self._run(arrays)
                batches.append(seen.pop().reshape(len(arrays["images"]), -1).cpu().double().numpy())
        return np.concatenate(batches)

    @torch.inference_mode()
    def _run(self, arrays: dict[str, np.ndarray]) -> dict[str, FloatArray]:
        faces = Faces(
            **{k: torch.from_numpy(a).to(self._hardware.device) for k, a in arrays.items()}
        )
        return {name: t.cpu().double().numpy() for name, t in self.model.outputs(faces).items()}
