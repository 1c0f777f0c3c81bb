"""The decoder's steps, which a backend may fuse, against float64."""

import dataclasses

import pytest
import torch
from cov_kernels import PAGE, Cache

from ..helpers import relative_error
from .buffers import TOLERANCE, ints, poisoned
from .test_attention import angles, rotate

EPS = 0.1


def normalised(residual, norm):
    return torch.nn.functional.rms_norm(residual.double(), norm.shape, norm.double(), EPS)


def matrix(outputs, inputs, dtype):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


def poisoned_stream(ops, rows, width, dtype):
    stream = ops.new_stream(rows, width, ops.activation_dtype(dtype), EPS)
    for buffer in (stream.residual, stream.normed, stream.scratch):
        buffer.fill_(torch.nan if buffer.is_floating_point() else 99)
    return dataclasses.replace(stream, prefill=rows > 256)


def tolerance(ops, stream, dtype, kind):
    """For a result of this kind. The C++ kernels round a prompt's rows, beside 16-bit weights, to 16-bit integers."""
    return 2e-4 if ops.name == "cpu" and stream.prefill and dtype != torch.float32 else TOLERANCE[kind]


def started(ops, rows, width, dtype):
    """A stream of random rows, those rows, and their RMSNorm."""
    table, norm = (3 * torch.randn(rows, width)).to(dtype), torch.randn(width)
    stream = poisoned_stream(ops, rows, width, dtype)
    ops.start_stream(ints(ops, [range(rows)]), ints(ops, [0]), ops.pack([table]), norm.to(ops.device), stream)
    return stream, table.double(), normalised(table, norm)


def test_a_stream_starts_from_each_sequences_own_position(ops, dtype):
    table, tokens = torch.randn(70, 24).to(dtype), torch.randint(70, (2, 9))
    tokens[1, 6] = -1
    stream, norm = poisoned_stream(ops, 6, 24, dtype), torch.ones(24, device=ops.device)
    ops.start_stream(ints(ops, tokens), ints(ops, [0, 6]), ops.pack([table]), norm, stream)
    assert torch.equal(stream.residual.cpu(), table[torch.cat([tokens[0, :3], tokens[1, 6:]]).clamp(min=0)].float())


@pytest.mark.parametrize(("rows", "width", "inputs"), [(1, 1152, 640), (5, 75, 530), (64, 8, 48), (260, 144, 32)])
def test_a_projection_back_updates_the_residual_and_its_norm(ops, dtype, rows, width, inputs):
    kind = ops.activation_dtype(dtype)
    stream, before, _ = started(ops, rows, width, dtype)
    x, back, bias, norm = torch.randn(rows, inputs).to(kind), matrix(width, inputs, dtype), *torch.randn(2, width)
    ops.project_back(x.to(ops.device), ops.pack([back], bias), norm.to(ops.device), stream)
    total = before + x.double() @ back.double().T + bias
    assert relative_error(stream.residual, total) < tolerance(ops, stream, dtype, torch.float32)

    head, out = matrix(37, width, dtype), poisoned(ops, rows, 37)
    ops.project(stream, ops.pack([head], bias[:1].repeat(37)), out)
    assert relative_error(out, normalised(total, norm) @ head.double().T + bias[0]) < tolerance(
        ops, stream, dtype, kind
    )


@pytest.mark.parametrize("small", [False, True], ids=["as stored", "8-bit cache"])
@pytest.mark.parametrize(
    ("starts", "width", "heads", "key_heads", "size"),
    [([200], 1, 2, 2, 128), ([63, 5, 130], 3, 6, 2, 48), ([0, 17], 130, 3, 1, 10)],
)
def test_heads_are_rotated_and_cached(ops, dtype, starts, width, heads, key_heads, size, small):
    if small and ops.name == "triton" and ops.device.type == "cpu":
        pytest.skip("Triton's interpreter rounds to 8-bit floats wrongly")
    kind, stored = ops.activation_dtype(dtype), ops.small_cache_dtype() if small else ops.cache_dtype(dtype)
    rows, table = len(starts) * width, torch.randperm(len(starts) * 4).view(-1, 4)
    stream, _, normed = started(ops, rows, 520, dtype)
    matrices = [matrix(count * size, 520, dtype) for count in (heads, key_heads, key_heads)]
    bias, turns = torch.randn(sum(map(len, matrices))), angles(torch.arange(4 * PAGE), size // 2)
    cache = Cache(*ops.new_pages(table.numel(), key_heads, size, stored), ints(ops, table))
    out, rotation = poisoned(ops, rows, len(bias), dtype=kind), torch.cat([turns.cos(), turns.sin()], 1).float()
    weight = ops.pack_heads(matrices, bias, size, None)
    ops.project_heads(stream, weight, ints(ops, starts), rotation.to(ops.device), cache, out)

    q, k, v = (
        (normed @ torch.cat(matrices).double().T + bias).view(rows, -1, size).split([heads, key_heads, key_heads], 1)
    )
    places = torch.tensor(starts)[:, None] + torch.arange(width)
    pages, places = table.gather(1, places // PAGE).flatten(), places.flatten()
    assert relative_error(out[:, : heads * size], rotate(q, places).flatten(1)) < tolerance(ops, stream, dtype, kind)
    for store, new in ((cache.keys, rotate(k, places)), (cache.values, v)):
        expected = torch.zeros(store.shape, dtype=torch.float64)
        expected[pages, :, places % PAGE] = new
        assert relative_error(store.float(), expected) < (torch.finfo(stored).eps if small else TOLERANCE[stored])
