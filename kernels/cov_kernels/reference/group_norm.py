from torch import Tensor
from torch.nn import functional

from ..layouts import Norm, widen


def group_norm(x: Tensor, shift: Tensor | None, norm: Norm, silu: bool, out: Tensor) -> None:
    """The GroupNorm of `x` [batch, pixels, channels] plus `shift` [channels], then SiLU if asked for."""
    y = widen(x) if shift is None else widen(x) + shift
    y = functional.group_norm(y.mT, norm.groups, norm.weight.to(y.dtype), norm.bias.to(y.dtype), norm.eps).mT
    out.copy_(functional.silu(y) if silu else y)
