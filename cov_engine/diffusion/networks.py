"""The networks of a diffusion model, behind one face for pixel-space, VQ latent and Stable Diffusion models."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..preprocess import Preprocess


@dataclass(frozen=True)
class Networks:
    """All three take and return float32, whatever they compute in."""

    encode: Callable[[Tensor], Tensor]  # Pixels to the clean latent.
    decode: Callable[[Tensor], Tensor]
    predict: Callable[[Tensor, Tensor], Tensor]  # A latent and its timestep to noise or velocity, in any float type.
    preprocess: Preprocess
    fingerprint: str  # Tells this denoiser from others, wherever its files lie and in any precision.
    stride: int  # A picture's sides must be multiples of this.
