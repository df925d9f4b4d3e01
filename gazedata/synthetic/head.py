"""A person's head: its shape, its colours before lighting, and the triangle mesh that is drawn.

A shape is a sheet of points (rows, columns, 3) in the head's frame. The bust is a stack of rings
from the crown to the chest. Each ring starts and ends at the back, and those near the chin rise
towards the ears, so that the jawline is one of them. The eyes move, so they are drawn separately.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import PchipInterpolator

from .scene import LANDMARKS_MM, Avatar, Complexes, Floats, Indices, RgbArray
from .traits import EyeShape

MESH_STEP = 6
"""Every sixth point of a sheet is a vertex. The rest only refine colour and shading."""

_CROWN_Y_MM, _FOREHEAD_Y_MM = -106.0, -34.0

# Points crowd on the face, where the detail is.
_AROUND = np.linspace(-1, 1, 52 * MESH_STEP + 1, dtype=np.float32)
BEARING = np.pi * (0.42 * _AROUND + 0.58 * _AROUND**3)
"""Each column's angle from the nose, in radians."""


@dataclass(frozen=True, eq=False)
class Head:
    """In the head's frame. The three maps (rows, columns, 3) hold the bust, then the ears."""

    points_mm: Floats
    normals: Floats
    colors: RgbArray
    vertices_mm: Floats
    texels: Complexes
    """Each vertex's place in the maps, as column + 1j * row."""
    triangles: Indices


def build_head(person: Avatar) -> Head:
    """It is slow to build, and so is shared by all who differ only in their eyes and glasses."""
    no_eyes: dict = {"iris": (0, 0, 0), "eye_opening_mm": 0, "iris_radius_mm": 0}
    return _build_head(replace(person, **no_eyes, eyes=EyeShape(), glasses=None))


@lru_cache(maxsize=2)
def _build_head(person: Avatar) -> Head:
    bust_mm, into_hair_mm = _bust(person)
    sheets, colors = [bust_mm], [_paint_bust(person, bust_mm, into_hair_mm)]
    for side in () if person.long_hair else (-1, 1):
        ear_mm, hollow = _ear(person, side)
        sheets.append(ear_mm)
        colors.append(_paint_ear(person, hollow))
    points_mm = _stack(sheets)
    tops = np.cumsum([0, *map(len, sheets)])
    corners = np.hstack([_triangles(sheet, top) for sheet, top in zip(sheets, tops, strict=False)])
    texels, triangles = np.unique(corners.ravel(), return_inverse=True)
    return Head(
        points_mm=points_mm,
        normals=_stack([_normals(sheet) for sheet in sheets]),
        colors=_stack(colors).clip(0, 255).astype(np.uint8),
        vertices_mm=points_mm[texels.imag.astype(int), texels.real.astype(int)].astype(float),
        texels=texels.astype(np.complex64),
        triangles=triangles.reshape(3, -1),
    )


def _stack(sheets: list[Floats]) -> Floats:
    width = sheets[0].shape[1]
    padded = [np.pad(s, ((0, 0), (0, width - s.shape[1]), (0, 0)), "edge") for s in sheets]
    return np.concatenate(padded, dtype=np.float32)


def _normals(sheet: Floats) -> Floats:
    normals = np.cross(np.gradient(sheet, axis=0), np.gradient(sheet, axis=1))
    return normals / (np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-9)


def _triangles(sheet: Floats, top: int) -> Complexes:
    """The corners (3, T), as texels, of a sheet that starts at the row `top` of the maps."""
    rows, columns = np.indices(sheet.shape[:2])[:, ::MESH_STEP, ::MESH_STEP]
    grid = columns + 1j * (rows + top)
    a, b, c, d = (g.ravel() for g in (grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]))
    return np.hstack([(a, b, c), (a, c, d)])


def _bust(person: Avatar) -> tuple[Floats, Floats]:
    """The points of head, neck and shoulders, and each one's distance in mm into the hair."""
    x, y, z = _rings(person)
    front = ramp(np.abs(BEARING), 1.5, 1.0)
    z = z - _relief(person, np.abs(x), y) * front
    z = z + _landmark_correction(x, y, z, front)
    into_hair_mm = _hairline_y_mm(person) - y
    points = np.stack([x, y, z], axis=-1)
    outwards = points - np.array([0, 0, 80], np.float32)
    outwards[..., 1] = np.minimum(outwards[..., 1], 0)
    depth_mm = person.hair_depth_mm * ramp(into_hair_mm, -2, 22) * (y < 200)
    swell = depth_mm / (np.linalg.norm(outwards, axis=-1) + 1)
    return points + outwards * swell[..., None], into_hair_mm


def _ear(person: Avatar, side: int) -> tuple[Floats, Floats]:
    """A flat shell on the side -1 or 1, and how deep in its hollows each point lies, 0 to 1."""
    down, around = np.mgrid[0 : np.pi : 37j, -np.pi : np.pi : 49j].astype(np.float32)
    across, tall = np.sin(down) * np.sin(around), -np.cos(down)
    outer = np.sin(down) * np.cos(around)
    radius = np.hypot(across, tall)
    hollow = 0.6 * bell(radius - 0.72, 0.12) + bell(np.hypot(across, tall - 0.1), 0.36)
    hollow *= outer > 0
    back_mm = side * across * (15 - 3 * tall)
    x = side * (76.5 * person.face_width + 0.4 * back_mm + 5 * outer - 3 * hollow - 4 * tall)
    return np.stack([x, 17 + 29 * tall, 88 + back_mm - 5 * tall], axis=-1), hollow


def _rings(person: Avatar) -> tuple[Floats, Floats, Floats]:
    chin, face, jaw = person.chin_y_mm, person.face_width, person.jaw_width
    outline = [  # y at the front, half the width, z at the front and back, rise at the back
        (_FOREHEAD_Y_MM, 73 * face, -12, 174, 0),
        (0, 72 * face, -10, 172, 0),
        (35, 71 * face, -11, 164, 8),
        (70, 66 * (face + jaw) / 2, -11, 152, 24),
        (chin - 14, 61 * jaw, -9, 144, 38),
        (chin - 3, 58 * jaw, -3, 140, 43),
        (chin + 2, 54 * jaw, 14, 139, 42),
        (chin + 8, 51, 38, 138, 36),
        (chin + 30, 52, 44, 143, 26),
        (172, 72, 38, 156, 22),
        (198, 150, 26, 172, 22),
        (260, 176, 10, 182, 0),
        (300, 0, 96, 96, 0),
    ]
    dome = np.linspace(0, np.pi / 2, 8 * MESH_STEP, endpoint=False)
    level = np.concatenate(
        [
            _FOREHEAD_Y_MM + (_CROWN_Y_MM - _FOREHEAD_Y_MM) * np.cos(dome),
            np.linspace(_FOREHEAD_Y_MM, chin + 8, 31 * MESH_STEP, endpoint=False),
            np.geomspace(chin + 8, 300, 9 * MESH_STEP + 1),
        ]
    )
    table = np.array(outline)
    rings = PchipInterpolator(table[:, 0], table[:, 1:])(np.maximum(level, _FOREHEAD_Y_MM))
    half_width, front, back, rise = rings.T[..., None].astype(np.float32)
    girth = np.ones_like(half_width)
    girth[: len(dome), 0] = np.sin(dome) ** 0.8
    sin, cos = np.sin(BEARING), np.cos(BEARING)
    level = level[:, None].astype(np.float32)
    flatness = 0.2 * ramp(level, 80, 20)  # A brow is flatter than an ellipse, and a chin is not.
    x = half_width * girth * sin
    y = level - rise * ramp(np.abs(BEARING), -0.1, 1.7)
    z = (front + back) / 2 - (back - front) / 2 * girth * cos * (1 + flatness * sin**2)
    return x, y, z


def _relief(person: Avatar, x: Floats, y: Floats) -> Floats:
    """How far the features stand out of the face, in mm, at `x` from its middle."""
    ridge = np.clip((y + 10) / 47, 0, 1) ** 1.3 * ramp(y, 50, 36)
    nose = person.nose_height_mm * ridge * bell(x, 7 + 5 * ramp(y, 5, 42))
    wings = 7 * bell(x - person.nose_width_mm + 5, 5.5) * bell(y - 41, 6.5)
    brow = 3 * bell(x - 28, 26) * bell(y + 19, 9)
    sockets = -7 * bell(x - 26, 19) * bell(y + 1, 13)
    eyeballs = 6 * bell(x - 33, 10) * bell(y, 9)
    cheeks = 4 * bell(x - 44, 18) * bell(y - 30, 18)
    lips = bell(x, 19) * (4 * bell(y - 66, 16) + 3 * bell(y - 63.5, 4) + 4 * bell(y - 74, 4.5))
    chin = 4 * bell(x, 20) * bell(y - person.chin_y_mm + 13, 10)
    return nose + wings + brow + sockets + eyeballs + cheeks + lips + chin


def _landmark_correction(x: Floats, y: Floats, z: Floats, front: Floats) -> Floats:
    """The smooth change of depth that takes the skin through all six landmarks."""
    pulls = np.stack(
        [bell(np.hypot(x - at_x, y - at_y), 13) * front for at_x, at_y, _ in LANDMARKS_MM.tolist()]
    ).reshape(len(LANDMARKS_MM), -1)
    nearest = pulls.argmax(axis=1)
    weights = np.linalg.solve(pulls[:, nearest].T, LANDMARKS_MM[:, 2] - z.ravel()[nearest])
    return np.einsum("k,kn->n", weights.astype(np.float32), pulls).reshape(z.shape)


def _hairline_y_mm(person: Avatar) -> Floats:
    top = person.hairline_y_mm
    heights: tuple[float, ...]
    if person.long_hair:
        heights = (top, top + 10, -25, 20, 95, 120, 130, 135)
    else:
        heights = (top, top + 2, top + 14, -18, 14, -12, 48, 66)
    bearings = (0, 0.5, 0.85, 1.1, 1.36, 1.62, 2.1, np.pi + 0.01)
    return PchipInterpolator(bearings, heights)(np.abs(BEARING)).astype(np.float32)


def _paint_bust(person: Avatar, points_mm: Floats, into_hair_mm: Floats) -> Floats:
    """RGB (rows, columns, 3) for the sheet that `_bust` gives."""
    rng = np.random.default_rng(person.seed)
    x, y, z = np.abs(points_mm[..., 0]), points_mm[..., 1].copy(), points_mm[..., 2].copy()
    front = ramp(np.abs(BEARING), 1.4, 1.1)
    pores, blotches, strands = (_grain(rng, x, *size) for size in ((2, 2), (18, 18), (30, 1.5)))
    skin = np.array(person.skin, np.float32)
    hair = np.array(person.hair, np.float32) * (1 + 0.16 * strands + 0.08 * blotches)[..., None]

    colors = skin * (1 + 0.012 * pores + 0.014 * blotches)[..., None]
    flush = 0.5 * bell(x - 42, 17) * bell(y - 32, 16) + 0.4 * bell(x, 12) * bell(y - 36, 12)
    colors = blend(colors, skin * (1, 0.84, 0.84), flush * front)
    beard = ramp(y + 0.25 * x, 52, 64) * ramp(y, person.chin_y_mm + 14, 100) * ramp(z, 75, 55)
    colors = blend(colors, person.hair, person.stubble * beard * (0.8 + 0.2 * pores))
    colors = _paint_mouth(person, colors, x, y, front)
    colors = blend(colors, skin * (0.3, 0.2, 0.18), _shadows(person, x, y, z) * front)
    brow_color = 0.75 * np.array(person.hair)
    colors = blend(colors, brow_color, _brows(person, x, y) * (0.8 + 0.1 * pores) * front)
    colors = blend(colors, person.shirt, ramp(y + 0.2 * z, 180, 183))
    return blend(colors, hair, ramp(into_hair_mm + 1.5 * strands, -3, 3))


def _paint_ear(person: Avatar, hollow: Floats) -> Floats:
    skin = np.array(person.skin, np.float32) * (0.97, 0.9, 0.89)
    return blend(np.broadcast_to(skin, (*hollow.shape, 3)), skin * (0.55, 0.42, 0.4), hollow)


def _paint_mouth(person: Avatar, colors: Floats, x: Floats, y: Floats, front: Floats) -> Floats:
    corner_x, corner_y, _ = LANDMARKS_MM[5].tolist()
    fullness = 1 - np.square(x / corner_x)
    below = y - corner_y - 0.7 * fullness * (1 - 2 * bell(x - 8, 7))
    upper = person.lip_height_mm * (0.85 * fullness - 0.16 * bell(x, 3.5))
    lower = person.lip_height_mm * fullness * (1.5 - 0.4 * fullness)
    lips = ramp(np.minimum(below + upper, lower - below), -0.8, 0.8) * front
    lip_color = np.array(person.skin) * (1 - person.lip_redness * np.array([0.12, 0.34, 0.28]))
    colors = blend(colors, lip_color, lips)
    parting = bell(below, 0.9) * ramp(x, corner_x + 1, corner_x - 1) * front
    return blend(colors, lip_color * 0.3, 0.9 * parting)


def _shadows(person: Avatar, x: Floats, y: Floats, z: Floats) -> Floats:
    """The hollows that little light reaches, from whichever side it comes."""
    wing_x = person.nose_width_mm
    nostrils = 0.85 * bell(x - 0.5 * wing_x, 3.8) * bell(y - 46, 2)
    wings = 0.2 * bell(np.hypot(x - wing_x + 7, y - 41) - 7.5, 1.4) * ramp(x, wing_x - 6, wing_x)
    sockets = 0.22 * bell(x - 28, 16) * bell(y + 2, 10)
    folds = 0.07 * bell(x - wing_x - 0.55 * (y - 40), 2.5) * bell(y - 54, 13)
    under_lip = 0.14 * bell(x, 15) * bell(y - 73 - person.lip_height_mm, 3)
    under_chin = (
        0.25 * bell(y - person.chin_y_mm - 8, 22) * ramp(z + 0.3 * (y - 110) - x / 2, 8, 32)
    )
    return nostrils + wings + sockets + folds + under_lip + under_chin


def _brows(person: Avatar, x: Floats, y: Floats) -> Floats:
    arch = person.brow_y_mm + np.square(x - 37) * np.where(x < 37, 0.005, 0.017).astype(x.dtype)
    thickness = person.brow_thickness_mm * (0.3 + 0.7 * ramp(x, 60, 30))
    return ramp(np.abs(y - arch) - thickness, 1.2, -1.2) * ramp(x, 9, 17) * ramp(x, 60, 52)


def _grain(rng: np.random.Generator, like: Floats, tall: float, wide: float) -> Floats:
    """Smooth noise whose specks are so many points tall and wide."""
    rows, columns = like.shape
    specks = rng.standard_normal((int(rows / tall), int(columns / wide)), np.float32)
    return np.asarray(cv2.resize(specks, (columns, rows), interpolation=cv2.INTER_CUBIC))


def ramp(value: Floats, zero_at: float, one_at: float) -> Floats:
    """Rise smoothly from 0 to 1 between two values, which may come in either order."""
    t = np.clip((value - zero_at) / (one_at - zero_at), 0, 1)
    return t * t * (3 - 2 * t)


def bell(offset: Floats, width: float | Floats) -> Floats:
    # The cap keeps products of bells clear of denormal numbers, which are slow.
    return np.exp(-np.minimum(np.square(offset / width), 20))


def blend(colors: Floats, paint: ArrayLike, cover: Floats) -> Floats:
    """Lay `paint` over `colors` (..., 3), as thickly as `cover` (...) says."""
    return colors + (np.asarray(paint, colors.dtype) - colors) * cover[..., None]
