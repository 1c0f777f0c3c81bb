import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ..conftest import instruction_sets, operators
from .buffers import TOLERANCE, poisoned


def check_linear(ops, dtype, rows, inputs, outputs, gated, biased):
    kind = ops.activation_dtype(dtype)
    x, matrix = torch.randn(rows, inputs).to(kind), (torch.randn((1 + gated) * outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(len(matrix)) if biased else None
    expected = x.double() @ matrix.double().T + (bias if biased else 0)
    scale = expected.abs().max().clamp(min=1) ** (1 + gated)
    if gated:
        expected = expected[:, :outputs] * expected[:, :outputs].sigmoid() * expected[:, outputs:]
    out = poisoned(ops, rows, outputs, dtype=kind)
    ops.linear(x.to(ops.device), ops.pack(matrix.chunk(2) if len(matrix) > 1 else [matrix], bias, gated), out)
    assert (out.cpu() - expected).abs().max() < TOLERANCE[kind] * scale


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1024, 128), (7, 645, 75), (64, 48, 33), (301, 20, 17)])
def test_linear_equals_float64(ops, dtype, rows, inputs, outputs, gated):
    check_linear(ops, dtype, rows, inputs, outputs, gated, biased=rows % 2)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(instruction_sets() or [None]),
    st.sampled_from(list(TOLERANCE)),
    st.tuples(st.integers(1, 64), st.integers(1, 150), st.integers(1, 150), st.booleans(), st.booleans()),
)
def test_native_linear_at_any_size(instruction_set, dtype, case):
    check_linear(operators(instruction_set), dtype, *case)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_row_has_the_same_bits_among_any_number_of_rows(instruction_set):
    ops = operators(instruction_set)
    x, weight, whole = torch.randn(64, 100), ops.pack([torch.randn(90, 100).half()]), torch.empty(64, 90)
    ops.linear(x, weight, whole)
    for rows in range(1, 64):
        part = poisoned(ops, rows, 90)
        ops.linear(x[-rows:], weight, part)
        assert torch.equal(part, whole[-rows:])


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_every_16_bit_weight_is_read_exactly(instruction_set, kind):
    ops, values = operators(instruction_set), torch.arange(-(2**15), 2**15).short().view(kind)
    out = torch.empty(1, len(values))
    ops.linear(torch.ones(1, 1), ops.pack([values[:, None]]), out)
    torch.testing.assert_close(out[0], values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "codes", "size"), [(256, 1024, 64), (19, 77, 3), (1, 4096, 8)])
def test_nearest_code_equals_float64(ops, rows, codes, size):
    vectors, codebook = torch.randn(rows, size), torch.randn(codes, size)
    codebook[-1] = codebook[5] = vectors[0].round_()  # An exact tie, which goes to the first.
    out = poisoned(ops, rows, dtype=torch.int32)
    ops.nearest_code(vectors.to(ops.device), ops.pack_codebook(codebook), out)
    assert out.tolist() == (vectors.double()[:, None] - codebook).norm(dim=2).argmin(1).tolist()
