"""The builtin model as a run, for the commands that keep their results in one."""

from dataclasses import asdict
from pathlib import Path

from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import require_same
from gazedata.faces.builtin import BUILTIN, FRAMING, TERMS, builtin_checksum, is_builtin

from ..models import BUILTIN_MODEL, find_model
from .lineage import Lineage
from .run import RECORD_NAME, Run, RunLocation, Settings, new_run, open_run

BUILTIN_RUN = Path("runs") / BUILTIN


def open_model_run(run: RunLocation) -> Run:
    """A run, or "builtin", which is written to `BUILTIN_RUN` unless it is there."""
    if isinstance(run, Run):
        return run
    return builtin_run(BUILTIN_RUN) if is_builtin(run) else open_run(run)


def builtin_run(folder: Path) -> Run:
    config, init = find_model(BUILTIN_MODEL), f"{BUILTIN} {builtin_checksum()[:16]}"
    settings = Settings(BUILTIN_MODEL, asdict(config), "normalized", FRAMING, BUILTIN, init=init)
    with lock_output_dir(folder, RECORD_NAME):
        if (folder / RECORD_NAME).exists():
            require_same(folder, (earlier := open_run(folder)).settings, settings)
            if earlier.record.result:
                return earlier
        assert config.pretrained is not None
        config.pretrained.load(model := config.build(FRAMING.size_px))
        run = new_run(folder, settings, {"init": BUILTIN}, Lineage(licences=(TERMS,)))
        run.save()
        return run.finish(model.state_dict(), epoch=0)
