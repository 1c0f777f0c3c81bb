"""The paper's Algorithms 1 to 3: invert both ends, interpolate the noises, denoise every interpolant."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from cov_kernels import Operators
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import check_int
from ..devices import Device, pick_device, pick_dtype, running_on
from ..files import PathLike
from ..images import ImageLike, load_image
from ..preprocess import Preprocess, require_finite
from ..runtimes.folder import open_part
from ..source import Source
from ..spans import span
from .chain import Chain
from .loading import exported_networks, load_networks, load_schedule
from .networks import Networks
from .schedule import Schedule, Step
from .settings import ChainSettings

DENOISER_PIXELS = {"cpu": 4 * 512 * 512, "cuda": 16 * 512 * 512}  # Bounds the memory of one UNet call.


def check_pair(pair: object) -> tuple[ImageLike, ImageLike]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"expected a list of (source, target) pairs, and found the item {pair!r:.60}")
    return pair[0], pair[1]


def blend_in_rgb(source: Image.Image, target: Image.Image, count: int) -> Chain:
    start, end = np.asarray(source, np.float32), np.asarray(target, np.float32)
    blends = (np.rint(start + (end - start) * (k / (count + 1))) for k in range(1, count + 1))  # Pillow's truncates.
    return Chain([source, *(Image.fromarray(blend.astype(np.uint8)) for blend in blends), target])


class Interpolator:
    def __init__(self, networks: Networks, schedule: Schedule, ops: Operators, runtime: str | None = None) -> None:
        self.networks, self.schedule, self._ops = networks, schedule, ops
        self.device, self.backend = ops.device, runtime or ops.name

    @classmethod
    def from_pretrained(
        cls, folder: PathLike, device: Device = None, backend: str = "auto", precision: str | None = None
    ) -> "Interpolator":
        """Open Stable Diffusion 1 or 2, a VQ latent model, a pixel-space model or an export. The default is fp32."""
        source, dtype = Source(folder), pick_dtype(precision) or torch.float32
        ops, export = open_part(source, "diffusion", backend, pick_device(device), precision)
        if export:
            return cls(exported_networks(export), Schedule(export["scheduler"]), ops, export.runtime)
        schedule = load_schedule(source)
        return cls(load_networks(source, ops, dtype, schedule.timesteps), schedule, ops)

    def __call__(
        self,
        source: ImageLike,
        target: ImageLike,
        num_intermediates: int = 2,
        num_inference_steps: int = 50,
        method: str = "slerp",
        inversion_timestep: str = "source",
        size: int | None = None,
        progress: bool = False,
    ) -> Chain:
        """Frames at the model's size, or `size` pixels square. The two ends are the given pictures, resized."""
        pairs = [(source, target)]
        return self.batch(pairs, num_intermediates, num_inference_steps, method, inversion_timestep, size, progress)[0]

    def batch(
        self,
        pairs: Iterable[tuple[ImageLike, ImageLike]],
        num_intermediates: int = 2,
        num_inference_steps: int = 50,
        method: str = "slerp",
        inversion_timestep: str = "source",
        size: int | None = None,
        progress: bool = False,
    ) -> list[Chain]:
        """A chain for each (source, target), with the networks batched over pairs and frames."""
        settings, count = ChainSettings(num_intermediates, method, num_inference_steps), int(num_intermediates)
        inversion = self.schedule.inversion(num_inference_steps, inversion_timestep)
        denoising = self.schedule.denoising(num_inference_steps)
        preprocess = self._preprocess(size)
        ends = [preprocess.resize(load_image(image)) for pair in pairs for image in check_pair(pair)]
        sources, targets = ends[0::2], ends[1::2]
        if not settings.needs_diffusion or not ends:
            return [blend_in_rgb(source, target, count) for source, target in zip(sources, targets, strict=True)]

        rows = max(2, DENOISER_PIXELS[self.device.type] // (preprocess.size[0] * preprocess.size[1]))
        coded = preprocess.batch_size(self.device)
        total = len(sources) * (2 + count) * num_inference_steps
        bar = tqdm(desc="diffusion", total=total, unit="step", disable=None if progress else True, leave=False)
        with running_on(self.device), bar:
            with span("encode", self.device):
                pixels = (preprocess.to_tensor(ends[at : at + coded]) for at in range(0, len(ends), coded))
                clean = torch.cat([self.networks.encode(part.to(self.device)) for part in pixels])
            with span("invert", self.device):
                noise = torch.cat([self.walk(part, inversion, bar) for part in clean.split(rows)])
            with span("denoise", self.device):
                between = self.interpolate(noise[0::2], noise[1::2], count, method).flatten(0, 1)
                denoised = torch.cat([self.walk(part, denoising, bar) for part in between.split(rows)])
            with span("decode", self.device):
                decoded = (self.networks.decode(part) for part in denoised.split(coded))
                frames = [frame for part in decoded for frame in preprocess.to_images(part)]
        return [Chain([sources[i], *frames[i * count : (i + 1) * count], targets[i]]) for i in range(len(sources))]

    def walk(self, latents: Tensor, steps: Sequence[Step], bar: tqdm | None = None) -> Tensor:
        """Algorithm 1 or 3, according to `steps`. The latents stay float32 whatever the network computes in."""
        latents = latents.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        timesteps = torch.tensor([step.timestep for step in steps], device=self.device)
        for step, timestep in zip(steps, timesteps, strict=True):
            self._ops.ddim_step(latents, self.networks.predict(latents, timestep), step.scales, latents)
            if bar is not None:
                bar.update(len(latents))
        require_finite(latents, "the diffusion latent")  # Once is enough: no later step makes NaN finite again.
        return latents

    def interpolate(self, start: Tensor, end: Tensor, count: int, method: str = "slerp") -> Tensor:
        """Algorithm 2: noises [pairs, ...] to [pairs, count, ...]."""
        fractions = torch.arange(1, count + 1, dtype=torch.float32, device=self.device) / (count + 1)
        a, b = start.flatten(1).contiguous(), end.flatten(1).contiguous()
        if method == "linear":
            between = torch.lerp(a[:, None], b[:, None], fractions[:, None])
        else:
            between = a.new_empty(len(a), count, a.shape[1])
            self._ops.slerp(a, b, fractions, between)
        return between.unflatten(2, start.shape[1:])

    def _preprocess(self, size: int | None) -> Preprocess:
        if size is None:
            return self.networks.preprocess
        if check_int("size", size, 1, 2048) % self.networks.stride:
            raise ValueError(f"size must be a multiple of {self.networks.stride} for this model, not {size}")
        return dataclasses.replace(self.networks.preprocess, size=(size, size))
