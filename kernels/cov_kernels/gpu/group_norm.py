"""GroupNorm and SiLU over channels-last pixels. A program takes a slab of whole groups, for a chunk of the pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Norm
from .card import Card
from .chain import await_inputs, release_next
from .launch import require_contiguous

MOST_CHUNKS = 128
TILE = 4096
ONE_LAUNCH = 4 * TILE  # Up to so many values in a slab, a second launch costs more than it saves.


@triton.jit
def group_norm_kernel(
    x_ptr,
    shift_ptr,
    weight_ptr,
    bias_ptr,
    moments_ptr,
    out_ptr,
    pixels,
    chunk_pixels,
    eps,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SILU: tl.constexpr,
    MEASURE: tl.constexpr,
    APPLY: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    slab, chunk, picture = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lanes, groups = tl.arange(0, BLOCK_C), tl.arange(0, GROUPS)
    first, inside = slab * (GROUPS * SIZE), lanes < GROUPS * SIZE
    member = (lanes // SIZE)[None, :] == groups[:, None]
    offset = picture.to(tl.int64) * pixels * CHANNELS + first
    begin, end = chunk * chunk_pixels, tl.minimum((chunk + 1) * chunk_pixels, pixels)
    await_inputs(CHAINED)
    release_next(CHAINED)

    # Moments are taken about a group's first value, so that a large mean does not swallow the variance.
    leader = lanes // SIZE * SIZE
    shift = -tl.load(x_ptr + offset + leader, inside, other=0.0).to(tl.float32)
    if shift_ptr is not None:
        shift += tl.load(shift_ptr + first + lanes, inside, other=0.0).to(tl.float32)
        shift -= tl.load(shift_ptr + first + leader, inside, other=0.0).to(tl.float32)
    if not (MEASURE and APPLY):
        moments_ptr += (picture * tl.num_programs(0) + slab) * tl.num_programs(1) * (2 * GROUPS)

    if MEASURE:
        sums = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
        squares = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
        for start in tl.range(begin, end, BLOCK_P, num_stages=3):
            at = (start + tl.arange(0, BLOCK_P))[:, None]
            mask = (at < end) & inside[None, :]
            x = tl.where(mask, tl.load(x_ptr + offset + at * CHANNELS + lanes[None, :], mask) + shift[None, :], 0.0)
            sums += x
            squares += x * x
        total = tl.sum(tl.where(member, tl.sum(sums, 0)[None, :], 0.0), 1)
        power = tl.sum(tl.where(member, tl.sum(squares, 0)[None, :], 0.0), 1)
    else:
        chunks = tl.arange(0, CHUNKS)[:, None]
        places, used = moments_ptr + chunks * (2 * GROUPS) + groups[None, :], chunks < tl.num_programs(1)
        total, power = tl.sum(tl.load(places, used, other=0.0), 0), tl.sum(tl.load(places + GROUPS, used, other=0.0), 0)

    if APPLY:
        mean = total / (pixels * SIZE)
        factor = tl.rsqrt(tl.maximum(power / (pixels * SIZE) - mean * mean, 0.0) + eps)
        shift -= tl.sum(tl.where(member, mean[:, None], 0.0), 0)
        scale = tl.sum(tl.where(member, factor[:, None], 0.0), 0) * tl.load(weight_ptr + first + lanes, inside)
        bias = tl.load(bias_ptr + first + lanes, inside).to(tl.float32)
        for start in tl.range(begin, end, BLOCK_P, num_stages=3):
            at = (start + tl.arange(0, BLOCK_P))[:, None]
            offsets, mask = offset + at * CHANNELS + lanes[None, :], (at < end) & inside[None, :]
            y = (tl.load(x_ptr + offsets, mask) + shift[None, :]) * scale[None, :] + bias[None, :]
            tl.store(out_ptr + offsets, y * tl.sigmoid(y) if SILU else y, mask)
    else:
        tl.store(moments_ptr + chunk * (2 * GROUPS) + groups, total)
        tl.store(moments_ptr + chunk * (2 * GROUPS) + GROUPS + groups, power)


def group_norm(card: Card, x: Tensor, shift: Tensor | None, norm: Norm, silu: bool, out: Tensor) -> None:
    require_contiguous(x=x, shift=shift, weight=norm.weight, bias=norm.bias, out=out)
    batch, pixels, channels = x.shape
    size, groups = channels // norm.groups, 1
    while (groups * size < 32 or groups * size % 8) and norm.groups % (2 * groups) == 0:
        groups *= 2  # Until a slab is whole 16-byte loads.
    slabs, block_c = norm.groups // groups, triton.next_power_of_2(groups * size)
    block_p = max(1, TILE // block_c)
    wanted = (
        1 if pixels * block_c <= ONE_LAUNCH else min(MOST_CHUNKS, triton.cdiv(4 * card.multiprocessors, batch * slabs))
    )
    chunk_pixels = triton.cdiv(pixels, wanted * block_p) * block_p
    chunks = triton.cdiv(pixels, chunk_pixels)
    moments = x.new_empty(batch, slabs, chunks, 2, groups, dtype=torch.float32) if chunks > 1 else None
    for measure, apply in [(True, False), (False, True)] if chunks > 1 else [(True, True)]:
        group_norm_kernel[slabs, chunks, batch](
            *(x, shift, norm.weight, norm.bias, moments, out, pixels, chunk_pixels, norm.eps),
            *(channels, size, groups, silu and apply, measure, apply, block_p, block_c, MOST_CHUNKS),
            num_warps=8,
            **card.chaining,
        )
