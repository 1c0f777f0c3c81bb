import triton
import triton.language as tl
from torch import Tensor

from .card import Card
from .chain import await_inputs
from .launch import require_contiguous

BLOCK = 1024


@triton.jit
def geglu_kernel(x_ptr, out_ptr, count, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x_ptr += (offsets // SIZE).to(tl.int64) * (2 * SIZE) + offsets % SIZE
    await_inputs(CHAINED)
    value, gate = tl.load(x_ptr, offsets < count), tl.load(x_ptr + SIZE, offsets < count).to(tl.float32)
    tl.store(out_ptr + offsets, value * (0.5 * gate * (1 + tl.erf(gate * 0.5**0.5))), offsets < count)


def geglu(card: Card, x: Tensor, out: Tensor) -> None:
    require_contiguous(x=x, out=out)
    geglu_kernel[(triton.cdiv(out.numel(), BLOCK),)](x, out, out.numel(), out.shape[-1], BLOCK, **card.chaining)
