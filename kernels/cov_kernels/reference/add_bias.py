from torch import Tensor

from ..layouts import widen


def add_bias(x: Tensor, skip: Tensor | None, bias: Tensor) -> None:
    """Add `skip` and `bias` [channels] to `x` [..., channels], in place."""
    x.copy_(widen(x) + bias + (0 if skip is None else skip))
