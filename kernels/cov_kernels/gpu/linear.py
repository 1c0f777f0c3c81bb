"""A pass of up to 64 rows is bound by reading the weights: each program streams a few of their rows, once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Weight
from ..reference.linear import linear as library_linear
from .launch import dot_block, multiprocessors, require_contiguous

MOST_ROWS = 64


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    m, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptr += m[:, None] * INPUTS + k[None, :]
    weight_ptr += n[None, :].to(tl.int64) * INPUTS + k[:, None]

    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        x = tl.load(x_ptr + start, (m < rows)[:, None] & (start + k < INPUTS)[None, :], other=0.0)
        inside = (start + k < INPUTS)[:, None] & (n < OUTPUTS)[None, :]
        y = tl.dot(x, tl.load(weight_ptr + start, inside, other=0.0), y, input_precision="ieee")
        if GATED:
            up_rows = tl.load(weight_ptr + OUTPUTS * INPUTS + start, inside, other=0.0)
            up = tl.dot(x, up_rows, up, input_precision="ieee")

    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, n < OUTPUTS, other=0.0)[None, :]
        if GATED:
            up += tl.load(bias_ptr + OUTPUTS + n, n < OUTPUTS, other=0.0)[None, :]
    if GATED:
        y = y * tl.sigmoid(y) * up
    tl.store(out_ptr + m[:, None] * OUTPUTS + n[None, :], y, (m < rows)[:, None] & (n < OUTPUTS)[None, :])


def linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    require_contiguous(x=x, out=out)
    rows, inputs = x.shape
    if rows > MOST_ROWS:
        library_linear(x, weight, out)  # Prefill is bound by arithmetic, where cuBLAS is at home.
        return
    block_n = 32 if weight.outputs >= 24 * multiprocessors(x.device) else 16
    block_k = min(dot_block(inputs), 32 if x.dtype == torch.float32 else 128)
    linear_kernel[(triton.cdiv(weight.outputs, block_n),)](
        *(x, weight.data, weight.bias, out, rows),
        OUTPUTS=weight.outputs,
        INPUTS=inputs,
        GATED=weight.gated,
        BLOCK_M=dot_block(rows),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_stages=5 if rows <= 16 else 3,
    )
