import triton
import triton.language as tl
from torch import Tensor

from .card import Card
from .chain import await_inputs
from .launch import require_contiguous

BLOCK = 1024


@triton.jit
def add_bias_kernel(x_ptr, skip_ptr, bias_ptr, count, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    y = tl.load(x_ptr + offsets, offsets < count).to(tl.float32) + tl.load(bias_ptr + offsets % SIZE)
    if skip_ptr is not None:
        y += tl.load(skip_ptr + offsets, offsets < count)
    tl.store(x_ptr + offsets, y, offsets < count)


def add_bias(card: Card, x: Tensor, skip: Tensor | None, bias: Tensor) -> None:
    require_contiguous(x=x, skip=skip, bias=bias)
    add_bias_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, skip, bias, x.numel(), len(bias), BLOCK, **card.chaining)
