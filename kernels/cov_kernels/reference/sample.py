import torch
from torch import Tensor

from ..layouts import row_positions

WORD = 0xFFFFFFFF
OFFSET = 0x3C6EF372  # Zero is a fixed point of the mixer.


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = x & WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def gumbel_noise(seeds: Tensor, places: Tensor, num_codes: int) -> Tensor:
    """[batch, width, codes], a function of (seed, position, code) alone."""
    keys = _mix(_mix(_mix(seeds + OFFSET) ^ seeds >> 32)[:, None] + places)
    bits = _mix(_mix(torch.arange(num_codes, device=seeds.device) + OFFSET) ^ keys[..., None])
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) * 2.0**-23))


def sample(logits: Tensor, num_codes: int, positions: Tensor, seeds: Tensor, settings: Tensor, out: Tensor) -> None:
    """Draw the token after each row, as the argmax of logits / temperature + Gumbel noise over the first `num_codes`.

    Each sequence has an int64 seed and a float32 row of `settings`: temperature (0 is greedy), top-k (0 is off) and
    top-p. Top-p applies to what top-k leaves, and both keep ties. A row with a non-finite logit draws -1.
    """
    places = row_positions(positions, len(logits)) + 1
    logits = logits[:, :num_codes].view(*places.shape, num_codes)
    temperature, top_k, top_p = settings[:, None, :, None].expand(*places.shape, 3, 1).unbind(2)
    scores = logits
    if temperature.any():
        ranked = logits.sort(descending=True).values
        lowest = ranked.gather(2, top_k.where(top_k >= 1, num_codes).clamp(max=num_codes).long() - 1)
        shares = ((ranked - ranked[..., :1]) / temperature).masked_fill(ranked < lowest, -torch.inf).softmax(2)
        needed = ((shares.cumsum(2) - shares < top_p) | (top_p >= 1)).sum(2, keepdim=True)
        lowest = lowest.maximum(ranked.gather(2, needed.clamp(min=1) - 1))
        noisy = (logits - ranked[..., :1]) / temperature + gumbel_noise(seeds, places, num_codes)
        scores = noisy.masked_fill(logits < lowest, -torch.inf).where(temperature > 0, logits)
    out.copy_(scores.argmax(2).where(logits.isfinite().all(2), -1).flatten())
