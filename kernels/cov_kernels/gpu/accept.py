import triton
import triton.language as tl
from torch import Tensor

from .launch import require_contiguous


@triton.jit(do_not_specialize=["capacity", "width", "frame"])
def accept_kernel(drawn_ptr, tokens_ptr, positions_ptr, ends_ptr, capacity, width, frame, BLOCK: tl.constexpr):
    sequence = tl.program_id(0)
    tokens_ptr += sequence.to(tl.int64) * capacity
    position = tl.load(positions_ptr + sequence)
    end = tl.load(ends_ptr + sequence)
    lanes = tl.arange(0, BLOCK)
    places = position + 1 + lanes
    inside = (lanes < width) & (places < end)
    drawn = tl.load(drawn_ptr + sequence * width + lanes, inside, other=0)
    guessed = tl.load(tokens_ptr + places, inside, other=0)
    kept = tl.min(tl.where(drawn != guessed, lanes + 1, width), 0)
    kept = tl.minimum(tl.minimum(kept, width), end - 1 - position)

    entering = (lanes < kept) & (places + width < end)
    earlier = tl.minimum(tl.maximum(places + width - frame, 0), position)
    guesses = tl.load(tokens_ptr + earlier, entering, other=0)
    tl.debug_barrier()  # Every thread has read the old guesses and position before any is replaced.
    tl.store(tokens_ptr + places, drawn, inside)
    tl.store(tokens_ptr + places + width, guesses, entering)
    tl.store(positions_ptr + sequence, position + kept)


def accept(drawn: Tensor, tokens: Tensor, positions: Tensor, ends: Tensor, frame: int) -> None:
    require_contiguous(drawn=drawn, tokens=tokens, positions=positions, ends=ends)
    width = len(drawn) // len(positions)
    block = max(64, triton.next_power_of_2(width))
    accept_kernel[(len(positions),)](drawn, tokens, positions, ends, tokens.shape[1], width, frame, block, num_warps=1)
