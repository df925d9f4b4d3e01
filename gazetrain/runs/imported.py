"""Other people's checkpoints as runs."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gazedata.common.errors import UsageError
from gazedata.common.files import lock_output_dir, sha256_of
from gazedata.common.serialization import require_same
from gazedata.shards.manifest import Dataset
from gazedata.sources import SOURCES, dataset_name

from ..models.foreign import read_checkpoint
from .lineage import Exposure, Lineage
from .run import RECORD_NAME, Run, Settings, new_run, open_run


def import_weights(
    kind: str,
    file: str | Path,
    out: str | Path,
    *,
    trained_on: Sequence[str] = (),
    held_out: Sequence[str] = (),
) -> Run:
    """Turn a "hopenet", "gazetr" or "l2cs" checkpoint into a run, without running any of its code.

    `trained_on` names the datasets that it has seen: all their subjects, except an official test
    split and those in `held_out`. Without it, the training data is recorded as unknown. The first
    dataset also gives the framing that the weights expect.
    """
    if held_out and not trained_on:
        raise UsageError("--held-out needs --trained-on, to say whose subjects they are.")
    trained_on, held_out = ([x] if isinstance(x, str) else x for x in (trained_on, held_out))
    path, folder = Path(file), Path(out)
    names = [dataset_name(name) for name in trained_on]
    if "gazehub" in names:
        raise UsageError("GazeHub copies two datasets. Use --trained-on mpiifacegaze or gaze360.")
    checkpoint = read_checkpoint(kind.lower(), path)
    lineage = Lineage(licences=(checkpoint.licence,), unknown=() if names else (path.name,))
    for name in names:
        source = SOURCES[name]
        dataset = Dataset(name, source.title, source.family, source.licence, None)
        lineage += Lineage.of(Exposure(dataset, "trained", tuple(held_out), all_but=True))

    framings = SOURCES[names[0]].framings if names else {}
    settings = Settings(
        model=checkpoint.model_name,
        model_options=asdict(checkpoint.config),
        preset="benchmark",
        framing=framings.get("benchmark", checkpoint.framing),
        recipe_name="imported",
        init=f"file {sha256_of(path)[:16]}",
    )
    with lock_output_dir(folder, RECORD_NAME):
        if (folder / RECORD_NAME).exists():
            earlier = open_run(folder).record
            require_same(
                folder,
                vars(earlier.settings) | vars(earlier.lineage),
                vars(settings) | vars(lineage),
            )
        run = new_run(folder, settings, {"init": str(path)}, lineage)
        run.save()
        return run.finish(checkpoint.weights, epoch=0)
