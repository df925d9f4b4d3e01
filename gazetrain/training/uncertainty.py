"""Teaching a trained gaze model how far off it is likely to be."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gazedata.geometry import FloatArray

from ..batch import Faces
from ..data.dataset import Indices
from ..data.loader import BatchLoader
from ..distributed import Ranks
from ..evaluation.evaluate import predict_samples
from ..models.base import GazeModel, UncertaintyHead
from ..tasks import GAZE

MAX_SAMPLES, RIDGE = 2000, 0.3


@dataclass(frozen=True)
class _WithFeatures:
    model: GazeModel
    inputs: tuple[str, ...]

    def outputs(self, faces: Faces) -> dict[str, Tensor]:
        outputs, features = self.model.with_features(self.model.outputs, faces)
        return {"gaze": outputs["gaze"], "features": features}


def fit_uncertainty(
    model: GazeModel, loader: BatchLoader, training: Indices, validation: Indices, ranks: Ranks
) -> UncertaintyHead:
    """Regress the logarithm of the error on the model's features.

    The training set shows which faces are hard. Its errors are too small for new people, so the
    validation set then scales the result until it covers half of theirs.
    """

    def examples(indices: Indices) -> tuple[FloatArray, FloatArray]:
        some = indices[:: math.ceil(len(indices) / MAX_SAMPLES)]
        probe = _WithFeatures(model.eval(), model.inputs)
        outputs, labels = predict_samples(probe, GAZE, loader, some, ranks)  # type: ignore[arg-type]
        return outputs["features"], np.log(GAZE.error_deg(outputs["gaze"], labels) + 0.01)

    features, log_errors = examples(training)
    head = UncertaintyHead(features.shape[1]).double()
    head.mean.copy_(torch.from_numpy(features.mean(0)))
    head.scale.copy_(torch.from_numpy(features.std(0) + 0.1 * features.std() + 1e-6))
    terms = head.terms(torch.from_numpy(features)).numpy()
    terms -= terms.mean(0)
    # The dual form, as a model may have far more features than there are samples.
    gram = terms @ terms.T + RIDGE * (len(terms) + terms.shape[1]) * np.eye(len(terms))
    weight = terms.T @ np.linalg.solve(gram, log_errors - log_errors.mean())
    head.weight.copy_(torch.from_numpy(weight))

    features, log_errors = examples(validation)
    head.bias.fill_(np.median(log_errors - head(torch.from_numpy(features)).log().numpy()))
    return head.float()
