"""The table, the camera file and the screen file, as people write them."""

import io
import json
import zipfile

import cv2
import numpy as np
import openpyxl
import PIL.Image
import pytest
import yaml

from gazedata import GazekitError
from gazedata.camera import FieldOfView
from gazedata.common.inputs import read_toml
from gazedata.images import decode_photo
from gazedata.sources.label_table import read_label_table
from gazedata.sources.rig import read_intrinsics, read_screen
from support.commands import run
from support.real import real_path

MATRIX, LENS = [[1000, 0, 639.5], [0, 1002, 359.5], [0, 0, 1]], [0.1, -0.2, 0, 0, 0.01]
SCREEN = "width_mm = 300\nheight_mm = 200\nwidth_px = 1500\nheight_px = 1000\n"
HEADER = "image,subject,screen_x_mm,screen_y_mm\n"
BOXED = "image,pitch_deg,yaw_deg,box_left_px,box_top_px,box_right_px,box_bottom_px\n"
CORNER = "corner_mm = [150, 9, 0]\n"


@pytest.fixture
def file(tmp_path):
    def write(content, name="labels.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "day 1/a.png,zoë,-12.5,1.234",
        "\ufeffIMAGE;Subject;Screen X (mm);Screen Y [mm];;\r\n;;;\r\n\r\n"
        "day 1\\a.png;ZOË;-12,5;1,234;;\r\n;;;\r\n",
        'sep=;\nMy "study", day 1\nscreen_y_mm;note;screen_x_mm;subject;image\n'
        '1234e-3;"two\nlines; and more";\N{MINUS SIGN}12,50; Zoe\u0308\u200b ;./day 1/a.png\n',
        HEADER.replace(",", "\t") + "day 1/a.png\tZoë\t-12.5\t1.234\r",
        '"image", "subject", "screen_x_mm", "screen_y_mm"\n"day 1/a.png", "zoë", "-12,5", "1,234"',
    ],
)
def test_spreadsheets_spellings_give_the_same_row(file, text):
    (row,) = read_label_table(file(text))
    assert (row.image, row.subject, row.numbers) == ("day 1/a.png", "zoë", (-12.5, 1.234))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        (b"\xd0\xcf\x11\xe0\0\0", "not text in UTF-8.*CSV UTF-8"),
        ("image,head_pitch_deg,head_yaw_deg\na,1,2", "no gaze label"),
        ("image,pitch_deg,yaw_deg,normalized\na,1,2,yes", "line 2: the face is already"),
        ("image,pitch_deg,yaw_deg,head_yaw_deg\na,1,2,3", "only part of a head pose"),
        ("image,pitch_deg,yaw_deg,box_left_px\na,1,2,3", "only part of a face box"),
        (BOXED + "a,1,2,300,200,80,90", "line 2: the box is -220 by -110"),
        (BOXED + "a,1,2,0.2,0.3,0.6,0.8", "not a size or fractions"),
        (BOXED + "a,1,2,10,10,,90", "line 2: box_right_px is ''"),
        ("image,subject,pitch,yaw\na,b,1,2", "line 1: .*no gaze label.*pitch_deg, yaw_deg"),
        ("image,target_x_m,target_y_m,target_z_m\na,1,2,3", "with its unit: target_x_mm"),
        ("image,pitch_deg,yaw_deg,pitch_rad,yaw_rad\na,1,2,0,0", "more than one gaze label"),
        ("image,pitch_deg,yaw_deg,Yaw (deg)\na,1,2,3", "two columns are named yaw_deg"),
        ("image,pitch_rad,yaw_rad\na,12,3", "line 2: pitch_rad is '12'"),
        (HEADER + "\na,b,1,5,2,5", "line 3: 6 cells where the header has 4"),
        (HEADER + "a,b,1", "line 2: screen_y_mm is ''"),
        (HEADER + "a,b,1,nan", "line 2: screen_y_mm is 'nan'"),
        (HEADER + "a,b,1,1_0", "line 2: screen_y_mm is '1_0'"),
        (HEADER + ",b,1,2", "line 2: the image is empty"),
        (HEADER + 'a,b,1,2\n"c,d,1,2\ne,f,1,2', "line 3: .*quotation marks"),
        (HEADER + 'a,b,"1,820",540', "line 2: 1,820 could be"),
        (HEADER.replace(",", ";") + "a;b;3,5;540\nc;d;1.820;540", "line 3: 1.820 could be"),
    ],
)
def test_a_doubtful_table_is_refused_at_its_line(file, text, message):
    with pytest.raises(GazekitError, match=message):
        read_label_table(file(text))


@pytest.mark.parametrize("name", ["camera.yml", "camera.xml", "camera.json"])
def test_opencvs_files_are_read_and_scaled_to_the_picture(tmp_path, name):
    storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
    storage.write("Camera_Matrix", np.array(MATRIX))
    storage.write("distCoeffs", np.array(LENS)[:, None])
    storage.write("image_width", 1280)
    storage.write("image_height", 720)
    storage.release()
    intrinsics = read_intrinsics(tmp_path / name)
    assert intrinsics.camera(1280, 720).matrix.tolist() == MATRIX
    half = intrinsics.camera(640, 360)
    assert half.matrix.tolist() == [[500, 0, 319.5], [0, 501, 179.5], [0, 0, 1]]
    assert half.distortion.tolist() == LENS
    with pytest.raises(ValueError, match=r"640x480, .* calibrated at 1280x720"):
        intrinsics.camera(640, 480)


def test_without_a_size_the_principal_point_tells_another_camera(file):
    path = file(json.dumps({"camera_matrix": MATRIX, "dist_coeffs": LENS}), "camera.json")
    assert read_intrinsics(path).camera(1280, 720).matrix.tolist() == MATRIX
    for size_px in ((1920, 1080), (640, 360), (720, 1280)):
        with pytest.raises(ValueError, match="calibrated at about 1279x719"):
            read_intrinsics(path).camera(*size_px)


def test_a_focal_length_in_millimetres_is_noticed(file):
    text = json.dumps({"camera_matrix": [3.6, 0, 640, 0, 3.6, 360, 0, 0, 1], "dist_coeffs": LENS})
    with pytest.raises(GazekitError, match=r"3\.6 px gives it 179 degrees"):
        read_intrinsics(file(text, "camera.json"))


def test_every_real_camera_fits_its_frames():
    paths = list(real_path("mpii-parts", "cameras").rglob("*.mat"))
    assert len(paths) == 15
    assert all(982 < read_intrinsics(path).camera(1280, 720).matrix[0, 0] < 1061 for path in paths)


def test_a_field_of_view_spans_the_longer_side():
    for size_px in ((1000, 600), (600, 1000)):
        assert FieldOfView(90).camera(*size_px).matrix[0, 0] == pytest.approx(500)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera_matrix": MATRIX[:2]}, "camera_matrix has too many or too few"),
        ({"dist_coeffs": ["a"] * 5}, "distortion_coefficients has too many"),
        ({"camera_matrix": [0] * 9}, "not an OpenCV camera"),
        ({"image_width": 1280}, "image_height is missing"),
        ({"distortion_model": "omni"}, "gazekit knows pinhole"),
        ({"dist_coeffs": [0, 1, -0, 2, 0]}, "whole numbers"),  # 0,1 and -0,2 with commas.
        ({"dist_coeffs": [12.5, 0, 0, 0, 0]}, "no lens has"),
        ({"dist_coeffs": [0.1, 0, 0.7, 0, 0]}, "no lens has"),
        ({"dist_coeffs": [0.1, 0, 0, 0, 1e300]}, "not an OpenCV camera"),
        ({"camera_matrix": [1000, 0, 640, 0, 100.2, 360, 0, 0, 1]}, "both 1000 and 100.2"),
        ({"camera_matrix": [1000, 640, 640, 0, 1000, 360, 0, 0, 1]}, "skew"),
        ({"camera_matrix": [0.8, 0, 0.5, 0, 0.8, 0.5, 0, 0, 1]}, "principal point"),
        ({"image_width": 640, "image_height": 360}, "principal point"),
        ({"image_width": 0, "image_height": 0}, "principal point"),
        ({"dist_coeffs": [0.33, 0.1, 0, 0]}, 'set distortion_model to "fisheye"'),
    ],
)
def test_a_wrong_camera_is_refused(file, changes, message):
    text = json.dumps({"camera_matrix": MATRIX, "dist_coeffs": LENS} | changes)
    with pytest.raises(GazekitError, match=message):
        read_intrinsics(file(text, "camera.json"))


@pytest.mark.parametrize("name", ["camera.yml", "Camera.mat"])
@pytest.mark.parametrize("content", [b"", b"[1, 2", b"%YAML:1.0\n- 1\n", b"\xff\x00"])
def test_other_files_are_no_camera(file, name, content):
    with pytest.raises(GazekitError, match=name):
        read_intrinsics(file(content, name))


def test_a_screen_runs_right_and_down_as_its_user_sees_it(file):
    screen = read_screen(file(SCREEN + "corner_mm = [150, 10, 0]", "screen.toml"))
    # The user's right is the picture's left.
    assert screen.in_camera_mm(np.array([300.0, 200])) == pytest.approx([-150, 210, 0])
    gazes = np.array([[-1, 1, -5], [0, 0, 1], [1, 0, 0]], float)
    hits_mm = screen.hit_mm(np.array([0, 0, 500.0]), gazes)
    assert hits_mm[0] == pytest.approx([250, 90])
    assert np.isnan(hits_mm[1]).all()
    assert not np.abs(hits_mm[2]).max() < 1e6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCREEN, "corner_mm: Field required"),
        (SCREEN + "corner_cm = [1, 2, 3]", "Did you mean 'corner_mm'"),
        (SCREEN + "corner_mm = [1, 2]", "corner_mm"),
        (SCREEN + "corner_mm = [1, 2, nan]", "finite"),
        (SCREEN.replace("300", "0.3") + "corner_mm = [1, 2, 3]", "from 1 to"),
        ("width_mm: 300", "line 1"),
        (SCREEN.replace("1500", "01500") + CORNER, "line 3"),
        (SCREEN + "corner_mm = [0.15, 0.01, 0]", "0.150333 mm from the camera"),
        (SCREEN + CORNER + "rotation_rad = [0, 180, 0]", "radians, not degrees"),
        (SCREEN + CORNER + "rotation_rad = [0, 0, 0]", "points the camera away"),
        (SCREEN.replace("00\n", "0\n", 2) + CORNER, "no screen is 30 x 20"),
        (SCREEN.replace("00\n", "0\n", 1) + CORNER, "no screen of 30 x 200 mm"),
        (SCREEN.replace("1000", "2250") + CORNER, "has 1500 x 2250 pixels"),
    ],
)
def test_a_wrong_screen_is_refused(file, text, message):
    with pytest.raises(GazekitError, match=message):
        read_screen(file(text, "screen.toml"))


def test_a_phones_heic_photo_in_a_folder_is_named(finder, gaze_run, tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    message = run("predict", gaze_run.folder, tmp_path, status=1).stderr
    assert "IMG_1.HEIC" in message and "as a JPEG" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["Zoë", "Åsa Müller", "François", "Šárka", "Ñ", "Ève€"])
def test_a_short_table_is_decoded_rightly(file, encoding, name):
    (row,) = read_label_table(file(f"{HEADER}{name}.png,a,1,2\r\n".encode(encoding)))
    assert row.image == f"{name}.png"


def workbook(path, *sheets, **cells):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for reference, value in cells.items():
            sheet[reference] = value
    book.save(path)
    return path


def test_a_workbooks_table_is_found_among_its_sheets(tmp_path):
    table = [["My study"], [], [None, *HEADER.split(",")], [None, "Zoë.png", 7, "-12,5", 540]]
    (row,) = read_label_table(workbook(tmp_path / "a.xlsx", [["notes"]], table))
    assert row[:5] == ("a.xlsx, row 4", row.label, (-12.5, 540), "Zoë.png", "7")
    with pytest.raises(GazekitError, match="on several sheets"):
        read_label_table(workbook(tmp_path / "a.xlsx", table, table))


def calibrations():
    matrix, lens = np.array(MATRIX), np.array([LENS])
    yield yaml.dump({"camera_matrix": matrix.tolist(), "dist_coeff": lens.tolist()})
    yield yaml.dump({"mtx": matrix, "dist": lens, "rvecs": (np.ones(3),), "ret": np.float64(1)})
    yield yaml.dump({"K": np.asfortranarray(matrix), "D": list(lens[0]), "DIM": (720, 1280, 3)})
    yield json.dumps({"cameraMatrix": MATRIX, "distCoeffs": LENS}, indent="\t")
    yield f"K: [01000, 0, 639.5, 0, 01002, 359.5, 0, 0, 1]\nD: {LENS}"
    yield yaml.dump(
        {
            "camera_matrix": {"rows": 3, "cols": 3, "data": matrix.ravel().tolist()},
            "distortion_model": "plumb_bob",
            "distortion_coefficients": {"rows": 1, "cols": 5, "data": LENS},
        }
    )


@pytest.mark.parametrize("text", list(calibrations()), ids=range(6))
def test_cameras_as_python_and_ros_save_them(file, text):
    camera = read_intrinsics(file(text, "camera.yaml")).camera(1280, 720)
    assert (camera.matrix.tolist(), camera.distortion.tolist()) == (MATRIX, LENS)


def test_numpys_archives_are_read_but_never_unpickled(tmp_path):
    path = tmp_path / "camera.npz"
    np.savez(path, mtx=MATRIX, dist=[LENS], rvecs=np.array([None]))
    assert read_intrinsics(path).camera(1280, 720).matrix.tolist() == MATRIX
    np.savez(path, mtx=MATRIX, dist=LENS[:4], distortion_model="fisheye")
    assert read_intrinsics(path).camera(1280, 720).fisheye
    np.savez(path, mtx=np.array(MATRIX, object), dist=LENS)
    with pytest.raises(GazekitError, match="Save plain arrays"):
        read_intrinsics(path)


def test_a_yaml_tag_runs_nothing(file, tmp_path):
    text = f"K: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']\nD: {LENS}"
    with pytest.raises(GazekitError, match="camera_matrix has"):
        read_intrinsics(file(text, "camera.yaml"))
    assert not (tmp_path / "made").exists()


def test_four_coefficients_of_a_wide_lens_need_their_model(file):
    def read(focal_px, line=""):
        text = f"K: [{focal_px}, 0, 640, 0, {focal_px}, 360, 0, 0, 1]\nD: [-0.02, 0.003, 0, 0]\n"
        return read_intrinsics(file(text + line, "camera.yml")).camera(1280, 720)

    with pytest.raises(GazekitError, match="Name the lens model"):
        read(500)
    assert read(500, "distortion_model: equidistant").fisheye
    assert read(500, "fisheye_model: 1").fisheye
    assert not read(500, "distortion_model: pinhole").fisheye
    assert not read(1000).fisheye


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP", "MPO"])
def test_later_pages_are_never_passed_over(kind):
    first, second = (PIL.Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(content := io.BytesIO(), kind, save_all=True, append_images=[second])
    if kind == "MPO":  # A phone's photo and its gain map.
        assert decode_photo(content.getvalue())[0, 0, 0] > 250
    else:
        with pytest.raises(ValueError, match="several pages or frames"):
            decode_photo(content.getvalue())


ALIASES = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_toml, "a." * 2000 + "a = 1", "line 1 is above the limit of 1,000"),
        (read_toml, "#\n" * 40_000, "limit of 64 KiB"),
        (read_label_table, HEADER + "a,b,1," + "1" * 5000 + "x", "limit of 4,096 characters"),
        (read_intrinsics, "K: [" + "1," * 110_000 + "]", "limit of 100,000 items"),
        (read_intrinsics, "K: " + "[" * 500, "20 levels"),
        (read_intrinsics, ALIASES + "K: *a60", "too many or too few"),
        (read_intrinsics, "K: &loop [*loop]", "not valid YAML.* at line 1"),
    ],
    ids=range(7),
)
def test_small_texts_cannot_take_long(file, read, text, message):
    with pytest.raises(GazekitError, match=message):
        read(file(text, "file"))


def test_small_archives_cannot_take_gigabytes(tmp_path):
    with pytest.raises(GazekitError, match="limit of 3,000,000 cells"):
        read_label_table(workbook(tmp_path / "a.xlsx", [HEADER.split(",")], XFD1048576=1))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 30_000}</t></si></sst>")
        archive.writestr("xl/sheet.xml", "<row>" + '<c t="s"><v>0</v></c>' * 20_000 + "</row>")
    with pytest.raises(GazekitError, match="20,000 texts of up to 30,000 characters"):
        read_label_table(tmp_path / "a.xlsx")
    np.savez_compressed(tmp_path / "a.npz", K=np.zeros(65 << 20, np.uint8))
    with pytest.raises(GazekitError, match="unpacks to more than the limit of 64 MiB"):
        read_intrinsics(tmp_path / "a.npz")
