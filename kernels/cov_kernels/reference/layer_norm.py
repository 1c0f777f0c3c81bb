from torch import Tensor
from torch.nn import functional

from ..layouts import Norm, widen


def layer_norm(update: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
    """Add `update` to `residual` [..., channels] in place, and write the sum's LayerNorm to `out`."""
    if update is not None:
        residual += update
    y = widen(residual)
    out.copy_(functional.layer_norm(y, y.shape[-1:], norm.weight.to(y.dtype), norm.bias.to(y.dtype), norm.eps))
