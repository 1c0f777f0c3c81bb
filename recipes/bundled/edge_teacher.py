"""BSDS's 200 photos are too few for the LVM to learn edges from, so a small network learns them and labels more.

The tokenizer also learns from it which contours to keep.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cov_engine import Tokenizer
from cov_engine.training.loop import Plan, fit

from .data import Pair, TrainingPhotos
from .datasets import save
from .parallel import seeded
from .pictures import PREPROCESS, as_image, crops, photo, stacked
from .sources import PART_PAIRS, PARTS

PLAN = Plan(steps=1500, learning_rate=3e-3, weight_decay=0.05, save_every=1500)
CROPS, BATCH, WIDTH = 12000, 32, 32
FAINTEST, DARKEST = 0.12, 0.7  # Of the teacher's output. Faint haze is cut: the tokenizer would draw it as lines.


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Teacher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_block(3, WIDTH, 2), _block(WIDTH, WIDTH))
        self.wide = nn.Sequential(
            _block(WIDTH, 2 * WIDTH, 2),
            _block(2 * WIDTH, 2 * WIDTH, dilation=2),
            _block(2 * WIDTH, WIDTH, dilation=2),
            nn.Upsample(scale_factor=2),
        )
        self.lines = nn.Sequential(_block(WIDTH, WIDTH), nn.Conv2d(WIDTH, 4, 3, padding=1), nn.PixelShuffle(2))

    def logits(self, pixels: Tensor) -> Tensor:
        fine = self.fine(pixels)
        return self.lines(fine + self.wide(fine))[:, 0].float() - 2

    def forward(self, pixels: Tensor, darkness: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self.logits(pixels), darkness)

    @torch.no_grad()
    def label(self, pixels: Tensor) -> Tensor:
        """uint8, dark on white."""
        darkness = (self.logits(pixels).sigmoid() - FAINTEST) / (DARKEST - FAINTEST)
        return (255 * (1 - darkness.clamp(0, 1))).round().byte()


def _redraw(tokenizer: Tokenizer, pictures: Tensor) -> Tensor:
    return tokenizer.pixels(tokenizer.quantise(tokenizer.latents(tokenizer.preprocess.scale(pictures))))


def train_teacher(pairs: Sequence[Pair], work: Path) -> Teacher:
    def crop(rng: np.random.Generator, _: int) -> np.ndarray:
        source, target = crops(rng, *pairs[int(rng.integers(len(pairs)))], smallest=0.7)
        source = source[..., rng.permutation(3)] ** rng.uniform(0.7, 1.4) if rng.random() < 0.5 else source
        return np.rot90(np.asarray(as_image(np.dstack([source, target[..., 0]]))), int(rng.integers(4)))

    made = stacked(crop, CROPS, 4)

    def draw_batch(rng: np.random.Generator, _: int) -> list[Tensor]:
        chosen = made[rng.integers(CROPS, size=BATCH)]
        return [PREPROCESS.scale(chosen[..., :3]), 1 - chosen[..., 3] / 255]

    teacher = Teacher()
    fit(teacher, draw_batch, PLAN, work / "teacher")
    return teacher.requires_grad_(False)


def _photos(photos: TrainingPhotos, count: int, seed: int) -> Tensor:
    return stacked(lambda rng, _: as_image(photo(rng, photos, smallest=0.5)), count, seed)


def edge_pictures(teacher: Teacher, photos: TrainingPhotos, count: int) -> Tensor:
    """For the tokenizer to learn to draw."""
    labels = [teacher.label(PREPROCESS.scale(part)) for part in _photos(photos, count, 6).split(4 * BATCH)]
    return torch.cat(labels)[..., None].expand(-1, -1, -1, 3)


def write_taught_edges(teacher: Teacher, tokenizer: Tokenizer, photos: TrainingPhotos, out: Path) -> None:
    """It labels a photo as the tokenizer redraws it. A label then depends on the codes, which are all the LVM gets."""
    pictures = _photos(photos, PARTS * PART_PAIRS, 5)
    labels = torch.cat([teacher.label(_redraw(tokenizer, part)) for part in pictures.split(4 * BATCH)])
    sides = {"sources": pictures.cpu().numpy(), "targets": labels.cpu().numpy()}

    def write(_: object, number: int) -> None:
        for side, images in sides.items():
            save(Image.fromarray(images[number]), out / f"taught{number % PARTS}" / side, number)

    list(seeded(write, len(labels), 0))
