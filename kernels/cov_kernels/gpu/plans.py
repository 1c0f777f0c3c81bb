"""How a projection is cut into programs."""

from dataclasses import dataclass

import triton

from ..formats import GROUP
from ..layouts import Weight
from .card import Card

SPLIT_TILES = 8192  # The most that a launch which splits its inputs may have.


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


def plan_linear(card: Card, rows: int, weight: Weight, itemsize: int, prefill: bool) -> Plan:
    """The order of a sum does not depend on `rows`, so that neither the window nor the batch changes a bit."""
    groups, outputs, _ = weight.data.shape
    block_m = max(16, triton.next_power_of_2(rows))
    if itemsize == 4:
        return Plan(min(block_m, 64), 64, 32, 1, 4, 3)
    if prefill or triton.cdiv(rows, 64) * outputs // 16 > SPLIT_TILES:
        return Plan(128, 128, GROUP if weight.format else 64, 1, 8, 3)
    splits = max(1, min(8, groups // 2, round(2 * card.multiprocessors / (outputs // 64))))
    return Plan(min(block_m, 64), 64, GROUP, splits, 4, 3, 2)
