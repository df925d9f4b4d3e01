"""Training, evaluating and using gaze models. Names load on first use: torch is slow to load."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.dataset import open_dataset as open_dataset
    from .data.stream import stream as stream
    from .evaluation.compare import Comparison as Comparison
    from .evaluation.compare import compare as compare
    from .evaluation.evaluate import evaluate as evaluate
    from .inference.calibration import calibrate as calibrate
    from .inference.export import export as export
    from .inference.predict import predict as predict
    from .inference.predictor import Prediction as Prediction
    from .inference.predictor import Predictor as Predictor
    from .inference.predictor import load_backend as load_backend
    from .inference.predictor import load_predictor as load_predictor
    from .reports.sharing import share as share
    from .runs.imported import import_weights as import_weights
    from .runs.run import Run as Run
    from .runs.run import open_run as open_run
    from .training.crossval import crossval as crossval
    from .training.demo import demo as demo
    from .training.train import pretrain_head as pretrain_head
    from .training.train import train as train
    from .webcam.live import live as live
    from .webcam.record import record as record

_HOMES = {
    "Comparison": ".reports.results",
    "Prediction": ".inference.predictor",
    "Predictor": ".inference.predictor",
    "Run": ".runs.run",
    "calibrate": ".inference.calibration",
    "compare": ".evaluation.compare",
    "crossval": ".training.crossval",
    "demo": ".training.demo",
    "evaluate": ".evaluation.evaluate",
    "export": ".inference.export",
    "import_weights": ".runs.imported",
    "load_predictor": ".inference.predictor",
    "load_backend": ".inference.predictor",
    "open_dataset": ".data.dataset",
    "open_run": ".runs.run",
    "predict": ".inference.predict",
    "pretrain_head": ".training.train",
    "live": ".webcam.live",
    "record": ".webcam.record",
    "share": ".reports.sharing",
    "stream": ".data.stream",
    "train": ".training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
