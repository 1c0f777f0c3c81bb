"""What the tasks that draw COCO annotations share."""

import colorsys

from PIL import Image

from .datasets import Item


def hue(turns: float) -> tuple[int, ...]:
    """A colour at full brightness, so that it never passes for background."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(turns % 1, 1, 1))


def check_size(annotated: tuple[int, int] | None, photo: Image.Image) -> None:
    if annotated != photo.size:
        raise ValueError(f"the photo's size is {photo.size} and its annotations are for {annotated}")


def canvas(item: Item, photo: Image.Image) -> Image.Image:
    check_size(item.size, photo)
    return Image.new("RGB", photo.size)
