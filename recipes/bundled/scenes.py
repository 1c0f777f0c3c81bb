"""Generated scenes with exact depth, normals, masks and keypoints: a room with balls, boxes and a mannequin.

The camera sits at the origin and looks along -z, with x right and y up.
"""

import colorsys
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from cov_engine.tasks.normal import FOCAL

from .pictures import SIZE

PERSON, BALL, BOX = 1, 37, 33  # COCO's ids for person, sports ball and suitcase.


@dataclass
class Scene:
    photo: np.ndarray
    depth: np.ndarray
    normals: np.ndarray
    masks: list[tuple[int, np.ndarray]]  # With their class.
    keypoints: np.ndarray  # [17, 2] in pixels, in COCO's order.


class _Canvas:
    """Ray casting into a depth buffer. A ray's z is -1, so its parameter is depth."""

    def __init__(self) -> None:
        y, x = (np.mgrid[:SIZE, :SIZE].reshape(2, -1) - (SIZE - 1) / 2) / (FOCAL * SIZE)
        self.rays = np.stack([x, -y, -np.ones_like(x)], 1)
        self.lengths = np.linalg.norm(self.rays, axis=1)
        self.units = self.rays / self.lengths[:, None]
        self.depth, self.owner = np.full(len(x), 60.0), np.zeros(len(x), int)
        self.normals, self.colours = np.zeros_like(self.rays), np.zeros_like(self.rays)

    def _paint(
        self, pixels: np.ndarray, depth: np.ndarray, normals: np.ndarray, colour: np.ndarray, owner: int
    ) -> None:
        nearer = (depth > 0.2) & (depth < self.depth[pixels])
        at = pixels[nearer]
        self.depth[at], self.owner[at], self.colours[at] = depth[nearer], owner, colour
        self.normals[at] = np.broadcast_to(normals, (len(pixels), 3))[nearer]

    def plane(self, point: np.ndarray, normal: np.ndarray, colour: np.ndarray) -> None:
        facing = np.flatnonzero(self.rays @ normal < -1e-6)
        self._paint(facing, point @ normal / (self.rays[facing] @ normal), normal, colour, 0)

    def capsule(self, start: np.ndarray, end: np.ndarray, radius: float, colour: np.ndarray, owner: int) -> None:
        """For each ray, the sphere on the segment that is closest to it."""
        axis = end - start
        at_start, on_axis = self.units @ start, self.units @ axis
        share = ((at_start * on_axis - start @ axis) / (axis @ axis - on_axis**2 + 1e-9)).clip(0, 1)
        along = at_start + share * on_axis
        inside = radius**2 + along**2 - (start @ start + share * (2 * start @ axis + share * (axis @ axis)))
        hit = np.flatnonzero(inside > 0)
        distance = along[hit] - np.sqrt(inside[hit])
        normals = (distance[:, None] * self.units[hit] - start - share[hit, None] * axis) / radius
        self._paint(hit, distance / self.lengths[hit], normals, colour, owner)

    def box(self, centre: np.ndarray, axes: np.ndarray, half: np.ndarray, colour: np.ndarray, owner: int) -> None:
        slopes = axes.T @ self.rays.T + 1e-12
        middle, reach = (centre @ axes)[:, None] / slopes, half[:, None] / abs(slopes)
        hit = np.flatnonzero((middle - reach).max(0) < (middle + reach).min(0))
        entries = (middle - reach)[:, hit]
        face = entries.argmax(0)
        self._paint(hit, entries.max(0), -np.sign(slopes[face, hit])[:, None] * axes.T[face], colour, owner)


def _colour(rng: np.random.Generator, saturation: tuple[float, float], value: tuple[float, float]) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(rng.random(), rng.uniform(*saturation), rng.uniform(*value)))


def _joints(rng: np.random.Generator) -> np.ndarray:
    """A standing figure, feet at y = 0, facing the camera."""
    joints = np.zeros((17, 3))
    lean = rng.normal(0, 0.06)
    joints[0] = lean * 1.4, 1.6, 0.1
    for left, side in ((1, 1), (0, -1)):
        joints[[2 - left, 4 - left]] = joints[0] + [[0.04 * side, 0.04, -0.01], [0.1 * side, 0.02, -0.1]]
        joints[6 - left], joints[12 - left] = (lean + 0.2 * side, 1.38, 0), (0.11 * side, 0.88, 0)
        arm, leg = rng.uniform(0.15, 2.2), rng.uniform(-0.05, 0.5)
        for joint, angle, length in (
            (8, arm, 0.3),
            (10, arm + rng.uniform(-0.5, 1.2), 0.3),
            (14, leg, 0.43),
            (16, leg - rng.uniform(0, 0.4), 0.43),
        ):
            joints[joint - left] = joints[joint - left - 2] + length * np.array(
                [side * np.sin(angle), -np.cos(angle), 0]
            )
    return joints


def render(rng: np.random.Generator) -> Scene:
    canvas, height = _Canvas(), rng.uniform(0.9, 1.6)
    tilt = Rotation.from_euler("xz", [rng.uniform(0.02, 0.25), rng.normal(0, 0.03)])

    def place(x: float, y: float, distance: float) -> np.ndarray:
        return tilt.apply([x, y - height, -distance])

    def turned(angle: float) -> np.ndarray:
        return (tilt * Rotation.from_euler("y", angle)).as_matrix()

    room, corner = turned(rng.uniform(-1.1, -0.45)), place(rng.uniform(-1.5, 1.5), 0, rng.uniform(7, 9))
    wall = _colour(rng, (0, 0.25), (0.6, 0.95))
    canvas.plane(corner, room[:, 1], _colour(rng, (0, 0.35), (0.3, 0.7)))
    canvas.plane(corner, room[:, 0], wall)
    canvas.plane(corner, room[:, 2], wall)

    classes = [PERSON]
    joints = place(rng.uniform(-0.7, 0.7), 0, rng.uniform(2.1, 3.2)) + _joints(rng) @ turned(rng.normal(0, 0.3)).T
    skin = np.array([0.95, 0.7, 0.55]) * rng.uniform(0.45, 1)
    shirt, trousers = _colour(rng, (0.5, 1), (0.4, 1)), _colour(rng, (0.5, 1), (0.15, 0.6))
    canvas.capsule(joints[3:5].mean(0), joints[3:5].mean(0), 0.14, skin, 1)
    canvas.capsule(0.8 * joints[5:7].mean(0) + 0.2 * joints[11:13].mean(0), joints[11:13].mean(0), 0.18, shirt, 1)
    for joint, radius, colour in ((7, 0.07, shirt), (9, 0.06, skin), (13, 0.09, trousers), (15, 0.075, trousers)):
        for side in (0, 1):
            canvas.capsule(joints[joint + side - 2], joints[joint + side], radius, colour, 1)
    for _ in range(rng.integers(1, 4)):
        classes.append(int(rng.choice([BALL, BOX])))
        half, colour = rng.uniform(0.25, 0.55, 3), _colour(rng, (0.55, 1), (0.5, 1))
        centre = place(rng.uniform(-1.9, 1.9), half[1], rng.uniform(3.4, 5))
        if classes[-1] == BALL:
            canvas.capsule(centre, centre, half[1], colour, len(classes))
        else:
            canvas.box(centre, turned(rng.uniform(0, np.pi)), half, colour, len(classes))

    light = np.array([0.55, 0.6, 0.6]) + rng.normal(0, 0.12, 3)
    shade = 0.35 + 0.7 * (canvas.normals @ light / np.linalg.norm(light)).clip(0)
    photo = canvas.colours * shade[:, None] * rng.uniform(0.85, 1.15) + rng.normal(0, 0.01, canvas.colours.shape)
    owner = canvas.owner.reshape(SIZE, SIZE)
    return Scene(
        photo.reshape(SIZE, SIZE, 3),
        canvas.depth.reshape(SIZE, SIZE),
        canvas.normals.reshape(SIZE, SIZE, 3).clip(-1, 1),
        [(kind, owner == index) for index, kind in enumerate(classes, 1) if (owner == index).any()],
        joints[:, :2] / -joints[:, 2:] * [1, -1] * FOCAL * SIZE + (SIZE - 1) / 2,
    )
