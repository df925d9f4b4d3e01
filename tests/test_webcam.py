"""`record` and `live`, in a real browser with a fake camera."""

import asyncio
import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import aiohttp
import numpy as np
import pytest

import gazetrain
from gazedata import normalize_dataset, open_shards
from gazedata.geometry import angle_between_deg
from gazedata.images import encode_jpeg, read_photo
from gazedata.normalize import gaze_in_camera
from gazedata.sources.label_table import read_label_table
from gazedata.synthetic import render
from gazedata.synthetic.scene import Avatar
from gazetrain.webcam.server import MAX_MESSAGE_BYTES
from gazetrain.webcam.session import Setup, spread_dots
from support.commands import run
from support.webcam import FOV_DEG, SCREEN_MM, Sitter, chromium, serving

MIDDLE = (0.5, 0.5)


@pytest.fixture(scope="module")
def browser(finder):
    with chromium() as launched:
        yield launched


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(sitter, name):
    """Set GAZEKIT_SCREENSHOTS to a folder, to look at every state of the page."""
    if folder := os.environ.get("GAZEKIT_SCREENSHOTS"):
        sitter.page.screenshot(path=f"{folder}/{name}.png")


def test_record_normalize_train_and_live_in_a_row(browser):
    sitters = {}
    sessions = {"anna/001": (1, 1), "anna/002": (1.5, 1), "o'bo/001": (1, 2), "o'bo/002": (1.5, 2)}
    for session, (zoom, ratio) in sessions.items():
        name = session.partition("/")[0].title()
        with serving("record", "mine", "--subject", name, "--dots", 3, "--fov", FOV_DEG) as served:
            sitters[session] = sitter = Sitter.at(
                browser,
                served.address,
                zoom,
                ratio,
                person=Avatar.draw(len(name) + name.count("'")),
            )
            sitter.look(MIDDLE)
            sitter.sees(str(Path("mine").absolute()))
            for part, text in {"start": "You are sitting well", "halfway": "slowly turn"}.items():
                sitter.sees(text)
                picture(sitter, f"record-{part}")
                sitter.press()
                sitter.follow()
            sitter.sees("12 pictures are saved")
            picture(sitter, "record-done")
            assert "Next: gazekit normalize custom mine/labels.csv" in served.stop(False)[0]
            sitter.page.close()

    run("normalize", "custom", "mine/labels.csv", "shards", "--workers", 1)
    shards, errors_deg = open_shards("shards"), []
    for sample in shards:
        scene = sitters[sample.source[:8]].scene_in(read_photo(Path("mine", sample.source)))
        label = gaze_in_camera(sample.labels, shards.manifest.settings.framing)
        errors_deg.append(angle_between_deg(label, scene.gaze))
    print(f"Labels are off by {np.mean(errors_deg):.2f} degrees, and at most {max(errors_deg):.2f}")
    assert len(errors_deg) == 48 and np.mean(errors_deg) < 1 and max(errors_deg) < 2
    assert [path.name for path in Path("mine").glob("*.toml")] == ["screen.toml"]
    assert "Points: 6" in run("calibrate", "builtin", "mine/anna/labels.csv").stdout

    run("train", "--shards", "shards", "--all-subjects", "--epochs", 1, "--out", "runs/mine")
    with serving("live", "runs/mine") as served:
        sitter = Sitter.at(browser, served.address)
        sitter.look(MIDDLE)
        sitter.sees("from eye-net")
        sitter.sees("uncertainty")
        served.stop()
        sitter.page.close()


def test_calibration_halves_the_error_of_a_misplaced_camera(browser):
    with serving("live", "--fov", FOV_DEG, "--out", "log.jsonl") as served:
        sitter = Sitter.at(browser, served.address, camera_error_mm=(20, 0, 0))
        sitter.look((0.1, 0.9))
        sitter.sees("uncertainty")
        picture(sitter, "live-start")
        sitter.press()
        picture(sitter, "live-dot")
        sitter.follow()
        sitter.sees("Saved as calibration.json")
        plain = gazetrain.load_predictor(
            "builtin", fov_deg=FOV_DEG, screen="calibration.screen.toml"
        )
        errors_mm = []
        for at in spread_dots(16, np.random.default_rng(0)):
            (face,) = plain(sitter.look(at))
            sitter.page.wait_for_timeout(1500)
            places = np.array([face.screen_px / (1920, 1080), sitter.place_of("cursor")])
            errors_mm.append(np.linalg.norm((places - at) * SCREEN_MM, axis=1))
        picture(sitter, "live-cursor")
        before_mm, after_mm = np.mean(errors_mm, axis=0)
        print(f"Error on the screen: {before_mm:.0f} mm, and {after_mm:.0f} after calibration")
        assert after_mm < before_mm / 2
        assert "--calibration calibration.json" in served.stop()[0]
        sitter.page.close()
    last = json.loads(Path("log.jsonl").read_text().splitlines()[-1])
    assert last["source"] == "camera" and last["time_s"] > 10 and last["faces"][0]["screen_px"]
    assert {path.suffix for path in Path().iterdir()} == {".json", ".jsonl", ".toml"}
    gazetrain.load_predictor("builtin", calibration="calibration.json")


def test_each_mishap_gets_a_message_and_no_finished_dot_is_lost(browser):
    def mishap(name, text):
        sitter.sees(text)
        picture(sitter, name)

    with serving("record", "mine", "--subject", "anna", "--dots", 12) as served:
        sitter = Sitter.at(browser, served.address)
        for error, text in {
            "NotFoundError": "No camera",
            "NotAllowedError": "refused",
            "": "No face",
        }.items():
            sitter.page.evaluate("(error) => { sessionStorage.error = error; }", error)
            sitter.page.reload()
            mishap(error or "no-face", text)
        sitter.show(sitter.look(MIDDLE) // 5)
        mishap("dark", "Add light")
        sitter.look(MIDDLE)
        sitter.press()
        sitter.follow(dots=1)
        sitter.show(np.tile(sitter.look(MIDDLE)[:, 160:480], (1, 2, 1)))
        mishap("two-faces", "More than one face")
        sitter.look(MIDDLE, lid_closure=1)
        mishap("closed", "eyes are closed")
        sitter.page.evaluate("document.exitFullscreen()")
        mishap("left-full-screen", "left full screen")
        sitter.page.reload()
        mishap("reloaded", "Continue at dot 2 of 12")
        earlier, sitter = sitter, Sitter.at(browser, served.address)
        earlier.sees("another tab")
        earlier.page.close()
        sitter.page.close()
        sitter = Sitter.at(browser, served.address)
        sitter.look(MIDDLE)
        sitter.sees("Continue at dot 2")
        sitter.press()
        sitter.follow(dots=1)
        served.process.kill()
        mishap("stopped", "gazekit has stopped")
        assert "The page was closed" in served.process.stderr.read()
        sitter.page.close()
    assert (
        len(read_label_table(Path("mine/labels.csv")))
        == len(list(Path("mine").rglob("*.jpg")))
        == 8
    )


def talk(address, conversation, **headers):
    async def connected():
        origin = {"Origin": address.rsplit("/", 2)[0]} | headers
        async with (
            aiohttp.ClientSession() as client,
            client.ws_connect(f"{address}socket", headers=origin) as socket,
        ):
            await socket.receive_json()
            return await conversation(socket)

    # In a thread of its own, as the browser's driver has an event loop in this one.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, connected()).result()


def test_only_its_own_page_may_talk_to_the_server(finder):
    async def too_much(socket):
        with suppress(ConnectionError):
            await socket.send_str("0" * (MAX_MESSAGE_BYTES + 1))
        return (await socket.receive()).type

    async def nonsense(socket):
        for text in (
            "[" * 10_000,
            "7",
            '{"jpeg": 1}',
            '{"jpeg": ",AAAA"}',
            '{"camera_side": "in"}',
        ):
            await socket.send_str(text)
            assert "refused" in await socket.receive_json()

    with serving("live") as served:
        root, token, _ = served.address.rsplit("/", 2)
        assert root.startswith("http://127.0.0.1:") and len(token) >= 32
        rebound = f"other.test:{root.rpartition(':')[2]}"
        for address, headers in [
            (f"{root}/{token[::-1]}/", {}),
            (served.address, {"Origin": "http://other.test"}),
            (served.address, {"Host": rebound, "Origin": f"http://{rebound}"}),
        ]:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                talk(address, nonsense, **headers)
        assert talk(served.address, too_much) != aiohttp.WSMsgType.TEXT
        talk(served.address, nonsense)
        served.stop()


def test_no_frame_counts_before_the_eyes_have_settled_on_its_dot(finder):
    jpeg = encode_jpeg(render(Sitter(None).scene(MIDDLE)))

    async def early_and_stale(socket):
        await socket.send_json({"diagonal_in": 24, "camera_side": "top"})
        shown = (await socket.receive_json())["dot"]["id"]
        frame = {"jpeg": f",{base64.b64encode(jpeg).decode()}", "screen_px": [1920, 1080]}
        saved = []
        for time_s, (dot, age_s) in enumerate(
            [(shown, 0.5), (shown - 1, 5)] * 4 + [(shown, 1)] * 4
        ):
            await socket.send_json(frame | {"time_s": time_s, "dot": dot, "dot_age_s": age_s})
            await socket.receive_json()
            saved.append(len(list(Path("mine").rglob("*.jpg"))))
        return saved

    with serving("record", "mine", "--subject", "anna") as served:
        assert talk(served.address, early_and_stale) == [0] * 11 + [4]
        assert "Added 4 frames of 1 dot" in served.stop()[0]
    assert next(Path("mine").rglob("*.jpg")).read_bytes() == jpeg
    normalize_dataset("custom", "mine/labels.csv", "shards", workers=1)
    table = Path("mine/labels.csv")
    table.write_text(table.read_text().replace(",", ";"))
    assert "other columns" in run("record", "mine", "--subject", "bo", status=1).stderr


@pytest.mark.parametrize("name", ["../up", "=1+1", "<b>", "", "a" * 41])
def test_a_name_that_cannot_be_a_folder_is_refused(name):
    assert "names a folder" in run("record", "mine", "--subject", name, status=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("side", "nearest"),
    {"top": (0.5, 0), "bottom": (0.5, 1), "left": (0, 0.5), "right": (1, 0.5)}.items(),
)
def test_the_camera_sits_8_mm_outside_the_middle_of_its_side(side, nearest):
    screen = Setup(24, side).screen((1920, 1080))
    edge_mm, middle_mm = screen.in_camera_mm(np.array([nearest, MIDDLE]) * SCREEN_MM)
    assert np.linalg.norm(edge_mm) == pytest.approx(8, abs=0.1)
    assert np.linalg.norm(middle_mm) > np.linalg.norm(middle_mm - edge_mm)
