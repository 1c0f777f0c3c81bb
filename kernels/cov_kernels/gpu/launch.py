"""What the launchers share."""

import triton
from torch import Tensor


def require_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")


def dot_block(size: int) -> int:
    """The smallest side that holds `size` and that `tl.dot` takes."""
    return max(16, triton.next_power_of_2(size))
