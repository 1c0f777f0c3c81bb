import torch
from torch import Tensor

STRAIGHT = 1e-10  # Of sin(angle) squared.


def slerp(start: Tensor, end: Tensor, fractions: Tensor, out: Tensor) -> None:
    """out[pair, k] is `fractions[k]` of the way from start[pair] to end[pair] along their great circle.

    Parallel, opposite and zero vectors define no circle, and are joined by a straight line. The arithmetic is
    float64, because the angle between nearly parallel vectors is lost in float32.
    """
    a, b, share = start.double()[:, None], end.double()[:, None], fractions.double()[:, None]
    cosine = (a * b).sum(2, keepdim=True) / (a.norm(dim=2, keepdim=True) * b.norm(dim=2, keepdim=True))
    curved = 1 - cosine.square() > STRAIGHT
    angle = cosine.acos()
    from_a, from_b = (torch.where(curved, (part * angle).sin() / angle.sin(), part) for part in (1 - share, share))
    out.copy_(from_a * a + from_b * b)
