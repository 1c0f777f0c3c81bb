"""The interface of a backend, and its PyTorch implementation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .layouts import PAGE, Weight, widen
from .reference.accept import accept
from .reference.attention import attention
from .reference.ddim_step import ddim_step
from .reference.embed import embed
from .reference.linear import linear
from .reference.nearest_code import nearest_code
from .reference.rms_norm import rms_norm
from .reference.rope_cache import rope_cache
from .reference.sample import sample
from .reference.slerp import slerp

Replay = Callable[[int], None]


class Operators:
    """Every operator writes into tensors that the caller owns, so a pass can be recorded once and replayed.

    Tensors are contiguous; tokens, positions and page tables are int32.
    """

    name = "torch"

    accept = staticmethod(accept)
    attention = staticmethod(attention)
    ddim_step = staticmethod(ddim_step)
    embed = staticmethod(embed)
    linear = staticmethod(linear)
    nearest_code = staticmethod(nearest_code)
    rms_norm = staticmethod(rms_norm)
    rope_cache = staticmethod(rope_cache)
    sample = staticmethod(sample)
    slerp = staticmethod(slerp)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else weights

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # Beside float32 activations, float16 keeps three more bits than bfloat16 in the same space.
        return torch.float16 if self.device.type == "cpu" and weights == torch.bfloat16 else weights

    def pack(self, matrices: Sequence[Tensor], bias: Tensor | None = None, gated: bool = False) -> Weight:
        """Copy matrices [outputs, inputs] into one weight, end to end. A gated one has two: SwiGLU's gate, then up."""
        data = torch.cat([matrix.to(self.device) for matrix in matrices])
        return Weight(data, None if bias is None else widen(bias.to(self.device)), len(data) // (1 + gated), gated)

    def pack_codebook(self, codebook: Tensor) -> Weight:
        """The nearest code to x is the one with the largest x . c - |c|^2 / 2."""
        return self.pack([codebook.float()], -0.5 * codebook.double().square().sum(1).float())

    def new_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Zeroed keys and values for a `Cache`."""
        keys, values = torch.zeros(2, pages, heads, PAGE, head_size, dtype=dtype, device=self.device)
        return keys, values

    def run(self, steps: Callable[["Operators"], None]) -> None:
        """Run `steps`, a function that only calls operators, once."""
        steps(self)

    def capture(self, steps: Callable[["Operators"], None]) -> Replay:
        """Record `steps` without running it. The result runs it a given number of times, on the same tensors."""

        def replay(times: int) -> None:
            for _ in range(times):
                steps(self)

        return replay
