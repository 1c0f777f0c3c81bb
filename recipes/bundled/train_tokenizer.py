"""A small VQModel, 128x128 pixels to 16x16 codes."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from cov_kernels import load_operators
from diffusers import VQModel
from torch import Tensor, nn

from cov_engine.files import write_versioned
from cov_engine.preprocess import PREPROCESS_FILE
from cov_engine.training.loop import Plan

from .edge_teacher import Teacher
from .muon import fit_with_muon
from .pictures import PREPROCESS, SIZE

PLAN = Plan(steps=1800, learning_rate=3e-3, warmup=0.02, save_every=500)
PICTURES, BATCH = 64000, 96
CODES, WIDTH = 4096, 8
UNQUANTISED_STEPS = 500  # Noise stands in for the codebook until the latents have settled.
DECAY = 0.97


class Reconstruction(nn.Module):
    """Straight-through quantisation, with a codebook that follows the latents by running k-means."""

    counts: Tensor
    sums: Tensor

    def __init__(self, model: VQModel, teacher: Teacher, device: torch.device) -> None:
        super().__init__()
        self.model, self.ops, self.quantised = model, load_operators("auto", device), False
        self.contours = teacher.logits  # Not the module, which would be trained along.
        model.quantize.requires_grad_(False)
        self.register_buffer("counts", torch.zeros(CODES))
        self.register_buffer("sums", torch.zeros(CODES, WIDTH))

    def update_codebook(self) -> Tensor:
        return self.model.quantize.embedding.weight.copy_(self.sums / self.counts.clamp(min=1e-9)[:, None])

    @torch.no_grad()
    def quantise(self, vectors: Tensor, weights: Tensor) -> Tensor:
        usual = len(vectors) / CODES
        unused = (self.counts < 0.04 * usual).nonzero()[: len(vectors) // 8, 0]
        self.counts[unused] = 0.3 * usual
        self.sums[unused] = 0.3 * usual * vectors[weights.multinomial(len(vectors))[: len(unused)]]
        codebook = self.update_codebook()
        codes = torch.empty_like(weights, dtype=torch.int32)
        self.ops.nearest_code(vectors.detach().contiguous(), self.ops.pack_codebook(codebook.detach()), codes)
        self.counts.lerp_(torch.zeros_like(self.counts).index_add_(0, codes, weights), 1 - DECAY)
        self.sums.lerp_(torch.zeros_like(self.sums).index_add_(0, codes, vectors * weights[:, None]), 1 - DECAY)
        return codebook[codes]

    def forward(self, pixels: Tensor) -> Tensor:
        # An error in a dark picture is multiplied when the picture is brightened, so it counts for more.
        weight = 1 / ((pixels.mean((1, 2, 3)) + 1) / 2).clamp(0.17, 0.7)
        latents = self.model.encode(pixels).latents.float().permute(0, 2, 3, 1)
        if not self.quantised:
            snapped = latents.detach() + 0.15 * torch.randn_like(latents)
        else:
            shares = (weight / weight.mean()).repeat_interleave(latents[0, ..., 0].numel())
            snapped = self.quantise(latents.reshape(-1, WIDTH), shares).view(latents.shape)
        passed = (latents + (snapped - latents).detach()).permute(0, 3, 1, 2)
        drawn = self.model.decoder(self.model.post_quant_conv(passed)).float()
        error = drawn - pixels

        # Colour errors are small beside brightness errors. Without a term of their own, greens are never learnt.
        red, green, blue = nn.functional.avg_pool2d(error, 8).unbind(1)
        colour = 0.5 * torch.stack([red - blue, 2 * green - red - blue], 1)
        contours = (
            0.5 * (self.contours(drawn).sigmoid() - self.contours(pixels).sigmoid()) * (weight < 2)[:, None, None]
        )
        parts = (error, nn.functional.avg_pool2d(error, 2), colour, contours)
        distortion = sum((part.square().flatten(1).mean(1) + 1e-8).sqrt() for part in parts)
        commitment = (latents - snapped).square().mean()
        unit_scale = (latents.square().mean() - 1).square() + latents.mean((0, 1, 2)).square().mean()
        return (weight * distortion).mean() + 0.1 * commitment + 0.05 * unit_scale


def train_tokenizer(pool: Tensor, teacher: Teacher, out: Path, work: Path) -> None:
    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 64, 96),
        latent_channels=WIDTH,
        sample_size=SIZE,
        num_vq_embeddings=CODES,
        norm_num_groups=1,
        scaling_factor=1.0,
        mid_block_add_attention=False,
    )

    objective = Reconstruction(model, teacher, pool.device)
    if pool.is_cuda:  # PyTorch's own GroupNorm leaves a GPU idle when there is only one group.
        model.encoder.compile(dynamic=False)
        model.decoder.compile(dynamic=False)

    def draw_batch(rng: np.random.Generator, step: int) -> list[Tensor]:
        objective.quantised = step >= UNQUANTISED_STEPS
        return [PREPROCESS.scale(pool[rng.integers(len(pool), size=BATCH)])]

    fit_with_muon(objective, draw_batch, PLAN, work / "tokenizer")
    objective.update_codebook()
    model.half().save_pretrained(out)
    write_versioned(out / PREPROCESS_FILE, asdict(PREPROCESS))
