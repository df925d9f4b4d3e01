"""Commands that score runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import PATH, device_option, json_option
from .output import example, print_next, print_table

if TYPE_CHECKING:
    from gazetrain.runs.scores import Evaluation

MAX_SUBJECT_ROWS = 30


@click.command(epilog=example("gazekit evaluate runs/gaze --shards shards/mpii"))
@click.argument("run", type=PATH)
@click.option(
    "--shards",
    required=True,
    multiple=True,
    metavar="SHARDS",
    help="A shard folder or its https:// or s3:// URL, or a quoted pattern of tar files in one. "
    "Repeat it to score several apart.",
)
@click.option(
    "--split", metavar="NAME", help="train, val or test.  [default: test, if there is one]"
)
@click.option(
    "--calibration-points",
    type=click.IntRange(min=1),
    metavar="K",
    help="Also give the error after calibrating on K samples of each person.",
)
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto runs a frozen head trunk as in training, and all else in float32.",
)
@device_option
@json_option
def evaluate(
    run: Path, shards: tuple[str, ...], device: str | None, as_json: bool, **options: Any
) -> None:
    """Score RUN on the people it has not been trained on.

    RUN may be builtin, whose scores are kept in runs/builtin.
    """
    import gazetrain
    from gazedata.common.errors import GazekitError
    from gazedata.common.serialization import to_json
    from gazedata.progress import note
    from gazedata.shards.urls import parse_location

    documents, failures = [], []
    for location in dict.fromkeys(shards):
        try:
            evaluation = gazetrain.evaluate(run, location, device=device or "auto", **options)
        except GazekitError as error:
            if len(shards) == 1:
                raise
            failures.append(f"{parse_location(location)} is not scored. {error}")
            continue
        scores, folder = evaluation.scores, evaluation.folder
        documents.append({"failure": scores.failure} | vars(scores) | {"folder": str(folder)})
        if not as_json:
            print_scores(evaluation)
            click.echo(f"Wrote scores.json, predictions.csv and report.html to {folder}")
        elif scores.failure:
            note(scores.failure)
    if as_json:
        click.echo(to_json(documents if len(shards) > 1 else documents[0], indent=2))
    if failures:
        raise GazekitError("\n".join(failures))
    if len(shards) > 1 and not as_json:
        print_next("compare", evaluation.run.folder, "OTHER_RUN", "--out", "comparison")
    elif not as_json:
        print_next("predict", run, "PHOTO.jpg")


def print_scores(evaluation: "Evaluation") -> None:
    from gazedata.common.errors import counted

    scores = evaluation.scores
    if scores.failure:
        click.echo(scores.failure)
    click.echo(
        f"{evaluation.run.settings.model} on {evaluation.description}: "
        f"{counted(scores.samples, 'sample')} of {counted(len(scores.subjects), 'subject')}"
    )
    columns = ["samples", "error, deg", "mean baseline"]
    if len(scores.subjects) <= MAX_SUBJECT_ROWS:
        print_table(["subject", *columns], (list(vars(s).values())[:4] for s in scores.subjects))
    if scores.subsets:
        print_table(["subset", *columns, "definition"], (vars(s).values() for s in scores.subsets))
    click.echo(
        f"Mean {scores.role} error: {scores.mean_error_deg:.2f} deg "
        f"(mean baseline: {scores.constant_error_deg:.2f})"
    )
    if scores.mae_deg is not None:
        click.echo(
            f"Euler MAE: {scores.mae_deg:.2f} deg (mean baseline: {scores.constant_mae_deg:.2f})"
            + "".join(f"; {k} {v:.2f}" for k, v in (scores.angle_errors_deg or {}).items())
        )
    for extra in filter(None, (scores.screen, scores.calibrated, scores.uncertainty)):
        click.echo(extra)


COMMANDS = [evaluate]
