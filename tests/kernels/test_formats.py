import pytest
import torch
from cov_kernels.formats import BITS, GROUP, quantise

from ..conftest import GPU, operators
from .buffers import TOLERANCE, poisoned


@pytest.fixture(params=["torch", "triton"])
def ops(request):
    """The C++ kernels have layouts of their own, and their own tests."""
    return operators(request.param)


@pytest.fixture(params=[torch.float16, torch.bfloat16] if GPU else [torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=BITS)
def format(request):
    return request.param


def stored(matrix, format):
    codes, scales = quantise(matrix, format)
    return (codes.double() * scales[..., None]).flatten(1)[:, : matrix.shape[1]]


@pytest.mark.parametrize(("format", "most"), [("int8", 0.007), ("fp8", 0.028), ("int4", 0.105)])
@pytest.mark.parametrize("size", [1.0, 1e-3])
def test_quantising_loses_no_more_than_the_bits_imply(format, most, size):
    matrix = (size * torch.randn(64, 300)).half()
    matrix[3] = 0
    error = stored(matrix, format) - matrix
    assert 0.6 * most < error.norm() / matrix.double().norm() < most
    assert not error[3].any()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1024, 128), (37, 645, 75), (260, 130, 17)])
def test_quantised_linear_equals_float64(ops, dtype, format, rows, inputs, outputs):
    kind, gated = ops.activation_dtype(dtype), rows == 37
    x, matrix = torch.randn(rows, inputs).to(kind), (torch.randn((1 + gated) * outputs, inputs) / inputs**0.5).to(dtype)
    out = poisoned(ops, rows, outputs, dtype=kind)
    ops.linear(x.to(ops.device), ops.pack([matrix], None, gated, format), out, rows > 256)
    expected = x.double() @ stored(matrix.to(ops.device), format).cpu().T
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    assert (out.cpu() - expected).abs().max() < TOLERANCE[kind] * expected.abs().max()


def test_every_code_is_read_exactly_in_every_place(ops, dtype, format):
    if format == "fp8":
        codes = torch.arange(256).byte().view(torch.float8_e4m3fn).float()
        largest, codes = 16, codes[codes.abs() <= 16]
    else:
        largest, codes = (127, torch.arange(-127.0, 128)) if format == "int8" else (-8, torch.arange(-8.0, 8))
    matrix = codes[(torch.arange(256)[:, None] + torch.arange(GROUP)) % len(codes)]
    matrix[:128, 0] = matrix[128:, -1] = largest  # So that every scale is 1.
    out = poisoned(ops, GROUP, 256)
    identity = torch.eye(GROUP, dtype=ops.activation_dtype(dtype), device=ops.device)
    ops.linear(identity, ops.pack([matrix.to(dtype)], format=format), out)
    assert torch.equal(out.cpu().T, matrix)
