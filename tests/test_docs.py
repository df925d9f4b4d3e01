"""The manual's commands and Python examples, run page by page on small rendered stand-ins."""

import functools
import re
import shlex
import shutil
import threading
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
import cv2
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from gazedata import normalize_dataset
from gazedata.synthetic import plan, synthesize
from gazekit_cli.demo import ON_REAL_DATA
from gazekit_cli.main import gazekit
from gazetrain.config import TrainConfig
from gazetrain.models import MODELS, resnet
from gazetrain.models.resnet import ResNet
from gazetrain.training import demo
from support.plugins import isolated, write_my_lab
from support.predictors import labels_of, moving_face, untrained_run, write_table, write_video
from support.rendered import relabelled, rendered_shards

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|&& |-m )gazekit(?:_cli)? (.*)", re.MULTILINE)
SIZE_PX, SUBJECTS, FRAMES = 32, 2, 10

# A cluster, several GPUs, S3 or a camera: commands with these are parsed, and not run.
ONLY_PARSED = (
    "--scheduler",
    "shards/xgaze",
    "s3://",
    "gaze.onnx 0",
    "live",
    "record",
    "shards/people",
)
# What a page takes from earlier pages. Downloads and the user's own files are always there.
EARLIER_WORK = {
    "builtin.md": ["shards/mpii"],
    "comparing.md": ["shards/mpii", "shards/gaze360", "shards/mine"],
    "custom-data.md": ["runs/gaze"],
    "extending.md": ["shards/mpii", "my_lab"],
    "models.md": ["shards/mpii"],
    "predicting.md": ["runs/gaze", "shards/mpii"],
    "python-api.md": ["runs/gaze"],
    "shards.md": ["shards/mpii"],
    "training.md": ["shards/mpii", "shards/300wlp"],
}
DEFAULTS = {
    "synth": {"workers": 1},
    "normalize": {"size_px": SIZE_PX, "workers": 1},
    "pretrain-head": {"trunk": "resnet18"},
}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def commands_in(script):
    lines = COMMAND.findall(script.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def parse(words):
    while words[0] == "--plugin":
        words = words[2:]
    name, *arguments = words
    gazekit.commands[name].make_context(name, arguments)


def write_downloads(folder):
    small = {"subjects": SUBJECTS, "frames": FRAMES, "workers": 1}
    synthesize("mpiifacegaze", folder / "MPIIFaceGaze", **small)
    synthesize("gaze360", folder / "gaze360", **small | {"subjects": 3})
    synthesize("300wlp", folder / "300W_LP", **small | {"frames": 4})
    synthesize("300wlp", folder / "others", seed=1, **small | {"frames": 4})
    (folder / "AFLW2000").mkdir()
    for number, path in enumerate(sorted(folder.glob("others/*/*.mat"))):
        for suffix in (".mat", ".jpg"):
            shutil.copy(path.with_suffix(suffix), folder / f"AFLW2000/image{number:05}{suffix}")
    shutil.rmtree(folder / "others")
    lists = folder / "MPIIGaze/Evaluation Subset/sample list for eye image"
    lists.mkdir(parents=True)
    for shot in plan("mpiifacegaze", subjects=SUBJECTS, frames=FRAMES):
        with (lists / f"{shot.subject}.txt").open("a") as file:
            print(shot.source[4:], "left", file=file)


def write_users_files(folder):
    shots, raw = plan("mpiifacegaze", subjects=1, frames=FRAMES), folder / "MPIIFaceGaze"
    names = ("photo.jpg", "anna/0001.png", "anna/0002.png", "bo/0001.jpg", "bo/0002.jpg")
    for name, shot in zip(names, shots, strict=False):
        (folder / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(folder / name), cv2.imread(str(raw / shot.source)))
    write_video(folder / "clip.mp4", moving_face(2))
    write_table(folder / "points.csv", [labels_of(shot, raw, "screen_px") for shot in shots[:3]])
    camera = cv2.FileStorage(str(folder / "camera.yml"), cv2.FILE_STORAGE_WRITE)
    camera.write("camera_matrix", shots[0].scene.camera.matrix)
    camera.write("distortion_coefficients", torch.zeros(1, 5).numpy())
    camera.release()
    (screen,) = (b for _, name, b in BLOCK.findall(text_of("camera-and-screen.md")) if name)
    (folder / "screen.toml").write_text(screen)


def write_weights(folder):
    save_file(ResNet("resnet18").state_dict(), folder / "imagenet.safetensors")
    hopenet = ResNet("resnet50").state_dict()
    for angle in ("yaw", "pitch", "roll"):
        hopenet[f"fc_{angle}.weight"] = torch.zeros(66, 2048)
        hopenet[f"fc_{angle}.bias"] = torch.zeros(66)
    torch.save(hopenet, folder / "hopenet_robust_alpha1.pkl")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """`given` holds what a user brings, and `made` what the pages make."""
    given, made = tmp_path_factory.mktemp("given"), tmp_path_factory.mktemp("made")
    for write in (write_downloads, write_users_files, write_weights):
        write(given)
    for dataset, raw, out in (
        ("mpiifacegaze", "MPIIFaceGaze", "mpii"),
        ("300wlp", "300W_LP", "300wlp"),
        ("gaze360", "gaze360", "gaze360"),
    ):
        normalize_dataset(dataset, given / raw, made / "shards" / out, size_px=SIZE_PX, workers=1)
    relabelled(rendered_shards(given / "mine", subjects=1, frames=4, seed=3), made / "shards/mine")
    write_my_lab(made / "shards/mpii", made / "my_lab")
    # Of all the models, this one exports fastest.
    untrained_run(made / "runs/gaze", "l2cs", SIZE_PX, trunk="resnet18", input_px=SIZE_PX)
    yield given, made
    shutil.rmtree(given)


@pytest.fixture(scope="module")
def server(stand_ins):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=stand_ins[1] / "shards")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def small(monkeypatch, stand_ins):
    """Tiny faces and models, one epoch, and no download of weights."""
    adjust, weights = TrainConfig.adjust, str(stand_ins[0] / "imagenet.safetensors")
    monkeypatch.setattr(TrainConfig, "adjust", lambda *given: replace(adjust(*given), epochs=1))
    monkeypatch.setattr(resnet, "_cached_or_downloaded", lambda repository: weights)
    for name, value in DEFAULTS["normalize"].items():
        monkeypatch.setitem(normalize_dataset.__kwdefaults__, name, value)
    data = {name: (dataset, 2, 4, seed) for name, (dataset, *_, seed) in demo.DATA.items()}
    monkeypatch.setattr(demo, "DATA", data)
    monkeypatch.setattr(demo, "SIZE_PX", SIZE_PX)
    tiny = replace(MODELS["three-branch"], layout="52M", head_trunk="resnet18")
    with isolated():
        MODELS["three-branch"] = tiny
        yield


@pytest.fixture
def folder(page, stand_ins, tmp_path, monkeypatch, finder):
    given, made = stand_ins
    for path in () if page.startswith("tutorial") else given.iterdir():
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    for name in EARLIER_WORK.get(page, []):
        shutil.copytree(made / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    monkeypatch.undo()
    shutil.rmtree(tmp_path)  # Hundreds of MB of weights, and pytest keeps its folders.


@pytest.mark.parametrize("page", [page for page in PAGES if re.search("```(sh|py)", text_of(page))])
def test_the_page_runs_from_top_to_bottom(page, folder, small, server):
    text = text_of(page).replace("https://data.example.org", server)
    text = text.replace("$SLURM_ARRAY_TASK_ID", "0").replace("--frames 100", "--frames 5")
    for language, title, body in BLOCK.findall(text):
        if title:
            (folder / title).write_text(body)
        elif language == "python":
            exec(compile(body, page, "exec"), {"__name__": "__main__"})
        for words in commands_in(body) if language != "text" else ():
            line = shlex.join(words)
            assert language == "sh", f"Mark the block of `{line}` as sh."
            parse(words)
            if not any(mark in line for mark in ONLY_PARSED):
                result = CliRunner().invoke(
                    gazekit, words, catch_exceptions=False, default_map=DEFAULTS
                )
                assert result.exit_code == 0, f"gazekit {line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_options_in_the_prose_exist(page):
    options = {
        name: {flag for option in command.params for flag in option.opts + option.secondary_opts}
        for name, command in gazekit.commands.items()
    }
    for code in re.findall(r"`([^`]+)`", BLOCK.sub("", text_of(page))):
        first, *words = code.split()
        flags = set(re.findall(r"--[a-z-]+", code)) - {"--help", "--version", "--plugin"}
        if first == "gazekit" and words and words[0][0] != "-":
            assert flags <= options[words[0]], code
        elif first in options or first.startswith("--"):
            assert flags <= options.get(first, set().union(*options.values())), code


def test_the_examples_in_the_help_parse():
    for text in [ON_REAL_DATA, *(command.epilog for command in gazekit.commands.values())]:
        for words in commands_in(re.sub(r"(?m)^ +", "", text)):
            parse(words)
    with pytest.raises(click.NoSuchOption):
        parse(["train", "--shards", "shards/mpii", "--stale"])


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text_of(page))):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / (name or page)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text_of(target.name)))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
