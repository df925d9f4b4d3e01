import shlex

from gazetrain.training import demo
from support.browser import load_page
from support.commands import run


def test_the_demo_is_its_printed_commands_and_needs_no_network(tmp_path, monkeypatch):
    small = {name: (dataset, 4, 8, seed) for name, (dataset, *_, seed) in demo.DATA.items()}
    monkeypatch.setattr(demo, "DATA", small)
    monkeypatch.setattr(demo, "SIZE_PX", 32)
    monkeypatch.setattr(demo, "GAZE_EPOCHS", 2)
    monkeypatch.setattr("socket.socket.connect", None)
    folder = tmp_path / "<script> demo"
    result = run("demo", folder)
    assert "Mean test error" in result.stdout
    assert "gazekit normalize mpiifacegaze" in result.stdout

    page = load_page(folder / "report.html")
    assert {"Training", "Predicted against true", "How"} <= set(page.texts("h2"))
    # Any other setting would be refused, so each printed command is the one that ran.
    commands = [line[2:] for line in result.stderr.splitlines() if line.startswith("$ gazekit")]
    assert len(commands) == 9
    again = "".join(run(*shlex.split(command)[1:]).output for command in commands)
    assert again.count("already finished") == 2
    assert again.count("up to date") == 3
