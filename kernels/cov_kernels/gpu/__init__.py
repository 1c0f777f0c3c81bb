"""The Triton kernels behind the operators' signatures."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..layouts import Cache, Stream, Weight
from ..operators import Operators, Replay
from .accept import accept
from .add_bias import add_bias
from .attention import attention
from .card import Card
from .ddim_step import ddim_step
from .geglu import geglu
from .group_norm import group_norm
from .launch import require_contiguous
from .layer_norm import layer_norm
from .linear import linear
from .nearest_code import nearest_code
from .packing import tiled
from .plans import SPLIT_TILES, part_width
from .sample import sample
from .slerp import slerp
from .start_stream import start_stream


class TritonOperators(Operators):
    """Activations and the cache have the weights' type; sums, the residual and logits are float32.

    `embed`, `rms_norm` and `rope_cache` exist only inside the decoder's fused steps. Kernels launch on the current
    CUDA device, and one instance serves one stream at a time. On CPU tensors they need Triton's interpreter.
    """

    name = "triton"
    fuses_networks = True

    accept = staticmethod(accept)
    ddim_step = staticmethod(ddim_step)
    nearest_code = staticmethod(nearest_code)
    sample = staticmethod(sample)
    slerp = staticmethod(slerp)
    start_stream = staticmethod(start_stream)

    def __init__(self, device: torch.device, card: Card | None = None) -> None:
        super().__init__(device)
        self.card = card = card or Card.of(device)
        self.add_bias, self.attention = partial(add_bias, card), partial(attention, card)
        self.geglu, self.group_norm = partial(geglu, card), partial(group_norm, card)
        self.layer_norm = partial(layer_norm, card)
        self.linear = self._fused = partial(linear, card, torch.zeros(SPLIT_TILES, dtype=torch.int32, device=device))

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def small_cache_dtype(self) -> torch.dtype:
        return torch.float8_e5m2 if 0 < self.card.capability < 89 else torch.float8_e4m3fn  # Ampere has only that.

    def pack(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None = None,
        gated: bool = False,
        format: str | None = None,
        gains: Tensor | None = None,
    ) -> Weight:
        weight = super().pack(matrices, bias, gated, format)
        return tiled(weight, weight.outputs if gated else 0)

    def pack_heads(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None,
        size: int,
        format: str | None,
        gains: Tensor | None = None,
    ) -> Weight:
        return tiled(super().pack(matrices, bias, format=format), size // 2)

    def pack_codebook(self, codebook: Tensor) -> Weight:
        return Operators(self.device).pack_codebook(codebook)

    def new_stream(self, rows: int, width: int, dtype: torch.dtype, eps: float) -> Stream:
        """`normed` lacks each row's factor, and `scratch` has the partial sums of squares that give it."""
        residual = torch.empty(rows, width, dtype=torch.float32, device=self.device)
        squares = residual.new_empty(rows, -(-width // part_width(width)))
        return Stream(residual, torch.empty_like(residual, dtype=dtype), squares, eps)

    def project(self, stream: Stream, weight: Weight, out: Tensor, **fused: Any) -> None:
        squares = stream.scratch
        self._fused(
            stream.normed,
            weight,
            out,
            stream.prefill,
            squares_ptr=squares,
            PARTS=squares.shape[1],
            eps=stream.eps,
            **fused,
        )

    def project_heads(
        self, stream: Stream, weight: Weight, positions: Tensor, rotation: Tensor, cache: Cache, out: Tensor
    ) -> None:
        require_contiguous(positions=positions, rotation=rotation, keys=cache.keys, values=cache.values)
        (_, key_heads, _, size), (batch, row_pages) = cache.keys.shape, cache.table.shape
        self.project(
            *(stream, weight, out),
            positions_ptr=positions,
            rotation_ptr=rotation,
            keys_ptr=cache.keys,
            values_ptr=cache.values,
            table_ptr=cache.table,
            width=len(out) // batch,
            row_pages=row_pages,
            key_heads=key_heads,
            HALF=size // 2,
        )

    def project_back(self, x: Tensor, weight: Weight, norm: Tensor, stream: Stream) -> None:
        part, residual = part_width(weight.outputs), stream.residual
        self._fused(
            x,
            weight,
            stream.normed,
            stream.prefill,
            residual_ptr=residual,
            norm_ptr=norm,
            squares_ptr=stream.scratch,
            PART=part,
        )

    def capture(self, steps: Callable[[Operators], None]) -> Replay:
        return Graph(lambda: steps(self)) if self.device.type == "cuda" else super().capture(steps)
