"""EYEDIAP and RT-GENE in GazeHub's layout, with the folds of their published tables."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from ..camera import Framing
from .base import ABSENT_SUBJECT, Entry, Preset, Skip, SplitName, make_key
from .download import RawStore
from .gazehub import LabelFiles


class Eyediap(LabelFiles):
    """Its head poses are left out: they are in the frame of its own head model."""

    title, family = "EYEDIAP (GazeHub)", "eyediap"
    licence = "Idiap's end-user licence: non-commercial research only"
    framings: Mapping[Preset, Framing] = {"benchmark": Framing(correct_lens=False)}
    root_mark = r"Label/p\d\.label"
    layout = "the folders Image and Label, with files such as p1.label"
    published_folds = (
        ("p2", "p6", "p9"),
        ("p1", "p15", "p4"),
        ("p11", "p16", "p5", "p7"),
        ("p10", "p14", "p3", "p8"),
    )

    def __init__(self, download: RawStore) -> None:
        super().__init__(download, download.find(r"Label/p\d\d?\.label"))

    @classmethod
    def is_root(cls, folder: RawStore) -> bool:
        return super().is_root(folder) and not folder.find(r"Label/p0\d\.label")  # MPIIFaceGaze's.

    def unread(self) -> list[str]:
        return self.download.unused_paths("Label", [*self.files, "Label/ClusterLabel"])

    def entries(self) -> Iterator[Entry | Skip]:
        for name in self.files:
            subject = PurePosixPath(name).stem.lower()
            is_present = self.download.has(f"Image/{subject}")
            for place, row in self.rows(name, "Face", "2DGaze"):
                source, key = f"Image/{row['Face']}", make_key(row["Face"].rpartition(".")[0])
                columns = {"2DGaze": "2DGaze", "Rmat": "Rvec", "Smat": "Svec"}
                used = {ours: row[theirs] for ours, theirs in columns.items() if theirs in row}
                entry = Entry(key, source, subject, subject, place, used)
                yield entry if is_present else Skip(source, "filtered", ABSENT_SUBJECT, place)


class RtGene(LabelFiles):
    """Its faces are a detector's boxes, with their roll, and its head poses have none."""

    title, family = "RT-GENE (GazeHub)", "rt-gene"
    licence = "CC BY-NC-SA 4.0"
    framings: Mapping[Preset, Framing] = {
        "benchmark": Framing(remove_roll=False, correct_lens=False)
    }
    root_mark = r"Label/test/train1\.label"
    layout = "Label/test/train1.label to valid.label, and folders such as s001_glasses"
    published_folds = (
        ("s001", "s002", "s008", "s010"),
        ("s003", "s004", "s007", "s009"),
        ("s005", "s006", "s011", "s012", "s013"),
    )

    def __init__(self, download: RawStore) -> None:
        super().__init__(download, self.label_files(download))
        self._prefix = "Image/" if download.has("Image") else ""

    @staticmethod
    def label_files(download: RawStore) -> list[str]:
        """Those of `Label/test` list the original images, on which published tables are scored."""
        folders = ("Label/test", "Label", "Label/train")
        found = (download.find(rf"{folder}/(train\d|valid)\.label") for folder in folders)
        return next(filter(None, found), [])

    @classmethod
    def is_root(cls, folder: RawStore) -> bool:
        return bool(cls.label_files(folder))

    def entries(self) -> Iterator[Entry | Skip]:
        for name in self.files:
            split: SplitName = "val" if PurePosixPath(name).stem == "valid" else "train"
            for place, row in self.rows(name, "Face", "Origin", "2DGaze"):
                source, subject = self._prefix + row["Face"], row["Origin"].lower()
                key, gaze = make_key(row["Face"].rpartition(".")[0]), {"2DGaze": row["2DGaze"]}
                if self.download.has(self._prefix + row["Face"].partition("/")[0]):
                    yield Entry(key, source, subject, subject, place, gaze, split=split)
                else:
                    yield Skip(source, "filtered", ABSENT_SUBJECT, place)
