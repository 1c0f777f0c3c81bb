"""COCO's classes, their open-vocabulary split, and how names are compared."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

COCO = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink",
    "refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
COCO_IDS = dict(zip(COCO, sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}), strict=True))
NOVEL = (
    "airplane", "bus", "cat", "dog", "cow", "elephant", "umbrella", "tie", "snowboard", "skateboard", "cup", "knife",
    "cake", "couch", "keyboard", "sink", "scissors",
)  # fmt: skip
UNUSED = (
    "traffic light", "fire hydrant", "stop sign", "parking meter", "sports ball", "baseball bat", "baseball glove",
    "tennis racket", "wine glass", "hot dog", "potted plant", "dining table", "cell phone", "teddy bear", "hair drier",
)  # fmt: skip
BASE = tuple(name for name in COCO if name not in NOVEL + UNUSED)


def spelling(name: str) -> str:
    """`Teddy_Bear` and `teddy bear` are one class."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").lower().split())


def check_names(what: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise ValueError(f"{what} must be a list of names, such as ['cup', 'cat'], not {names!r}")
    names = tuple(names)
    if not names:
        raise ValueError(f"{what} is empty; give at least one name")
    for name in names:
        if not isinstance(name, str) or not spelling(name):
            raise ValueError(f"{what} holds {name!r}, which is not a name")
    name, times = Counter(map(spelling, names)).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{what} holds {name!r} {times} times")
    return tuple(map(str, names))
