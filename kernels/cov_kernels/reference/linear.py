import torch
from torch import Tensor

from ..formats import dequantise
from ..layouts import Weight, widen


def linear(x: Tensor, weight: Weight, out: Tensor, prefill: bool = False) -> None:
    """out = x @ weight.T + bias; for a gated weight, SiLU of its gate half times its up half.

    With `prefill`, a backend may use the arithmetic that suits many rows.
    """
    matrix = weight.data
    if weight.format and weight.scales is not None:
        matrix = dequantise(matrix, weight.scales, weight.format)[:, : x.shape[1]]
    y = widen(x @ matrix.to(x.dtype).T)
    if weight.bias is not None:
        y += weight.bias
    if weight.gated:
        gate, up = y.chunk(2, dim=1)
        y = torch.nn.functional.silu(gate) * up
    out.copy_(y)
