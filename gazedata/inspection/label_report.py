"""The label check as tables, plots and faces."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from ..geometry import facing_direction
from ..pages import Block, Chart, Gallery, Note, Paragraph, Portrait
from ..shards.index import Shards
from .label_check import LABELS, CheckedLabels, Estimate
from .tables import evidence_table

WORST_FACES, MAX_LISTED_FINDINGS = 12, 200
_COLORS = {"inconsistent": "#d62728", "unchecked": "#999999", "consistent": "#3f83c9"}


def label_blocks(checked: CheckedLabels, shards: Shards) -> Iterator[Block]:
    check = checked.check
    text = f"The labels are {check.verdict}: {check.reason}"
    yield Note(text) if check.verdict == "inconsistent" else Paragraph(text)
    for label, name in LABELS.items():
        if any(each.label == label for each in check.evidence):
            caption = f"The {name} in the real camera's frame. Right labels rise along the line."
            yield Chart(partial(_draw, checked, label), caption, size_in=(11, 4.4))
    if check.evidence:
        yield evidence_table(check, MAX_LISTED_FINDINGS)
        yield Gallery(_worst(checked, shards), "Where labels and estimates differ most.")


def _draw(checked: CheckedLabels, label: str, figure: Figure) -> None:
    verdicts = {e.subject: e.finding.verdict for e in checked.check.evidence if e.label == label}
    for axis, (axes, angle) in enumerate(zip(figure.subplots(1, 2), ("pitch", "yaw"), strict=True)):
        for verdict, color in reversed(_COLORS.items()):
            subjects = (name for name in verdicts if verdicts[name] == verdict)
            own = [each for name in subjects for each in checked.estimates[name, label]]
            if own:
                points_deg = np.array([(e.label_deg[axis], e.estimate_deg[axis]) for e in own])
                axes.scatter(*points_deg.T, s=9, color=color, alpha=0.6, lw=0, label=verdict)
        axes.axline((0, 0), slope=1, color="black", lw=0.8)
        axes.set(xlabel=f"labelled {angle}, degrees", ylabel=f"{angle} in the image, degrees")
    axes.legend(title="Subjects")


def _worst(checked: CheckedLabels, shards: Shards) -> list[Portrait]:
    def distance_deg(estimate: Estimate) -> float:
        return float(np.hypot(*(estimate.label_deg - estimate.estimate_deg)[:2]))

    evidence = checked.check.evidence
    shown = [each for each in evidence if each.finding.cause] or evidence
    pairs = [(e.label, each) for e in shown for each in checked.estimates[e.subject, e.label]]
    portraits = []
    for label, estimate in sorted(pairs, key=lambda pair: -distance_deg(pair[1]))[:WORST_FACES]:
        sample = shards[estimate.position]
        both = {"label": getattr(sample.labels, label), "estimate": estimate.in_crop}
        arrows = {k: v if label == "gaze" else facing_direction(v) for k, v in both.items()}
        caption = f"{LABELS[label]}: {distance_deg(estimate):.0f}° apart\n{sample.key}"
        portraits.append(Portrait(sample.jpeg, caption, arrows, None, sample.labels.eye_centers_px))
    return portraits
