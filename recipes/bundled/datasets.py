"""Every task's training and held-out data, laid out as `cov-engine prepare` and `eval` read it."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as masks

from cov_engine.tasks.normal import picture

from .data import TrainingPhotos, held_out_coco, split_lol
from .parallel import seeded
from .pictures import as_image, low_light_pair, photo
from .scenes import PERSON, render
from .sources import PART_PAIRS, PARTS

COLOUR_PHOTOS = 5000
SCENES = {"train": 4000, "validation": 40, "test": 100}


def save(image: Image.Image, folder: Path, number: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{number:05d}.png", compress_level=1)


def _link(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in files:
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(path.resolve())


def _write_scene(folder: Path, rng: np.random.Generator, number: int) -> tuple[dict, list[dict]]:
    """Returns its COCO image and annotations."""
    scene, annotations = render(rng), []
    save(as_image(scene.photo), folder / "rgb", number)
    save(Image.fromarray(np.rint(scene.depth * 1000).astype(np.uint16)), folder / "depth", number)
    save(picture(scene.normals), folder / "normals", number)
    for kind, mask in scene.masks:
        runs = masks.encode(np.asfortranarray(mask))
        outline = runs | {"counts": runs["counts"].decode()}
        annotations.append({"image_id": number, "category_id": kind, "segmentation": outline})
        if kind == PERSON:
            annotations[-1]["keypoints"] = np.c_[scene.keypoints.round(1), np.full(17, 2)].ravel().tolist()
    height, width = scene.depth.shape
    return {"id": number, "file_name": f"{number:05d}.png", "width": width, "height": height}, annotations


def _write_scenes(folder: Path, count: int, seed: int) -> None:
    images, annotations = zip(*seeded(partial(_write_scene, folder), count, seed), strict=True)
    coco = {"images": images, "annotations": [each for of_scene in annotations for each in of_scene]}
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


def write_datasets(photos: TrainingPhotos, data: Path, out: Path) -> None:
    def write_low_light(rng: np.random.Generator, number: int) -> None:
        for side, image in zip(("low", "high"), low_light_pair(rng, photos), strict=True):
            save(as_image(image), out / f"levelled{number % PARTS}" / side, number)

    list(seeded(write_low_light, PARTS * PART_PAIRS, 1))
    list(seeded(lambda rng, number: save(as_image(photo(rng, photos)), out / "colour", number), COLOUR_PHOTOS, 3))
    for split, names in split_lol(data).items():
        for side in ("low", "high"):
            _link((data / "lol" / "our485" / side / name for name in names), out / "lol" / split / side)
    for seed, (split, count) in enumerate(SCENES.items(), 10):
        _write_scenes(out / "scenes" / split, count, seed)
    _split_coco(data, out / "coco")
