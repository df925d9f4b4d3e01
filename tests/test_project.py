"""The rules of the whole: import direction, light start-up, and help for every command."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gazekit_cli.main import gazekit
from support.commands import run

ROOT = Path(__file__).parents[1]


def imported_by(package):
    names = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module.partition(".")[0])
    return names


def modules_after(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gazekit_cli", *map(str, arguments)]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


def test_imports_go_one_way():
    assert {"gazedata", "torch"} <= imported_by("gazetrain")
    assert not imported_by("gazedata") & {"gazetrain", "gazekit_cli", "torch", "click", "pickle"}
    assert not imported_by("gazetrain") & {"gazekit_cli", "click"}


def test_the_renderer_shares_no_geometry_with_the_normalizer():
    """Or a wrong sign in both would pass every test on rendered faces."""
    paths = (ROOT / "gazedata/synthetic").glob("*.py")
    source = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    borrowed = set(re.findall(r"from (?:\.\.|gazedata\.?)(\w*)", source))
    assert borrowed == {"common", "progress"}


def test_help_and_normalize_start_light(people, tmp_path):
    assert not modules_after("--help") & {"numpy", "cv2", "torch"}
    normalizing = modules_after("normalize", "mpiifacegaze", people.parent / "raw", tmp_path)
    assert "cv2" in normalizing
    assert "torch" not in normalizing


@pytest.mark.parametrize("name", gazekit.commands)
def test_each_help_has_an_example_and_explains_every_option(name):
    assert f"gazekit {name}" in run(name, "--help").stdout.partition("Example:")[2]
    options = [p for p in gazekit.commands[name].params if p.param_type_name == "option"]
    assert all(option.help for option in options)


def test_models_are_listed_with_both_totals():
    listing = run("models").stdout
    assert "41,935,806" in listing
    assert "18,427,774" in listing


LAYERS = {
    "gazedata": ["common", "faces", "sources", "shards", "build", "pages", "inspection"],
    "gazetrain": [
        "models",
        "runs",
        "data",
        "inference",
        "reports",
        "evaluation",
        "training",
        "webcam",
    ],
}


@pytest.mark.parametrize("package", LAYERS)
def test_each_folder_imports_only_the_folders_below_it(package):
    folders = LAYERS[package]
    for number, folder in enumerate(folders):
        for path in (ROOT / package / folder).glob("*.py"):
            used = set(re.findall(r"from \.\.(\w+)", path.read_text(encoding="utf-8")))
            assert not used & set(folders[number:]), path
