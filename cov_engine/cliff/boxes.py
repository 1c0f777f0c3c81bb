"""Box deltas and the two suppressions. Boxes are x0, y0, x1, y1."""

import math

import torch
from torch import Tensor
from torchvision.ops import nms

STRIDE = 16
REGION_WEIGHTS = (10, 5)  # Of the box head's shifts and log sizes. The RPN's are 1.


def cell_anchors() -> Tensor:
    shapes = [(size / ratio**0.5, size * ratio**0.5) for size in (32, 64, 128, 256, 512) for ratio in (0.5, 1, 2)]
    return torch.tensor([[-w / 2, -h / 2, w / 2, h / 2] for w, h in shapes], device="cpu")


def _centred(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2] + size / 2, size


def encode(boxes: Tensor, targets: Tensor, weights: tuple[int, int] = (1, 1)) -> Tensor:
    (centre, size), (new_centre, new_size) = _centred(boxes), _centred(targets)
    return torch.cat([weights[0] * (new_centre - centre) / size, weights[1] * (new_size / size).log()], 1)


def decode(boxes: Tensor, deltas: Tensor, weights: tuple[int, int] = (1, 1)) -> Tensor:
    (centre, size), deltas = _centred(boxes), deltas.to(boxes.dtype)
    centre = centre + deltas[:, :2] / weights[0] * size
    half = (deltas[:, 2:] / weights[1]).clamp(max=math.log(1000 / 16)).exp() * size / 2
    return torch.cat([centre - half, centre + half], 1)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def best_detections(boxes: Tensor, logits: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The rows and classes of the best `most` that survive NMS within each class, best first.

    Only a better candidate can suppress one. So the few best of all rows x classes decide it, if enough survive.
    """
    classes, looked_at = logits.shape[1], 10 * most
    apart = boxes.max().double() + 1  # Moved this far, classes never overlap. Float64 keeps the move exact.
    while True:
        scores, places = logits.flatten().topk(min(looked_at, logits.numel()))
        rows, labels = places // classes, places % classes
        kept = nms(boxes[rows].double() + (labels * apart)[:, None], scores.double(), 0.5)[:most]
        if len(kept) == most or looked_at >= logits.numel():
            return rows[kept], labels[kept]
        looked_at *= 4
