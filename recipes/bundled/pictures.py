"""Random training pictures: crops of photos, their dark twins, and simple edits. Float RGB in [0, 1]."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage, optimize

from cov_engine.tasks import get_task

from .data import TrainingPhotos
from .sources import Data

SIZE = 128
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


def photo(rng: np.random.Generator, photos: TrainingPhotos) -> Picture:
    return crops(rng, photos.everyday[rng.integers(len(photos.everyday))], smallest=0.3)[0]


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


def outline(picture: Picture) -> Picture:
    slopes = [ndimage.gaussian_gradient_magnitude(picture[..., channel], 1.5) for channel in range(3)]
    return np.dstack([1 - np.clip(11 * np.sqrt(np.mean(np.square(slopes), 0)) - 0.15, 0, 1)] * 3)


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


def any_picture(rng: np.random.Generator, photos: TrainingPhotos) -> Picture:
    """A dark or a bright photo, one in between, or a simple edit or drawing."""
    kind = rng.random()
    if kind < 0.72:
        dark, bright = low_light_pair(rng, photos)
        share = np.float32(rng.choice([0, 1, rng.random()], p=[0.48, 0.38, 0.14]))
        return (1 - share) * dark + share * bright
    if kind < 0.9:
        return photo(rng, photos)
    if kind < 0.97:
        return (grey, negative, outline)[rng.integers(3)](photo(rng, photos))
    return drawing(rng)


def task_frames(rng: np.random.Generator, datasets: Sequence[Data], each: int = 250) -> list[Picture]:
    """Targets of the tasks that draw something other than a photo, with some of their sources and blends."""
    frames = []
    for data in datasets:
        if data.task in ("low_light", "colorization"):
            continue
        for item in data.find().items[:each]:
            pair = get_task(data.task).load(item)
            for _ in range(max(1, data.crops // 2)):
                source, target = crops(rng, pair.source, pair.target, smallest=0.7)
                share = np.float32(rng.choice([0, 1, rng.random()], p=[0.15, 0.65, 0.2]))
                frames.append((1 - share) * source + share * target)
    return frames


def mixed_picture(rng: np.random.Generator, photos: TrainingPhotos, frames: Sequence[Picture]) -> Image.Image:
    return as_image(frames[int(rng.integers(len(frames)))] if rng.random() < 0.3 else any_picture(rng, photos))


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(np.rint(np.clip(picture, 0, 1) * 255).astype(np.uint8))
