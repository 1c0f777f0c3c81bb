from torch import Tensor
from torch.nn.functional import gelu

from ..layouts import widen


def geglu(x: Tensor, out: Tensor) -> None:
    """The first half of each row of `x`, times the exact GELU of its second half."""
    value, gate = widen(x).chunk(2, dim=-1)
    out.copy_(value * gelu(gate))
