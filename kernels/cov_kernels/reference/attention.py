import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..layouts import PAGE, Cache, row_positions


def attention(qkv: Tensor, positions: Tensor, cache: Cache, out: Tensor) -> None:
    """Each row's queries attend to its sequence's cache, up to and including the row's own position.

    `qkv` [rows, (query heads + 2 key heads) x head size] is as `rope_cache` left it; `out` is as wide as its queries.
    """
    places = row_positions(positions, len(qkv))
    length = int(places.max()) + 1
    pages = cache.table[:, : -(-length // PAGE)]
    written = torch.arange(length, device=qkv.device) <= places[:, -1:]

    def gather(store: Tensor) -> Tensor:
        rows = store.transpose(0, 1)[:, pages].flatten(2, 3)[:, :, :length].transpose(0, 1).to(qkv.dtype)
        # A mask alone would let a stale NaN beyond a shorter sequence's end into its sum.
        return rows.masked_fill_(~written[:, None, :, None], 0)

    queries = qkv[:, : out.shape[1]].reshape(*places.shape, -1, cache.keys.shape[3]).transpose(1, 2)
    visible = torch.arange(length, device=qkv.device) <= places[:, None, :, None]
    mixed = scaled_dot_product_attention(queries, gather(cache.keys), gather(cache.values), visible, enable_gqa=True)
    out.copy_(mixed.transpose(1, 2).reshape(out.shape))
