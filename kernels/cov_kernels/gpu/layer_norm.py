import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Norm
from .card import Card
from .chain import await_inputs
from .launch import require_contiguous


@triton.jit
def layer_norm_kernel(
    update_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    rows,
    eps,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
):
    m, n = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_N)[None, :]
    offsets, inside = m.to(tl.int64) * SIZE + n, (m < rows) & (n < SIZE)
    await_inputs(CHAINED)
    weight, bias = tl.load(weight_ptr + n, n < SIZE), tl.load(bias_ptr + n, n < SIZE)
    x = tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        x = (x + tl.load(update_ptr + offsets, inside, other=0.0)).to(residual_ptr.dtype.element_ty).to(tl.float32)
        tl.store(residual_ptr + offsets, x, inside)
    x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / SIZE, 0.0)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * weight + bias, inside)


def layer_norm(card: Card, update: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
    require_contiguous(update=update, residual=residual, weight=norm.weight, bias=norm.bias, out=out)
    size = out.shape[-1]
    rows, block_n = out.numel() // size, triton.next_power_of_2(size)
    block_m = max(1, 2048 // block_n)
    layer_norm_kernel[(triton.cdiv(rows, block_m),)](
        update, residual, norm.weight, norm.bias, out, rows, norm.eps, size, block_m, block_n, **card.chaining
    )
