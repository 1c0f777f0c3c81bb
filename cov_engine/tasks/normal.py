"""Surface normals as RGB = (n + 1) / 2, with x right, y up and z towards the camera. Mean angular error."""

import numpy as np
from PIL import Image
from scipy import ndimage

from ..images import load_grey
from .datasets import Item
from .depth import fill_holes, metres
from .task import Pair, Task, given_target

FOCAL = 585 / 640  # In picture widths: a Kinect's. Only normals computed from depth depend on it.
SMOOTHING = 1 / 128  # In picture widths; a sensor's depth is too rough to differentiate as it is.


def picture(normals: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint((normals + 1) * 127.5).astype(np.uint8))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True).clip(1e-12)


def _from_depth(depth: np.ndarray) -> np.ndarray:
    height, width = depth.shape
    # On a plane, inverse depth is linear in the pixel, and its coefficients are the normal.
    inverse = ndimage.gaussian_filter(1 / fill_holes(depth), SMOOTHING * width, mode="nearest")
    down, right = np.gradient(inverse)
    y, x = np.ogrid[:height, :width]
    towards = inverse - right * (x - (width - 1) / 2) - down * (y - (height - 1) / 2)
    return _unit(np.dstack([-right * FOCAL * width, down * FOCAL * width, towards]))


def draw(item: Item, photo: Image.Image) -> Pair:
    stored = load_grey(item.target_file())
    if stored.dtype == np.uint16:
        depth = metres(stored, item.target_file())
        return Pair(photo, picture(_from_depth(depth)), Image.fromarray(depth))
    pair = given_target(item, photo)
    if item.kind == "disparity" or not np.ptp(np.asarray(pair.target), axis=2).any():
        raise ValueError(f"{item.target} is 8-bit grey; normals need a colour normal map or 16-bit depth")
    return pair


def score(answer: Image.Image, pair: Pair) -> dict[str, float]:
    drawn, truth = (np.asarray(image) / 127.5 - 1 for image in (answer, pair.target))
    known = abs(np.linalg.norm(truth, axis=2) - 1) < 0.5  # Data sets paint unknown pixels black or grey.
    if pair.measured is not None:
        known &= np.asarray(pair.measured) > 0
    degrees = np.degrees(np.arccos((_unit(drawn) * _unit(truth)).sum(2).clip(-1, 1)))
    return {"angular_error": float(degrees[known].mean())} if known.any() else {}


TASK = Task(draw, score)
