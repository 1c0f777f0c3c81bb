"""Every projection: one matrix kernel for all formats and numbers of rows, with the steps around it fused in."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import GROUP
from ..layouts import PAGE, Weight
from .card import Card
from .chain import await_inputs, fetch, release_next
from .endings import row_sums, store_gated, store_heads, store_stream
from .launch import require_contiguous
from .plans import plan_linear
from .unpack import unpack

# The arguments of the fused steps, when they are not wanted.
UNFUSED = dict.fromkeys((
    "squares_ptr", "eps", "PART", "PARTS", "residual_ptr", "norm_ptr",
    "positions_ptr", "rotation_ptr", "keys_ptr", "values_ptr", "table_ptr", "width", "row_pages", "key_heads", "HALF",
))  # fmt: skip


@triton.jit(do_not_specialize=["rows", "width", "row_pages", "key_heads"])
def linear_kernel(
    x_ptr,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    splits_ptr,
    arrivals_ptr,
    rows,
    inputs,
    outputs,
    stored,
    squares_ptr,
    eps,
    residual_ptr,
    norm_ptr,
    positions_ptr,
    rotation_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    width,
    row_pages,
    key_heads,
    HALF: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GATED: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
):
    first, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    lanes, n = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    m, real = lanes[:, None], (lanes < rows)[:, None]
    weight_ptr += first * WORDS

    # The first two steps' weights. Fetching more, or releasing the next launch sooner, measured slower.
    ahead = split + SPLITS * tl.arange(0, THREADS)
    wanted = (ahead < SPLITS * 2) & (ahead * GROUP < inputs)
    tile_bytes: tl.constexpr = BLOCK_N * WORDS * weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    fetch(weight_ptr + ahead * stored * WORDS, tl.where(wanted, tile_bytes, 0), CHAINED)
    if positions_ptr is not None:
        places = tl.load(positions_ptr + m // width, real, other=0) + m % width
        pages = tl.load(table_ptr + m // width * row_pages + places // PAGE, real, other=0).to(tl.int64)
    await_inputs(CHAINED)

    # The weights are the left operand. It is the wide one on tensor cores, and the one that may come from registers.
    k = tl.arange(0, BLOCK_K)
    weight_ptr += n[:, None] * WORDS + tl.arange(0, BLOCK_K * WORDS // GROUP)[None, :]
    x_ptr += lanes[None, :] * inputs + k[:, None]
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in tl.range(split, tl.cdiv(inputs, BLOCK_K), SPLITS, num_stages=STAGES):
        group, start = step // (GROUP // BLOCK_K), step * BLOCK_K
        weights = tl.load(weight_ptr + group * stored * WORDS + step % (GROUP // BLOCK_K) * BLOCK_K)
        x = tl.load(x_ptr + start, (lanes < rows)[None, :] & (start + k < inputs)[:, None], other=0.0)
        if FORMAT is not None:
            scales = tl.load(scales_ptr + group * stored + first + n)[:, None]
            weights = unpack(weights, scales.to(x.dtype), FORMAT, PTX, not SCALE_SUMS)
        if SCALE_SUMS:
            sums += tl.dot(weights, x) * scales
        else:
            sums = tl.dot(weights, x, sums, input_precision="ieee")
    release_next(CHAINED)
    y = tl.trans(sums)

    if SPLITS > 1:
        # The last program to arrive adds the parts, in a fixed order.
        splits_ptr += m * stored + first + n[None, :]
        tl.store(splits_ptr + split * rows * stored, y, real)
        tl.debug_barrier()
        arrivals_ptr += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals_ptr, 0)
        y = tl.load(splits_ptr, real, other=0.0, cache_modifier=".cg")
        for other in tl.static_range(1, SPLITS):
            y += tl.load(splits_ptr + other * rows * stored, real, other=0.0, cache_modifier=".cg")

    if eps is not None:
        parts = tl.arange(0, triton.next_power_of_2(PARTS))[None, :]
        squares = row_sums(tl.load(squares_ptr + m * PARTS + parts, real & (parts < PARTS), other=0.0), BLOCK_M <= 64)
        y *= tl.rsqrt(squares / inputs + eps)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + first + n)[None, :]

    if positions_ptr is not None:
        store_heads(
            y,
            m,
            real,
            first,
            places,
            pages,
            rotation_ptr,
            out_ptr,
            keys_ptr,
            values_ptr,
            outputs,
            key_heads,
            HALF,
            PAGE,
        )
    elif residual_ptr is not None:
        store_stream(y, m, real, first, residual_ptr, norm_ptr, out_ptr, squares_ptr, outputs, PART, True)
    elif GATED:
        store_gated(y, m, real, first, out_ptr, outputs)
    else:
        tl.store(out_ptr + m * outputs + first + n[None, :], y, real & (first + n < outputs)[None, :])


def linear(
    card: Card, arrivals: Tensor, x: Tensor, weight: Weight, out: Tensor, prefill: bool = False, **fused: Any
) -> None:
    """`arrivals` is int32 zeros, and is left so."""
    require_contiguous(x=x, out=out)
    (rows, inputs), (_, stored, words) = x.shape, weight.data.shape
    plan = plan_linear(card, rows, weight, x.itemsize, prefill)
    splits = x.new_empty(plan.splits, rows, stored, dtype=torch.float32) if plan.splits > 1 else None
    tiles = triton.cdiv(weight.outputs * (1 + weight.gated), plan.outputs)
    linear_kernel[triton.cdiv(rows, plan.rows), tiles, plan.splits](
        *(x, weight.data, weight.scales, weight.bias, out, splits, arrivals, rows, inputs, weight.outputs, stored),
        **UNFUSED | fused,
        FORMAT=weight.format,
        GATED=weight.gated,
        WORDS=words,
        GROUP=GROUP,
        PAGE=PAGE,
        BLOCK_M=plan.rows,
        BLOCK_N=plan.outputs,
        BLOCK_K=plan.inputs,
        SPLITS=plan.splits,
        THREADS=32 * plan.warps,
        SCALE_SUMS=plan.scale_sums,
        PTX=card.capability > 0,
        num_warps=plan.warps,
        STAGES=plan.stages,
        **card.chaining,
    )
