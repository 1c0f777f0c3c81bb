"""How a projection is cut into programs. The rules come from a sweep on an H100, in terms of any card's properties."""

from dataclasses import dataclass

import triton

from ..formats import BITS, GROUP
from ..layouts import Weight
from .card import Card

SPLIT_TILES = 8192  # The most that a launch which splits its inputs may have.
SPARE = 8 << 10  # Shared memory that the stages leave for scales and barriers.


@dataclass(frozen=True)
class Plan:
    rows: int
    outputs: int
    inputs: int
    splits: int  # Programs that share a tile's inputs.
    warps: int
    stages: int
    scale_sums: bool = False  # A group's scale goes on its sums, which are few, and not on its weights.


def part_width(width: int) -> int:
    """Columns of a stream that share one partial sum of squares. No tile is narrower."""
    return min(64, max(16, triton.next_power_of_2(width) // 64))


def plan_linear(card: Card, rows: int, weight: Weight, itemsize: int, prefill: bool) -> Plan:
    """The order of a sum does not depend on `rows`, so that neither the window nor the batch changes a bit."""
    groups, outputs, _ = weight.data.shape
    tiles, cores, block_m = outputs // 64, card.multiprocessors, min(64, max(16, triton.next_power_of_2(rows)))

    def stages(most: int, rows: int, outputs: int, inputs: int = GROUP) -> int:
        stage = inputs * (rows * itemsize + outputs * BITS.get(weight.format or "", 16) // 8)
        return min(most, (card.shared_memory - SPARE) // stage)

    if itemsize == 4:
        return Plan(64 if prefill else block_m, 64, 32, 1, 4, 3)
    if prefill or triton.cdiv(rows, 64) * tiles > SPLIT_TILES:
        inputs = GROUP if weight.format else 64
        block_m = 256 if groups >= 32 and stages(4, 256, 128, inputs) >= 3 else 128
        return Plan(block_m, 128, inputs, 1, 8, stages(4, block_m, 128, inputs))

    if not weight.format:
        # Half of the multiprocessors can draw the whole bandwidth, if each keeps enough in flight.
        splits = 1 if tiles >= 0.45 * cores else max(1, min(4, groups // 4, triton.cdiv(cores, tiles)))
        deep = splits == 1 and tiles <= cores and groups >= 32
        return Plan(block_m, 64, GROUP, splits, 4, stages(6 if deep else 3 if block_m == 64 else 4, block_m, 64))

    # Unpacking is arithmetic, so here every multiprocessor needs work: more of it the fewer the bits.
    four_bits, wide = weight.format == "int4", tiles >= cores
    block_n = 128 if wide or (four_bits and groups >= 32) else 64
    splits = (3 if four_bits else 1) if wide else min(8, round(2 * cores * block_n / outputs))
    warps = 8 if block_n == 128 and (block_m > 16 or not wide) else 4
    most = 7 if block_n == 64 and block_m == 16 else 3 if block_m == 64 else 4
    return Plan(block_m, block_n, GROUP, max(1, min(splits, groups // 4)), warps, stages(most, block_m, block_n), True)
