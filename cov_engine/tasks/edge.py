"""Dark lines on white. The F-measure of thinned lines, at the one threshold that is best for the whole set."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from skimage.morphology import skeletonize

from .datasets import Item
from .task import Pair, Scores, Task, given_target

SPREAD = 1 / 100  # A line's standard deviation, as a share of the picture's side.
TRUE_LINE = 0.3  # The darkness from which a line counts as true: for BSDS, the share of annotators who drew it.
THRESHOLDS = np.linspace(0.04, 0.92, 23)
TOLERANCE = 0.011  # Of the diagonal: 2 pixels at 128x128.


def _picture(darkness: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * (1 - darkness.clip(0, 1))).astype(np.uint8)).convert("RGB")


def _darkness(image: Image.Image) -> np.ndarray:
    return 1 - np.asarray(image.convert("L"), np.float32) / 255


def draw(item: Item, photo: Image.Image) -> Pair:
    pair = given_target(item, photo)
    if item.kind == "boundaries":  # BSDS: the share of annotators who drew each pixel, one pixel wide.
        sigma = SPREAD * sum(pair.target.size) / 2
        consensus = ndimage.gaussian_filter(1 - _darkness(pair.target), sigma) * sigma * np.sqrt(2 * np.pi)
        return Pair(photo, _picture(consensus))
    return Pair(photo, ImageOps.invert(pair.target)) if _darkness(pair.target).mean() > 0.5 else pair  # White on black.


def score(answer: Image.Image, pair: Pair) -> Scores:
    reach = max(1, round(TOLERANCE * np.hypot(*answer.size)))
    disc = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= reach
    truth, darkness = skeletonize(_darkness(pair.target) > TRUE_LINE), _darkness(answer)
    near_truth = ndimage.binary_dilation(truth, disc)
    counts = []
    for threshold in THRESHOLDS:
        lines = skeletonize(darkness > threshold)
        found = truth & ndimage.binary_dilation(lines, disc)
        counts.append([(lines & near_truth).sum(), lines.sum(), found.sum(), truth.sum()])
    return {"counts": np.array(counts)}


def summarise(scores: Sequence[Scores]) -> dict[str, float]:
    right, drawn, found, true = np.sum([each["counts"] for each in scores], 0).T
    precision, recall = right / drawn.clip(1), found / true.clip(1)
    return {"f_measure": float((2 * precision * recall / (precision + recall).clip(1e-9)).max())}


def laplacian(source: Image.Image) -> Image.Image:
    return _picture(2 * np.abs(ndimage.laplace(_darkness(source))))


TASK = Task(draw, score, summarise, baselines=(("Laplacian filter", laplacian),))
