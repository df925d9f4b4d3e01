"""A folder or a report is gazekit's by its content, and not by its name."""

import shutil
from pathlib import Path

import pytest

import gazedata
from gazedata import GazekitError
from gazedata.common.files import lock_output_dir
from gazedata.common.ownership import INSPECTION_REPORT, require_replaceable

RELEASED = {
    "commands.txt": "gazekit synth 300wlp 'my demo/raw/heads' --subjects 80 --frames 16 --seed 0\n",
    "comparison.json": '{\n "format_version": 1,\n "benchmarks": [\n',
    "gazekit-synth.json": '{"dataset": "300wlp", "seed": 0, "subjects": 8, "frames": 1, '
    '"finished": false}\n',
}
SEALED = ["manifest.json", "run.json", "crossval.json"]


@pytest.mark.parametrize("name", [*RELEASED, *SEALED, ".journal.jsonl"])
@pytest.mark.parametrize("text", ["", '{"format_version": 1, "mine": 2}', "gazekit train\n"])
def test_a_users_file_with_our_name_claims_nothing(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(GazekitError, match="did not write"), lock_output_dir(tmp_path, name):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {name, "report.html"}


@pytest.mark.parametrize("name", [*RELEASED, *SEALED])
def test_a_folder_from_the_first_release_is_claimed(tmp_path, name):
    if name in RELEASED:
        (tmp_path / name).write_text(RELEASED[name])
    else:
        shutil.copy(Path(__file__).parent / "format_v1" / name, tmp_path)
    with lock_output_dir(tmp_path, name):
        assert (tmp_path / ".lock").exists()


def test_an_inspection_report_is_told_from_other_pages(people, tmp_path):
    gazedata.inspect_shards(people, report=(page := tmp_path / "page.html"))
    require_replaceable(page, INSPECTION_REPORT)
    page.write_text("<!doctype html><title>Shards of glass</title>")
    with pytest.raises(GazekitError, match="not replaced"):
        require_replaceable(page, INSPECTION_REPORT)
