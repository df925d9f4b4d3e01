"""Commands that end in a table of results."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .launch import spread
from .options import PATH, devices_option, gaze_model_options, shards_option, training_options
from .output import example, print_next, print_table
from .training import GAZE_RECIPES

if TYPE_CHECKING:
    from gazetrain import Comparison


class CommaList(click.ParamType):
    name = "list"

    def __init__(self, item: click.ParamType) -> None:
        self._item = item

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        words = [word.strip() for word in value.split(",")]
        if not all(words):  # In a job array, an unset variable must not come to mean "all".
            self.fail(f"{value!r} has an empty item. Write a list such as 0,1,2.", param, ctx)
        return [self._item.convert(word, param, ctx) for word in words]


@click.command(epilog=example("gazekit crossval --shards shards/mpii --out runs/three-branch"))
@shards_option
@click.option(
    "--out", type=PATH, required=True, metavar="DIR", help="For the folds and the report."
)
@gaze_model_options
@click.option("--k", type=int, metavar="N", help="N folds of whole subjects.  [default: one each]")
@click.option(
    "--folds",
    type=CommaList(click.STRING),
    metavar="p00,p01",
    help="Only these, by name or by number from 0. Jobs may share --out.  [default: all]",
)
@click.option(
    "--seeds",
    type=CommaList(click.INT),
    metavar="0,1,2",
    help="Train each fold with each of these.",
)
@training_options(GAZE_RECIPES)
@devices_option("every GPU")
def crossval(
    shards: tuple[str, ...],
    out: Path,
    folds: list[str] | None,
    seeds: list[int] | None,
    devices: int | None,
    **options: Any,
) -> None:
    """Cross-validate by subject: train and score every fold.

    The folds are the subjects of the first --shards, and the report goes into --out.
    Run again, the command resumes.
    """
    import gazetrain
    from gazetrain.cuda import usable_gpu_count

    if devices is None and options["device"] in (None, "cuda"):
        folds_to_do = len(folds) * len(seeds or [0]) if folds else usable_gpu_count()
        devices = min(usable_gpu_count(), folds_to_do)
    spread(devices)
    print_comparison(
        gazetrain.crossval(shards, out, folds=folds or (), seeds=seeds or (), **options)
    )
    print_next("compare", out, "OTHER_RUN", "--out", "comparison")


@click.command(epilog=example("gazekit compare runs/three-branch runs/gazetr --out comparison"))
@click.argument("runs", nargs=-1, required=True, metavar="[NAME=]RUN...")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="For the report.")
@click.option(
    "--builtin/--no-builtin",
    default=True,
    help="Give the cross-dataset table a row for the builtin model.  [default: yes]",
)
def compare(runs: tuple[str, ...], out: Path, builtin: bool) -> None:
    """Make tables and figures across runs.

    Each RUN is a crossval folder or an evaluated run. NAME names its row.
    """
    import gazetrain
    from gazetrain.evaluation.compare import FIGURES_NAME

    named = (("", run) if Path(run).exists() else run.rpartition("=")[::2] for run in runs)
    names, folders = zip(*named, strict=True)
    print_comparison(gazetrain.compare(folders, out, names=names, builtin=builtin))
    click.echo(f"The figures are in {out / FIGURES_NAME}, as PDF and PNG files.")


def print_comparison(comparison: "Comparison") -> None:
    from gazedata.common.errors import counted
    from gazetrain.evaluation.compare import FILE_NAMES
    from gazetrain.reports import tables
    from gazetrain.reports.pages import APART

    for text in (text for benchmark in comparison.benchmarks for text in benchmark.failures):
        click.echo(text)
    if len(comparison.benchmarks) > 1:
        click.echo(f"{APART}\n")
    for benchmark in comparison.benchmarks:
        protocol = benchmark.protocol
        people = counted(protocol.subjects, "subject")
        click.echo(f"{protocol.title}: {counted(protocol.samples, 'sample')} of {people}")
        for make in (tables.errors, tables.subsets, tables.differences):
            for table in make(benchmark):
                click.echo(table.caption)
                print_table(table.header, table.rows)
        for text in benchmark.notes:
            click.echo(f"Note: {text}")
        click.echo()
    for table in (matrix.table() for matrix in comparison.matrices):
        click.echo(table.caption.replace(" The lowest is bold.", ""))
        print_table(table.header, table.rows)
        click.echo()
    page, *others = *FILE_NAMES, *["matrix.tex", "matrix.csv"] * bool(comparison.matrices)
    click.echo(f"Wrote {comparison.folder / page}, and beside it {', '.join(others)}")


COMMANDS = [crossval, compare]
