"""What a task is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..images import load_image
from .datasets import Item

Scores = Mapping[str, Any]
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Pair:
    source: Image.Image
    target: Image.Image
    measured: Image.Image | None = None  # A float image of what the target cannot hold; 0 where nothing is known.

    def view(self, box: Box, size: tuple[int, int]) -> "Pair":
        """A box of the source, and the same part of the others, resized."""

        def cut(image: Image.Image, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
            left, top, right, bottom = (box[i] * image.size[i % 2] / self.source.size[i % 2] for i in range(4))
            return image.resize(size, resample, (left, top, right, bottom))

        measured = None if self.measured is None else cut(self.measured, Image.Resampling.NEAREST)
        return Pair(cut(self.source), cut(self.target), measured)


def mean_scores(scores: Sequence[Scores]) -> dict[str, float]:
    """Each metric's mean over the pictures that have it."""
    names = dict.fromkeys(name for each in scores for name in each)
    return {name: float(np.mean([each[name] for each in scores if name in each])) for name in names}


@dataclass(frozen=True)
class Task:
    draw: Callable[[Item, Image.Image], Pair]  # From an item and its photo.
    score: Callable[[Image.Image, Pair], Scores]  # One answer, at the pair's size.
    summarise: Callable[[Sequence[Scores]], dict[str, float]] = mean_scores
    baselines: tuple[tuple[str, Callable[[Image.Image], Image.Image]], ...] = ()  # Besides the input and mean target.
    lpips: bool = False

    def load(self, item: Item) -> Pair:
        pair = self.draw(item, load_image(item.source))
        (width, height), (target_width, target_height) = pair.source.size, pair.target.size
        # A teacher model's output is often square whatever the photo's shape; any other mismatch is a wrong pairing.
        if target_width != target_height and abs(width * target_height / (height * target_width) - 1) > 0.05:
            raise ValueError(f"it is {width}x{height} and its target {target_width}x{target_height}")
        return pair


def given_target(item: Item, photo: Image.Image) -> Pair:
    """The target is already a picture: a photograph, or a teacher model's output."""
    return Pair(photo, load_image(item.target_file()))
