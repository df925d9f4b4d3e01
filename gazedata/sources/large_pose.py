"""300W-LP and AFLW2000: `<stem>.jpg` beside `<stem>.mat`, with a head pose and no gaze.

The face is placed from `Pose_Para` alone. `pt2d` belongs to the photo's original pose in 300W-LP,
is not renumbered in the `_Flip` folders, and holds -1 for hidden points in AFLW2000.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..camera import Camera, Framing
from ..geometry import euler_to_rotation
from ..normalize import Face
from .base import Entry, Filtered, Frame, Preset, Source, make_key, require_finite
from .matlab import MatlabFile

MAX_ANGLE_DEG = 99
# In the frame of the datasets' 3D face model, from a fit to AFLW2000's landmarks.
FACE_CENTER_MM = (-0.49, -3.43, -92.51)
EYE_CENTERS_MM = ((-32.03, -25.81, -90.10), (31.11, -25.67, -89.95))
_POINTS_MM = np.array([FACE_CENTER_MM, *EYE_CENTERS_MM])
FOLDERS = [name + twin for name in ("AFW", "HELEN", "IBUG", "LFPW") for twin in ("", "_Flip")]
_PHOTO = re.compile(r"(AFW|HELEN|IBUG_image|LFPW_image_[a-z]+)_\d+", re.IGNORECASE)


class _LargePose(Source):
    task = "head-pose"
    licence = "no licence is published; assume research use only"
    framings: Mapping[Preset, Framing] = {
        "normalized": Framing(),
        "benchmark": Framing(width_mm=220.0, remove_roll=False),
    }

    def load(self, entry: Entry) -> Frame:
        pose = MatlabFile(self.download, entry.place, "Pose_Para").numbers("Pose_Para", 7)
        require_finite(entry.place, pose)
        pitch_rad, yaw_rad, roll_rad, right_px, up_px, _, scale = pose
        if np.degrees(np.abs(pose[:3]).max()) > MAX_ANGLE_DEG:
            raise Filtered(f"an angle beyond {MAX_ANGLE_DEG} degrees")
        if scale <= 0:
            raise Filtered("scale not positive")

        jpeg = self.download.jpeg(entry.source)
        head = euler_to_rotation(pitch_rad=pitch_rad, yaw_rad=yaw_rad, roll_rad=roll_rad)
        px_per_mm = 1000 * scale
        origin_px = (right_px - 1, jpeg.size_px[1] - up_px)  # Stored from 1, and from the bottom.
        points_px = origin_px + px_per_mm * _POINTS_MM @ head[:2].T
        camera = Camera.aimed_at(points_px[0], px_per_mm)
        return Frame(jpeg, Face(camera, head_rotation=head, eye_centers_px=points_px[1:]))

    def _unused_paths(self, folder: str, known: Sequence[str] = ()) -> list[str]:
        """What a folder of pairs holds besides them."""
        others = self.download.unused_paths(folder, known)
        return [path for path in others if not path.lower().endswith((".jpg", ".mat"))]

    def _pairs(self, folder: str) -> Iterator[tuple[str, str, str]]:
        """Each stem with its image and its .mat file. One of the two may be missing."""
        prefix = f"{folder}/" if folder else ""
        files: dict[str, dict[str, str]] = {}
        for name in self.download.names(folder):
            stem, _, suffix = name.rpartition(".")
            if suffix.lower() in ("jpg", "mat"):
                files.setdefault(stem, {})[suffix.lower()] = name
        lone_images = {stem.lower() for stem, found in files.items() if "mat" not in found}
        for stem, found in files.items():
            if "jpg" not in found and stem.lower() in lone_images:
                continue  # Its image is spelled in another case, and will find it.
            image, annotation = (found.get(kind, f"{stem}.{kind}") for kind in ("jpg", "mat"))
            yield stem, prefix + image, prefix + annotation


class LargePose300W(_LargePose):
    title = "300W-LP"
    family = "300w"
    root_mark = r"(AFW|HELEN|IBUG|LFPW)(_Flip)?"
    layout = "the folders AFW, HELEN, IBUG and LFPW, and their _Flip twins"

    def unread(self) -> list[str]:
        within = [path for folder in FOLDERS for path in self._unused_paths(folder)]
        return self.download.unused_paths("", [*FOLDERS, "landmarks", "Code"]) + within

    def listing_notes(self) -> Iterator[str]:
        yield from super().listing_notes()
        if absent := [folder for folder in FOLDERS if not any(self._pairs(folder))]:
            yield (
                f"{len(absent)} of {self.title}'s {len(FOLDERS)} folders are absent or hold no "
                f"faces: {', '.join(absent)}."
            )

    def entries(self) -> Iterator[Entry]:
        for folder in FOLDERS:
            for stem, image, annotation in self._pairs(folder):
                key = make_key(f"{folder}/{stem}")
                yield Entry(key, image, photo_of(stem), folder, annotation, needs=(annotation,))


class AFLW2000(_LargePose):
    title = "AFLW2000"
    family = "aflw"
    root_mark = r"(?i)image\d+\.mat"
    layout = "pairs such as image00002.jpg and image00002.mat"

    def unread(self) -> list[str]:
        return self._unused_paths("", ["Code"])

    def entries(self) -> Iterator[Entry]:
        for stem, image, annotation in self._pairs(""):
            yield Entry(make_key(stem), image, stem, "aflw2000", annotation, needs=(annotation,))


def photo_of(stem: str) -> str:
    """The photo behind a 300W-LP sample: shared by all its faces, their poses and their mirrors."""
    match = _PHOTO.match(stem)
    return match.group() if match else stem.rpartition("_")[0] or stem
