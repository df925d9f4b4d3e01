"""Finding faces in photos and video, and placing them in the camera's frame."""

from .base import FaceFinder, Landmarks, Square
from .finders import open_finder
from .pose import locate
from .search import find_faces
from .tracking import Tracker

__all__ = ["FaceFinder", "Landmarks", "Square", "Tracker", "find_faces", "locate", "open_finder"]
