"""The layout of weights on a GPU: [groups of 128 inputs, outputs, the group], so that a tile is one run of memory."""

from dataclasses import replace

from torch import Tensor

from ..formats import grouped
from ..layouts import Weight

WIDEST_TILE = 128


def tiled(weight: Weight, apart: int) -> Weight:
    """`weight`, from the reference's layout. Outputs that lie `apart` and are needed together become neighbours."""

    def arrange(rows: Tensor) -> Tensor:
        """From [outputs, groups, ...], with zeros up to a whole tile."""
        count, groups, *rest = rows.shape
        out = rows.new_zeros(groups, -(-count // WIDEST_TILE) * WIDEST_TILE, *rest)
        if apart:
            out[:, :count].unflatten(1, (-1, apart, 2)).movedim(0, 3).copy_(
                rows.unflatten(0, (-1, 2, apart)).transpose(1, 2)
            )
        else:
            out[:, :count] = rows.transpose(0, 1)
        return out

    return replace(
        weight,
        data=arrange(weight.data if weight.format else grouped(weight.data)),
        bias=None if weight.bias is None else arrange(weight.bias[:, None].float())[0],
        scales=None if weight.scales is None else arrange(weight.scales.float()),  # Copies ahead need 4 bytes.
    )
