"""The C++ kernels' arithmetic for a prompt's rows, on every instruction set."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ..conftest import instruction_sets, operators
from ..helpers import relative_error
from .buffers import product, stored

pytest.importorskip("cov_kernels.cpu", exc_type=ImportError)

prefill = partial(product, prefill=True)

# Of an output's error, as a share of its row's and its weights' lengths over the root of the inputs.
ERRORS = {"fp16": 1.6e-4, "bf16": 1.6e-4, "int8": 1.6e-4, "int4": 1.2e-2}


@pytest.fixture(params=instruction_sets())
def native(request):
    return operators(request.param)


@pytest.fixture(params=ERRORS)
def precision(request):
    return request.param


def packed(ops, matrix, precision, bias=None, gated=False):
    """The weight, and the float64 matrix that it holds."""
    if precision.startswith("int"):
        return ops.pack([matrix], bias, gated, precision), stored(ops, matrix, precision)
    matrix = matrix.to(torch.float16 if precision == "fp16" else torch.bfloat16)
    return ops.pack([matrix], bias, gated), matrix.double()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(instruction_sets()),
    st.sampled_from(list(ERRORS)),
    st.tuples(st.integers(1, 20) | st.just(301), st.integers(1, 300) | st.just(600), st.integers(1, 150)),
    st.booleans(),
)
def test_every_output_is_within_its_rounding_of_float64(instruction_set, precision, shape, biased):
    ops, (rows, inputs, outputs) = operators(instruction_set), shape
    x = torch.randn(rows, inputs) * torch.logspace(-2, 2, rows)[:, None]
    bias = torch.randn(outputs) / 1000 if biased else None
    weight, matrix = packed(
        ops, torch.randn(outputs, inputs) * torch.logspace(-2, 2, outputs)[:, None], precision, bias
    )
    sizes = x.norm(dim=1)[:, None] * matrix.norm(dim=1) / inputs**0.5
    error = prefill(ops, x, weight) - x.double() @ matrix.T - (bias if biased else 0)
    assert (error.abs() < 5 * ERRORS[precision] * sizes + 1e-9).all()


@pytest.mark.parametrize("outlier", [1, 30])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_16_bit_codes_lose_less_than_float16_activations_would(native, precision, outlier):
    x, (weight, matrix) = torch.randn(40, 1024), packed(native, torch.randn(128, 1024), precision)
    x[:, 5] *= outlier
    expected = x.double() @ matrix.T
    assert (prefill(native, x, weight) - expected).norm() < (x.half().double() @ matrix.T - expected).norm()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_massive_activation_costs_its_row_no_precision(native, precision):
    x, matrix, spiked = torch.randn(300, 256), torch.randn(70, 256), [0, 1, 2, 40, 287, 288, 299]
    x[spiked, 5], matrix[:, 5] = 1e4, 1e-4
    weight, matrix = packed(native, matrix, precision, torch.ones(70))
    expected = x.double() @ matrix.T + 1
    found = prefill(native, x, weight)
    assert relative_error(found[spiked], expected[spiked]) < 3e-6
    assert relative_error(found, expected) < 2e-4


def test_a_gated_weight_gives_swiglu(native, precision):
    x, bias = torch.randn(9, 300), torch.randn(90)
    weight, matrix = packed(native, torch.randn(90, 300) / 300**0.5, precision, bias, gated=True)
    gate, up = (x.double() @ matrix.T + bias).chunk(2, 1)
    expected = torch.nn.functional.silu(gate) * up
    assert (prefill(native, x, weight) - expected).norm() < 1.5 * ERRORS[precision] * expected.norm()


def test_parallel_rows_and_weights_do_not_overflow(native, precision):
    x = torch.cat([torch.ones(1, 512), torch.eye(512)[:1], torch.randn(2, 512).sign()])
    x = torch.cat([x, -x])
    weight, matrix = packed(native, x, precision)
    expected = x.double() @ matrix.T
    assert (prefill(native, x, weight) - expected).abs().max() < 2 * ERRORS[precision] * 512


def test_a_row_has_the_same_bits_among_any_number_of_rows(native, precision):
    x, (weight, _) = torch.randn(300, 700), packed(native, torch.randn(90, 700), precision, torch.randn(90))
    whole = prefill(native, x, weight)
    for rows in [*range(1, 14), 64, 289]:
        assert torch.equal(prefill(native, x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(native, precision, bad):
    x, matrix = torch.randn(3, 100), torch.randn(3, 100)
    x[0] = matrix[0] = 0
    x[1, 70] = matrix[1, 5] = bad
    found = prefill(native, x, packed(native, matrix, precision)[0])
    assert found.isfinite().tolist() == [[True, False, True], [False] * 3, [True, False, True]]
    assert found[0, 0] == found[0, 2] == found[2, 0] == 0


def test_float32_weights_keep_float32_arithmetic(native):
    x, weight = torch.randn(70, 200), native.pack([torch.randn(90, 200)])
    assert torch.equal(prefill(native, x, weight), product(native, x, weight))
