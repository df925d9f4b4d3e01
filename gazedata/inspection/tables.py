"""An inspection in words and tables, which the terminal and the page share."""

from dataclasses import astuple

from ..common.errors import counted
from ..pages import Table
from .label_check import LABELS, LabelCheck
from .summary import DIRECTIONS, Inspection

_LABEL_NAMES = {"gaze": "gaze", "head_rotation": "head pose", "eye_centers_px": "eye centres"}


def facts(found: Inspection) -> dict[str, str]:
    seed = f" (seed {found.dataset.rendering_seed})" if found.rendered else ""
    lists = ", with the evaluation lists" if found.settings.evaluation_lists else ""
    labels = (f"{_LABEL_NAMES[name]} on {n:,}" for name, n in found.labelled.items() if n)
    unrotated = f"{found.unturned:,} kept with their roll, having no usable eye line"
    lines = {
        "Dataset": f"{found.dataset}{seed}",
        "Licence": found.dataset.licence,
        "Preset": f"{found.settings.preset}{lists}",
        "Framing": _framing(found),
        "Samples": f"{found.samples:,} from {counted(found.subjects, 'subject')}",
        "Labels": ", ".join(labels) or "none",
        "Unrotated": unrotated if found.unturned else "",
        "Shards": f"{found.shards:,} of {found.shards_in_folder:,} in {found.folder}, "
        f"{found.size_bytes / 1e6:,.2f} MB; every hash matches",
    }
    return {name: text for name, text in lines.items() if text}


def count_tables(found: Inspection, max_subjects: int) -> list[Table]:
    """By split, by subject if there are few enough to read, and by the reason for a skip."""
    splits = Table(
        ["Split", "Samples", "Subjects", "Fewest", "Median", "Most"],
        [(count.split or "none", *astuple(count)[1:]) for count in found.by_split],
        "By split, with the fewest, median and most samples of one subject."
        + (" --json lists every subject." if found.subjects > max_subjects else ""),
    )
    listed = [_subjects(found)] if found.subjects <= max_subjects else []
    return [splits, *listed, _skips(found)]


def describe_subsample(found: Inspection) -> str:
    """Which samples were measured."""
    is_exact = found.measured == found.samples
    return "every sample" if is_exact else f"an even subsample of {found.measured:,}"


def angle_name(key: str) -> str:
    """Such as "facing yaw" for `head_yaw`."""
    direction, _, angle = key.partition("_")
    return f"{DIRECTIONS[direction]} {angle}"


def range_table(found: Inspection) -> Table:
    return Table(
        ["Angle", "Min", "5%", "Median", "95%", "Max"],
        [(angle_name(name), *map(_round_deg, astuple(r))) for name, r in found.ranges.items()],
        f"Labels in degrees, over {describe_subsample(found)}. "
        "Positive is up, the image's left, or clockwise.",
    )


def _subjects(found: Inspection) -> Table:
    rows = [(group.subject, group.split or "none", group.samples) for group in found.by_subject]
    return Table(["Subject", "Split", "Samples"], rows, "By subject.")


def _skips(found: Inspection) -> Table:
    skips = [
        (f"{kind}: {reason}", count)
        for kind, counts in (("filtered", found.filtered), ("damaged", found.damaged))
        for reason, count in counts.items()
    ]
    kept = found.listed - sum(count for _, count in skips)
    return Table(
        ["Outcome", "Frames"],
        [("kept", kept), *skips],
        f"Of {counted(found.listed, 'frame')} listed for the whole folder."
        + (" skipped.csv names each one left out." if skips else ""),
    )


def _framing(found: Inspection) -> str:
    framing = found.settings.framing
    parts = (
        f"{framing.width_mm:g} mm in {framing.size_px} px",
        framing.below_center_mm and f"{framing.below_center_mm:g} mm below the face centre",
        "roll removed" if framing.remove_roll else "roll kept",
        not framing.correct_lens and "lens not corrected",
        found.labelled["gaze"] and f"gaze by the {framing.gaze_labels} method",
    )
    return ", ".join(str(part) for part in parts if part)


def _round_deg(angle_deg: float) -> float:
    return round(angle_deg, 2) + 0.0  # Never -0.00.


def evidence_table(check: LabelCheck, most_rows: int) -> Table:
    """The contradictions come first."""
    rows = [
        [
            each.subject,
            LABELS[each.label],
            f.samples,
            f.pitch_correlation,
            f.yaw_correlation,
            f.verdict,
        ]
        for each in sorted(check.evidence, key=lambda each: (not each.finding.cause, each.label))
        for f in [each.finding]
    ]
    caption = "The correlation of the labels with what the images show"
    caption += f", in {most_rows} of {len(rows):,} rows." if len(rows) > most_rows else "."
    return Table(
        ["Subject", "Label", "Samples", "Pitch", "Yaw", "Verdict"], rows[:most_rows], caption
    )
