"""Random training pictures: crops of photos, their dark twins, and simple edits. Float RGB in [0, 1]."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from scipy import optimize
from torch import Tensor

from cov_engine.devices import pick_device
from cov_engine.preprocess import Preprocess
from cov_engine.tasks import get_task
from cov_engine.tasks.datasets import Item
from cov_engine.tasks.task import Task

from .data import Pair, TrainingPhotos
from .parallel import seeded
from .sources import Data

SIZE = 128
PREPROCESS = Preprocess((SIZE, SIZE), gamma=0.4)
TARGET_BRIGHTNESS = 0.45  # The median of LoL's bright photos.

Picture = np.ndarray


def crops(rng: np.random.Generator, *images: Image.Image, smallest: float) -> list[Picture]:
    """The same random box of each image, mirrored half of the time."""
    share = np.minimum(1, rng.uniform(smallest, 1.1) * rng.uniform(0.85, 1.15, 2))
    extent = share * images[0].size
    left, top = rng.random(2) * (images[0].size - extent)
    box = (left, top, min(left + extent[0], images[0].width), min(top + extent[1], images[0].height))
    step = rng.choice([1, -1])
    return [np.asarray(image.resize((SIZE, SIZE), box=box), np.float32)[:, ::step] / 255 for image in images]


def photo(rng: np.random.Generator, photos: TrainingPhotos, smallest: float = 0.3) -> Picture:
    return crops(rng, photos.everyday[rng.integers(len(photos.everyday))], smallest=smallest)[0]


def level(picture: Picture) -> Picture:
    """Bring a picture to the usual brightness, with a gain in the shadows and a soft shoulder.

    How bright a LoL photographer made the target cannot be told from the dark photo. Left in the targets, that
    teaches the model to follow its own first codes and not the query.
    """
    shade = np.clip(1 - picture, 1e-3, 1)
    sample = shade[::4, ::4]
    miss = optimize.minimize_scalar(
        lambda gain: abs(1 - (sample**gain).mean() - TARGET_BRIGHTNESS), bounds=(0.5, 3), options={"xatol": 0.01}
    )
    return 1 - shade ** np.float32(miss.x)


def low_light_pair(rng: np.random.Generator, photos: TrainingPhotos) -> tuple[Picture, Picture]:
    """A real LoL pair with its exposure varied, or an everyday photo darkened to resemble one."""
    if rng.random() < 0.55:
        dark, bright = crops(rng, *photos.lol[rng.integers(len(photos.lol))], smallest=0.55)
        order = rng.permutation(3) if rng.random() < 0.25 else np.arange(3)
        return dark[..., order] * np.float32(rng.uniform(0.7, 1.4)), level(bright[..., order])
    bright = level(photo(rng, photos))
    dark = bright ** np.float32(rng.uniform(1.2, 1.7)) * rng.uniform(0.95, 1.05, 3).astype(np.float32)
    brightness = np.clip(rng.lognormal(np.log(0.06), 0.65), 0.01, 0.25)
    return dark * np.float32(brightness / dark.mean()), bright


def grey(picture: Picture) -> Picture:
    return np.repeat(picture @ np.array([[0.2989], [0.587], [0.114]], np.float32), 3, axis=2)


def negative(picture: Picture) -> Picture:
    return 1 - picture


def drawing(rng: np.random.Generator) -> Picture:
    """Flat shapes and strokes, so that the codebook can also spell masks, skeletons and normal maps."""

    def colour() -> tuple[int, ...]:
        return tuple(rng.integers(256, size=3).tolist())

    canvas = Image.new("RGB", (SIZE, SIZE), colour() if rng.random() < 0.3 else "black")
    pen = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(2, 9)):
        points = (rng.uniform(0, SIZE, 2) + rng.normal(0, 22, (4, 2))).ravel().tolist()
        if rng.random() < 0.6:
            pen.polygon(points, fill=colour())
        else:
            pen.line(points, fill=colour(), width=4)
    return np.asarray(canvas.filter(ImageFilter.GaussianBlur(0.6)), np.float32) / 255


def _blend(rng: np.random.Generator, source: Picture, target: Picture, chances: Sequence[float]) -> Picture:
    """The source, the target, or a frame in between."""
    share = np.float32(rng.choice([0, 1, rng.random()], p=chances))
    return (1 - share) * source + share * target


def any_picture(rng: np.random.Generator, photos: TrainingPhotos, pairs: Mapping[str, Sequence[Pair]]) -> Picture:
    """Something that the model has to read or draw. `pairs` are those of the tasks whose targets are not photos."""
    kind = rng.random()
    if kind < 0.55:
        return _blend(rng, *low_light_pair(rng, photos), [0.48, 0.42, 0.1])
    if kind < 0.78:
        return photo(rng, photos)
    if kind < 0.8:
        return (grey, negative)[rng.choice(2, p=[0.8, 0.2])](photo(rng, photos))
    if kind < 0.81:
        return drawing(rng)
    of_task = pairs[rng.choice(list(pairs))]
    source, target = crops(rng, *of_task[int(rng.integers(len(of_task)))], smallest=0.65)
    return _blend(rng, source, target, [0.1, 0.8, 0.1])


def task_pairs(datasets: Sequence[Data], each: int = 300) -> dict[str, list[Pair]]:
    pairs: dict[str, list[Pair]] = {}
    for data in datasets:
        items, task = data.find().items[:each], get_task(data.task)

        def load(_: object, number: int, items: Sequence[Item] = items, task: Task = task) -> Pair:
            pair = task.load(items[number])
            small = pair.view((0, 0, *pair.source.size), (min(pair.source.width, 256), min(pair.source.height, 256)))
            return small.source, small.target

        pairs.setdefault(data.task, []).extend(seeded(load, len(items), 0))
    return pairs


def stacked(draw: Callable[[np.random.Generator, int], Any], count: int, seed: int) -> Tensor:
    """uint8 [count, SIZE, SIZE, channels], on the GPU if there is one: no CPU draws pictures as fast as it trains."""
    pictures = seeded(lambda rng, number: np.asarray(draw(rng, number)), count, seed)
    return torch.from_numpy(np.stack(list(pictures))).to(pick_device(None))


def picture_pool(photos: TrainingPhotos, datasets: Sequence[Data], count: int) -> Tensor:
    pairs = task_pairs(datasets)
    return stacked(lambda rng, _: as_image(any_picture(rng, photos, pairs)), count, 2)


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(np.rint(np.clip(picture, 0, 1) * 255).astype(np.uint8))
