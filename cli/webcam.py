"""Commands that serve a page for the webcam."""

from pathlib import Path
from typing import Any

import click

from .inference import calibration_option, load_predictor, predictor_options, print_predict_step
from .options import PATH, camera_options
from .output import example, print_next

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="On 127.0.0.1.  [default: any free one]",
)


@click.command(epilog=example("gazekit record recordings --subject anna"))
@click.argument("out", type=PATH)
@click.option("--subject", required=True, metavar="NAME", help="Who sits at the camera.")
@click.option("--dots", default=40, show_default=True, help="Each gives four frames.")
@camera_options
@port_option
def record(out: Path, subject: str, **options: Any) -> None:
    """Record webcam frames of a person who looks at dots.

    It prints the address of a page to open. Further sessions and people add to the folder OUT.
    """
    import gazetrain
    from gazedata.common.errors import counted

    saved = gazetrain.record(out, subject, **options)
    click.echo(f"Added {counted(saved.frames, 'frame')} of {counted(saved.dots, 'dot')} to {out}")
    if saved.frames:
        print_next("normalize", "custom", saved.table, f"{out.absolute().name}-shards")
        print_next("calibrate", "builtin", saved.own_table)


@click.command(epilog=example("gazekit live", "gazekit live runs/gaze --out gaze.csv"))
@click.argument("model", type=PATH, default="builtin")
@click.option("--out", type=PATH, metavar="FILE.jsonl|FILE.csv", help="Log the results of predict.")
@click.option(
    "--save",
    type=PATH,
    default="calibration.json",
    show_default=True,
    help="Where a new calibration goes. If that exists, it gets a number.",
)
@calibration_option
@predictor_options
@port_option
def live(model: Path, out: Path | None, save: Path, port: int, **options: Any) -> None:
    """Show gaze on the webcam, calibrate it, and follow it with a cursor.

    It prints the address of a page to open. MODEL is by default builtin. No image is stored.
    """
    import gazetrain

    found = gazetrain.live(load_predictor(model, [out], options), out=out, save=save, port=port)
    if found:
        print_predict_step(model, options | {"screen": found.screen_file}, found.file)


COMMANDS = [record, live]
