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


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, [pages, heads, PAGE, head size], and the pages that each sequence owns.

    Position p of sequence b is slot p % PAGE of page table[b, p // PAGE]. Sequences may share pages.
    """

    keys: Tensor
    values: Tensor
    table: Tensor


def row_positions(positions: Tensor, rows: int) -> Tensor:
    """[batch, width]: each sequence has the same number of rows, at consecutive positions from its own."""
    return positions[:, None].long() + torch.arange(rows // len(positions), device=positions.device)


def widen(x: Tensor) -> Tensor:
    """At least float32. Float64 stays, so that the reference can serve as an oracle."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
