"""Commands that make shards."""

from pathlib import Path
from typing import Any

import click

from .options import PATH, camera_options, mirrored_option, size_option
from .output import example, print_next, print_training_step

NAMED_DAMAGED = 10

workers_option = click.option(
    "--workers", type=click.IntRange(min=1), help="Processes to use.  [default: one a core]"
)


@click.command(epilog=example("gazekit synth mpiifacegaze raw/ --subjects 6 --frames 200"))
@click.argument("dataset")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--subjects", default=15, show_default=True, help="People, recordings or photos.")
@click.option("--frames", default=100, show_default=True, help="Frames a subject.")
@click.option("--seed", default=0, show_default=True, help="Another seed draws other people.")
@workers_option
def synth(dataset: str, folder: Path, **options: Any) -> None:
    """Render faces in a dataset's raw layout.

    With them you can try gazekit without a download. DATASET is mpiifacegaze, gaze360 or 300wlp.
    """
    from gazedata.common.errors import counted
    from gazedata.synthetic import synthesize

    synthesize(dataset, folder, **options)
    subjects = counted(options["subjects"], "rendered subject")
    click.echo(f"Wrote {subjects} of {counted(options['frames'], 'frame')} to {folder}")
    print_next("normalize", dataset, folder, f"{folder}-shards")


@click.command(epilog=example("gazekit normalize mpiifacegaze MPIIFaceGaze/ shards/mpii"))
@click.argument("dataset")
@click.argument("raw", type=PATH)
@click.argument("out", type=PATH)
@click.option(
    "--preset",
    type=click.Choice(["normalized", "benchmark"], case_sensitive=False),
    help="benchmark makes the crops and labels that published tables use.  "
    "[default: normalized; gazehub has only benchmark]",
)
@size_option
@click.option(
    "--evaluation-lists",
    type=PATH,
    metavar="DIR",
    help="MPIIGaze's lists, which pick MPIIFaceGaze's 15 x 3,000 published samples.",
)
@click.option(
    "--max-damaged",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    metavar="FRACTION",
    help="Fail if more of the frames than this are damaged.",
)
@click.option("--prune", is_flag=True, help="Remove the samples in OUT that RAW no longer gives.")
@camera_options
@mirrored_option
@workers_option
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Use this Dask cluster, whose workers see RAW and OUT at the same paths.",
)
def normalize(dataset: str, raw: Path, out: Path, **options: Any) -> None:
    """Crop the faces in RAW into WebDataset shards in OUT.

    DATASET is mpiifacegaze, gaze360, columbia, 300wlp, aflw2000 or biwi or, for faces that are
    already cropped, mpiifacegaze-normalized, eth-xgaze, gazehub, eyediap or rt-gene.
    RAW is its folder or its zip file.
    For your own images, DATASET is custom and RAW a table; the options from --camera to
    --mirrored are for that alone. Run again, the command writes only what is missing or out of
    date, and removes no sample without --prune.
    """
    from gazedata import normalize_dataset
    from gazedata.common.errors import counted

    summary = normalize_dataset(dataset, raw, out, **options)
    manifest = summary.manifest
    subjects = {subject for subject, _ in manifest.counts()}
    click.echo(
        f"{manifest.dataset}: kept {manifest.kept:,} of {counted(manifest.listed, 'frame')}, "
        f"from {counted(len(subjects), 'subject')}"
    )
    for kind, counts in (("filtered", manifest.filtered), ("damaged", manifest.damaged)):
        for reason, count in counts.items():
            click.echo(f"  {count:,} {kind}: {reason}")
    for skip in summary.damaged[:NAMED_DAMAGED]:
        click.echo(f"    {skip}")
    if manifest.kept < manifest.listed:
        click.echo(f"  {out / 'skipped.csv'} names each of them")
    if unrotated := manifest.unrotated:
        click.echo(f"  {unrotated:,} kept unrotated: no usable eye line")
    if manifest.labelled["gaze"] and (unlabelled := manifest.kept - manifest.labelled["gaze"]):
        click.echo(f"  {unlabelled:,} kept without a gaze label")
    if summary.samples_removed:
        removed = counted(summary.samples_removed, "sample")
        click.echo(f"Removed {removed} that the raw files no longer give")
    shards = counted(len(manifest.shards), "shard")
    if summary.shards_written:
        click.echo(f"Wrote {summary.shards_written:,} of {shards} to {out}")
    else:
        click.echo(f"{out} is up to date, with {shards}")
    if summary.comparability:
        click.echo(summary.comparability)
    print_training_step(out, manifest.labelled, manifest.settings.framing.size_px)


COMMANDS = [synth, normalize]
