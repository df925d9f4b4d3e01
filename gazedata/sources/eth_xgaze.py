"""ETH-XGaze's face patches: `train/subjectNNNN.h5`, and two test folders without gaze labels."""

from collections.abc import Mapping
from typing import ClassVar

from ..camera import Framing
from ..geometry import FloatArray
from ..normalize import Labels
from .base import Preset, SplitName
from .hdf5 import Hdf5Source, gaze_from, head_from


class EthXGaze(Hdf5Source):
    title = "ETH-XGaze"
    family = "eth-xgaze"
    is_benchmark = True
    licence = "CC BY-NC-SA 4.0 with added terms: non-commercial research only"
    framings: Mapping[Preset, Framing] = {"normalized": Framing(correct_lens=False)}
    root_mark = r"train|test|test_person_specific/subject\d+\.h5"
    layout = "files such as train/subject0000.h5"
    images_key = "face_patch"
    label_shapes: ClassVar = {"face_gaze": (2,), "face_head_pose": (2,), "face_mat_norm": (3, 3)}

    def split(self, name: str) -> SplitName:
        return "train" if name.startswith("train/") else "test"

    def may_lack_labels(self, name: str) -> bool:
        return self.split(name) == "test"

    def labels(self, row: dict[str, FloatArray]) -> Labels:
        return Labels(
            gaze=gaze_from(row["face_gaze"]) if "face_gaze" in row else None,
            head_rotation=head_from(row["face_head_pose"]) if "face_head_pose" in row else None,
            camera_to_normalized=row.get("face_mat_norm"),
        )
