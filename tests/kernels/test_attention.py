import pytest
import torch
from cov_kernels import PAGE, Cache

from ..conftest import instruction_sets, operators
from ..helpers import relative_error
from .buffers import TOLERANCE, ints, poisoned

CASES = [
    # Positions, width, query heads, key heads, head size.
    ([0], 1, 2, 2, 16),
    ([200], 1, 2, 1, 128),
    ([63, 5, 130], 3, 6, 2, 48),
    ([60], 64, 3, 1, 20),
    ([0, 17], 100, 1, 1, 8),
]


def rotate(x, places):
    """RoPE as multiplication by a complex number."""
    half = x.shape[-1] // 2
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles(places, half))[:, None]
    return torch.cat([turned.real, turned.imag], -1)


def angles(places, half):
    return places.double()[:, None] * 100 ** -(torch.arange(half) / half).double()


@pytest.mark.parametrize(("starts", "width", "heads", "key_heads", "size"), CASES)
def test_rope_cache_and_attention_equal_float64(ops, dtype, starts, width, heads, key_heads, size):
    kind, stored, row_pages = ops.activation_dtype(dtype), ops.cache_dtype(dtype), 4
    table = torch.randperm(len(starts) * row_pages).view(-1, row_pages)
    keys, values = (part.fill_(torch.nan) for part in ops.new_pages(table.numel(), key_heads, size, stored))
    history = torch.randn(2, len(starts), row_pages * PAGE, key_heads, size).to(stored)
    for sequence, start in enumerate(starts):
        earlier = torch.arange(start)
        for store, past in zip((keys, values), history, strict=True):
            store[table[sequence, earlier // PAGE], :, earlier % PAGE] = past[sequence, :start].to(ops.device)

    given = torch.randn(len(starts), width, heads + 2 * key_heads, size).to(kind)
    qkv, positions = given.view(len(starts) * width, -1).to(ops.device, copy=True), ints(ops, starts)
    turns = angles(torch.arange(row_pages * PAGE), size // 2)
    cache, out = (
        Cache(keys, values, ints(ops, table), None, width > 64),
        poisoned(ops, len(qkv), heads * size, dtype=kind),
    )
    ops.rope_cache(qkv, positions, torch.cat([turns.cos(), turns.sin()], 1).float().to(ops.device), cache)
    ops.attention(qkv, positions, cache, out)

    assert int(keys.isfinite().sum()) == int(values.isfinite().sum()) == (sum(starts) + len(qkv)) * key_heads * size
    for sequence, start in enumerate(starts):
        places, seen = torch.arange(start, start + width), torch.arange(start + width)
        q, k, v = given[sequence].split([heads, key_heads, key_heads], 1)
        all_k, all_v = (store.cpu()[table[sequence, seen // PAGE], :, seen % PAGE].double() for store in (keys, values))
        assert relative_error(all_k, torch.cat([history[0, sequence, :start], rotate(k, places)])) < TOLERANCE[stored]
        assert torch.equal(all_v, torch.cat([history[1, sequence, :start], v.to(stored)]).double())

        all_k, all_v = (part.repeat_interleave(heads // key_heads, 1) for part in (all_k, all_v))
        scores = torch.einsum("qhd,khd->hqk", rotate(q, places), all_k) / size**0.5
        expected = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(seen > places[:, None], -torch.inf).softmax(2), all_v
        )
        assert relative_error(out.view(len(starts), width, heads, size)[sequence], expected) < TOLERANCE[kind]


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_native_cache_rounds_to_float16_as_torch_does(instruction_set):
    ops = operators(instruction_set)
    halves = torch.arange(2**15).short().view(torch.float16).float()
    values = torch.cat([halves, -(halves + halves.roll(-1)) / 2, halves * 1.0004, torch.full([2**15], 65520.0)])
    cache = Cache(*ops.new_pages(1, 1, len(values) // PAGE, torch.float16), ints(ops, [[0]]))
    rows = values.view(PAGE, -1)
    ops.rope_cache(rows.repeat(1, 3), ints(ops, [0]), torch.ones_like(rows), cache)
    torch.testing.assert_close(cache.values[0, 0], rows.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("size", [16, 18])
def test_the_native_8_bit_cache_rounds_and_reads_as_torch_does(instruction_set, size):
    ops, kind = operators(instruction_set), torch.float8_e4m3fn
    exact = torch.arange(127).byte().view(kind).float()
    values = torch.cat([exact, (exact + exact.roll(-1)) / 2, exact * 1.07, exact * 0.97, torch.tensor([1e9] * 4)])
    rows = torch.cat([values, -values]).repeat(size // 2)[: 128 * size].view(-1, size)
    cache = Cache(*ops.new_pages(128, 1, size, kind), ints(ops, torch.arange(128)[:, None]))
    qkv, positions, out = rows.repeat(1, 3), ints(ops, [0] * 128), poisoned(ops, *rows.shape)
    ops.rope_cache(qkv, positions, torch.ones(1, size), cache)
    ops.attention(qkv, positions, cache, out)  # Over one position, which gives its value back.
    expected = rows.clamp(-448, 448).to(kind).float()
    assert torch.equal(cache.values[:, 0, 0].float(), expected)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("column", [23, 41], ids=["key", "value"])
def test_the_native_8_bit_cache_does_not_hide_a_nan(instruction_set, column):
    ops, qkv = operators(instruction_set), torch.randn(1, 48)
    cache, out = Cache(*ops.new_pages(1, 1, 16, torch.float8_e4m3fn), ints(ops, [[0]])), torch.zeros(1, 16)
    qkv[0, column] = torch.nan
    ops.rope_cache(qkv, ints(ops, [0]), torch.ones(1, 16), cache)
    ops.attention(qkv, ints(ops, [0]), cache, out)
    assert out.isnan().all()


@pytest.mark.parametrize(("starts", "width", "heads"), [([128, 300, 191], 1, 2), ([2100, 130], 11, 6)])
@pytest.mark.parametrize("small", [False, True], ids=["as stored", "8-bit cache"])
def test_attention_over_shared_pages_equals_float64(ops, dtype, starts, width, heads, small):
    kind, stored = ops.activation_dtype(dtype), ops.small_cache_dtype() if small else ops.cache_dtype(dtype)
    table = torch.randperm(len(starts) * (max(starts) // PAGE + 2)).view(len(starts), -1)
    table[:, :2] = table[0, :2]
    keys, values = (part.copy_(torch.randn(part.shape)) for part in ops.new_pages(table.numel(), 2, 32, stored))
    qkv = torch.randn(len(starts) * width, (heads + 4) * 32).to(kind)
    out, cache = poisoned(ops, len(qkv), heads * 32, dtype=kind), Cache(keys, values, ints(ops, table), ints(ops, [2]))
    ops.attention(qkv.to(ops.device), ints(ops, starts), cache, out)

    q = qkv.double().view(len(starts), width, -1, 32)[:, :, :heads].transpose(1, 2)
    k, v = (part.float().cpu().double()[table].transpose(1, 2).flatten(2, 3) for part in (keys, values))
    visible = torch.arange(k.shape[2]) <= (torch.tensor(starts)[:, None] + torch.arange(width))[:, None, :, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    assert relative_error(out, expected.transpose(1, 2).reshape(out.shape)) < TOLERANCE[kind]
