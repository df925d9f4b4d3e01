"""Checking and describing finished shards before training on them."""

from pathlib import Path

from ..common.errors import UsageError
from ..common.ownership import INSPECTION_REPORT, require_replaceable
from ..shards.index import open_shards
from .label_check import check_labels
from .summary import Inspection, measure_angles, summarize

__all__ = ["Inspection", "inspect_shards"]


def inspect_shards(location: str | Path, *, report: str | Path | None = None) -> Inspection:
    """Check every hash of a shard folder or tar pattern, count its samples and measure its labels.

    `report` names an HTML file to write as well, with faces and maps of the labels. A shard that
    differs from the manifest raises `GazekitError`. A sample of the labels is checked against the
    images; see the result's `label_check`.
    """
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page: end its name in .html, unlike {report}.")
    if report is not None:
        require_replaceable(Path(report), INSPECTION_REPORT)
    shards = open_shards(location, verify=True)
    angles = measure_angles(shards)
    checked = check_labels(shards)
    inspection = summarize(shards, angles, checked.check)
    if report is not None:
        from ..pages import write_page
        from .report import inspection_page

        write_page(report, inspection_page(inspection, shards, angles, checked))
    return inspection
