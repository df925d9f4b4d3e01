"""MPIIFaceGaze as its authors normalized it: `p00.mat` to `p14.mat`, in MATLAB's HDF5 format."""

from collections.abc import Mapping
from typing import ClassVar

from ..camera import Framing
from ..geometry import FloatArray
from ..normalize import Labels
from .base import Preset
from .hdf5 import Hdf5Source, gaze_from, head_from
from .mpiifacegaze import NOT_AS_PUBLISHED, MPIIFaceGaze


class MPIIFaceGazeNormalized(Hdf5Source):
    title = "MPIIFaceGaze (normalized release)"
    family, licence = MPIIFaceGaze.family, MPIIFaceGaze.licence
    framings: Mapping[Preset, Framing] = {"normalized": Framing(correct_lens=False)}
    root_mark = r"p\d\d\.mat"
    layout = "the files p00.mat to p14.mat"
    images_key = "Data/data"
    label_shapes: ClassVar = {"Data/label": (16,)}

    def comparability(self, preset: Preset) -> str:
        return NOT_AS_PUBLISHED

    def labels(self, row: dict[str, FloatArray]) -> Labels:
        label = row["Data/label"]
        return Labels(gaze=gaze_from(label[0:2]), head_rotation=head_from(label[2:4]))
