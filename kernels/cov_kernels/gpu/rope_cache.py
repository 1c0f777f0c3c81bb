import triton
import triton.language as tl
from torch import Tensor

from ..layouts import PAGE, Cache
from .launch import require_contiguous


@triton.jit(do_not_specialize=["width", "row_pages"])
def rope_cache_kernel(
    qkv_ptr,
    positions_ptr,
    rotation_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    width,
    row_pages,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    sequence = row // width
    position = tl.load(positions_ptr + sequence) + row % width
    heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    is_value = heads >= HEADS - KEY_HEADS
    is_key = (heads >= HEADS - 2 * KEY_HEADS) & (heads < HEADS - KEY_HEADS)

    qkv_ptr += (row * HEADS + heads) * (2 * HALF) + dims
    low = tl.load(qkv_ptr, inside, other=0.0).to(tl.float32)
    high = tl.load(qkv_ptr + HALF, inside, other=0.0).to(tl.float32)
    cos = tl.load(rotation_ptr + position * (2 * HALF) + dims, dims < HALF, other=0.0)
    sin = tl.load(rotation_ptr + position * (2 * HALF) + HALF + dims, dims < HALF, other=0.0)
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)
    tl.debug_barrier()  # Threads that hold copies of an element must all read it before it is replaced.
    tl.store(qkv_ptr, new_low, inside)
    tl.store(qkv_ptr + HALF, new_high, inside)

    page = tl.load(table_ptr + sequence * row_pages + position // PAGE).to(tl.int64)
    slots = ((page * KEY_HEADS + heads % KEY_HEADS) * PAGE + position % PAGE) * (2 * HALF) + dims
    tl.store(keys_ptr + slots, new_low, inside & is_key)
    tl.store(keys_ptr + slots + HALF, new_high, inside & is_key)
    tl.store(values_ptr + slots, new_low, inside & is_value)
    tl.store(values_ptr + slots + HALF, new_high, inside & is_value)


def rope_cache(qkv: Tensor, positions: Tensor, rotation: Tensor, cache: Cache) -> None:
    require_contiguous(qkv=qkv, positions=positions, rotation=rotation, keys=cache.keys, values=cache.values)
    _, key_heads, _, size = cache.keys.shape
    batch, row_pages = cache.table.shape
    heads, block_h = qkv.shape[1] // size, 16
    rope_cache_kernel[len(qkv), triton.cdiv(heads, block_h)](
        *(qkv, positions, rotation, cache.keys, cache.values, cache.table, len(qkv) // batch, row_pages),
        HEADS=heads,
        KEY_HEADS=key_heads,
        HALF=size // 2,
        PAGE=PAGE,
        BLOCK_H=block_h,
        BLOCK_D=triton.next_power_of_2(size // 2),
    )
