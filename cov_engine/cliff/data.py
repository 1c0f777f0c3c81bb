"""Boxes from COCO JSON."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ..files import read_json
from ..images import load_image
from ..tasks.coco import check_size
from ..tasks.datasets import coco_photos
from .classes import check_names, spelling


@dataclass(frozen=True)
class Box:
    corners: tuple[float, float, float, float]
    name: str
    crowd: bool = False
    score: float = 1.0

    @property
    def bbox(self) -> list[float]:
        x0, y0, x1, y1 = self.corners
        return [x0, y0, x1 - x0, y1 - y0]


@dataclass(frozen=True)
class Photo:
    id: Any
    path: Path
    size: tuple[int, int]
    boxes: tuple[Box, ...]

    def __str__(self) -> str:
        return str(self.path)

    def load(self) -> Image.Image:
        photo = load_image(self.path)
        check_size(self.size, photo)
        return photo

    def clipped(self) -> list[Box]:
        """The single objects, less what lies outside the photo. Those under a pixel wide or high are left out."""
        found = []
        for box in self.boxes:
            x0, y0, x1, y1 = (min(max(value, 0), most) for value, most in zip(box.corners, self.size * 2, strict=True))
            if not box.crowd and min(x1 - x0, y1 - y0) >= 1:
                found.append(Box((x0, y0, x1, y1), box.name, score=box.score))
        return found


@dataclass(frozen=True)
class Annotations:
    categories: dict[str, Any]  # Each name's id, in the order of the ids.
    photos: list[Photo]
    folder: Path


def read_coco(path: Path, folder: Path | None = None) -> Annotations:
    """`folder` holds the photos, if they are not where COCO puts them."""
    content, folder = read_json(path), coco_photos(path, folder)
    try:
        categories = sorted(content["categories"], key=lambda category: category["id"])
        given = check_names(f"the categories of {path}", [category["name"] for category in categories])
        names = {category["id"]: spelling(name) for category, name in zip(categories, given, strict=True)}
        boxes = defaultdict(list)
        for annotation in content["annotations"]:
            boxes[annotation["image_id"]].append(_box(annotation, names, path))
        photos = [
            Photo(
                image["id"],
                folder / image["file_name"].replace("\\", "/"),
                (int(image["width"]), int(image["height"])),
                tuple(boxes[image["id"]]),
            )
            for image in content["images"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not COCO JSON with boxes: {cause}") from None
    ids = {photo.id for photo in photos}
    if len(ids) < len(photos) or len(names) < len(categories):
        raise ValueError(f"{path} gives two images, or two categories, the same id")
    if strays := boxes.keys() - ids:
        raise ValueError(f"{path} has annotations for the image_id {strays.pop()!r}, and no such image")
    return Annotations({name: number for number, name in names.items()}, photos, folder)


def _box(annotation: dict[str, Any], names: dict[Any, str], path: Path) -> Box:
    given, category = annotation["bbox"], annotation["category_id"]
    if category not in names:
        raise ValueError(f"{path} has an annotation of category_id {category!r}, and no such category")
    try:
        x, y, width, height = map(float, given)
    except ValueError:
        x = y = width = height = math.nan
    if not (math.isfinite(x + y + width + height) and min(width, height) >= 0):
        raise ValueError(f"{path} has the bbox {given!r}, which is not [x, y, width, height]")
    crowd, score = bool(int(annotation.get("iscrowd") or 0)), float(annotation.get("score", 1))
    return Box((x, y, x + width, y + height), names[category], crowd, score)
