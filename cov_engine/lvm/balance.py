"""Making an MLP easier to round to int8, without changing what it computes."""

import torch
from torch import Tensor

MOST_DOUBLINGS = 4


def balance(gate: Tensor, up: Tensor, bias: Tensor | None, down: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The new `up`, bias of gate and up, and `down`.

    A few neurons of a trained LLaMA fire hundreds of times harder than the rest, and so magnify the rounding of their
    weights in `down`. Their long rows in `gate` and `up` give them away. Each is turned down in `up` and turned up in
    `down`, where it then gets more of the codes. The factors are powers of two, so they round nothing.
    """
    sizes = torch.linalg.vector_norm(gate, dim=1).float() * torch.linalg.vector_norm(up, dim=1)
    # Short of the whole ratio, because a neuron's gain is its neighbours' loss.
    factors = (0.75 * (sizes / sizes.median()).log2()).nan_to_num(0, 0, 0).floor().clamp(0, MOST_DOUBLINGS).exp2()
    if factors.max() == 1:
        return up, bias, down
    if bias is not None:
        bias = bias / torch.cat([torch.ones_like(factors), factors])
    return up / factors.to(up.dtype)[:, None], bias, down * factors.to(down.dtype)
