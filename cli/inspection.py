"""The command that looks into shards."""

from pathlib import Path

import click

from .options import json_option
from .output import example, print_table, print_training_step

MAX_LISTED_SUBJECTS = 20


@click.command(epilog=example("gazekit inspect shards/mpii --report mpii.html"))
@click.argument("shards")
@json_option
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write a page with the labels drawn on faces, and maps of them.",
)
def inspect(shards: str, as_json: bool, report: Path | None) -> None:
    """Check SHARDS' hashes, and its labels against its images.

    SHARDS is a folder that `normalize` wrote, or tar files in it by glob or brace pattern.
    It may be an https:// or s3:// URL. The exit status is 1 if the images contradict the labels.
    """
    from gazedata.common.serialization import to_json
    from gazedata.inspection import inspect_shards
    from gazedata.inspection.tables import count_tables, evidence_table, facts, range_table
    from gazedata.shards.urls import parse_location

    found = inspect_shards(shards, report=report)
    check = found.label_check
    contradiction = click.ClickException(f"The labels contradict the images. {check.reason}")
    if as_json:
        click.echo(to_json(found))
        if check.verdict == "inconsistent":
            raise contradiction
        return
    for name, text in facts(found).items():
        click.echo(f"{name:<10}{text}")
    evidence = evidence_table(check, MAX_LISTED_SUBJECTS)
    for table in (*count_tables(found, MAX_LISTED_SUBJECTS), range_table(found), evidence):
        if table.rows:
            click.echo(f"\n{table.caption}")
            print_table(table.header, table.rows)
    click.echo(f"\nWrote {report}" if report else "")
    if check.verdict == "inconsistent":
        raise contradiction
    click.echo(f"The labels are {check.verdict}: {check.reason}")
    print_training_step(parse_location(shards), found.labelled, found.settings.framing.size_px)
