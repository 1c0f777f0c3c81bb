import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Weight
from .launch import dot_block, require_contiguous

BLOCK_M = 16


@triton.jit(do_not_specialize=["rows"])
def nearest_code_kernel(
    vectors_ptr,
    codebook_ptr,
    bias_ptr,
    out_ptr,
    rows,
    CODES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    m, dims = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    real = (m < rows)[:, None] & (dims < SIZE)[None, :]
    vectors = tl.load(vectors_ptr + m[:, None] * SIZE + dims[None, :], real, other=0.0)
    best_score = tl.full([BLOCK_M], float("-inf"), tl.float32)
    best = tl.zeros([BLOCK_M], tl.int32)
    for start in range(0, CODES, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        inside = (dims < SIZE)[:, None] & (n < CODES)[None, :]
        codes = tl.load(codebook_ptr + n[None, :] * SIZE + dims[:, None], inside, other=0.0)
        scores = tl.dot(vectors, codes, input_precision="ieee")
        scores += tl.load(bias_ptr + n, n < CODES, other=float("-inf"))[None, :]
        score, index = tl.max(scores, 1, return_indices=True)
        best = tl.where(score > best_score, start + index, best)
        best_score = tl.maximum(score, best_score)
    tl.store(out_ptr + m, best, m < rows)


def nearest_code(vectors: Tensor, codebook: Weight, out: Tensor) -> None:
    require_contiguous(vectors=vectors, out=out)
    rows, size = vectors.shape
    block_n = max(16, min(128, 4096 // dot_block(size)))
    nearest_code_kernel[(triton.cdiv(rows, BLOCK_M),)](
        vectors, codebook.data, codebook.bias, out, rows, codebook.outputs, size, BLOCK_M, block_n, dot_block(size)
    )
