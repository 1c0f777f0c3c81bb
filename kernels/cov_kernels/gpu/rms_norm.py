import triton
import triton.language as tl
from torch import Tensor

from .launch import require_contiguous


@triton.jit
def rms_norm_kernel(update_ptr, residual_ptr, scale_ptr, out_ptr, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = tl.load(residual_ptr + offsets, inside, other=0.0)
    if update_ptr is not None:
        x += tl.load(update_ptr + offsets, inside, other=0.0).to(tl.float32)
        tl.debug_barrier()  # In a narrow row several threads read the same element, and must all see the old value.
        tl.store(residual_ptr + offsets, x, inside)
    factor = tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps)
    tl.store(out_ptr + offsets, x * factor * tl.load(scale_ptr + columns, inside), inside)


def rms_norm(update: Tensor | None, residual: Tensor, scale: Tensor, eps: float, out: Tensor) -> None:
    require_contiguous(update=update, residual=residual, scale=scale, out=out)
    rows, size = residual.shape
    block = triton.next_power_of_2(size)
    rms_norm_kernel[(rows,)](update, residual, scale, out, eps, size, block, num_warps=8 if block > 2048 else 4)
