"""The models that are timed: the paper's shapes with seeded random weights, or a given checkpoint."""

import atexit
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cov_kernels import load_operators
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor

from ..devices import DTYPES, Precision
from ..diffusion.interpolator import Interpolator
from ..diffusion.loading import build_networks
from ..diffusion.schedule import Schedule
from ..lvm.checkpoint import Checkpoint, RandomWeights, Weights
from ..lvm.config import FRAME, SHAPES
from ..lvm.decoder import Decoder
from ..lvm.tokenizer import Tokenizer
from ..lvm.vqgan import vq_model
from ..preprocess import Preprocess
from ..runtimes.export import CPU, export_decoder, export_diffusion, export_tokenizer
from ..runtimes.folder import RUNTIMES
from ..source import Source
from .sentences import Sentence

SD_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
    "set_alpha_to_one": False,
    "clip_sample": False,
}


def open_weights(model: str, device: torch.device) -> Weights:
    return RandomWeights(SHAPES[model], device, 0) if model in SHAPES else Checkpoint(Source(model))


def open_decoder(model: str, device: torch.device, backend: str, precision: Precision) -> Decoder:
    if backend not in RUNTIMES:
        return Decoder(open_weights(model, device), None, load_operators(backend, device), precision, 8192)
    chosen, folder = precision.weights or ("fp16" if device.type == "cuda" else "fp32"), _scratch()
    export_decoder(open_weights(model, CPU), None, chosen, folder)
    return Decoder.from_pretrained(folder, None, device, backend, chosen, cache_precision=precision.cache)


def open_interpolator(device: torch.device, backend: str, precision: str) -> Interpolator:
    def build(device: torch.device, backend: str, precision: str) -> Interpolator:
        ops, schedule = load_operators(backend, device), Schedule(SD_SCHEDULE)
        with torch.random.fork_rng([]):  # An export builds it twice.
            parts = stable_diffusion(device, DTYPES[precision])
        return Interpolator(build_networks(*parts, schedule.timesteps, ops), schedule, ops)

    if backend not in RUNTIMES:
        return build(device, backend, precision)
    export_diffusion(partial(build, CPU, "torch"), precision, folder := _scratch())
    return Interpolator.from_pretrained(folder, device, backend)


def open_tokenizer(device: torch.device, backend: str) -> Tokenizer:
    if backend not in RUNTIMES:
        return Tokenizer.of(vqgan(device), Preprocess((256, 256)), load_operators(backend, device))
    export_tokenizer(open_tokenizer(CPU, "torch"), folder := _scratch())
    return Tokenizer.from_pretrained(folder, device=device, backend=backend)


def _scratch() -> Path:
    """A place for an export, until the process ends."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder, "export")


def new_prompts(sentence: Sentence, batch: int, codes: int) -> Tensor:
    """One example chain and a query for each row. No two calls give the same, so nothing is ever cached."""
    prompts = torch.randint(codes, (batch, sentence.prompt))
    prompts[:, :-FRAME] = prompts[0, :-FRAME].clone()
    return prompts


def _frozen(model: Any, dtype: torch.dtype) -> Any:
    return torch.nn.Module.to(model, dtype).requires_grad_(False).eval()


def stable_diffusion(device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, Tensor]:
    """The UNet, the VAE and a prompt's embedding, in the shapes of Stable Diffusion 2.1-base."""
    with device:
        unet = UNet2DConditionModel(
            64, cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True
        )
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=512,
        )
        return _frozen(unet, dtype), _frozen(vae, dtype), torch.randn(1, 77, 1024, dtype=dtype)


def vqgan(device: torch.device) -> Any:
    """In the shape of LVM's."""
    with device:
        return _frozen(vq_model((128, 256, 256, 512, 768), 2, 64, 8192, 64), torch.float32)
