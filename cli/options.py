"""Options that several commands share, so that they mean the same in each."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def out_option(default: str) -> Decorator:
    return click.option(
        "--out", type=PATH, default=default, show_default=True, help="The run's folder."
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
size_option = click.option(
    "--size", "size_px", default=224, show_default=True, help="A crop's side in pixels."
)
device_option = click.option("--device", help="cpu, mps, cuda or cuda:N.  [default: the fastest]")
shards_option = click.option(
    "--shards",
    required=True,
    multiple=True,
    metavar="SHARDS",
    help="A shard folder or its https:// or s3:// URL, or a quoted pattern of tar files in one. "
    "Repeat it for several datasets.",
)
validation_options = together(
    click.option(
        "--val-shards",
        multiple=True,
        metavar="SHARDS",
        help="Choose the epoch on these.  [default: the val split, or a tenth of the subjects]",
    ),
    click.option("--all-subjects", is_flag=True, help="Hold nobody out, and keep the last epoch."),
)
camera_options = together(
    click.option(
        "--camera",
        type=PATH,
        metavar="FILE",
        help="An OpenCV calibration file, or MPIIFaceGaze's Camera.mat.",
    ),
    click.option(
        "--fov",
        "fov_deg",
        type=float,
        metavar="DEGREES",
        help="Without --camera, the field of view across the longer side.  [default: 65]",
    ),
    click.option(
        "--screen", type=PATH, metavar="FILE.toml", help="The screen's size, and where it is."
    ),
)
mirrored_option = click.option(
    "--mirrored", is_flag=True, help="The images are mirror images, as a selfie preview is."
)
gaze_model_options = together(
    click.option(
        "--model",
        metavar="NAME",
        help="See `gazekit models`, or timm/NAME.  "
        "[default: three-branch; for custom data, eye-net]",
    ),
    click.option(
        "--head",
        metavar="RUN|imagenet|none",
        help="The head branch.  [default: runs/head if it is there, else imagenet]",
    ),
    click.option("--init", metavar="RUN|builtin", help="Start from these weights."),
    click.option(
        "--trust-labels",
        is_flag=True,
        default=None,
        help="Go on although the images contradict the labels.",
    ),
)


def _parse_settings(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any]:
    """A value is read as TOML or, if it is none, as a word."""
    settings = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if not (equals and key.strip()):
            raise click.BadParameter(f"{key!r} is not KEY=VALUE, such as weight_decay=0.05.")
        try:
            settings[key.strip()] = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            settings[key.strip()] = value.strip()
    return settings


def training_options(recipes: str) -> Decorator:
    return together(
        click.option("--recipe", metavar="NAME", help=recipes),
        click.option(
            "--epochs",
            type=int,
            help="Passes over the data; more extend a finished run.  [default: the recipe's]",
        ),
        click.option("--batch-size", type=int, help="Faces a step.  [default: the recipe's]"),
        click.option("--lr", type=float, help="The peak learning rate.  [default: the recipe's]"),
        click.option("--seed", type=int, help="For the weights and the order.  [default: 0]"),
        device_option,
        click.option("--config", type=PATH, metavar="FILE.toml", help="Every other setting."),
        click.option(
            "--set",
            multiple=True,
            metavar="KEY=VALUE",
            callback=_parse_settings,
            help="Any --config key, such as augmentation.mirror=true. Repeatable.",
        ),
    )


def devices_option(default: str = "1") -> Decorator:
    return click.option(
        "--devices",
        type=click.IntRange(1, 64),
        metavar="N",
        help=f"Share the work among N local GPUs or CPU processes.  [default: {default}]",
    )
