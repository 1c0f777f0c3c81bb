"""How a projection is cut into programs."""

from dataclasses import dataclass

import triton

from ..formats import GROUP
from ..layouts import Weight
from .card import Card

STREAMED_ROWS = 256  # Up to here a pass is bound by reading the weights, or nearly.


@dataclass(frozen=True)
class Plan:
    rows: int
    outputs: int
    inputs: int
    splits: int  # Programs that share a tile's inputs.
    warps: int
    stages: int
    fetched: int = 0  # Steps whose weights are fetched before the inputs are ready.
    early: bool = False
    scale_sums: bool = False


def part_width(width: int) -> int:
    """Columns of a stream that share one partial sum of squares. No tile is narrower."""
    return min(64, max(16, triton.next_power_of_2(width) // 64))


def plan_linear(card: Card, rows: int, weight: Weight, itemsize: int) -> Plan:
    """Up to STREAMED_ROWS, the order of a sum does not depend on `rows`: the window then changes no bit."""
    groups, outputs, _ = weight.data.shape
    block_m = max(16, triton.next_power_of_2(rows))
    if itemsize == 4:
        return Plan(min(block_m, 64), 64, 32, 1, 4, 3)
    if rows > STREAMED_ROWS:
        return Plan(128, 128, GROUP if weight.format else 64, 1, 8, 3)
    splits = max(1, min(8, groups // 2, round(2 * card.multiprocessors / (outputs // 64))))
    return Plan(min(block_m, 64), 64, GROUP, splits, 4, 3, 2)
