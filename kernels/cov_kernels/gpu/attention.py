"""Attention over the paged cache.

Decoding splits it by page: each page gives a result of its own, and a second kernel weighs them. So a row's bits do
not depend on the rows beside it, and a page that a batch shares is read once for 16 of its rows. Prefill is flash
attention.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import PAGE, Cache
from .card import Card
from .chain import await_inputs, release_next
from .launch import dot_block, require_contiguous

QUERIES = 16
PAGES_AT_ONCE = 32


@triton.jit
def _queries(positions_ptr, first, end, width, KEY_HEADS: tl.constexpr, SHARING: tl.constexpr, BLOCK: tl.constexpr):
    """Queries are counted by row, then among the heads that share this program's key head."""
    queries = first + tl.arange(0, BLOCK)
    rows = tl.minimum(queries, end - 1) // SHARING
    places = tl.load(positions_ptr + rows // width) + rows % width
    heads = tl.program_id(1) * SHARING + queries % SHARING
    return queries < end, places, rows * (SHARING + 2) * KEY_HEADS + heads, rows * SHARING * KEY_HEADS + heads


@triton.jit
def _page(q, places, length, keys_ptr, values_ptr, start, index, SIZE: tl.constexpr, PAGE: tl.constexpr):
    """The scores, in base 2, and the values of the sequence's page `index`, which lies at `start`."""
    slots, dims = tl.arange(0, PAGE), tl.arange(0, q.shape[1])[None, :]
    seen = index * PAGE + slots
    offsets, written = start + slots[:, None] * SIZE + dims, (seen < length)[:, None] & (dims < SIZE)
    keys = tl.load(keys_ptr + offsets, written, other=0.0).to(q.dtype)
    values = tl.load(values_ptr + offsets, written, other=0.0).to(q.dtype)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (1.4426950408889634 / SIZE**0.5)
    return tl.where(seen[None, :] <= places[:, None], scores, float("-inf")), values


@triton.jit(do_not_specialize=["width", "row_pages", "batch"])
def pages_kernel(
    qkv_ptr,
    positions_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    out_ptr,
    width,
    row_pages,
    logs_ptr,
    shared_ptr,
    batch,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    block, head, each = tl.program_id(0), tl.program_id(1), width * SHARING
    blocks = tl.cdiv(each, BLOCK_Q)
    own = block < batch * blocks  # The blocks after these take the shared pages, for all the sequences.
    sequence = tl.where(own, block // blocks, 0)
    first = tl.where(own, sequence * each + block % blocks * BLOCK_Q, (block - batch * blocks) * BLOCK_Q)
    end = tl.where(own, sequence + 1, batch) * each
    real, places, given, wanted = _queries(positions_ptr, first, end, width, KEY_HEADS, SHARING, BLOCK_Q)
    shared = 0 if shared_ptr is None else tl.load(shared_ptr)
    length = tl.where(own, tl.max(places, 0) + 1, shared * PAGE)
    begin = tl.where(own, shared, 0) + tl.program_id(2)
    table_ptr += sequence * row_pages
    await_inputs(CHAINED)
    release_next(CHAINED)

    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = real[:, None] & (dims < SIZE)
    q = tl.load(qkv_ptr + given[:, None] * SIZE + dims, mask, other=0.0)
    for index in range(begin, tl.cdiv(length, PAGE), tl.num_programs(2)):
        start = (tl.load(table_ptr + index).to(tl.int64) * KEY_HEADS + head) * (PAGE * SIZE)
        scores, values = _page(q, places, length, keys_ptr, values_ptr, start, index, SIZE, PAGE)
        top = tl.maximum(tl.max(scores, 1), -1e30)
        weights = tl.exp2(scores - top[:, None])
        total = tl.maximum(tl.sum(weights, 1), 1.0)  # Less only for a row before this page, which is never read.
        mixed = tl.dot(weights.to(q.dtype), values, input_precision="ieee") * (1 / total)[:, None]
        tl.store(out_ptr + (wanted * row_pages + index)[:, None] * SIZE + dims, mixed, mask)
        tl.store(logs_ptr + wanted * row_pages + index, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["width", "row_pages"])
def combine_kernel(
    parts_ptr,
    logs_ptr,
    positions_ptr,
    out_ptr,
    width,
    row_pages,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    release_next(CHAINED)
    row, dims = tl.program_id(0), tl.arange(0, BLOCK_D)
    query = row * tl.num_programs(1) + tl.program_id(1)
    count = (tl.load(positions_ptr + row // width) + row % width) // PAGE + 1
    await_inputs(CHAINED)
    top, total, sums = float("-inf"), 0.0, tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, count, BLOCK_P):
        pages = start + tl.arange(0, BLOCK_P)
        at, inside = query * row_pages + pages, pages < count
        logs = tl.load(logs_ptr + at, inside, other=float("-inf"))
        parts = tl.load(parts_ptr + at[:, None] * SIZE + dims[None, :], inside[:, None] & (dims < SIZE), other=0.0)
        new_top = tl.maximum(top, tl.max(logs, 0))
        shrink, weights = tl.exp2(top - new_top), tl.exp2(logs - new_top)
        total = total * shrink + tl.sum(weights, 0)
        sums = sums * shrink + tl.sum(parts * weights[:, None], 0)
        top = new_top
    tl.store(out_ptr + query * SIZE + dims, sums / total, dims < SIZE)


@triton.jit(do_not_specialize=["width", "row_pages"])
def flash_kernel(
    qkv_ptr,
    positions_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    out_ptr,
    width,
    row_pages,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    sequence, head, each = tl.program_id(0), tl.program_id(1), width * SHARING
    first = sequence * each + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_Q  # The longest start first.
    real, places, given, wanted = _queries(
        positions_ptr, first, (sequence + 1) * each, width, KEY_HEADS, SHARING, BLOCK_Q
    )
    length, dims = tl.max(places, 0) + 1, tl.arange(0, BLOCK_D)[None, :]
    mask = real[:, None] & (dims < SIZE)
    q = tl.load(qkv_ptr + given[:, None] * SIZE + dims, mask, other=0.0)

    top = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    sums = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for index in range(tl.cdiv(length, PAGE)):
        start = (tl.load(table_ptr + sequence * row_pages + index).to(tl.int64) * KEY_HEADS + head) * (PAGE * SIZE)
        scores, values = _page(q, places, length, keys_ptr, values_ptr, start, index, SIZE, PAGE)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), values, sums * shrink[:, None], input_precision="ieee")
        top = new_top
    tl.store(out_ptr + wanted[:, None] * SIZE + dims, sums / total[:, None], mask)


def attention(card: Card, qkv: Tensor, positions: Tensor, cache: Cache, out: Tensor) -> None:
    require_contiguous(qkv=qkv, positions=positions, keys=cache.keys, values=cache.values, table=cache.table, out=out)
    (_, key_heads, _, size), (batch, row_pages) = cache.keys.shape, cache.table.shape
    rows, heads = len(qkv), out.shape[1] // size
    width, sharing, wide = rows // batch, heads // key_heads, qkv.itemsize == 4
    given = (qkv, positions, cache.keys, cache.values, cache.table)
    shape = {"SIZE": size, "PAGE": PAGE, "BLOCK_D": dot_block(size)}
    layout = {"KEY_HEADS": key_heads, "SHARING": sharing, **shape}
    if cache.prefill:
        block_q, stages = (32, 1) if wide else (64, 3 if card.shared_memory > 128 << 10 else 2)
        flash_kernel[batch, key_heads, triton.cdiv(width * sharing, block_q)](
            *given, out, width, row_pages, **layout, BLOCK_Q=block_q, num_stages=stages
        )
        return

    blocks = batch * triton.cdiv(width * sharing, QUERIES)
    blocks += 0 if cache.shared is None else triton.cdiv(rows * sharing, QUERIES)
    splits = min(row_pages, max(2, triton.cdiv(4 * card.multiprocessors, blocks * key_heads)))
    parts, logs = (
        out.new_empty(rows, heads, row_pages, size),
        out.new_empty(rows, heads, row_pages, dtype=torch.float32),
    )
    pages_kernel[blocks, key_heads, splits](
        *(*given, parts, width, row_pages, logs, cache.shared, batch),
        **layout,
        BLOCK_Q=QUERIES,
        num_stages=1 if wide or batch == 1 else 2,
        **card.chaining,
    )
    combine_kernel[rows, heads](
        parts, logs, positions, out, width, row_pages, **shape, BLOCK_P=PAGES_AT_ONCE, num_warps=2, **card.chaining
    )
