import torch
from torch import Tensor


def rms_norm(update: Tensor | None, residual: Tensor, scale: Tensor, eps: float, out: Tensor) -> None:
    """Add `update` to the float32 `residual` in place, and write the sum's RMSNorm to `out`."""
    if update is not None:
        residual += update
    out.copy_(residual * torch.rsqrt(residual.square().mean(1, keepdim=True) + eps) * scale)
