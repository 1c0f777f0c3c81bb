"""int8 and int4 on every instruction set, against float64 and against llama.cpp's Q8_0 and Q4_0 rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ..conftest import instruction_sets, operators
from ..helpers import relative_error
from .buffers import product, stored

pytest.importorskip("cov_kernels.cpu", exc_type=ImportError)

BLOCK = 32
LARGEST_INPUT = {"int8": 32767, "int4": 127}


@pytest.fixture(params=instruction_sets())
def native(request):
    return operators(request.param)


@pytest.fixture(params=LARGEST_INPUT)
def format(request):
    return request.param


def whole_inputs(rows, inputs, format):
    """Rows that the kernel's own rounding keeps: in each block, whole multiples of a scale, up to the largest code."""
    blocks, most = -(-inputs // BLOCK), LARGEST_INPUT[format]
    codes = torch.randint(-most, most + 1, (rows, blocks, BLOCK))
    codes[:, :, 0] = most
    return (codes * (torch.rand(rows, blocks, 1) + 0.1) / most).flatten(1)[:, :inputs].contiguous()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(instruction_sets()),
    st.sampled_from(list(LARGEST_INPUT)),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.tuples(st.integers(1, 40) | st.just(301), st.integers(1, 200) | st.just(600), st.integers(1, 150)),
    st.tuples(st.booleans(), st.booleans()),
)
def test_linear_equals_float64_over_the_rounded_weights(instruction_set, format, dtype, shape, options):
    ops, (rows, inputs, outputs), (gated, biased) = operators(instruction_set), shape, options
    x, matrix = whole_inputs(rows, inputs, format), (torch.randn((1 + gated) * outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(len(matrix)) if biased else None
    expected = x.double() @ stored(operators("portable"), matrix, format).T + (bias if biased else 0)
    scale = expected.abs().max().clamp(min=1) ** (1 + gated)
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    assert (product(ops, x, ops.pack(matrix.chunk(2), bias, gated, format)) - expected).abs().max() < 3e-6 * scale


@pytest.mark.parametrize("heavy_tails", [False, True])
def test_weights_are_rounded_better_than_by_llama_cpp(native, format, heavy_tails):
    matrix = torch.distributions.StudentT(6 if heavy_tails else 1e6).sample((200, 256)) * 0.02
    blocks = matrix.view(-1, 32)
    top = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    step, most = (top / 127, 127) if format == "int8" else (top / -8, 7)
    theirs = ((blocks / step).round().clamp(max=most) * step - blocks).norm()
    assert (stored(native, matrix, format) - matrix).norm() < {"int8": 0.93, "int4": 0.97}[format] * theirs


def test_the_weights_of_large_inputs_are_rounded_with_more_care(native, format):
    matrix, gains = torch.randn(200, 100), torch.ones(100)
    gains[3::32] = -10
    plain, careful = (((stored(native, matrix, format, each) - matrix) * gains).norm() for each in (None, gains))
    assert careful < 0.85 * plain


def test_inputs_are_rounded_to_the_nearest_code(native, format):
    x = torch.randn(9, 128) * torch.logspace(-20, 20, 9)[:, None]
    weight = native.pack([torch.eye(128)], format=format)
    found = product(native, x, weight).double() / stored(native, torch.eye(128), format).diagonal()
    blocks = x.double().view(9, -1, BLOCK)
    steps = blocks.abs().amax(2, keepdim=True) / LARGEST_INPUT[format]
    assert ((found.view_as(blocks) - blocks) / steps).abs().max() < 0.52


def test_the_largest_sums_do_not_overflow(native, format):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 128)
    matrix = torch.cat([signs, signs])
    matrix[2:, ::32] *= -1.001  # Turns the scale round, so that the rest take the highest code.
    found = product(native, signs.contiguous(), native.pack([matrix], format=format))
    assert relative_error(found, signs.double() @ stored(native, matrix, format).T) < 1e-6


def test_a_row_has_the_same_bits_among_any_number_of_rows(native, format):
    x, weight = torch.randn(300, 700), native.pack([torch.randn(90, 700)], torch.randn(90), format=format)
    whole = product(native, x, weight)
    for rows in [*range(1, 34), 64, 289]:
        assert torch.equal(product(native, x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(native, format, bad):
    x, matrix = torch.randn(3, 100), torch.randn(3, 100)
    x[0] = matrix[0] = 0
    x[1, 70] = matrix[1, 5] = bad
    found = product(native, x, native.pack([matrix], format=format))
    assert found.isfinite().tolist() == [[True, False, True], [False] * 3, [True, False, True]]
    assert found[0, 0] == found[0, 2] == found[2, 0] == 0


def test_wrong_formats_and_matrices_are_refused():
    ops, matrix = operators(None), torch.ones(4, 8)
    with pytest.raises(ValueError, match="int8 and int4, not fp8"):
        ops.pack([matrix], format="fp8")
    with pytest.raises(ValueError, match="a matrix has shape"):
        ops.pack([matrix, torch.ones(4, 9)])
    with pytest.raises(ValueError, match="of one type"):
        ops.pack([matrix, matrix.half()], format="int8")
    with pytest.raises(ValueError, match="rows of 40 has shape"):
        product(ops, torch.ones(1, 40), ops.pack([matrix], format="int8"))
    with pytest.raises(ValueError, match="neither gated nor quantised"):
        ops.nearest_code(matrix, ops.pack([matrix], format="int4"), torch.zeros(4, dtype=torch.int32))
