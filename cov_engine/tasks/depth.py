"""Inverse depth scaled to each picture's range: near is bright. A.Rel and S.Rel where depth was measured."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from ..images import load_grey
from .datasets import Item
from .task import Pair, Task


def metres(millimetres: np.ndarray, path: Path) -> np.ndarray:
    """0 where there is no measurement, which sensors write as 0 or 65535."""
    depth = np.where(millimetres == 65535, 0, millimetres).astype(np.float32) / 1000
    if not depth.any():
        raise ValueError(f"{path} holds no measurement")
    return depth


def fill_holes(values: np.ndarray) -> np.ndarray:
    """Each zero takes its nearest measurement."""
    return values[tuple(ndimage.distance_transform_edt(values == 0, return_distances=False, return_indices=True))]


def draw(item: Item, photo: Image.Image) -> Pair:
    stored = load_grey(item.target_file())
    if stored.dtype == np.uint16 and item.kind != "disparity":
        depth = metres(stored, item.target_file())
        nearness = 1 / fill_holes(depth)
    else:  # Inverse depth with no unit. A teacher's 0 is the farthest point; a stereo rig's is a hole.
        if not stored.any():
            raise ValueError(f"{item.target} holds no measurement")
        depth = np.where(stored > 0, np.median(stored[stored > 0]) / stored.clip(1), 0).astype(np.float32)
        nearness = (fill_holes(stored) if item.kind == "disparity" else stored).astype(np.float32)
    grey = np.rint(255 * (nearness - nearness.min()) / (float(np.ptp(nearness)) or 1.0)).astype(np.uint8)
    return Pair(photo, Image.fromarray(grey).convert("RGB"), Image.fromarray(depth))


def score(answer: Image.Image, pair: Pair) -> dict[str, float]:
    """The picture has lost scale and shift, so they are fitted to the true inverse depth first, as MiDaS does."""
    measured = np.asarray(pair.measured, np.float64)
    truth, grey = measured[measured > 0], np.asarray(answer.convert("L"), np.float64)[measured > 0]
    if not truth.size:
        return {}
    grey -= grey.mean()
    scale = max(0.0, float(grey @ (1 / truth)) / (float(grey @ grey) or 1.0))  # Near for far is no good answer.
    depth = 1 / ((1 / truth).mean() + scale * grey).clip(1 / truth.max())
    return {
        "abs_rel": float(np.mean(abs(depth - truth) / truth)),
        "sq_rel": float(np.mean((depth - truth) ** 2 / truth)),
    }


TASK = Task(draw, score)
