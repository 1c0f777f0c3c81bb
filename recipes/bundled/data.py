"""The photos that the bundled model learns from, and the ones that are kept from it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse.csgraph import connected_components

Pair = tuple[Image.Image, Image.Image]

RUN = 6  # LoL's files are numbered in shooting order, so a run of neighbours is one place.
SAME_SCENE = 0.75  # Correlation of two thumbnails; repeats of a scene score above 0.95.


def _read(path: Path) -> Image.Image:
    image = Image.open(path).convert("RGB")
    image.thumbnail((400, 400))
    return image


def split_lol(data: Path) -> dict[str, dict[str, Pair]]:
    """LoL's (dark, bright) pairs by file name, as `train`, `validation` and `test`, with no scene in two of them."""
    folder = data / "lol" / "our485"
    files = sorted((folder / "low").iterdir(), key=lambda path: int(path.stem))
    pairs = [(_read(path), _read(folder / "high" / path.name)) for path in files]
    thumbnails = [np.asarray(bright.convert("L").resize((16, 16))).ravel() for _, bright in pairs]
    _, scenes = connected_components(np.corrcoef(thumbnails) > SAME_SCENE)

    run = np.arange(len(pairs)) // RUN
    test = np.isin(scenes, scenes[run % 7 == 3])
    validation = np.isin(scenes, scenes[run % 14 == 7]) & ~test
    # The file beside a held-out one is often the same room from another angle.
    near = np.convolve(test | validation, [1, 1, 1], mode="same") > 0
    parts = {"train": ~near, "validation": validation, "test": test}
    return {name: {files[i].name: pairs[i] for i in np.flatnonzero(chosen)} for name, chosen in parts.items()}


def held_out_coco(photo: Path) -> bool:
    return photo.parent.name == "val2017" and int(photo.stem) % 4 == 0


@dataclass(frozen=True)
class TrainingPhotos:
    lol: list[Pair]
    everyday: list[Image.Image]

    @classmethod
    def read(cls, data: Path) -> "TrainingPhotos":
        """BSDS's validation set stays unseen, as do the held-out parts of LoL and COCO."""
        files = [
            *(data / "bsds500" / "images" / "train").iterdir(),
            *(path for path in (data / "coco").glob("*2017/*.jpg") if not held_out_coco(path)),
        ]
        return cls(list(split_lol(data)["train"].values()), [_read(path) for path in sorted(files)])
