"""A run folder, which describes itself in `run.json`."""

import importlib.metadata
import json
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import atomic_path, write_atomically
from gazedata.common.plugins import code_checksums
from gazedata.common.serialization import dump_json, load_json, parse, require_same
from gazedata.progress import note
from gazedata.shards.manifest import Dataset

from ..config import Recipe
from ..models import HEAD_POSE_MODEL, find_model
from ..models.base import UNCERTAINTY_HEAD, Model, ModelConfig, UncertaintyHead
from ..models.cost import Cost
from ..models.weights import Weights, load_tensors, save_tensors
from .lineage import Lineage

FORMAT_VERSION = 1
RECORD_NAME, WEIGHTS_NAME = "run.json", "model.safetensors"
CHECKPOINT_NAME, METRICS_NAME = "checkpoint.safetensors", "metrics.jsonl"
CLEAR_GAIN = 0.95
"""Another constant than the mean can be a few percent better, and has learned nothing either."""
_RESTORE = "Restore it from a copy, or train again into a new folder."


@dataclass(frozen=True)
class Settings:
    """All that decides a run's weights. It holds no path, so runs and shards can be moved."""

    model: str
    model_options: dict[str, Any]
    preset: str
    framing: Framing
    """What the model expects to see."""
    recipe_name: str
    recipe: Recipe | None = None
    """None for imported weights."""
    seed: int = 0
    head: str = "none"
    init: str = "none"
    """Like `head`: "none", "imagenet", or the start of a run's checksum."""
    test_subject: str | tuple[str, ...] | None = None
    training_samples: int = 0
    validation_samples: int = 0
    samples_checksum: str = ""
    task: str = ""
    code: dict[str, str] = field(default_factory=dict)
    """By module, a hash of the user's own model, loss and fields."""
    extended_after: tuple[int, ...] = ()
    """The epochs at which the run was finished, and then given more."""

    def __post_init__(self) -> None:
        if not self.task:  # Version 0.1.0 did not store it.
            object.__setattr__(
                self, "task", "head-pose" if self.model == HEAD_POSE_MODEL else "gaze"
            )

    def with_epochs_of(self, other: "Settings") -> "Settings":
        """To compare two runs in all but their length."""
        if self.recipe is None or other.recipe is None:
            return self
        recipe = replace(self.recipe, epochs=other.recipe.epochs)
        return replace(self, recipe=recipe, extended_after=other.extended_after)

    @property
    def epochs(self) -> int:
        return self.recipe.epochs if self.recipe else 0

    @property
    def test_subjects(self) -> tuple[str, ...]:
        return (
            (self.test_subject,) if isinstance(self.test_subject, str) else self.test_subject or ()
        )

    @property
    def known_config(self) -> ModelConfig | None:
        """None if the model, or one of its options, is unknown here."""
        try:
            return parse(type(find_model(self.model)), self.model_options)
        except (UsageError, ValueError):
            return None

    @property
    def config(self) -> ModelConfig:
        if (config := self.known_config) is None:
            raise GazekitError(
                f"This gazekit cannot build that {self.model}. If it is your own model, name its "
                "file before the command: gazekit --plugin FILE.py ... Otherwise, upgrade gazekit."
            )
        return config


@dataclass(frozen=True)
class Result:
    weights_checksum: str
    epoch: int
    """The last, or the best on the validation subjects."""
    validation_error_deg: float | None = None
    training_error_deg: float | None = None
    """Without validation, the error on a sample of the training data."""
    baseline_error_deg: float | None = None
    """The mean baseline's, on the same samples as the one or the other."""

    @property
    def failure(self) -> str | None:
        """A sentence, if the model has not clearly beaten the mean baseline."""
        if self.validation_error_deg is None:
            return failure(self.training_error_deg, self.baseline_error_deg, "its training data")
        return failure(self.validation_error_deg, self.baseline_error_deg, "the validation set")


def failure(error_deg: float | None, baseline_deg: float | None, data: str) -> str | None:
    """The warning that leads every report of a model that has not clearly beaten the baseline."""
    if error_deg is None or baseline_deg is None or error_deg < CLEAR_GAIN * baseline_deg:
        return None
    verdict = "no better" if error_deg >= baseline_deg else "hardly better"
    return (
        f"FAILED: on {data}, the model does {verdict} than the mean baseline, which always "
        f"predicts the mean label ({error_deg:.2f} deg against {baseline_deg:.2f})."
    )


@dataclass(frozen=True)
class Record:
    settings: Settings
    origins: dict[str, str]
    """Where the shards and the starting weights lay, for people to read."""
    versions: dict[str, str]
    result: Result | None
    """None until the run is finished."""
    lineage: Lineage
    overrides: tuple[str, ...] = ()
    """The names of the options that were given, and so did not come from defaults."""
    cost: Cost | None = None
    """Stored for a model that `compare` may be unable to build."""
    datasets: tuple[Dataset, ...] = ()
    """Those that this run itself trained on, apart from its starting weights. 0.1.0 wrote none."""
    shuffle_window: int = 0
    """How many shards were shuffled together while they streamed. 0 for local shards."""

    @property
    def short_origins(self) -> dict[str, str]:
        """Of each folder, file or address, only its last name."""

        def last(location: str) -> str:
            return location.replace("\\", "/").rstrip("/").rpartition("/")[2]

        return {
            role: shlex.join(map(last, shlex.split(text)))
            if role == "plugins"
            else ", ".join(map(last, text.split(", ")))
            for role, text in self.origins.items()
        }


@dataclass(frozen=True)
class Epoch:
    """A line of the metrics log."""

    epoch: int
    step: int
    loss: float
    lr: float
    validation_error_deg: float | None
    training_s: float

    def __str__(self) -> str:
        error_deg = self.validation_error_deg
        validation = "" if error_deg is None else f", validation error {error_deg:.2f} deg"
        return f"loss {self.loss:.4f}{validation}"


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record

    def __fspath__(self) -> str:
        """A run can stand wherever its folder can."""
        return str(self.folder)

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def result(self) -> Result:
        if self.record.result is None:
            raise GazekitError(f"{self.folder} is unfinished. Run its training command again.")
        return self.record.result

    @property
    def is_from_0_1(self) -> bool:
        """That version hashed no code or image, and gave faces without eye centres average ones."""
        return self.record.versions.get("gazekit") == "0.1.0"

    @property
    def checkpoint_path(self) -> Path:
        """Added epochs have their own, which a command for the earlier number must not delete."""
        starts = () if self.record.result else self.settings.extended_after
        suffix = f"-{starts[-1]}-{self.settings.epochs}" if starts else ""
        return self.folder / CHECKPOINT_NAME.replace(".", f"{suffix}.")

    def discard_checkpoints(self) -> None:
        """Also those of abandoned extensions, whose starting weights have now been replaced."""
        for path in self.folder.glob(CHECKPOINT_NAME.replace(".", "-[0-9]*-[0-9]*.")):
            path.unlink()

    def continued(self, settings: Settings, overrides: tuple[str, ...]) -> "Run":
        """This run, if it has these settings. If finished, it may be given more epochs."""
        pairs = self.settings.code.items()
        if changed := [name for name, code in pairs if settings.code.get(name, code) != code]:
            raise GazekitError(
                f"{self.folder} was made with other settings: the code of {shortlist(changed)} has "
                "changed. Undo the edit, or name another output folder."
            )
        if not (self.record.result and settings.epochs > self.settings.epochs > 0):
            same_past = replace(settings, extended_after=self.settings.extended_after)
            require_same(self.folder, self.settings, same_past)
            return self
        require_same(self.folder, self.settings, settings.with_epochs_of(self.settings))
        if not (done := len(self.metrics()[: self.settings.epochs])):
            raise GazekitError(f"{self.folder} has lost its {METRICS_NAME}. Go on with --init.")
        settings = replace(settings, extended_after=(*self.settings.extended_after, done))
        return Run(
            self.folder, replace(self.record, settings=settings, result=None, overrides=overrides)
        )

    def model_to_extend(self, checkpoint: Path) -> Model:
        """With the finished weights. Once there is a checkpoint, those may have been replaced."""
        expected = None if checkpoint.exists() else self.result.weights_checksum
        weights, _ = load_tensors(self.folder / WEIGHTS_NAME, _RESTORE, expected)
        model = self.settings.config.build(self.settings.framing.size_px)
        model.load_state_dict(trainable(weights))
        return model

    def weights(self) -> Weights:
        return load_tensors(self.folder / WEIGHTS_NAME, _RESTORE, self.result.weights_checksum)[0]

    def ask_for_plugins(self, lacking: str) -> None:
        """Raise, if the run was made with plugins."""
        if plugins := self.record.origins.get("plugins"):
            raise GazekitError(
                f"{self.folder} needs the plugin that defines {lacking}. Pass it before the "
                f"command: gazekit {plugins} ..."
            )

    def load_model(self) -> Model:
        """The trained model, on the CPU and ready to be called on uint8 RGB faces."""
        if self.settings.known_config is None:
            self.ask_for_plugins(f"{self.settings.model}, with the same options")
        config = self.settings.config
        now = code_checksums([type(config)])
        if changed := [
            name for name in now if self.settings.code.get(name, now[name]) != now[name]
        ]:
            note(f"The code of {shortlist(changed)} has changed since {self.folder} was trained.")
        model, weights = config.build(self.settings.framing.size_px), self.weights()
        if (means := weights.get(f"{UNCERTAINTY_HEAD}.mean")) is not None:
            model.add_module(UNCERTAINTY_HEAD, UncertaintyHead(len(means)))
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise GazekitError(f"{self.folder} does not fit its model's code: {reason}") from None
        return model.eval()

    def metrics(self) -> list[Epoch]:
        path = self.folder / METRICS_NAME
        lines = path.read_bytes().splitlines() if path.exists() else []
        try:
            return [parse(Epoch, json.loads(line)) for line in lines]
        except ValueError as error:
            raise GazekitError(f"{path} is damaged: {error}. Restore it, or delete it.") from None

    def save(self) -> None:
        write_atomically(self.folder / RECORD_NAME, dump_json(self.record, FORMAT_VERSION))

    def copy_to(self, folder: Path) -> None:
        """The weights and the record of a finished run."""
        if folder.resolve() != self.folder.resolve():
            folder.mkdir(exist_ok=True)
            for name in (WEIGHTS_NAME, RECORD_NAME):
                with atomic_path(folder / name) as partial:
                    shutil.copyfile(self.folder / name, partial)

    def finish(self, weights: Weights, epoch: int, *errors_deg: float | None) -> "Run":
        """Write the weights and then the result, which marks the run as finished."""
        checksum = save_tensors(self.folder / WEIGHTS_NAME, weights)
        result = Result(checksum, epoch, *errors_deg)
        finished = Run(self.folder, replace(self.record, result=result))
        finished.save()
        return finished


RunLocation = str | Path | Run


def trainable(weights: Weights) -> Weights:
    """Without an uncertainty head, which further training would make wrong."""
    return {k: tensor for k, tensor in weights.items() if not k.startswith(UNCERTAINTY_HEAD)}


def new_run(
    folder: Path, settings: Settings, origins: dict[str, str], lineage: Lineage, **more: Any
) -> Run:
    """`more` holds further fields of its `Record`."""
    versions = {name: importlib.metadata.version(name) for name in ("gazekit", "torch", "numpy")}
    return Run(folder, Record(settings, origins, versions, None, lineage, **more))


def open_run(folder: RunLocation) -> Run:
    """Read the record of a run, finished or not."""
    path = Path(folder) / RECORD_NAME
    if not path.is_file():
        raise GazekitError(
            f"{path.parent} is not a run: it has no {RECORD_NAME}. Name the output folder of "
            "`gazekit train` or `gazekit pretrain-head`, or a fold of `crossval`: DIR/seed-0/p00."
        )
    return Run(path.parent, load_json(Record, path, FORMAT_VERSION, _RESTORE))


def begun_run(folder: Path) -> Run | None:
    """The run that `folder` holds, unless it stopped before there was anything to lose."""
    run = open_run(folder) if (folder / RECORD_NAME).exists() else None
    return run if run and (run.record.result or (folder / CHECKPOINT_NAME).exists()) else None
