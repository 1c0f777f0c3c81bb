"""How a model family turns pictures into tensors and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .checks import non_finite_error
from .files import read_versioned

PREPROCESS_FILE = "preprocess.json"


def _moved(image: Image.Image, corner: tuple[int, int], size: tuple[int, int]) -> Image.Image:
    """On black. Pillow's `crop` would refuse the largest photos that `load_image` takes."""
    if image.size == size:
        return image
    canvas = Image.new(image.mode, size)
    canvas.paste(image, corner)
    return canvas


@dataclass(frozen=True)
class Preprocess:
    size: tuple[int, int]  # Width, height.
    crop: bool = False  # Scale the short side and cut out the centre, where others squash.
    resample: str = "bicubic"
    signed: bool = True  # Pixels span [-1, 1], or else [0, 1].
    gamma: float = 1.0  # Applied before the range. Below 1 it gives dark pictures more of the range.
    truncate: bool = False  # Cut output pixels down to 8 bits, where others round.

    @classmethod
    def read(cls, path: Path) -> "Preprocess":
        return cls.of(read_versioned(path), path)

    @classmethod
    def of(cls, fields: Mapping[str, Any], path: object) -> "Preprocess":
        try:
            return cls(**{**fields, "size": tuple(fields["size"])})
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} has a missing or unknown field: {error}") from None

    def resize(self, image: Image.Image) -> Image.Image:
        resample = Image.Resampling[self.resample.upper()]
        if not self.crop:
            return image.resize(self.size, resample)
        # torchvision's Resize and CenterCrop, rounding included, because DeLVM was trained through them.
        side = self.size[0]
        if max(image.size) > 100 * min(image.size):  # Enlarged whole, a thin strip would take gigabytes.
            image = self.seen(image)
        width, height = (int(side * length / min(image.size)) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        return image.resize((width, height), resample).crop((left, top, left + side, top + side))

    def seen_box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The part of a picture of this size that the model sees."""
        width, height = (min(size),) * 2 if self.crop else size
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return left, top, left + width, top + height

    def seen(self, image: Image.Image) -> Image.Image:
        left, top, right, bottom = self.seen_box(image.size)
        return _moved(image, (-left, -top), (right - left, bottom - top))

    def restore(self, frame: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Lay a frame over the part of a picture that it was made from. What a crop cut off is black."""
        left, top, right, bottom = self.seen_box(size)
        return _moved(frame.resize((right - left, bottom - top)), (left, top), size)

    def batch_size(self, device: torch.device) -> int:
        """Pictures for one call of an autoencoder. A CPU is fastest while the activations fit its cache."""
        return max(1, (4 * 128 * 128 if device.type == "cpu" else 8 * 512 * 512) // (self.size[0] * self.size[1]))

    def to_tensor(self, images: Sequence[Image.Image]) -> Tensor:
        """Float32 [B, 3, H, W] in the model's range."""
        return self.scale(torch.from_numpy(np.stack([np.asarray(self.resize(image)) for image in images])))

    def scale(self, pixels: Tensor) -> Tensor:
        """The same, from uint8 [B, H, W, 3]."""
        values = (pixels.permute(0, 3, 1, 2).float() / 255) ** self.gamma
        return values * 2 - 1 if self.signed else values

    def to_images(self, values: Tensor) -> list[Image.Image]:
        require_finite(values, "the decoded picture")
        values = values.float()
        pixels = ((values + 1) / 2 if self.signed else values).clamp(0, 1) ** (1 / self.gamma) * 255
        pixels = (pixels if self.truncate else pixels.round()).to("cpu", torch.uint8)
        return [Image.fromarray(frame) for frame in pixels.permute(0, 2, 3, 1).contiguous().numpy()]


def require_finite(values: Tensor, what: str) -> None:
    if not torch.compiler.is_exporting() and not values.isfinite().all():
        raise non_finite_error(what)
