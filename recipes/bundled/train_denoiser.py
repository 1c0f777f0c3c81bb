"""A small UNet on the tokenizer's latents, saved as a diffusers LDMPipeline."""

import json
from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor, nn

from cov_engine import Tokenizer
from cov_engine.training.loop import Plan

from .muon import fit_with_muon

PLAN = Plan(steps=1500, learning_rate=4e-3)
BATCH = 32


class Velocity(nn.Module):
    def __init__(self, unet: UNet2DModel, scheduler: DDIMScheduler) -> None:
        super().__init__()
        self.unet, self.scheduler = unet, scheduler

    def forward(self, latents: Tensor) -> Tensor:
        # Inversion is most sensitive to the first, nearly clean steps, so those are drawn more often.
        timesteps = (torch.rand(len(latents), device=latents.device) ** 1.5 * len(self.scheduler.betas)).long()
        noise = torch.randn_like(latents)
        predicted = self.unet(self.scheduler.add_noise(latents, noise, timesteps), timesteps).sample
        return (predicted.float() - self.scheduler.get_velocity(latents, noise, timesteps)).square().mean()


def train_denoiser(pool: Tensor, out: Path, work: Path) -> None:
    tokenizer = Tokenizer.from_pretrained(out / "vqvae", device=pool.device)
    latents = torch.cat([tokenizer.latents(tokenizer.preprocess.scale(part)) for part in pool.split(32)])

    unet = UNet2DModel(
        sample_size=16,
        in_channels=latents.shape[1],
        out_channels=latents.shape[1],
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        block_out_channels=(16, 32, 48),
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
    )
    scheduler = DDIMScheduler(
        beta_start=0.0001,
        beta_end=0.014,
        beta_schedule="scaled_linear",
        clip_sample=False,
        prediction_type="v_prediction",
        timestep_spacing="trailing",
    )
    fit_with_muon(
        Velocity(unet, scheduler),
        lambda rng, _: [latents[rng.integers(len(latents), size=BATCH)]],
        PLAN,
        work / "denoiser",
    )
    unet.half().save_pretrained(out / "unet")
    scheduler.save_pretrained(out / "scheduler")
    parts = {"vqvae": "VQModel", "unet": "UNet2DModel", "scheduler": "DDIMScheduler"}
    index = {"_class_name": "LDMPipeline", **{name: ["diffusers", kind] for name, kind in parts.items()}}
    (out / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
