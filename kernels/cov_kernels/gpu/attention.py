"""Flash attention over the paged cache. Where few programs would run, the pages are split among more of them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import PAGE, Cache
from .launch import dot_block, multiprocessors, require_contiguous

MOST_SPLITS = 16


@triton.jit(do_not_specialize=["width", "row_pages"])
def attention_kernel(
    qkv_ptr,
    positions_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    out_ptr,
    logs_ptr,
    width,
    row_pages,
    scale,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    # Sequences vary fastest, so that programs reading the same shared pages run together and meet in L2.
    sequence, head = tl.program_id(0), tl.program_id(1)
    block, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    queries = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    real = queries < width * SHARING
    steps = tl.minimum(queries // SHARING, width - 1)
    rows = (sequence * width + steps).to(tl.int64)
    heads = head * SHARING + queries % SHARING
    places = tl.load(positions_ptr + sequence) + steps
    length = tl.max(places, 0) + 1

    dims, slots = tl.arange(0, BLOCK_D), tl.arange(0, PAGE)
    mask = real[:, None] & (dims < SIZE)[None, :]
    q = tl.load(qkv_ptr + (rows * (SHARING + 2) * KEY_HEADS + heads)[:, None] * SIZE + dims[None, :], mask, other=0.0)

    top = tl.full([BLOCK_Q], -1e30, tl.float32)  # Finite, so that a split which sees nothing gives 0 and not NaN.
    total = tl.zeros([BLOCK_Q], tl.float32)
    sums = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for index in range(split, tl.cdiv(length, PAGE), SPLITS):
        page = tl.load(table_ptr + sequence * row_pages + index).to(tl.int64)
        seen = index * PAGE + slots
        offsets = (page * KEY_HEADS + head) * (PAGE * SIZE) + slots[:, None] * SIZE + dims[None, :]
        written = (seen < length)[:, None] & (dims < SIZE)[None, :]
        keys = tl.load(keys_ptr + offsets, written, other=0.0).to(q.dtype)
        values = tl.load(values_ptr + offsets, written, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= places[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), values, sums * shrink[:, None], input_precision="ieee")
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    parts = (rows * SHARING * KEY_HEADS + heads) * SPLITS + split
    tl.store(out_ptr + parts[:, None] * SIZE + dims[None, :], sums / total[:, None], mask)
    if SPLITS > 1:
        tl.store(logs_ptr + parts, top + tl.log2(total), real)


@triton.jit
def combine_kernel(parts_ptr, logs_ptr, out_ptr, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr):
    query = tl.program_id(0).to(tl.int64)
    splits, dims = query * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    logs = tl.load(logs_ptr + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    parts = tl.load(parts_ptr + splits[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], other=0.0)
    tl.store(out_ptr + query * SIZE + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), dims < SIZE)


def attention(qkv: Tensor, positions: Tensor, cache: Cache, out: Tensor) -> None:
    require_contiguous(qkv=qkv, positions=positions, keys=cache.keys, values=cache.values, table=cache.table, out=out)
    _, key_heads, _, size = cache.keys.shape
    batch, row_pages = cache.table.shape
    width, sharing = len(qkv) // batch, out.shape[1] // size // key_heads
    wide = qkv.dtype == torch.float32
    block_q = min(dot_block(width * sharing), 32 if wide else 64)
    blocks = triton.cdiv(width * sharing, block_q)
    wanted = triton.cdiv(multiprocessors(qkv.device), batch * key_heads * blocks)
    splits = triton.next_power_of_2(min(wanted, row_pages, MOST_SPLITS))

    parts, logs, queries = out, None, out.numel() // size
    if splits > 1:
        parts, logs = (out.new_empty((queries, splits, last), dtype=torch.float32) for last in (size, 1))
    attention_kernel[batch, key_heads, blocks * splits](
        *(qkv, positions, cache.keys, cache.values, cache.table, parts, logs, width, row_pages),
        scale=math.log2(math.e) / math.sqrt(size),
        KEY_HEADS=key_heads,
        SHARING=sharing,
        SIZE=size,
        PAGE=PAGE,
        SPLITS=splits,
        BLOCK_Q=block_q,
        BLOCK_D=dot_block(size),
        num_stages=1 if wide else 3,
    )
    if splits > 1:
        combine_kernel[(queries,)](parts, logs, out, size, splits, dot_block(size), num_warps=1)
