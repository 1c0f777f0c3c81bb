"""Box AP at IoU 0.5 by pycocotools, over COCO's novel and base classes and over all."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm.auto import tqdm

from ..reading import read_ahead
from .classes import BASE, NOVEL, spelling
from .data import Annotations, Photo
from .detector import Detector


@dataclass(frozen=True)
class Report:
    count: int
    scores: dict[str, float | None]  # AP50 in percent by group of classes; None for a group with no box.
    classes: dict[str, float]
    notes: list[str]
    skipped: dict[str, str]
    results: list[dict[str, Any]]  # In COCO's results format.


def evaluate(detector: Detector, data: Annotations, seed: int = 0) -> Report:
    # The benchmark scores all 80 classes together, even where the annotations name only 65.
    classes = tuple(map(spelling, detector.settings.classes))
    classes = classes if set(data.categories) <= set(classes) else tuple(data.categories)
    ids = [data.categories.get(name) for name in classes]
    photos, results = [], []
    skipped: dict[str, str] = {}
    loaded = read_ahead(data.photos, Photo.load, skipped, ahead=4)
    for photo, picture in tqdm(loaded, "eval", len(data.photos), unit="image", disable=None):
        photos.append(photo)
        results += detector(picture, classes, seed).to_coco(photo.id, ids)
    if not photos:
        causes = "".join(f"; {name}: {cause}" for name, cause in list(skipped.items())[:1])
        raise ValueError(f"there is no photo that can be read{causes}")
    results = [result for result in results if result["category_id"] is not None]
    scores, by_class = score(photos, data.categories, results)

    counts = detector.model.box_counts.tolist()
    seen = {spelling(name) for name, count in zip(detector.settings.classes, counts, strict=True) if count > 0}
    notes = []
    if "novel" in scores and (leaked := seen & set(NOVEL)):
        notes.append(f"This model was trained on human boxes of {len(leaked)} novel classes: they are not novel to it.")
    return Report(len(photos), scores, by_class, notes, skipped, results)


def score(
    photos: Sequence[Photo], categories: Mapping[str, Any], results: Sequence[dict[str, Any]]
) -> tuple[dict[str, float | None], dict[str, float]]:
    """AP50 by group and by class. With COCO's classes, `all` is the benchmark's 65, on the photos that show one."""

    def mean(values: Mapping[str, float], names: Sequence[str]) -> float | None:
        present = [values[name] for name in names if name in values]
        return sum(present) / len(present) if present else None

    by_class, split = _ap50(photos, categories, results), BASE + NOVEL
    if not set(split) <= set(categories):
        return {"all": mean(by_class, list(categories))}, by_class
    within = _ap50([photo for photo in photos if any(box.name in split for box in photo.boxes)], categories, results)
    scores = {group: mean(within, names) for group, names in (("novel", NOVEL), ("base", BASE), ("all", split))}
    return scores | {"every class": mean(by_class, list(categories))}, by_class


def _ap50(
    photos: Sequence[Photo], categories: Mapping[str, Any], results: Sequence[dict[str, Any]]
) -> dict[str, float]:
    """For each class that has a box. Everything is numbered afresh: pycocotools takes an id of 0 for no match."""
    images = {photo.id: number for number, photo in enumerate(photos, 1)}
    labels = {category: number for number, category in enumerate(categories.values(), 1)}

    def indexed(entries: Sequence[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in images.values()],
            "categories": [{"id": number} for number in labels.values()],
            "annotations": [
                entry
                | {"id": number, "area": entry["bbox"][2] * entry["bbox"][3]}
                | {"image_id": images[entry["image_id"]], "category_id": labels[entry["category_id"]]}
                for number, entry in enumerate(entries, 1)
                if entry["image_id"] in images
            ],
        }
        coco.createIndex()
        return coco

    truth = [
        {"image_id": photo.id, "category_id": categories[box.name], "bbox": box.bbox, "iscrowd": int(box.crowd)}
        for photo in photos
        for box in photo.boxes
    ]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        run = COCOeval(indexed(truth), indexed(results), "bbox")
        run.params.iouThrs, run.params.areaRng, run.params.maxDets = np.array([0.5]), [[0, 1e10]], [100]
        run.evaluate()
        run.accumulate()
    precisions = run.eval["precision"][0, :, :, 0, 0].mean(0)
    return {name: 100 * float(value) for name, value in zip(categories, precisions, strict=True) if value >= 0}
