"""A newcomer's first command."""

from pathlib import Path

import click

from .options import PATH
from .output import example
from .results import print_scores

ON_REAL_DATA = """
Next, on real downloads (docs/datasets.md says where to get them):
  gazekit normalize 300wlp 300W_LP/ shards/300wlp
  gazekit normalize mpiifacegaze MPIIFaceGaze/ shards/mpii
  gazekit pretrain-head
  gazekit train --shards shards/mpii --test-subject p00
  gazekit evaluate runs/gaze --shards shards/mpii"""


@click.command(epilog=example("gazekit demo"))
@click.argument("folder", metavar="[DIR]", type=PATH, default="gazekit-demo")
def demo(folder: Path) -> None:
    """Run the whole chain on rendered faces, offline.

    It takes a few minutes. Everything goes into DIR, by default gazekit-demo.
    """
    import gazetrain

    print_scores(gazetrain.demo(folder))
    click.echo(f"Wrote {folder / 'report.html'}: open it in a browser.")
    click.echo(ON_REAL_DATA)
