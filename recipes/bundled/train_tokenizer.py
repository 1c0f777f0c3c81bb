"""A small VQModel, 128x128 pixels to 16x16 codes."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from diffusers import VQModel
from torch import Tensor, nn

from cov_engine.files import write_versioned
from cov_engine.preprocess import PREPROCESS_FILE, Preprocess
from cov_engine.training.loop import Plan

from .data import TrainingPhotos
from .muon import fit_with_muon
from .pictures import SIZE, Picture, any_picture, as_image, mixed_picture

PREPROCESS = Preprocess((SIZE, SIZE), gamma=0.4)
PLAN = Plan(steps=9000, learning_rate=2e-3, warmup=0.02)
TASKS_PLAN = Plan(steps=2000, learning_rate=8e-4, seed=1)
BATCH = 8
CODES, WIDTH = 4096, 8
UNQUANTISED_STEPS = 1500  # Noise stands in for the codebook until the latents have settled.
DECAY = 0.99


class Reconstruction(nn.Module):
    """Straight-through quantisation, with a codebook that follows the latents by running k-means."""

    step: Tensor
    counts: Tensor
    sums: Tensor

    def __init__(self, model: VQModel) -> None:
        super().__init__()
        self.model = model
        model.quantize.requires_grad_(False)
        self.register_buffer("step", torch.tensor(0))
        self.register_buffer("counts", torch.zeros(CODES))
        self.register_buffer("sums", torch.zeros(CODES, WIDTH))

    def update_codebook(self) -> Tensor:
        return self.model.quantize.embedding.weight.copy_(self.sums / self.counts.clamp(min=1e-9)[:, None])

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def quantise(self, vectors: Tensor, weights: Tensor) -> Tensor:
        usual = len(vectors) / CODES
        unused = (self.counts < 0.04 * usual).nonzero()[: len(vectors) // 8, 0]
        self.counts[unused] = 0.3 * usual
        self.sums[unused] = 0.3 * usual * vectors[weights.multinomial(len(vectors))[: len(unused)]]
        codebook = self.update_codebook()
        codes = torch.addmm(codebook.square().sum(1), vectors, codebook.T, alpha=-2).min(1).indices
        self.counts.lerp_(codes.bincount(weights, minlength=CODES), 1 - DECAY)
        self.sums.lerp_(torch.zeros_like(self.sums).index_add_(0, codes, vectors * weights[:, None]), 1 - DECAY)
        return codebook[codes]

    def forward(self, pixels: Tensor) -> Tensor:
        self.step += 1
        # An error in a dark picture is multiplied when the picture is brightened, so it counts for more.
        weight = 1 / ((pixels.mean((1, 2, 3)) + 1) / 2).clamp(min=0.17)
        latents = self.model.encode(pixels).latents.float().permute(0, 2, 3, 1)
        if self.step < UNQUANTISED_STEPS:
            snapped = latents.detach() + 0.15 * torch.randn_like(latents)
        else:
            shares = (weight / weight.mean()).repeat_interleave(latents[0, ..., 0].numel())
            snapped = self.quantise(latents.reshape(-1, WIDTH), shares).view(latents.shape)
        passed = (latents + (snapped - latents).detach()).permute(0, 3, 1, 2)
        error = self.model.decode(passed, force_not_quantize=True).sample.float() - pixels

        # Colour errors are small beside brightness errors. Without a term of their own, greens are never learnt.
        coarse = nn.functional.avg_pool2d(error, 4)
        red, green, blue = nn.functional.avg_pool2d(error, 8).unbind(1)
        colour = torch.stack([red - blue, 2 * green - red - blue], 1)
        distortion = sum(part.square().mean((1, 2, 3)).sqrt() for part in (error, coarse, 0.7 * colour))
        commitment = (latents - snapped).square().mean()
        unit_scale = (latents.square().mean() - 1).square() + latents.mean((0, 1, 2)).square().mean()
        return (weight * distortion).mean() + 0.1 * commitment + 0.05 * unit_scale


def train_tokenizer(photos: TrainingPhotos, frames: Sequence[Picture], out: Path, work: Path) -> None:
    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 64),
        latent_channels=WIDTH,
        sample_size=SIZE,
        num_vq_embeddings=CODES,
        norm_num_groups=1,
        scaling_factor=1.0,
        mid_block_add_attention=False,
    )

    objective = Reconstruction(model)

    def draw_photos(rng: np.random.Generator, step: int) -> list[Tensor]:
        return [PREPROCESS.to_tensor([as_image(any_picture(rng, photos)) for _ in range(BATCH)])]

    def draw_everything(rng: np.random.Generator, step: int) -> list[Tensor]:
        return [PREPROCESS.to_tensor([mixed_picture(rng, photos, frames) for _ in range(BATCH)])]

    fit_with_muon(objective, draw_photos, PLAN, work / "tokenizer")
    fit_with_muon(objective, draw_everything, TASKS_PLAN, work / "tokenizer-tasks")
    objective.update_codebook()
    model.half().save_pretrained(out)
    write_versioned(out / PREPROCESS_FILE, asdict(PREPROCESS))
