"""Commands about the models themselves."""

from pathlib import Path
from typing import Any

import click

from .options import PATH, json_option, size_option
from .output import example, print_next, print_table


@click.command(epilog=example("gazekit models --size 128"))
@size_option
@json_option
def models(size_px: int, as_json: bool) -> None:
    """List the gaze models. Each has its parameters, and its multiply-adds for one face."""
    from gazedata.common.serialization import to_json
    from gazetrain.models import all_models
    from gazetrain.models.base import check_size
    from gazetrain.models.cost import known_cost

    check_size(size_px)
    costs = {name: known_cost(config, size_px) for name, config in all_models().items()}
    if as_json:
        click.echo(to_json(costs, indent=2))
        return
    rows: list[tuple[str, int | None, float | None]] = []
    for name, cost in costs.items():
        if cost is None:
            rows.append((name, None, None))
            continue
        rows.append((name, cost.parameters, cost.multiply_adds / 1e9))
        if cost.parameters_without_head_trunk != cost.parameters:
            without = (
                cost.parameters_without_head_trunk,
                cost.multiply_adds_without_head_trunk / 1e9,
            )
            rows.append(("  without the ResNet50 trunk", *without))
    print_table(["model", "parameters", f"G MACs at {size_px} px"], rows)
    print_next("train", "--shards", "SHARDS", "--model", "NAME")


@click.command(
    epilog=example("gazekit import-weights hopenet hopenet.pkl runs/head --trained-on 300wlp")
)
@click.argument("kind", type=click.Choice(["hopenet", "gazetr", "l2cs"], case_sensitive=False))
@click.argument("file", type=PATH)
@click.argument("out", type=PATH)
@click.option(
    "--trained-on",
    multiple=True,
    metavar="DATASET",
    help="A dataset that the weights have seen, for the leak guard.  [default: unknown]",
)
@click.option("--held-out", multiple=True, metavar="ID", help="A subject whom they have not seen.")
def import_weights(kind: str, file: Path, out: Path, **options: Any) -> None:
    """Turn the authors' checkpoint FILE into the run OUT. No code in the file is run."""
    import gazetrain

    run = gazetrain.import_weights(kind, file, out, **options)
    unknown = ", whose training data is unknown" * bool(run.record.lineage.unknown)
    click.echo(f"Wrote {out}: a {run.settings.model} run{unknown}")
    option = "--init" if run.settings.task == "gaze" else "--head"
    print_next("train", "--shards", "SHARDS", option, out)


COMMANDS = [models, import_weights]
