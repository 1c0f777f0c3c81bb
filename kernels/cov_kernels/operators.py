"""The interface of a backend, and its PyTorch implementation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .formats import BITS, quantise, to_words
from .layouts import PAGE, Cache, Stream, Weight, widen
from .reference.accept import accept
from .reference.add_bias import add_bias
from .reference.attention import attention
from .reference.convolve import convolve
from .reference.ddim_step import ddim_step
from .reference.embed import embed
from .reference.geglu import geglu
from .reference.group_norm import group_norm
from .reference.layer_norm import layer_norm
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
    formats = tuple(BITS)
    fuses_networks = False  # Whether its norms beat PyTorch's, so that UNets and autoencoders should use them.
    convolves = False  # Likewise its `convolve`. Such a backend fuses only float32 networks.
    quantises_head = False  # Whether the output head is int8 beside int4 layers.

    accept = staticmethod(accept)
    add_bias = staticmethod(add_bias)
    attention = staticmethod(attention)
    convolve = staticmethod(convolve)
    ddim_step = staticmethod(ddim_step)
    embed = staticmethod(embed)
    geglu = staticmethod(geglu)
    group_norm = staticmethod(group_norm)
    layer_norm = staticmethod(layer_norm)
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

    def small_cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def pack(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None = None,
        gated: bool = False,
        format: str | None = None,
        gains: Tensor | None = None,
    ) -> Weight:
        """Copy matrices [outputs, inputs] into one weight, end to end. A gated one has two: SwiGLU's gate, then up.

        `gains` are the inputs' usual sizes. A backend may quantise the weights of large inputs with more care.
        """
        data, scales = torch.cat([matrix.to(self.device) for matrix in matrices]), None
        if format:
            codes, scales = quantise(data, format)
            data = to_words(codes, format)
        bias = None if bias is None else widen(bias.to(self.device))
        return Weight(data, bias, len(data) // (1 + gated), gated, format, scales)

    def pack_heads(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None,
        size: int,
        format: str | None,
        gains: Tensor | None = None,
    ) -> Weight:
        """The queries', keys' and values' matrices as a weight for `project_heads`, with heads of this size."""
        return self.pack(matrices, bias, format=format, gains=gains)

    def pack_codebook(self, codebook: Tensor) -> Weight:
        """The nearest code to x is the one with the largest x . c - |c|^2 / 2."""
        return self.pack([codebook.float()], -0.5 * codebook.double().square().sum(1).float())

    def new_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Zeroed keys and values for a `Cache`."""
        keys, values = torch.zeros(2, pages, heads, PAGE, head_size, dtype=dtype, device=self.device)
        return keys, values

    def new_stream(self, rows: int, width: int, dtype: torch.dtype, eps: float) -> Stream:
        normed, update = torch.empty(2, rows, width, dtype=dtype, device=self.device)
        return Stream(torch.empty_like(normed, dtype=torch.promote_types(dtype, torch.float32)), normed, update, eps)

    # The decoder's steps. A backend may do each in one kernel.

    def start_stream(self, tokens: Tensor, positions: Tensor, table: Weight, norm: Tensor, stream: Stream) -> None:
        self.embed(tokens, positions, table, stream.residual)
        self.rms_norm(None, stream.residual, norm, stream.eps, stream.normed)

    def project(self, stream: Stream, weight: Weight, out: Tensor) -> None:
        self.linear(stream.normed, weight, out, stream.prefill)

    def project_heads(
        self, stream: Stream, weight: Weight, positions: Tensor, rotation: Tensor, cache: Cache, out: Tensor
    ) -> None:
        """Rotated queries go to the first columns of `out`; keys and values go to the cache."""
        self.project(stream, weight, out)
        self.rope_cache(out, positions, rotation, cache)

    def project_back(self, x: Tensor, weight: Weight, norm: Tensor, stream: Stream) -> None:
        """Add a projection of `x` to the residual. `norm` is the RMSNorm's scale for whatever reads the stream next."""
        self.linear(x, weight, stream.scratch, stream.prefill)
        self.rms_norm(stream.scratch, stream.residual, norm, stream.eps, stream.normed)

    def run(self, steps: Callable[["Operators"], None]) -> None:
        """Run `steps`, a function that only calls operators, once."""
        steps(self)

    def capture(self, steps: Callable[["Operators"], None]) -> Replay:
        """Record `steps` without running it. The result runs it a given number of times, on the same tensors."""

        def replay(times: int) -> None:
            for _ in range(times):
                steps(self)

        return replay
