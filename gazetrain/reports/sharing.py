"""A copy of a run that can be published: no face, no path, and a model card."""

import shutil
from dataclasses import replace
from pathlib import Path

from gazedata.common.errors import GazekitError, counted
from gazedata.common.files import atomic_path, lock_output_dir, write_atomically
from gazedata.pages import Block, Facts, Note, Page, Paragraph, Section, Table

from ..runs.builtin import open_model_run
from ..runs.run import METRICS_NAME, RECORD_NAME, WEIGHTS_NAME, Run, RunLocation, open_run
from ..runs.scores import current_evaluations
from .exports import to_markdown

CARD_NAME = "README.md"


def share(run: RunLocation, out: str | Path) -> Run:
    """Write the run's weights, record and model card into the new folder `out`."""
    run, folder = open_model_run(run), Path(out)
    run.weights()  # Refuses an unfinished or a damaged run.
    shared = Run(folder, replace(run.record, origins=run.record.short_origins))
    with lock_output_dir(folder, RECORD_NAME):
        if (folder / RECORD_NAME).exists() and open_run(folder).record != shared.record:
            raise GazekitError(f"{folder} holds another run. Name a new or empty folder.")
        shared.save()  # First, as it marks the folder as ours.
        for name in (WEIGHTS_NAME, METRICS_NAME):
            if (run.folder / name).exists():
                with atomic_path(folder / name) as partial:
                    shutil.copyfile(run.folder / name, partial)
        if not (folder / CARD_NAME).exists():  # The user may have added to it.
            write_atomically(folder / CARD_NAME, to_markdown(model_card(run)))
    return shared


def model_card(run: Run) -> Page:
    settings, lineage, framing = run.settings, run.record.lineage, run.settings.framing
    data = [
        f"{each.role} on {each.dataset}"
        + ("" if each.all_but else f" ({counted(len(each.subjects), 'subject')})")
        for each in lineage.exposures
    ]
    data += [f"unknown, through {name}" for name in lineage.unknown]
    facts = {
        "Data": "; ".join(data) or "none",
        "Terms": "; ".join(lineage.licences) or "none inherited",
        "Recipe": f"{settings.recipe_name}, with {settings.recipe}" if settings.recipe else "none",
        "Input": f"uint8 RGB faces of {framing.size_px} px that show {framing.width_mm:g} mm, with "
        f"the roll {'removed' if framing.remove_roll else 'kept'} (preset {settings.preset})",
        "Output": "a head rotation"
        if settings.task == "head-pose"
        else f"a gaze direction, with {framing.gaze_labels} labels",
    }
    if settings.known_config and (inputs := run.load_model().inputs):
        facts["Further inputs"] = f"{', '.join(inputs)}, which gazekit predict supplies"
    if plugins := run.record.short_origins.get("plugins"):
        facts["Needs"] = f"gazekit {plugins}"
    rows = [
        [
            e.description,
            s.role,
            len(s.subjects),
            s.samples,
            s.mean_error_deg,
            s.constant_error_deg,
            s.screen and s.screen.mean_error_mm,
        ]
        for e in current_evaluations(run)
        for s in [e.scores]
    ]
    header = ["Data", "Role", "Subjects", "Samples", "Error", "Mean baseline", "Screen, mm"]
    scores: Block = Table(header, rows, "Mean errors in degrees, on people it was not trained on.")
    failures = [Note(run.result.failure)] if run.result.failure else []
    return Page(
        f"{settings.model}, trained with gazekit {run.record.versions.get('gazekit', '')}",
        "Pass this folder as the model to gazekit predict, evaluate or export.",
        [
            Section("", [*failures, Facts(facts)]),
            Section("Scores", [scores if rows else Paragraph("It has not been evaluated.")]),
        ],
    )
