"""How weights, cached keys and values, and rows of activations are laid out."""

from dataclasses import dataclass

import torch
from torch import Tensor

PAGE = 64  # Positions in a page of the cache.


@dataclass(frozen=True)
class Weight:
    """A matrix and its bias, in the layout of the backend whose `pack` made it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    gated: bool = False  # It holds `outputs` gate rows and as many up rows, for SwiGLU.
    format: str | None = None  # int8, fp8 or int4. Then `data` holds codes.
    scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.bias, self.scales) if part is not None)


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, [pages, heads, PAGE, head size], and the pages that each sequence owns.

    Position p of sequence b is slot p % PAGE of page table[b, p // PAGE]. Sequences may share pages.
    """

    keys: Tensor
    values: Tensor
    table: Tensor
    shared: Tensor | None = None  # int32 [1]: this many leading pages are full, and the same for every sequence.
    prefill: bool = False


@dataclass(frozen=True)
class Stream:
    """The float32 residual rows of a pass, and their RMSNorm in whatever form the backend's projections read."""

    residual: Tensor
    normed: Tensor
    scratch: Tensor
    eps: float
    prefill: bool = False  # A backend may round a prompt's rows differently, but not by how many there are.


@dataclass(frozen=True)
class Norm:
    """A GroupNorm's or LayerNorm's parameters."""

    weight: Tensor
    bias: Tensor
    eps: float
    groups: int = 1


@dataclass(frozen=True)
class Posterior:
    """What turns a DDIM update into DDPM's: the scales of the clean estimate, of the sample and of `noise`."""

    scales: tuple[float, float, float]
    noise: Tensor


def row_positions(positions: Tensor, rows: int) -> Tensor:
    """[batch, width]: each sequence has the same number of rows, at consecutive positions from its own."""
    return positions[:, None].long() + torch.arange(rows // len(positions), device=positions.device)


def widen(x: Tensor) -> Tensor:
    """At least float32. Float64 stays, so that the reference can serve as an oracle."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
