"""Figures from the literature, and the protocols under which they may stand beside ours."""

from collections.abc import Sequence
from dataclasses import dataclass

from .experiments import Experiment


@dataclass(frozen=True)
class Published:
    """Never measured with gazekit."""

    method: str
    error_deg: float
    """For head pose, the Euler MAE."""
    source: str
    parameters_m: float | None = None
    multiply_adds_m: int | None = None


@dataclass(frozen=True)
class Literature:
    protocol: str
    figures: tuple[Published, ...]


_PAPER, _GAZETR = "Lyu and Wang 2024, table", "GazeTR's repository"

LITERATURE = {
    "mpiigaze": Literature(
        "the benchmark preset with evaluation lists, or GazeHub's copy; all 15 folds of leaving "
        "one person out; 45,000 samples",
        (
            Published("MPIIGaze", 5.40, f"{_PAPER} 1"),
            Published("Dilated-Net", 4.80, f"{_PAPER} 1"),
            Published("GazeTR-Pure", 4.74, _GAZETR),
            Published("ResNet-50, several regions", 4.50, "arXiv 2308.09593"),
            Published("Dilated-Net", 4.40, f"{_PAPER} 3", 3.920, 3_153),
            Published("Three-branch, no head", 4.23, f"{_PAPER} 4"),
            Published("CA-Net", 4.10, f"{_PAPER} 1"),
            Published("AGE-Net", 4.09, f"{_PAPER} 1"),
            Published(
                "GazeTR-Hybrid",
                4.00,
                f"{_GAZETR}: from ETH-XGaze, the best of eight checkpoints on the test person "
                f"(the last gives 4.06). Cost: {_PAPER} 3",
                11.394,
                1_834,
            ),
            Published("L2CS-Net", 3.92, "arXiv 2203.03339"),
            Published("Res-Swin-GE", 3.75, f"{_PAPER} 1"),
            Published("FGI-Net", 3.74, "arXiv 2411.18064"),
            Published(
                "Three-branch",
                3.70,
                f"{_PAPER}s 1 and 3. Its cost cannot include the ResNet50 trunk",
                21.201,
                1_505,
            ),
        ),
    ),
    "gaze360": Literature(
        "the benchmark preset or GazeHub's copy; trained on Gaze360; the official test split of "
        "16,031 samples",
        (
            Published("Full-Face", 14.99, f"{_PAPER} 2"),
            Published("Dilated-Net", 13.73, f"{_PAPER} 2"),
            Published("GazeTR-Pure", 13.58, _GAZETR),
            Published("RT-Gene", 12.26, f"{_PAPER} 2"),
            Published("Bot2L-Net", 11.53, f"{_PAPER} 2"),
            Published("Gaze360", 11.40, f"{_PAPER} 2"),
            Published("Three-branch", 10.82, f"{_PAPER} 2"),
            Published("GazeTR-Hybrid", 10.62, f"{_GAZETR}: from ETH-XGaze"),
            Published("FGI-Net", 10.50, "arXiv 2411.18064"),
            Published("L2CS-Net", 10.41, "arXiv 2203.03339"),
            Published(
                "CrossGaze", 9.94, "its repository: epoch chosen on test; 10.65 without pretraining"
            ),
            Published("ResNet-50, several regions", 9.13, "arXiv 2308.09593"),
        ),
    ),
    "aflw": Literature(
        "the benchmark preset; trained on 300W-LP alone; all 1,969 samples of AFLW2000",
        (
            Published("Hopenet", 6.16, "thohemp/6DRepNet: with alpha = 2; 6.41 with alpha = 1"),
            Published("ResNet-50, rotation loss", 4.02, "yakhyo/head-pose-estimation"),
            Published("6DRepNet", 3.97, "thohemp/6DRepNet"),
            Published(
                "SynergyNet", 3.31, "choyingw/SynergyNet: its best weights; 3.35 in its paper"
            ),
        ),
    ),
}
"""By the dataset's family."""


def published_figures(experiments: Sequence[Experiment]) -> tuple[Published, ...]:
    """None, unless every one of the experiments follows the published protocol on real data."""
    if all(map(_follows_literature, experiments)):
        return LITERATURE[experiments[0].protocol.dataset.family].figures
    return ()


def _follows_literature(experiment: Experiment) -> bool:
    protocol = experiment.protocol
    trained_on = {
        dataset.family for dataset in experiment.trained_on if dataset.rendering_seed is None
    }
    is_sound = (
        protocol.dataset.rendering_seed is None
        and (protocol.preset, protocol.role) == ("benchmark", "test")
        and len(experiment.evaluations) == experiment.planned_evaluations
        and all(evaluation.scores.framing_matches for evaluation in experiment.evaluations)
    )
    match protocol.task, protocol.dataset.family, protocol.samples:
        case "gaze", "mpiigaze", 45_000:
            return is_sound and protocol.folds == 15 and protocol.evaluation_lists
        case "gaze", "gaze360", 16_031:
            return is_sound and protocol.split == "test" and "gaze360" in trained_on
        case "head-pose", "aflw", 1_969:
            return is_sound and trained_on == {"300w"}
    return False
