"""Commands that use a trained model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import PATH, camera_options, device_option, mirrored_option, together
from .output import RESUMES, example, print_next

if TYPE_CHECKING:
    from gazetrain.inference.predictor import Predictor

predictor_options = together(
    camera_options,
    click.option(
        "--landmarker",
        type=click.Choice(["mesh", "fan"], case_sensitive=False),
        default="mesh",
        show_default=True,
        help="FaceMesh, or face-alignment (the fan extra).",
    ),
    device_option,
)
calibration_option = click.option(
    "--calibration", type=PATH, metavar="FILE.json", help="From `gazekit calibrate` or `live`."
)


@click.command(
    epilog=example(
        "gazekit predict builtin photo.jpg --draw drawn.jpg",
        "gazekit predict gaze.onnx clip.mp4 --out gaze.csv",
    )
)
@click.argument("model", type=PATH)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="FILE.jsonl|FILE.csv",
    help="Where the results go.  [default: JSON lines on standard output]",
)
@click.option(
    "--draw", type=PATH, metavar="PATH", help="Draw arrows, into a folder or one input's own file."
)
@calibration_option
@click.option("--max-frames", type=click.IntRange(min=1), metavar="N", help="End each video here.")
@click.option(
    "--smooth/--no-smooth",
    default=None,
    help="Steady a video's gaze.  [default: only in drawings, and a camera's printed results]",
)
@mirrored_option
@predictor_options
def predict(
    model: Path,
    inputs: tuple[str, ...],
    out: Path | None,
    draw: Path | None,
    max_frames: int | None,
    smooth: bool | None,
    **options: Any,
) -> None:
    """Find faces in photos or video, and where they look.

    MODEL is builtin, a run or an ONNX file. An INPUT is a photo, a video, a folder of them, or a
    camera's index, such as 0; Ctrl-C ends a camera. With --out and no camera, a stopped command
    resumes.
    """
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # A missing camera gets one message.
    import gazetrain
    from gazedata.common.errors import counted
    from gazedata.progress import note
    from gazetrain.inference.media import is_camera

    click.get_current_context().meta[RESUMES] = out and not any(map(is_camera, inputs))
    predictor = load_predictor(model, [out, draw], options)
    tally = gazetrain.predict(
        predictor, inputs, out=out, draw=draw, max_frames=max_frames, smooth=smooth
    )
    written = [str(path) for path in (out, draw) if path in tally.written]
    if in_folder := len(tally.written) - len(written):
        written.append(f"{counted(in_folder, 'drawing')} to {draw}")
    if tally.frames:
        note(
            f"Faces: {tally.faces:,}. Frames: {tally.frames:,}, "
            f"of which {tally.frames_without_face:,} without a face."
            + "".join(f" Wrote {what}." for what in written)
        )
    if len(tally.failures) > 1:
        raise click.ClickException(f"{len(tally.failures):,} inputs failed, as named above.")
    if tally.failures:
        raise click.ClickException(tally.failures[0])


@click.command(
    epilog=example("gazekit calibrate builtin points.csv --screen screen.toml --out anna.json")
)
@click.argument("model", type=PATH)
@click.argument("labels", metavar="LABELS.csv", type=PATH)
@click.option(
    "--out", type=PATH, default="calibration.json", show_default=True, help="The file to write."
)
@mirrored_option
@predictor_options
def calibrate(model: Path, labels: Path, out: Path, **options: Any) -> None:
    """Fit a correction to one person's gaze.

    LABELS.csv has a row for each image with a known target, under a header such as
    image,screen_x_px,screen_y_px. Take nine targets or more, and several images of each.
    """
    import gazetrain

    found = gazetrain.calibrate(load_predictor(model, [out], options), labels, out)
    click.echo(f"Points: {found.points:,}. Error at them before: {found.error_before_deg:.2f} deg")
    if found.error_after_deg is not None:
        click.echo(
            f"After, with each point left out of its own fit: {found.error_after_deg:.2f} deg"
        )
        if found.error_after_deg > found.error_before_deg:
            click.echo("That is no gain. Check the labels, or take more points.")
    click.echo(f"Wrote {out}")
    print_predict_step(model, options, out)


def print_predict_step(model: Path, options: dict[str, Any], calibration: Path) -> None:
    kept = {"--camera": options["camera"], "--fov": options["fov_deg"]}
    kept |= {"--screen": options["screen"], "--calibration": calibration}
    kept |= {"--landmarker": options["landmarker"]} if options["landmarker"] != "mesh" else {}
    words = (word for option in kept.items() if option[1] for word in option)
    print_next("predict", model, "PHOTO.jpg", *words, *["--mirrored"] * options.get("mirrored", 0))


@click.command(
    epilog=example("gazekit export runs/gaze gaze.onnx", "gazekit export runs/gaze shared")
)
@click.argument("run", type=PATH)
@click.argument("file", metavar="FILE.onnx|FOLDER", type=PATH)
def export(run: Path, file: Path) -> None:
    """Write RUN's model as one ONNX file, or as a run that can be shared.

    `predict` runs an ONNX file without torch. A FOLDER gets a model card, and no face or path.
    """
    import gazetrain

    if file.is_dir() or not file.suffix[1:].isalpha():
        gazetrain.share(run, file)
        click.echo(
            f"Wrote {file}. Its README.md is the model card, with the terms that it inherits."
        )
        return
    exported = gazetrain.export(run, file)
    if exported.metadata.failure:
        click.echo(exported.metadata.failure)
    click.echo(
        f"Wrote {file}: {exported.metadata.model}, {file.stat().st_size / 1e6:,.2f} MB, "
        f"within {exported.difference_deg:.1g} deg of torch"
    )
    for terms in exported.metadata.licences:
        click.echo(f"  Terms: {terms}")
    print_next("predict", file, "PHOTO.jpg")


def load_predictor(model: Path, outputs: list[Path | None], options: dict[str, Any]) -> "Predictor":
    import gazetrain
    from gazedata.common.files import require_apart
    from gazedata.progress import note

    read = [model, *model.glob("*"), *(v for v in options.values() if isinstance(v, Path))]
    require_apart((path for path in outputs if path and not path.is_dir()), read)
    given = {name: value for name, value in options.items() if value is not None}
    predictor = gazetrain.load_predictor(model, **given)
    if failure := predictor.backend.metadata.failure:
        note(failure)
    if predictor.backend.metadata.rendered:
        note("This model was trained on rendered faces: do not trust it on real people.")
    if options["screen"] and not (options["camera"] or options["fov_deg"]):
        note("Without --camera or --fov, a field of view is assumed, and screen points are rough.")
    return predictor


COMMANDS = [predict, calibrate, export]
