"""The models that are timed: the paper's shapes with seeded random weights, or a given checkpoint."""

from typing import Any

import torch
from cov_kernels import load_operators
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor

from ..devices import Precision
from ..lvm.checkpoint import Checkpoint, RandomWeights, Weights
from ..lvm.config import FRAME, SHAPES
from ..lvm.decoder import Decoder
from ..lvm.vqgan import vq_model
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
    return Decoder(open_weights(model, device), None, load_operators(backend, device), precision, 8192)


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
