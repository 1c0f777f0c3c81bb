"""Every task's training and held-out data, laid out as `cov-engine prepare` and `eval` read it."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as masks

from cov_engine.tasks.normal import picture

from .data import TrainingPhotos, held_out_coco, split_lol
from .pictures import as_image, low_light_pair, outline, photo
from .scenes import PERSON, render

LOW_LIGHT_PAIRS = 6000
COLOUR_PHOTOS = 1200
OUTLINES = 3200
SCENES = {"train": 1200, "validation": 40, "test": 100}


def _save(image: Image.Image, folder: Path, number: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{number:05d}.png", compress_level=1)


def _link(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in files:
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(path.resolve())


def _write_scenes(folder: Path, count: int, rng: np.random.Generator) -> None:
    coco: dict[str, list] = {"images": [], "annotations": []}
    for number in range(count):
        scene = render(rng)
        _save(as_image(scene.photo), folder / "rgb", number)
        _save(Image.fromarray(np.rint(scene.depth * 1000).astype(np.uint16)), folder / "depth", number)
        _save(picture(scene.normals), folder / "normals", number)
        height, width = scene.depth.shape
        coco["images"].append({"id": number, "file_name": f"{number:05d}.png", "width": width, "height": height})
        for kind, mask in scene.masks:
            runs = masks.encode(np.asfortranarray(mask))
            annotation = {
                "image_id": number,
                "category_id": kind,
                "segmentation": runs | {"counts": runs["counts"].decode()},
            }
            if kind == PERSON:
                annotation["keypoints"] = np.c_[scene.keypoints.round(1), np.full(17, 2)].ravel().tolist()
            coco["annotations"].append(annotation)
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / "annotations" / "scenes_rgb.json").write_text(json.dumps(coco))


def _split_coco(data: Path, out: Path) -> None:
    for kind in ("instances", "person_keypoints"):
        files = [data / "coco" / "annotations" / f"{kind}_{part}2017.json" for part in ("train", "val")]
        parts = [json.loads(path.read_text()) for path in files]
        for split in ("train", "test"):
            photos = {
                image["id"]: (image, data / "coco" / folder / image["file_name"])
                for folder, part in zip(("train2017", "val2017"), parts, strict=True)
                for image in part["images"]
                if held_out_coco(data / "coco" / folder / image["file_name"]) == (split == "test")
            }
            _link((path for _, path in photos.values()), out / split)
            annotations = [each for part in parts for each in part["annotations"] if each["image_id"] in photos]
            content = {"images": [image for image, _ in photos.values()], "annotations": annotations}
            (out / "annotations").mkdir(exist_ok=True)
            (out / "annotations" / f"{kind}_{split}.json").write_text(json.dumps(content))


def write_outlines(photos: TrainingPhotos, folder: Path) -> None:
    """BSDS's 200 photos are too few to learn where a line goes, so a gradient filter labels some more."""
    rng = np.random.default_rng(4)
    for number in range(OUTLINES):
        source = photo(rng, photos)
        _save(as_image(source), folder / "sources", number)
        _save(as_image(outline(source)), folder / "targets", number)


def write_datasets(photos: TrainingPhotos, data: Path, out: Path) -> None:
    rng = np.random.default_rng(1)
    for number in range(LOW_LIGHT_PAIRS):
        for side, image in zip(("low", "high"), low_light_pair(rng, photos), strict=True):
            _save(as_image(image), out / "levelled" / side, number)
    for split, names in split_lol(data).items():
        for side in ("low", "high"):
            _link((data / "lol" / "our485" / side / name for name in names), out / "lol" / split / side)
    for number in range(COLOUR_PHOTOS):
        _save(as_image(photo(rng, photos)), out / "colour", number)
    for split, count in SCENES.items():
        _write_scenes(out / "scenes" / split, count, rng)
    _split_coco(data, out / "coco")
    write_outlines(photos, out / "outlines")
