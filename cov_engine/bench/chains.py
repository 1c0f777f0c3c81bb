"""A Stable Diffusion chain, its two small operators and the tokenizer, beside diffusers and plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from cov_kernels import load_operators
from diffusers import DDIMInverseScheduler, DDIMScheduler
from PIL import Image
from torch import Tensor

from ..devices import DTYPES
from ..preprocess import Preprocess
from .measurement import Measurement, take_peak_bytes, timed
from .models import SD_SCHEDULE, open_interpolator, open_tokenizer, stable_diffusion
from .settings import Settings

INTERMEDIATES = 2


def noise_pictures(count: int, side: int) -> list[Image.Image]:
    return [
        Image.fromarray(each)
        for each in np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    ]


def _chain(settings: Settings, engine: str, run: Callable[[int], object]) -> Measurement:
    run(min(3, settings.steps))
    take_peak_bytes(settings.device)
    seconds = timed(partial(run, settings.steps), settings.device, settings.repeats)
    work, precision = f"chain of {settings.steps} steps", settings.network_precision
    return Measurement(work, "sd-2.1", precision, engine, seconds, peak_bytes=take_peak_bytes(settings.device))


def ours(settings: Settings) -> Iterator[Measurement | None]:
    yield None
    source, target = noise_pictures(2, 512)
    interpolator = open_interpolator(settings.device, settings.backend, settings.network_precision)
    yield _chain(settings, "cov_engine", partial(interpolator, source, target, INTERMEDIATES))


def _plain_slerp(start: Tensor, end: Tensor, fractions: Tensor) -> Tensor:
    angle = torch.acos((start * end).sum() / (start.norm() * end.norm()))
    return (torch.sin((1 - fractions) * angle) * start + torch.sin(fractions * angle) * end) / torch.sin(angle)


def diffusers(settings: Settings) -> Iterator[Measurement | None]:
    """Batched as we batch, channels-last, with fused projections and cuDNN's fastest convolutions."""
    torch.backends.cudnn.benchmark = True  # The process is this peer's own.
    device, dtype = settings.device, DTYPES[settings.network_precision]
    unet, vae, context = stable_diffusion(device, dtype)
    for network in (unet, vae):
        network.to(memory_format=torch.channels_last).fuse_qkv_projections()
    pictures, preprocess, context = noise_pictures(2, 512), Preprocess((512, 512)), context.repeat(2, 1, 1)
    fractions = torch.arange(1, INTERMEDIATES + 1, device=device).view(-1, 1, 1, 1) / (INTERMEDIATES + 1)
    schedulers = DDIMInverseScheduler(**SD_SCHEDULE), DDIMScheduler(**SD_SCHEDULE)
    networks = {"eager": (unet, vae.encoder, vae.decoder)}
    mode = "reduce-overhead" if device.type == "cuda" else None
    networks["compiled"] = tuple(torch.compile(each, mode=mode, fullgraph=True) for each in networks["eager"])  # type: ignore[assignment]

    def walk(predict: Any, scheduler: Any, latents: Tensor, steps: int) -> Tensor:
        scheduler.set_timesteps(steps)
        # The scheduler gets numbers and the UNet tensors on the device, so that neither waits for it.
        for number, timestep in zip(scheduler.timesteps.tolist(), scheduler.timesteps.to(device), strict=True):
            noise = predict(latents.to(dtype, memory_format=torch.channels_last), timestep.clone(), context).sample
            latents = scheduler.step(noise, number, latents).prev_sample
        return latents

    @torch.no_grad()
    def run(way: str, steps: int) -> list[Image.Image]:
        predict, encode, decode = networks[way]
        scale = vae.config.scaling_factor
        clean = vae.quant_conv(encode(preprocess.to_tensor(pictures).to(device, dtype)))[:, :4] * scale
        start, end = walk(predict, schedulers[0], clean, steps).float()
        between = walk(predict, schedulers[1], _plain_slerp(start, end, fractions).to(dtype), steps)
        return preprocess.to_images(decode(vae.post_quant_conv(between / scale)))

    for way in settings.peers:
        run(way, 1)
    yield None
    for way in settings.peers:
        yield _chain(settings, f"diffusers {way}", partial(run, way))


def operators(settings: Settings) -> Iterator[Measurement | None]:
    """Each call from Python, launch included, on the latents of one chain."""
    yield None
    device, scheduler = settings.device, DDIMScheduler(**SD_SCHEDULE)
    ops, fractions = (
        load_operators(settings.operators, device),
        torch.tensor([1 / 3, 2 / 3], device=device),
    )
    sample, noise, out = torch.randn(3, 2, 16384, device=device)
    scheduler.set_timesteps(50)
    start, end = sample.split(1)
    runs: dict[tuple[str, str], Callable[[], object]] = {
        ("slerp", "cov_engine"): partial(ops.slerp, start, end, fractions, out[None]),
        ("slerp", "PyTorch eager"): partial(_plain_slerp, start, end, fractions[:, None]),
        ("DDIM update", "cov_engine"): partial(ops.ddim_step, sample, noise, (1.01, -0.1), out),
        ("DDIM update", "diffusers eager"): partial(scheduler.step, noise, 501, sample),
    }
    for (work, engine), run in runs.items():
        run()
        yield Measurement(work, "sd-2.1", "fp32", engine, timed(run, device, settings.repeats, 300))


def tokenizer(settings: Settings) -> Iterator[Measurement | None]:
    """One frame, from a picture to its codes and back."""
    yield None
    device, pictures = settings.device, noise_pictures(1, 256)
    model = open_tokenizer(device, settings.backend)
    codes = model.encode(pictures)
    model.decode(codes)
    for work, run in (
        ("encode a frame", partial(model.encode, pictures)),
        ("decode a frame", partial(model.decode, codes)),
    ):
        yield Measurement(work, "lvm's vqgan", "fp32", "cov_engine", timed(run, device, settings.repeats, 2))
