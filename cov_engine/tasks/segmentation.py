"""Objects in their class's colour, on black. Foreground IoU, pixel accuracy, and recall (Chain-of-Focus's P-ACC)."""

from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as masks

from ..images import load_grey, load_image
from .coco import canvas, hue
from .datasets import Item
from .metrics import FOREGROUND, foreground_scores
from .task import Pair, Task

GOLDEN = 0.618034  # Steps of it keep neighbouring class ids far apart in hue.
MOST_LABELS = 64  # With more colours it is a drawing, whose dark pixels are noise or soft edges.


def _mask(segmentation: list | dict, width: int, height: int) -> np.ndarray:
    """From any of COCO's three forms: polygons, plain run lengths, or compressed ones."""
    if isinstance(segmentation, list):
        polygons = [points for points in segmentation if len(points) >= 6]
        if not polygons:
            return np.zeros((height, width), np.uint8)
        return masks.decode(masks.merge(masks.frPyObjects(polygons, height, width)))
    plain = isinstance(segmentation["counts"], list)
    return masks.decode(masks.frPyObjects(segmentation, height, width) if plain else segmentation)


def _from_file(path: Path) -> Image.Image:
    """A picture as it is, but in a map of labels those that would pass for background get a hue."""
    picture, stored = load_image(path), load_grey(path)
    pixels = np.array(picture)
    labels = stored if stored.dtype == np.uint16 else pixels @ np.array([1, 256, 65536])
    if len(np.unique(labels)) <= MOST_LABELS:
        for label in np.unique(labels[(labels > 0) & (pixels.max(2) <= FOREGROUND)]):
            pixels[labels == label] = hue(label * GOLDEN)
    return Image.fromarray(pixels)


def draw(item: Item, photo: Image.Image) -> Pair:
    if item.annotations is None:
        return Pair(photo, _from_file(item.target_file()))
    target = canvas(item, photo)
    for annotation in sorted(item.annotations, key=lambda each: -each.get("area", 0)):  # Small things on top.
        mask = Image.fromarray(_mask(annotation["segmentation"], *photo.size) * 255)
        target.paste(hue(annotation["category_id"] * GOLDEN), mask=mask)
    return Pair(photo, target)


TASK = Task(draw, foreground_scores)
