"""Finding faces in photos and video, and placing them in the camera's frame."""

from collections.abc import Callable

from ..common.errors import unknown_name
from .base import FaceFinder, Landmarks, Square
from .fan import FanFinder
from .mesh import MeshFinder
from .pose import locate
from .search import Tracker, find_faces

__all__ = ["FaceFinder", "Landmarks", "Square", "Tracker", "find_faces", "locate", "open_finder"]

FINDERS: dict[str, Callable[[], FaceFinder]] = {"mesh": MeshFinder, "fan": FanFinder}


def open_finder(name: str = "mesh") -> FaceFinder:
    if name not in FINDERS:
        raise unknown_name("landmarker", name, FINDERS)
    return FINDERS[name]()
