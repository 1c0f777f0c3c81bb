import torch
from torch import Tensor

from ..layouts import PAGE, Cache, row_positions, widen


def rope_cache(qkv: Tensor, positions: Tensor, rotation: Tensor, cache: Cache) -> None:
    """Rotate the queries and keys of `qkv` in place, and store its keys and values in the cache.

    Row p of `rotation` is position p's cosines, then its sines. Element d of a head pairs with d + head size / 2.
    """
    places = row_positions(positions, len(qkv))
    _, key_heads, _, size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, size)
    cos, sin = rotation[places.flatten(), None].chunk(2, dim=2)
    low, high = widen(heads[:, :-key_heads]).chunk(2, dim=2)
    heads[:, :-key_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

    pages, slots = cache.table.gather(1, places // PAGE).flatten(), places.flatten() % PAGE
    new = heads[:, -2 * key_heads :]
    if cache.keys.itemsize == 1:
        new = new.clamp(-(largest := torch.finfo(cache.keys.dtype).max), largest)
    cache.keys[pages, :, slots], cache.values[pages, :, slots] = new.to(cache.keys.dtype).chunk(2, dim=1)
