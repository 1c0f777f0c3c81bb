from torch import Tensor

from ..layouts import Weight, row_positions


def embed(tokens: Tensor, positions: Tensor, table: Weight, out: Tensor) -> None:
    """Look up the window of `tokens` [batch, capacity] that starts at `positions`.

    Ids are clamped into the table, so that the -1 of a failed `sample` is harmless until the host sees it.
    """
    ids = tokens.gather(1, row_positions(positions, len(out)))
    out.copy_(table.data[ids.flatten().clamp(0, table.outputs - 1)])
