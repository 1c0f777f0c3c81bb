"""The diffusion head. Attribute names are the released checkpoint's keys, misspellings included."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from cov_kernels import Operators
from torch import Tensor, nn
from torch.nn import functional

from .schedule import STEPS, levels, step_back

WIDTH, HIDDEN = 512, 1024
IMAGE_STEPS = 3
DRAWS = IMAGE_STEPS + STEPS - 2  # The last step of each stage adds no noise.
TEMPERATURE = 50


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blcok_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.SiLU(True), nn.Linear(WIDTH, HIDDEN))
        self.temb_proj = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN))
        self.cond_proj = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN))
        self.blcok_out = nn.Sequential(nn.LayerNorm(HIDDEN), nn.SiLU(True), nn.Identity(), nn.Linear(HIDDEN, WIDTH))
        self.short_cut = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        return self.blcok_out(self.blcok_in(x).add_(time).add_(condition)).add_(self.short_cut(x))


class Denoiser(nn.Module):
    """Time and condition enter each block as sums, so their terms are computed apart from the steps."""

    def __init__(self, predicts_noise: bool = True) -> None:
        """It predicts the noise, or else the clean vector."""
        super().__init__()
        self.levels = [each if predicts_noise else replace(each, to_clean=(0.0, 1.0)) for each in levels()]
        angles = torch.arange(STEPS)[:, None] * 10000 ** (-torch.arange(0, WIDTH, 2) / WIDTH)
        table = nn.Embedding.from_pretrained(torch.stack([angles.sin(), angles.cos()], 2).flatten(1))
        first, second = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        for layer in (first, second):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.time_embedding = nn.ModuleDict({"timembedding": nn.Sequential(table, first, nn.SiLU(), second)})
        self.cond_embedding = nn.Sequential(nn.LayerNorm(WIDTH), nn.ReLU(), nn.Linear(WIDTH, HIDDEN))
        block = Block()
        self.blocks = [block, copy.deepcopy(block)]
        self.layers = nn.ModuleList(self.blocks)
        self.short_cut = nn.Linear(WIDTH, WIDTH)
        # Never run, but the released checkpoint has it.
        self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)).requires_grad_(False)

    def time_terms(self) -> Tensor:
        """[timestep, block, HIDDEN]."""
        embedded = self.time_embedding["timembedding"](torch.arange(STEPS, device=next(self.parameters()).device))
        return torch.stack([block.temb_proj(embedded) for block in self.blocks], 1)

    def condition_terms(self, condition: Tensor) -> list[Tensor]:
        embedded = self.cond_embedding(condition)
        return [block.cond_proj(embedded) for block in self.blocks]

    def forward(self, x: Tensor, times: Tensor, conditions: Sequence[Tensor]) -> Tensor:
        """`times` is one row of `time_terms`, or one for each row of `x`."""
        hidden = x = x.to(times.dtype)
        for block, time, condition in zip(self.blocks, times.unbind(-2), conditions, strict=True):
            hidden = block(hidden, time, condition)
        return self.short_cut(hidden.add_(x))

    def denoise(self, ops: Operators, x: Tensor, times: Tensor, conditions: Sequence[Tensor], noise: Tensor) -> Tensor:
        """Down from the top timestep: a step for each draw of `noise`, then one that adds none."""
        for t, draw in zip(reversed(range(STEPS)), [*noise, None], strict=False):
            x = step_back(ops, self.levels[t], x, self(x, times[t], conditions), draw)
        return x


class DiffusionHead(nn.Module):
    zs_weight: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("zs_weight", torch.zeros(WIDTH, classes + 1))  # Unit columns, then the background's zeros.
        self.linear = nn.Linear(2048, WIDTH)
        self.vae_hidden_layer = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("h2mu", "h2logvar")})
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.ddpm_module = Denoiser()

    @property
    def vectors(self) -> Tensor:
        """A row for each class."""
        return self.zs_weight.T[:-1]

    @torch.no_grad()
    def start_easy(self) -> None:
        """Turn fresh weights into a start that needs no warm-up stage.

        The latent is standard normal, so the KL term is zero. The prediction is nearly the sample, which is right at
        the top timestep. The condition weighs as much in each block as the sample and the time do.
        """
        denoiser = self.ddpm_module
        for parameter in (*self.vae_hidden_layer.parameters(), denoiser.short_cut.bias):
            parameter.zero_()
        nn.init.eye_(denoiser.short_cut.weight)
        scales = {"layers.1.short_cut": 0, "layers.1.blcok_out.3": 0.1}
        scales |= dict.fromkeys(("cond_embedding.2", "layers.0.cond_proj.1", "layers.1.cond_proj.1"), 4)
        for name, scale in scales.items():
            denoiser.get_parameter(f"{name}.weight").mul_(scale)

    def to_image(self, ops: Operators, start: Tensor, objects: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        denoiser = self.ddpm_module
        return denoiser.denoise(ops, start, times, denoiser.condition_terms(objects), noise[: IMAGE_STEPS - 1])

    def to_text(
        self, ops: Operators, start: Tensor, objects: Tensor, times: Tensor, noise: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Both stages. The image stage only gates the condition, whose terms are returned too."""
        image = self.to_image(ops, start, objects, times, noise).to(objects.dtype)
        conditions = self.ddpm_module.condition_terms(self.proj(image).sigmoid() * objects)
        return self.ddpm_module.denoise(ops, start, times, conditions, noise[IMAGE_STEPS - 1 :]), conditions

    def forward(self, ops: Operators, times: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        """Features [regions, 2048] and noise [DRAWS, regions, WIDTH] to points in CLIP's text space."""
        objects = self.linear(features.to(times.dtype))
        return self.to_text(ops, self.vae_hidden_layer["h2mu"](objects).to(noise.dtype), objects, times, noise)[0]


def class_logits(points: Tensor, vectors: Tensor) -> Tensor:
    """`vectors` has a unit row for each class."""
    return TEMPERATURE * functional.normalize(points, dim=1) @ vectors.T
