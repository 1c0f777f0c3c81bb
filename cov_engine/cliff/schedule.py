"""The ten-step cosine schedule, and DDPM's reverse step on it."""

import math
from dataclasses import dataclass

import torch
from cov_kernels import Operators, Posterior
from torch import Tensor

STEPS = 10


@dataclass(frozen=True)
class Level:
    beta: float
    alpha_bar: float
    to_clean: tuple[float, float]  # The clean estimate's scales: of the sample, and of the predicted noise.
    to_next: tuple[float, float, float]  # The next sample's: of the clean estimate, of the sample, of fresh noise.


def levels() -> list[Level]:
    """By timestep, in float64."""
    curve = [math.cos((t / STEPS + 0.008) / 1.008 * math.pi / 2) ** 2 for t in range(STEPS + 1)]
    found, before = [], 1.0
    for t in range(STEPS):
        beta = min(1 - curve[t + 1] / curve[t], 0.999)
        now = before * (1 - beta)
        kept = (1 - before) / (1 - now)
        to_next = (beta * math.sqrt(before) / (1 - now), kept * math.sqrt(1 - beta), math.sqrt(beta * kept))
        found.append(Level(beta, now, (math.sqrt(1 / now), -math.sqrt(1 / now - 1)), to_next))
        before = now
    return found


def add_noise(clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    """The forward process, at one timestep for each row."""
    alpha_bar = noise.new_tensor([level.alpha_bar for level in levels()])[timesteps, None]
    return alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise


def step_back(ops: Operators, level: Level, sample: Tensor, prediction: Tensor, noise: Tensor | None) -> Tensor:
    """One fused reverse step. `sample` is float32: at the top level, errors grow 204 times."""
    mixing = Posterior((*level.to_next[:2], 0.0), sample) if noise is None else Posterior(level.to_next, noise)
    out = torch.empty_like(sample)
    ops.ddim_step(sample, prediction, level.to_clean, out, mixing)
    return out
