"""OpenPose's coloured skeleton on black. Foreground IoU, and LPIPS."""

import numpy as np
from PIL import Image, ImageDraw

from .coco import canvas, hue
from .datasets import Item
from .metrics import foreground_scores
from .task import Pair, Task, given_target

NECK = 17  # After COCO's 17 keypoints: the middle of the shoulders.
LIMBS = (
    (NECK, 6), (NECK, 5), (6, 8), (8, 10), (5, 7), (7, 9), (NECK, 12), (12, 14), (14, 16),
    (NECK, 11), (11, 13), (13, 15), (NECK, 0), (0, 2), (2, 4), (0, 1), (1, 3),
)  # fmt: skip
THICKNESS = 1 / 28  # Of the picture's side: about half a code, so that the tokenizer keeps it.


def draw(item: Item, photo: Image.Image) -> Pair:
    if item.annotations is None:
        return given_target(item, photo)
    target = canvas(item, photo)
    pen, width = ImageDraw.Draw(target), max(1, round(THICKNESS * sum(photo.size) / 2))
    for annotation in item.annotations:
        joints = np.array(annotation["keypoints"], float).reshape(17, 3)
        joints = np.vstack([joints, [*joints[5:7, :2].mean(0), joints[5:7, 2].min()]])
        for index, limb in enumerate(LIMBS):
            ends, colour = joints[list(limb)], hue(index / 18)
            if ends[:, 2].all():
                pen.line(ends[:, :2].ravel().tolist(), colour, width)
                for x, y, _ in ends:
                    pen.circle((x, y), width / 2, colour)
    return Pair(photo, target)


def score(answer: Image.Image, pair: Pair) -> dict[str, float]:
    return {"iou": foreground_scores(answer, pair)["iou"]}


TASK = Task(draw, score, lpips=True)
