"""Commands that make runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .launch import spread
from .options import (
    devices_option,
    gaze_model_options,
    out_option,
    shards_option,
    training_options,
    validation_options,
)
from .output import example, print_next

if TYPE_CHECKING:
    from gazetrain import Run

GAZE_RECIPES = "paper, strong or the model's own.  [default: paper, if the model has one]"


@click.command(epilog=example("gazekit pretrain-head --shards shards/300wlp"))
@click.option(
    "--shards",
    multiple=True,
    metavar="SHARDS",
    help="As in train.  [default: the 300W-LP or AFLW2000 shards at or just below this folder]",
)
@out_option("runs/head")
@click.option(
    "--trunk",
    type=click.Choice(["resnet50", "resnet18"], case_sensitive=False),
    help="[default: resnet50]",
)
@click.option(
    "--init",
    metavar="RUN|imagenet|none",
    default="imagenet",
    show_default=True,
    help="The starting weights.",
)
@validation_options
@training_options("rotation (the default), or the paper's hopenet.")
@devices_option()
def pretrain_head(shards: tuple[str, ...], out: Path, devices: int | None, **options: Any) -> None:
    """Train a head-pose model, to be a gaze model's head branch.

    Run again, the command resumes.
    """
    spread(devices)
    import gazetrain

    _print_result(gazetrain.pretrain_head(shards, out, **options))
    print_next("train", "--shards", "GAZE_SHARDS", *(["--head", out] * (out != Path("runs/head"))))


@click.command(epilog=example("gazekit train --shards shards/mpii --test-subject p00"))
@shards_option
@out_option("runs/gaze")
@gaze_model_options
@click.option(
    "--test-subject",
    multiple=True,
    metavar="ID",
    help="Train on everyone else. Repeat it for several.",
)
@click.option(
    "--val-subject", multiple=True, metavar="ID", help="Choose the epoch on these. Repeatable."
)
@validation_options
@training_options(GAZE_RECIPES)
@devices_option()
def train(shards: tuple[str, ...], out: Path, devices: int | None, **options: Any) -> None:
    """Train a gaze model.

    Run again, the command resumes.
    """
    spread(devices)
    import gazetrain
    from gazedata.shards.urls import parse_location

    run = gazetrain.train(shards, out, **options)
    _print_result(run)
    if run.settings.test_subject or run.settings.validation_samples:
        held_out = shards if run.settings.test_subject else options["val_shards"] or shards
        scored = parse_location(held_out[0])  # Without any password.
        print_next("evaluate", out, "--shards", scored)
    else:  # Nobody was held out.
        print_next("export", out, "gaze.onnx")


def _print_result(run: "Run") -> None:
    if run.result.failure:
        click.echo(run.result.failure)
    error_deg = run.result.validation_error_deg
    choice = "the last" if error_deg is None else f"the best: validation error {error_deg:.2f} deg"
    click.echo(f"{run.folder} holds the weights of epoch {run.result.epoch} ({choice})")


COMMANDS = [pretrain_head, train]
