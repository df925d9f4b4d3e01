"""Lids and eyeballs. The lids' edges are curves in 3D and the eyeball is a sphere, so both are
exact from any side. Each eye is drawn in a plane that faces the camera, in mm from its centre.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from .head import Head, bell, blend, ramp
from .scene import EYE_CENTERS_MM, Avatar, Floats, RgbArray, Scene, unit

EYEBALL_RADIUS_MM, LID_RADIUS_MM, IRIS_DEPTH_MM = 12.0, 13.2, 10.5
EYEBALL_DEPTH_MM, INNER_CORNER_DEPTH_MM, OUTER_CORNER_DEPTH_MM = 6.5, -2.4, 2.4

_CENTER_X_MM = float(EYE_CENTERS_MM[1, 0])
_REACH_MM = np.array([(x, y, z) for x in (13, 53) for y in (-16, 15) for z in (-10, 12)], float)
_ALONG = np.linspace(-1, 1, 33)
"""Along a lid, from the inner corner to the outer."""


def draw_eyes(
    image: RgbArray,
    scene: Scene,
    head: Head,
    texels: Floats,
    light: RgbArray,
    lamp: Floats,
    rng: np.random.Generator,
) -> None:
    """Draw into `image`, whose pixels show `texels` of the head.

    `light` maps the light on the head, 128 for full, and `lamp` points to it in the head's frame.
    """
    for side in (-1, 1):
        rows, columns = scene.window(_REACH_MM * (side, 1, 1))
        if not texels[rows, columns].size:
            continue
        x, y, z = look_up(head.points_mm, texels[rows, columns]).transpose(2, 0, 1)
        shows_eye = (np.abs(side * x - _CENTER_X_MM) < 20) & (np.abs(y) < 16) & (np.abs(z - 4) < 18)
        near = np.nonzero(shows_eye)
        if not len(near[0]):
            continue
        at = near[0] + rows.start, near[1] + columns.start
        eye = _Eye.of(scene, side, lamp)
        across, down = eye.plane_mm(scene.camera.rays(np.column_stack(at[::-1]).astype(float)))
        lids = _lids(eye, across, down)
        colors = image[at] * _skin_shade(eye, lids, across, down)[:, None]
        opening = ramp(np.minimum(lids.under_upper, lids.over_lower), -eye.blur_mm, eye.blur_mm)
        opening *= ramp(lids.under_upper + lids.over_lower, 0.1, 0.6)
        if len(seen := np.flatnonzero(opening)):
            ball = _eyeball(eye, _Lids(*(a[seen] for a in lids)), across[seen], down[seen], rng)
            ball *= look_up(light, texels[at][seen][None])[0] / np.float32(128)
            colors[seen] = blend(colors[seen], ball, opening[seen])
        image[at] = np.clip(colors * _lash_shade(eye, lids, rng)[:, None] + 0.5, 0, 255)


def look_up(texture: np.ndarray, texels: Floats) -> np.ndarray:
    """Sample a map at `texels` (height, width, 2). It is zero beyond its edges."""
    return cv2.remap(texture, texels, None, cv2.INTER_LINEAR)


@dataclass(frozen=True)
class _Eye:
    """One eye, in a head that is mirrored if necessary, so that x runs outwards."""

    person: Avatar
    closure: float
    center_mm: Floats
    """From the midpoint of the eye's landmarks."""
    axis: Floats
    lamp: Floats
    view: Floats
    """(3, 3): across, down and along the line of sight."""
    from_camera: Floats
    """(3, 3): from the camera's frame to the view's."""
    distance_mm: float
    blur_mm: float

    @classmethod
    def of(cls, scene: Scene, side: int, lamp: Floats) -> "_Eye":
        person, mirror = scene.person, np.array([side, 1, 1])
        center_mm = np.add(person.eyes.ball_offset_mm, (0, 0, EYEBALL_DEPTH_MM))
        in_head_mm = (center_mm + EYE_CENTERS_MM[1]) * mirror
        # The eyes converge on the target, and their optical axes are off by the kappa angle.
        kappa = Rotation.from_rotvec((*person.kappa_deg, 0), degrees=True)
        axis = kappa.apply(unit(scene.to_head(scene.target_mm) - in_head_mm))
        sight_mm = (in_head_mm - scene.to_head(np.zeros(3))) * mirror
        ahead = unit(sight_mm)
        down = unit(np.array([0, 1, 0]) - ahead[1] * ahead)
        view = np.array([np.cross(down, ahead), down, ahead])
        return cls(
            person,
            scene.lid_closure,
            center_mm,
            axis * mirror,
            lamp * mirror,
            view,
            from_camera=(view * mirror) @ scene.head_rotation.T,
            distance_mm=float(np.linalg.norm(sight_mm)) - IRIS_DEPTH_MM,
            blur_mm=0.75 / scene.px_per_mm,
        )

    def plane_mm(self, rays: Floats) -> Floats:
        """(2, N): where rays (N, 3) in the camera's frame meet the plane."""
        turned = self.from_camera @ rays.T
        return (self.distance_mm * turned[:2] / turned[2]).astype(np.float32)


class _Lids(NamedTuple):
    """Where each pixel lies among the lids. Distances are in mm."""

    along: Floats
    """-1 at the inner corner and 1 at the outer, and on beyond them."""
    under_upper: Floats
    over_lower: Floats
    under_crease: Floats


def _lids(eye: _Eye, across: Floats, down: Floats) -> _Lids:
    shape, opening_mm = eye.person.eyes, eye.person.eye_opening_mm
    drop_mm = float(np.clip(IRIS_DEPTH_MM * eye.axis[1], -5.5, 7))
    resting_mm = eye.center_mm[1] - shape.upper_share * opening_mm
    upper_mm = resting_mm + shape.lid_following[0] * drop_mm
    lower_mm = resting_mm + opening_mm + shape.lid_following[1] * drop_mm
    lower_mm = max(lower_mm - shape.lower_lift_mm, upper_mm + 3)
    gap_mm = eye.closure * (lower_mm - upper_mm)
    upper_mm, lower_mm = upper_mm + 0.85 * gap_mm, lower_mm - 0.15 * gap_mm
    crease_mm = min(resting_mm + 0.4 * (upper_mm - resting_mm), upper_mm + 1) - shape.crease_mm

    # The lids take one shape as they meet.
    forms = np.array([shape.skews, shape.squareness]).T
    forms[0] += eye.closure * (forms[1] - forms[0])
    upper, lower = _edge_mm(eye, upper_mm, *forms[0]), _edge_mm(eye, lower_mm, *forms[1])
    crease = _edge_mm(eye, crease_mm + 0.5 * shape.crease_mm, *forms[0])
    beyond_mm = across - across.clip(upper[0, 0], upper[0, -1])
    return _Lids(
        along=(np.interp(across, upper[0], _ALONG) + beyond_mm / 12).astype(np.float32),
        under_upper=down - np.interp(across, *upper).astype(np.float32),
        over_lower=np.interp(across, *lower).astype(np.float32) - down,
        under_crease=down - np.interp(across, *crease).astype(np.float32) + shape.crease_mm / 2,
    )


def _edge_mm(eye: _Eye, middle_y_mm: float, skew: float, squareness: float) -> Floats:
    """(2, N), in the plane: a curve from corner to corner that rests on the eyeball."""
    shape = eye.person.eyes
    inner = np.array([*shape.inner_corner_mm, INNER_CORNER_DEPTH_MM])
    outer = np.array([*shape.outer_corner_mm, OUTER_CORNER_DEPTH_MM])
    outer[1] += shape.corner_following * IRIS_DEPTH_MM * eye.axis[1]
    middle = (inner + outer) / 2
    points = middle + _ALONG[:, None] * (outer - inner) / 2
    arch = (1 - _ALONG**2) * (1 + squareness * _ALONG**2) * (1 + skew * _ALONG)
    points[:, 1] += (middle_y_mm - middle[1]) * arch
    forward_mm = np.sqrt(max(LID_RADIUS_MM**2 - (middle_y_mm - eye.center_mm[1]) ** 2, 25))
    points[:, 2] += (eye.center_mm[2] - forward_mm) * (1 - np.abs(_ALONG) ** 2.4)
    across, down, _ = eye.view @ (points - eye.center_mm).T
    # The part that curves away behind the eyeball is hidden.
    across[:16] = np.minimum.accumulate(across[15::-1])[::-1]
    return np.array([np.maximum.accumulate(across), down])


def _skin_shade(eye: _Eye, lids: _Lids, across: Floats, down: Floats) -> Floats:
    shape, (lamp_across, lamp_down, _) = eye.person.eyes, (eye.view @ eye.lamp).tolist()
    span = ramp(np.abs(lids.along), 1.3, 0.7)
    crease = shape.crease * bell(lids.under_crease, 0.6 + 0.1 * shape.crease_mm)
    socket = shape.socket * bell(lids.under_crease + 1, 4) * (1 - 0.3 * lids.along)
    sag_mm = lids.over_lower + shape.bag_mm * (1 - 0.3 * np.square(lids.along - 0.3))
    bag = shape.bag * (bell(sag_mm, 1.6) - 0.6 * bell(sag_mm - 0.5 * shape.bag_mm, 1.5))
    rim = shape.lower_lashes * (bell(lids.over_lower + 0.9, 0.8) - bell(lids.over_lower, 0.3) / 2)
    corners = 0.6 * shape.corner_shadow * bell(np.abs(lids.along) - 1.05, 0.25)
    corners *= bell(lids.under_upper, 2.5)
    bulge = (lamp_across * across + lamp_down * down) * bell(np.hypot(across, down), 10)
    shadow = ((crease + socket + bag + rim) * span + corners).clip(max=0.8)
    return (1 - shadow) * (1 + (0.01 + 0.1 * abs(shape.socket)) * bulge)


def _lash_shade(eye: _Eye, lids: _Lids, rng: np.random.Generator) -> Floats:
    shape = eye.person.eyes
    line = shape.lash_line * bell(lids.under_upper + 0.4, shape.lash_line_mm)
    # Lashes point along the gaze, so they stand above a raised lid and hang over a lowered one.
    droop = (eye.view @ eye.axis)[1] + 1.2 * eye.closure - shape.lash_lift
    reach_mm = shape.lash_length_mm * np.copysign(min(abs(droop) + 0.25, 1), droop) + 0.01
    outwards = (lids.under_upper + 0.5) / np.float32(reach_mm)
    strands = rng.random(64, np.float32)[(20 * lids.along * (1 - 0.15 * outwards)).astype(int) % 64]
    lashes = 0.75 * shape.lash_line * strands * ramp(outwards, 1.2, 0) * (outwards > 0)
    cover = ramp(lids.along, -1.05, -0.55) * ramp(lids.along, 1.05 + shape.lash_line_mm / 6, 0.9)
    return 1 - np.maximum(line, lashes) * cover


def _eyeball(
    eye: _Eye, lids: _Lids, across: Floats, down: Floats, rng: np.random.Generator
) -> Floats:
    """The colours (N, 3) at these points, in full light."""
    person, shape, blur_mm = eye.person, eye.person.eyes, eye.blur_mm
    axis, lamp, radius_mm = eye.view @ eye.axis, eye.view @ eye.lamp, person.iris_radius_mm
    forward_mm = np.sqrt(np.maximum(EYEBALL_RADIUS_MM**2 - across**2 - down**2, 0))
    normals = unit(np.column_stack([across, down, -forward_mm]))
    off_axis_mm = EYEBALL_RADIUS_MM * np.sqrt(1 - (normals @ axis).clip(0, 1) ** 2)
    # The pupil and the glints lie near the iris's plane, and not on the sphere.
    from_iris_mm = np.column_stack([across, down]) - IRIS_DEPTH_MM * axis[:2]
    pupil_mm = np.hypot(np.hypot(*from_iris_mm.T), from_iris_mm @ axis[:2] / min(axis[2], -0.1))

    iris = np.outer(1.1 - 0.55 * ramp(off_axis_mm, radius_mm - 2, radius_mm), person.iris)
    pupil = ramp(pupil_mm - shape.pupil_share * radius_mm, blur_mm, -blur_mm)
    sclera = np.outer(1 + 0.25 * (normals @ lamp - 0.8), shape.sclera)
    colors = blend(iris, (10, 9, 10), pupil)
    colors = blend(sclera, colors, ramp(off_axis_mm - radius_mm, blur_mm, -blur_mm))
    caruncle = ramp((1 + lids.along) * 13, shape.caruncle_mm + 1, shape.caruncle_mm - 1)
    colors = blend(colors, np.multiply(person.skin, (0.85, 0.62, 0.64)), caruncle)
    colors *= (1 - shape.lid_shadow * ramp(lids.under_upper, 3, -0.5))[:, None]
    colors *= (1 - shape.corner_shadow * ramp(np.abs(lids.along), 0.4, 1))[:, None]
    # The cornea is a smaller sphere, whose centre lies 5.3 mm along the axis.
    for source in (lamp, unit(rng.normal((0, 0, -1), 0.4))):
        glint_mm = (5.3 * axis + 7.8 * unit(source - (0, 0, 1)))[:2]
        glint = bell(np.hypot(across - glint_mm[0], down - glint_mm[1]), shape.glint_mm)
        colors = blend(colors, (255, 255, 255), rng.uniform(0, 0.9) * glint)
    return colors
