"""What a projection does with a finished tile `y` [rows m, outputs from `first`], in place of further launches."""

import triton
import triton.language as tl


@triton.jit
def row_sums(values, EXACT: tl.constexpr):
    # A sum's order follows the tile's shape. In float64 that does not show once it is rounded.
    return tl.sum(values.to(tl.float64) if EXACT else values, -1).to(tl.float32)


@triton.jit
def store_gated(y, m, real, first, out_ptr, outputs):
    gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
    n = (first // 2 + tl.arange(0, y.shape[1] // 2))[None, :]
    tl.store(out_ptr + m * outputs + n, gate * tl.sigmoid(gate) * up, real & (n < outputs))


@triton.jit
def store_stream(
    y, m, real, first, residual_ptr, norm_ptr, normed_ptr, squares_ptr, width, PART: tl.constexpr, ADD: tl.constexpr
):
    """RMSNorm's one factor for a row needs every tile. The next projection applies it, from the sums left here."""
    n = (first + tl.arange(0, y.shape[1]))[None, :]
    inside = real & (n < width)
    if ADD:
        y += tl.load(residual_ptr + m * width + n, inside, other=0.0)
    norm = tl.load(norm_ptr + n, n < width, other=0.0)
    tl.debug_barrier()  # In a small tile several threads read the same element, and must all see the old value.
    tl.store(residual_ptr + m * width + n, y, inside)
    tl.store(normed_ptr + m * width + n, y * norm, inside)
    squares = row_sums(tl.reshape(y * y, [y.shape[0], y.shape[1] // PART, PART]), y.shape[0] <= 64)
    parts, count = (first // PART + tl.arange(0, y.shape[1] // PART))[None, :], tl.cdiv(width, PART)
    tl.store(squares_ptr + m * count + parts, squares, real & (parts < count))


@triton.jit
def store_heads(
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
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
):
    low, high = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
    pairs = (tl.multiple_of(first // 2, y.shape[1] // 2) + tl.arange(0, y.shape[1] // 2))[None, :]
    heads, dims = pairs // HALF, pairs % HALF
    key = heads - (outputs // (2 * HALF) - 2 * key_heads)  # Negative for a query; from key_heads on, a value.
    turned = real & (key < key_heads)
    cos = tl.load(rotation_ptr + places * (2 * HALF) + dims, turned, other=1.0)
    sin = tl.load(rotation_ptr + places * (2 * HALF) + HALF + dims, turned, other=0.0)
    low, high = tl.fma(low, cos, -high * sin), tl.fma(high, cos, low * sin)

    out_ptr += m * outputs + heads * (2 * HALF) + dims
    tl.store(out_ptr, low, real & (key < 0))
    tl.store(out_ptr + HALF, high, real & (key < 0))
    slots = ((pages * key_heads + tl.where(key < key_heads, key, key - key_heads)) * PAGE + places % PAGE) * (2 * HALF)
    cached = tl.where(key < key_heads, keys_ptr, values_ptr) + slots + dims
    kept = real & (key >= 0) & (key < 2 * key_heads)
    tl.store(cached, low, kept)
    tl.store(cached + HALF, high, kept)
